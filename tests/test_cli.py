import inspect
import io
import json
import os
import subprocess
import sys
from importlib import import_module
from types import SimpleNamespace

import datasets
import pytest
from short_translations import short_model
from toy_checkpoints import PAIRS, save_checkpoint

from vanilla_transformer import Translator
from vanilla_transformer.cli import PRESETS, main, trainer_arguments, untyped_trainer_arguments
from vanilla_transformer.model import configuration
from vanilla_transformer.translation import metrics

LINES = ["The dog runs. She sleeps.", "", "  Größe\u2028</s>", "***"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return str(save_checkpoint(tmp_path_factory.mktemp("model"), short_model()))


@pytest.fixture(scope="module")
def expected(model):
    return "".join(line + "\n" for line in Translator.from_pretrained(model).translate(LINES))


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    (tmp_path / "in.txt").write_text("\r\n".join(LINES), encoding="utf-16", newline="")
    return tmp_path


def test_translate_gives_a_line_for_each_line(model, expected, folder, capsys, monkeypatch):
    assert main(["translate", model, "--num-beams", "4", "in.txt"]) == 0
    assert capsys.readouterr() == (expected, "") and expected.count("\n") == len(LINES)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("\n".join(LINES).encode())))
    assert main(["translate", model, "--output", "out.txt", "--progress"]) == 0
    assert (folder / "out.txt").read_text(encoding="utf-8") == expected
    assert "Translating" in capsys.readouterr().err


def test_translate_says_once_what_reached_the_length_limit(folder, caplog):
    endless = short_model()
    endless.lm_head.bias.data[endless.config.eos_token_id] = -1000
    command = ["translate", str(save_checkpoint(folder / "endless", endless)), "in.txt"]
    assert main([*command, "--max-new-tokens", "3"]) == 0 and not caplog.messages
    assert main(command) == 0
    assert sum("lines 1, 3 reached the model's length limit" in message for message in caplog.messages) == 1


def test_translate_lists_alternatives_and_reports(model, folder, capsys):
    assert main(["translate", model, "in.txt", "--n-best", "2", "--report", "report.jsonl"]) == 0
    lists = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    reviews = [json.loads(line) for line in (folder / "report.jsonl").read_text().splitlines()]
    assert [len(own["translations"]) for own in lists] == [2, 1, 2, 1]
    assert [own["translations"][0]["text"] for own in lists] == [own["translation"] for own in reviews]


def test_translate_overwrites_nothing_unasked_and_never_its_input(model, expected, folder):
    source, output = (folder / "in.txt").read_bytes(), folder / "out.txt"
    output.write_text("precious")
    assert main(["translate", model, "in.txt", "--output", "out.txt"]) == 1
    assert main(["translate", model, "in.txt", "--output", "./in.txt", "--overwrite"]) == 1
    assert (
        main(["translate", model, "in.txt", "--output", "out.txt", "--overwrite", "--encoding", "ascii"]) == 1
    )
    assert (output.read_text(), (folder / "in.txt").read_bytes()) == ("precious", source)
    assert main(["translate", model, "in.txt", "--output", "out.txt", "--overwrite"]) == 0
    assert output.read_text(encoding="utf-8") == expected


def test_a_pipe_is_answered_line_by_line_and_may_be_closed(model, expected):
    command = [sys.executable, "-m", "vanilla_transformer", "translate", model]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(
        command, **pipes, bufsize=0, env=os.environ | {"PYTHONIOENCODING": "ascii"}
    ) as process:
        for line, answer in zip(LINES, expected.split("\n"), strict=False):
            process.stdin.write(f"{line}\n".encode())
            assert process.stdout.readline().decode() == answer + "\n"
        process.stdout.close()
        process.stdin.write(b"Nobody reads this.\n")
        assert (process.wait(), process.stderr.read()) == (0, b"")


def test_evaluate_prints_scores_with_signatures(model, folder, capsys):
    (folder / "test.tsv").write_text(
        "zh\ten\n" + "".join(f"{zh}\t{en}\n" for en, zh in PAIRS), encoding="utf-8"
    )
    assert main(["evaluate", model, "test.tsv", "--json"]) == 0
    scores = json.loads(capsys.readouterr().out)
    assert "tok:zh" in scores["bleu_signature"] and scores["segments"] == len(PAIRS)
    assert main(["evaluate", model, "test.tsv", "--tokenize", "none"]) == 0
    bleu, chrf = capsys.readouterr().out.splitlines()
    assert "tok:none" in bleu and chrf.split() == ["chrF", f"{scores['chrf']:.2f}", scores["chrf_signature"]]


@pytest.mark.parametrize(
    ("command", "function", "arguments"),
    [
        (
            "train c --output o",
            "training.run.train",
            {"corpus": ["c"], "output": "o", "model_settings": None},
        ),
        (
            "train --max_steps 7 c --output_dir o --source en --target de --validation v --preset tiny "
            "--max-minutes 0.5 --recipe paper --from m --vocab-size 500 --encoding gbk --overwrite "
            "--push-to-hub --set d_ff=64 --set learned_positions=True --set activation=gelu "
            "--batch-tokens 99 "
            '--learning-rate 1e-3 --bf16 --use_cpu false --run-name 007 --lr-scheduler-kwargs {"a":1}',
            "training.run.train",
            {
                "corpus": ["c"],
                "output": "o",
                "source": "en",
                "target": "de",
                "validation": ["v"],
                "preset": "tiny",
            }
            | {"max_minutes": 0.5, "recipe": "paper", "from_checkpoint": "m", "vocab_size": 500}
            | {"encoding": "gbk", "overwrite": True, "push_to_hub": True, "batch_tokens": 99, "max_steps": 7}
            | {"model_settings": {"d_ff": 64, "learned_positions": True, "activation": "gelu"}}
            | {"learning_rate": 0.001, "bf16": True, "use_cpu": False, "run_name": "007"}
            | {"lr_scheduler_kwargs": '{"a":1}'},
        ),
        (
            "train --no-dataloader-pin-memory c --report-to none --output o "
            "--revision v2 --language-tag deu --max-steps -1",
            "training.run.train",
            {
                "corpus": ["c"],
                "output": "o",
                "model_settings": None,
                "dataloader_pin_memory": False,
                "report_to": "none",
            }
            | {"revision": "v2", "language_tag": "deu", "max_steps": -1},
        ),
        ("demo", "training.demo.run_demo", {}),
        ("demo --output o --overwrite", "training.demo.run_demo", {"output": "o", "overwrite": True}),
        (
            "convert a b --to marian",
            "convert.run.convert",
            {"source": "a", "destination": "b", "to": "marian"},
        ),
        (
            "inspect m hello --target hallo",
            "plots.report.write_report",
            {"checkpoint": "m", "sentence": "hello", "target": "hallo", "output": "report.html"},
        ),
        (
            "average a b --output o --overwrite",
            "checkpoints.averaging.average_checkpoints",
            {"paths": ["a", "b"], "output": "o", "overwrite": True},
        ),
    ],
)
def test_a_command_passes_exactly_what_was_given_to_its_function(command, function, arguments, monkeypatch):
    module, _, name = f"vanilla_transformer.{function}".rpartition(".")
    inspect.signature(getattr(import_module(module), name)).bind(**arguments)
    calls = []
    monkeypatch.setattr(import_module(module), name, lambda **given: calls.append(given))
    assert main(command.split()) == 0
    assert calls == [arguments]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("", "COMMAND"),
        ("transalte", "invalid choice"),
        ("train c", "--output"),
        ("train c --output o --lerning-rate 1", "did you mean --learning-rate?"),
        ("train c --output o d", "unknown argument d"),
        ("train c --output o --max-steps soon", "--max-steps: invalid int"),
        ("train c --output o --set dropout", "FIELD=VALUE"),
        ("train absent --output o --source en --target de", "no corpus at absent"),
        ("translate MODEL --num-beams 0", "from 1 up"),
        ("translate MODEL absent.txt", "Cannot read absent.txt"),
        ("translate MODEL in.txt --output no/such/folder", "Cannot write no/such/folder"),
        ("translate MODEL in.txt --encoding utf-8", "Line 1 of the input is not valid utf-8"),
        ("translate MODEL in.txt --device meta", "no device 'meta'"),
        ("translate . in.txt", "no config.json"),
        ("evaluate MODEL absent", "no corpus at absent"),
    ],
)
def test_a_mistake_is_one_line(command, message, model, capsys):
    assert main([model if word == "MODEL" else word for word in command.split()]) == 1
    output, error = capsys.readouterr()
    assert output == "" and error.count("\n") == 1 and message in error


@pytest.mark.parametrize(
    "command", ["train", "translate", "evaluate", "demo", "convert", "inspect", "average"]
)
def test_every_command_has_help(command, capsys):
    with pytest.raises(SystemExit) as stop:
        main([command, "--help"])
    assert stop.value.code == 0 and f"usage: vanilla-transformer {command}" in capsys.readouterr().out


def test_translate_and_evaluate_pass_on_their_options_only_when_given(monkeypatch):
    calls = []
    translator = SimpleNamespace(translate_file=lambda file, **given: calls.append(given))
    monkeypatch.setattr(
        Translator, "from_pretrained", lambda path, **given: calls.append(given) or translator
    )
    monkeypatch.setattr(metrics, "evaluate", lambda **given: calls.append(given))
    options = "--beam-margin 2.5 --language-tag >>fra<< --revision v2 --no-split-sentences"
    for command in ("translate m f", f"translate m f {options}", f"evaluate m c --json {options}"):
        assert main(command.split()) == 0
    search = {"beam_margin": 2.5, "language_tag": ">>fra<<", "split_sentences": False}
    evaluation = search | {"checkpoint": "m", "corpus": "c", "revision": "v2"}
    assert calls == [{}, {}, {"revision": "v2"}, search, evaluation]


def test_the_names_known_without_importing_are_the_real_ones():
    assert list(configuration.PRESETS) == PRESETS
    typed, untyped = trainer_arguments(), untyped_trainer_arguments()
    assert typed._option_string_actions.keys() == untyped._option_string_actions.keys()


ANSWER_AND_LIST_IMPORTS = """
import contextlib, sys
from vanilla_transformer.cli import main
for command in sys.argv[1:]:
    with contextlib.suppress(SystemExit):
        assert main(command.split()) == 1
print(sorted(sys.modules.keys() & {"torch", "transformers", "datasets", "numba", "numpy"}))
"""


def test_help_and_typing_mistakes_import_nothing_heavy():
    commands = ["--help", "train --help", "translate -h", "transalte", "translate m --num-baems 2", "train c"]
    commands += ["train c --output o --lerning-rate 1", "train c --seed 1 --output o --preset tinny"]
    command = [sys.executable, "-c", ANSWER_AND_LIST_IMPORTS, *commands]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert result.stdout.splitlines()[-1] == "[]"
    assert "did you mean --learning-rate?" in result.stderr and "--max-minutes" in result.stdout
