"""Fine-tuning a model that was imported from OPUS-MT."""

import os
import random

import pytest
from datasets import Dataset
from marian_checkpoints import WORDS, save_marian
from training_runs import before_call, history, toy_train, weights

from vanilla_transformer import UserError
from vanilla_transformer.checkpoints.loading import load_checkpoint
from vanilla_transformer.convert.run import convert

STEP = "vanilla_transformer.training.loop.trainer.TranslationTrainer.training_step"


@pytest.fixture(scope="module", params=["one vocabulary", "two vocabularies"])
def base(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("imported")
    convert(save_marian(folder / "marian", separate=request.param == "two vocabularies"), folder / "base")
    return folder / "base"


def pairs(count):
    chooser = random.Random(count)
    return [[" ".join(chooser.choices(WORDS[side].split(), k=4)) for side in WORDS] for _ in range(count)]


def fine_tune(base, output, rows, **options):
    def dataset(rows):
        return Dataset.from_list([{"source": source, "target": target} for source, target in rows])

    options = {"from_checkpoint": base, "source": "en", "target": "de", "max_steps": 2} | options
    return toy_train(output, dataset(rows), validation=dataset(pairs(4)), **options)


def test_it_keeps_its_tokenizer_and_settings(base, tmp_path):
    options = {"max_steps": 10, "eval_steps": 5, "eval_on_start": True, "learning_rate": 0.01}
    fine_tune(base, tmp_path, pairs(60), language_tag=">>deu<<", **options)

    losses = [entry["eval_loss"] for entry in history(tmp_path, "eval_loss")]
    assert losses[-1] < losses[0]
    (before, _), (tuned, tokenizer) = load_checkpoint(base), load_checkpoint(tmp_path)
    assert type(tokenizer).__name__ == "MarianTokenizer"
    assert tuned.generation_config == before.generation_config
    assert weights(tmp_path).keys() == weights(base).keys()
    assert '">>deu<< Hello."' in (tmp_path / "README.md").read_text()
    for file in tmp_path.iterdir():
        assert os.fsencode(tmp_path.parent) not in file.read_bytes(), file.name


def test_the_tag_goes_before_each_source_that_has_none(base, tmp_path, monkeypatch):
    rows, runs = pairs(20), []
    rows[0][0] = f">>nld<< {rows[0][0]}"
    before_call(monkeypatch.setattr, STEP, 1, lambda trainer, *_: runs.append(trainer.run))
    fine_tune(base, tmp_path, rows, language_tag="deu")
    (run,) = runs
    first_ids = run.pairs.__getitems__(list(range(20)))["input_ids"][:, 0].tolist()
    assert first_ids == [run.tokenizer.get_vocab()[tag] for tag in [">>nld<<"] + [">>deu<<"] * 19]
    assert all(pair["source"].startswith(">>deu<< ") for pair in run.validation.pairs)


@pytest.mark.parametrize(
    ("rows", "tag", "words"),
    [
        (pairs(20), None, "20 sources do not say which: add --language-tag with one of >>deu<< >>nld<<"),
        (pairs(20), "fra", "does not know the tag >>fra<<"),
        ([*pairs(20), (">>fra<< the dog", "der Hund")], "deu", "corpus has the tag >>fra<<"),
        ([(source, "собака видит кошку") for source, _ in pairs(20)], "deu", "cannot spell most.* target"),
    ],
)
def test_a_corpus_that_does_not_suit_the_model_is_refused(base, tmp_path, rows, tag, words):
    with pytest.raises(UserError, match=words):
        fine_tune(base, tmp_path, rows, language_tag=tag, target="mul")
    assert not list(tmp_path.iterdir())


def test_pairs_with_unknown_text_are_left_out_and_counted_by_side(base, tmp_path):
    unknown = [("the ☃ sees", "der Hund sieht"), ("the dog", "der ☃"), ("a cat", "die ☃")]
    summary = fine_tune(base, tmp_path, [*unknown, *pairs(20)], language_tag="deu")
    assert summary["training_pairs"] == 20
    assert summary["left_out"] == {
        "source outside the model's vocabulary": 1,
        "target outside the model's vocabulary": 2,
    }
