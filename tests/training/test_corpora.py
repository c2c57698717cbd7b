"""Several corpora and languages, dirty pairs, monolingual text, and fine-tuning that does no harm."""

import json
import signal

import pytest
import torch
from datasets import Dataset
from training_runs import before_call, same_weights, toy_train
from transformers import AutoTokenizer, pipeline

from vanilla_transformer import Translator, UserError, evaluate
from vanilla_transformer.checkpoints.loading import load_checkpoint
from vanilla_transformer.cli import main
from vanilla_transformer.data.demo_corpus import demo_corpus
from vanilla_transformer.training.loop import late_data
from vanilla_transformer.training.results.selection import STARTING_WEIGHTS, is_better

STEP = "vanilla_transformer.training.loop.trainer.TranslationTrainer.training_step"
CORPUS = demo_corpus(400, seed=0)
NUMBERS = {
    "en": "one two three four five six".split(),
    "de": "eins zwei drei vier fünf sechs".split(),
    "fr": "un deux trois quatre cinq six".split(),
}


def write_pairs(file, rows, names=("en", "zh")):
    file.write_text("".join("\t".join(row) + "\n" for row in [names, *rows]), encoding="utf-8")
    return file


def rows(start, stop):
    return list(zip(*CORPUS[start:stop].values(), strict=True))


def counting(language, count):
    words = NUMBERS[language]
    return [f"{words[n % 6]} {words[n // 6 % 6]} {words[n // 36]}.".capitalize() for n in range(count)]


@pytest.fixture
def batches(monkeypatch):
    """The sources and the targets of every step, as lists of ids."""
    from vanilla_transformer.training.loop.trainer import TranslationTrainer

    seen, step = [], TranslationTrainer.training_step

    def noting(trainer, model, inputs, *rest):
        seen.append([tuple(row[row >= 0].tolist()) for row in inputs["labels"]])
        return step(trainer, model, inputs, *rest)

    monkeypatch.setattr(TranslationTrainer, "training_step", noting)
    return seen


def targets_of(folder, steps):
    return AutoTokenizer.from_pretrained(folder).batch_decode(
        [ids for step in steps for ids in step], skip_special_tokens=True
    )


def test_corpora_of_several_formats_are_weighted_cleaned_and_validated_apart(tmp_path, batches, capsys):
    first = write_pairs(tmp_path / "secret.tsv", rows(0, 40) + rows(0, 3) + rows(100, 102))
    plain = dict.fromkeys(
        ["no_stop_share", "name_share", "term_share", "upper_case_share", "noise_share", "both_ways_share"], 0
    )
    summary = toy_train(
        tmp_path / "out",
        [first, CORPUS.select(range(40, 60))],
        weights=[1, 3],
        validation=[CORPUS.select(range(100, 110)), CORPUS.select(range(110, 115))],
        left_out=tmp_path / "left",
        **plain | {"max_steps": None, "num_train_epochs": 1},
    )
    seen = targets_of(tmp_path / "out", batches)
    assert sorted(seen) == sorted(CORPUS[:40]["target"] + 3 * CORPUS[40:60]["target"])
    assert summary["left_out"] == {"repeated": 3, "a validation source": 2}
    listed = [json.loads(line) for line in (tmp_path / "left").read_text().splitlines()]
    assert [pair["source"] for pair in listed] == CORPUS[:3]["source"] + CORPUS[100:102]["source"]
    assert {name: own["segments"] for name, own in summary["scores"]["sets"].items()} == {
        "corpus 1": 10,
        "corpus 2": 5,
    }
    assert "corpus 2: BLEU" in capsys.readouterr().out
    assert "secret" not in (tmp_path / "out/README.md").read_text() + json.dumps(summary)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": [1, 2]}, "one weight for each"),
        ({"weights": [0]}, "above 0"),
        ({"keep": ["dogs"]}, "no rule 'dogs'"),
        ({"directions": ["en:zh"]}, "leave out --source"),
        ({"directions": ["en"], "source": None, "target": None}, "as in en:de"),
        (
            {"directions": ["en:zh", "en:fr"], "source": None, "target": None},
            "No corpus holds both en and fr",
        ),
        ({"monolingual": "missing.zh"}, "Cannot read missing.zh"),
        ({"left_out": "pairs.tsv"}, "would be lost"),
    ],
)
def test_bad_requests_are_refused(options, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match=message):
        toy_train("out", write_pairs(tmp_path / "pairs.tsv", rows(0, 20)), **options)


def test_one_model_writes_each_language_that_it_is_asked_for(tmp_path, capsys):
    german = write_pairs(
        tmp_path / "a.tsv", zip(counting("en", 216), counting("de", 216), strict=True), ("en", "de")
    )
    french = write_pairs(
        tmp_path / "b.tsv", zip(counting("fr", 54), counting("en", 54), strict=True), ("fr", "en")
    )
    folder, options = (
        tmp_path / "out",
        {"source": None, "target": None, "both_ways_share": None, "name_share": 0},
    )
    summary = toy_train(
        folder,
        [german, french],
        directions=["en:de", "de:en", "en:fr"],
        max_steps=300,
        batch_tokens=300,
        learning_rate=0.01,
        dropout=0,
        eval_steps=300,
        **options,
    )
    assert list(summary["scores"]["sets"]) == ["corpus 1 en-de", "corpus 1 de-en", "corpus 2 en-fr"]
    translator, text = Translator.from_pretrained(folder), "One two one. Three one two."
    assert translator.directions == [("en", "de"), ("de", "en"), ("en", "fr")]
    assert translator.translate([text], target="de") == ["Eins zwei eins. Drei eins zwei."]
    piped = pipeline("text-translation", model=str(folder))
    assert piped(text, target="French")[0]["translation_text"] == "Un deux un. Trois un deux."
    model, tokenizer = load_checkpoint(folder)
    output = model.generate(**tokenizer(">>en<< Eins zwei eins.", return_tensors="pt"))
    assert tokenizer.decode(output[0], skip_special_tokens=True) == "One two one."
    assert evaluate(folder, french, target="fr")["bleu"] > 80
    for options, message in (
        ({}, "names no language"),
        ({"target": "es"}, "not translate into es"),
        ({"source": "de", "target": "fr"}, "from de into fr"),
    ):
        with pytest.raises(UserError, match=message):
            translator.translate([text], **options)
    with pytest.raises(UserError, match="choose one"):
        evaluate(folder, german)


def test_monolingual_text_is_back_translated_once_and_the_run_resumes_alike(tmp_path, batches, monkeypatch):
    texts = CORPUS[200:300]["target"]
    (tmp_path / "more.zh").write_text("\n".join(texts), encoding="utf-8")
    calls = []
    monkeypatch.setattr(
        late_data, "back_translate", lambda _, targets: calls.append(1) or [ids[::-1] for ids in targets]
    )
    options = {"monolingual": tmp_path / "more.zh", "both_ways_share": None}
    summary = toy_train(tmp_path / "whole", **options)
    early, late = (
        set(targets_of(tmp_path / "whole", steps)) & set(texts) - set(CORPUS[:80]["target"])
        for steps in (batches[:8], batches[9:])
    )
    assert not early and len(late) > summary["back_translated"] / 2 > 10
    before_call(monkeypatch.setattr, STEP, 14, lambda *_: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        toy_train(tmp_path / "broken", **options)
    toy_train(tmp_path / "broken", **options)
    assert same_weights(tmp_path / "whole", tmp_path / "broken") and len(calls) == 2


@pytest.fixture(scope="module")
def german(tmp_path_factory):
    """It has trained in both directions to the end."""
    folder, pairs = (
        tmp_path_factory.mktemp("german"),
        Dataset.from_dict({"source": counting("en", 216), "target": counting("de", 216)}),
    )
    toy_train(
        folder,
        pairs,
        target="de",
        max_steps=200,
        learning_rate=0.01,
        dropout=0,
        both_ways_share=0.99,
        eval_steps=200,
        name_share=0,
        term_share=0,
    )
    return folder, pairs


def test_a_model_that_trains_both_ways_back_translates(german):
    model, tokenizer = load_checkpoint(german[0])
    found = late_data.back_translate(model, tokenizer(["Eins zwei drei.", "Vier vier eins."])["input_ids"])
    assert tokenizer.batch_decode(found, skip_special_tokens=True) == ["One two three.", "Four four one."]


def test_fine_tuning_that_validates_worse_returns_the_starting_weights(german, tmp_path, capsys):
    folder, pairs = german
    wrong = Dataset.from_dict({"source": counting("en", 99), "target": ["Eins."] * 99})
    options = {"target": None, "anchor_weight": 0, "learning_rate": 0.02}
    summary = toy_train(tmp_path, wrong, from_checkpoint=folder, validation=pairs.skip(150), **options)
    assert summary["weights"] == STARTING_WEIGHTS and same_weights(folder, tmp_path)
    assert (
        summary["scores"] == summary["scores_before"] and "Before: validation BLEU" in capsys.readouterr().out
    )


def test_all_corrections_are_learned_from_and_the_anchor_keeps_the_rest(german, tmp_path, batches):
    folder, pairs = german
    sources = [f"Seven {text.lower()}" for text in counting("en", 30)]
    corrections = Dataset.from_dict(
        {"source": sources, "target": [f"Sieben {text.lower()}" for text in counting("de", 30)]}
    )

    def old_loss(output, **options):
        summary = toy_train(
            tmp_path / output,
            corrections,
            from_checkpoint=folder,
            target=None,
            max_steps=60,
            learning_rate=0.004,
            **options,
        )
        assert summary["scores"]["bleu"] > summary["scores_before"]["bleu"] and "scores_unseen" in summary
        return -torch.tensor(Translator.from_pretrained(tmp_path / output).score(*pairs[:].values())).mean()

    anchored = old_loss("anchored")
    assert (
        len(set(targets_of(folder, batches[:30]))) == 24 and len(set(targets_of(folder, batches[31:]))) == 30
    )
    assert anchored < old_loss("free", anchor_weight=0) / 2


def test_a_small_difference_in_bleu_does_not_outweigh_the_loss():
    def scores(bleu, loss):
        return {"bleu": bleu, "loss": loss, "segments": 400}

    assert is_better(scores(6.0, 3.9), than=scores(6.5, 4.2)) and is_better(
        scores(30.1, 2.1), than=scores(30, 2)
    )
    assert not is_better(scores(28, 1.9), than=scores(30, 2)) and not is_better(
        scores(29.9, 2.1), than=scores(30, 2)
    )


def test_evaluate_tells_a_better_model_from_chance(german, tmp_path, capsys):
    folder, pairs = german
    test = write_pairs(tmp_path / "test.tsv", zip(*pairs[:60].values(), strict=True), ("en", "de"))
    toy_train(tmp_path / "weak", pairs, target="de", max_steps=5)
    command = [
        "evaluate",
        str(tmp_path / "weak"),
        str(test),
        "--against",
        str(folder),
        "--output",
        str(tmp_path / "out"),
    ]
    assert main(command) == 0 and f"{folder} is better" in capsys.readouterr().out
    assert (tmp_path / "out").read_text().splitlines() == Translator.from_pretrained(
        tmp_path / "weak"
    ).translate(pairs[:60]["source"])
    assert main(command) == 1
    found, same = (evaluate(first, test, against=folder)["against"] for first in (tmp_path / "weak", folder))
    assert found["bleu"] == pytest.approx(evaluate(folder, test)["bleu"]) and found["chrf_p_value"] < 0.01
    assert len(found["better"]) == 5 and not found["worse"]
    assert same["bleu_p_value"] == 1 and not same["better"]
