"""A checkpoint that has been opened once opens again without torch, and never gives a stale result."""

import json
import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from hub_stand_in import running_hub
from short_translations import short_model
from toy_checkpoints import TEXTS, save_checkpoint

import vanilla_transformer
from vanilla_transformer import Translator, UserError
from vanilla_transformer.model.transformer import FeedForward
from vanilla_transformer.runtime import store
from vanilla_transformer.translation import quick_start
from vanilla_transformer.translation.engine import PRECISIONS, QuickEngine

REPORT = """
import json, sys
heavy = sorted({"torch", "transformers", "numba"} & sys.modules.keys())
print(json.dumps({"result": result, "heavy": heavy}))
"""
EVERYTHING = f"""[
    translator.translate({TEXTS!r}),
    translator.translate({TEXTS!r}, num_beams=1, max_new_tokens=5, no_repeat_ngram_size=2),
    translator.score({TEXTS!r}, {TEXTS!r}),
    [[one.text for one in ranked] for ranked in translator.n_best(["a </s> b"], 2)],
]"""


@pytest.fixture
def folder(checkpoint, tmp_path):
    return shutil.copytree(checkpoint, tmp_path / "model")


def in_a_new_process(script, *arguments, **environment):
    command = [sys.executable, "-c", "import sys\n" + script + REPORT, *arguments]
    process = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout.splitlines()[-1]) | {"stdout": process.stdout, "stderr": process.stderr}


def saved(folder, precision="fp32"):
    return quick_start.load(quick_start.Origin.of(folder, None), precision, on_any_device=False)


def quick_translator(folder):
    """As `from_pretrained` makes one in a process without transformers."""
    prepared, translator = saved(folder), Translator.__new__(Translator)
    translator._start(
        QuickEngine(prepared, quick_start.Origin.of(folder, None), "fp32"), prepared.codec, None
    )
    return translator


@pytest.mark.parametrize("precision", PRECISIONS)
def test_the_second_start_imports_no_torch_and_gives_the_same(folder, precision):
    translator = Translator.from_pretrained(folder, precision, "cpu")
    script = (
        "from vanilla_transformer import Translator\ntranslator = Translator.from_pretrained(*sys.argv[1:])\n"
    )
    script += "import copy, pickle\ntranslator = pickle.loads(pickle.dumps(copy.deepcopy(translator)))\n"
    report = in_a_new_process(f"{script}result = {EVERYTHING}", folder, precision, "cpu")
    assert (report["result"], report["heavy"]) == (eval(EVERYTHING, {"translator": translator}), [])


def test_the_command_starts_without_torch_from_a_folder_and_from_the_hub(folder, translator, tmp_path):
    (tmp_path / "in.txt").write_text(TEXTS[0])
    script = "from vanilla_transformer.cli import main\nresult = main(sys.argv[1:])"
    with running_hub() as hub:
        hub.add("someone/model", folder)
        for name in (folder, "someone/model"):
            arguments = script, "translate", name, tmp_path / "in.txt", "--device", "cpu"
            first, second = (
                in_a_new_process(*arguments, **hub.environment(tmp_path / "home")) for _ in range(2)
            )
            assert "torch" in first["heavy"] and second["heavy"] == []
            assert (
                first["stdout"].split("\n")[0]
                == second["stdout"].split("\n")[0]
                == translator.translate(TEXTS[:1])[0]
            )


def test_the_model_is_loaded_when_it_is_needed_and_followed_from_then_on(folder):
    expected = Translator.from_pretrained(folder).translate(TEXTS, repetition_penalty=1.7)
    translator = quick_translator(folder)
    before = translator.translate(TEXTS)
    assert translator.engine._model is None
    assert translator.translate(TEXTS, repetition_penalty=1.7) == expected
    assert translator.tokenizer("a").input_ids
    translator.model.generation_config.max_new_tokens = 2
    assert pickle.loads(pickle.dumps(translator)).translate(TEXTS) == translator.translate(TEXTS) != before


def test_a_patch_is_neither_hidden_by_an_entry_nor_saved_in_one(folder, monkeypatch):
    stock = Translator.from_pretrained(folder).score(TEXTS, TEXTS)
    translator = quick_translator(folder)
    with monkeypatch.context() as patch:
        patch.setattr(FeedForward, "forward", lambda self, x: self.fc2(self.fc1(x)))
        assert (
            translator.score(TEXTS, TEXTS) == Translator.from_pretrained(folder).score(TEXTS, TEXTS) != stock
        )
    assert quick_translator(folder).score(TEXTS, TEXTS) == stock


def test_an_edit_to_the_source_outdates_an_entry(folder, tmp_path, monkeypatch):
    Translator.from_pretrained(folder)
    copy = shutil.copytree(
        Path(vanilla_transformer.__file__).parent,
        tmp_path / "copy",
        ignore=shutil.ignore_patterns("__pycache__"),
    )
    monkeypatch.setattr(store, "PACKAGE", copy)
    monkeypatch.setattr(store, "source_digest", store.source_digest.__wrapped__)
    assert saved(folder)
    with (copy / "model/attention.py").open("a") as file:
        file.write("#")
    assert saved(folder) is None


@pytest.mark.parametrize(
    "name", ["model.safetensors", "generation_config.json", "tokenizer.json", "config.json"]
)
def test_a_changed_file_outdates_an_entry_even_with_its_old_size_and_date(folder, name):
    Translator.from_pretrained(folder)
    translator, status = quick_translator(folder), (folder / name).stat()
    (folder / "notes.txt").write_text("not part of the model")
    assert saved(folder)
    (folder / name).write_bytes((folder / name).read_bytes())
    os.utime(folder / name, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert saved(folder) is None
    with pytest.raises(UserError, match="has changed or gone"):
        translator.translate(TEXTS, do_sample=True)


def test_a_new_gpu_outdates_an_entry_unless_the_cpu_is_asked_for(folder, monkeypatch):
    Translator.from_pretrained(folder, device="cpu")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7")
    assert saved(folder)
    assert quick_start.load(quick_start.Origin.of(folder, None), "fp32", on_any_device=True) is None


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("VANILLA_TRANSFORMER_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_a_damaged_entry_is_not_used(folder, own_cache):
    Translator.from_pretrained(folder)
    (entry,) = own_cache.iterdir()
    whole = entry.read_bytes()
    assert saved(folder) and entry.stat().st_mode & 0o077 == 0
    flipped = [
        whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in (0, 20, 32, 39, 100, len(whole) - 1)
    ]
    for damaged in (b"", whole[:10], whole[: len(whole) // 2], whole + b"\0", *flipped):
        entry.write_bytes(damaged)
        assert saved(folder) is None


def test_the_cache_is_bounded_and_need_not_be_writable(own_cache, monkeypatch, tmp_path):
    monkeypatch.setattr(store, "LARGEST_TOTAL", 2500)
    for number in range(5):
        assert store.save(number, "key", {}, bytes(1000))
        os.utime(store._path(number), (number, number))
    assert [number for number in range(5) if store.load(number, "key")] == [3, 4]

    (tmp_path / "file").touch()
    monkeypatch.setenv("VANILLA_TRANSFORMER_CACHE", str(tmp_path / "file/cache"))
    assert all(
        Translator.from_pretrained(save_checkpoint(tmp_path / "model", short_model())).translate(TEXTS)
    )


def test_compiling_is_announced_on_standard_error(own_cache):
    script = "from vanilla_transformer.runtime import machine_code\n"
    script += "machine_code._compile = lambda: sys.exit(0)\nmachine_code.kernels()"
    process = subprocess.run([sys.executable, "-c", "import sys\n" + script], capture_output=True, text=True)
    assert process.stdout == "" and process.stderr.startswith("Compiling the translation kernels")
