import pytest
from datasets import Dataset
from toy_models import toy_model

from vanilla_transformer.data.tokenizer import train_tokenizer
from vanilla_transformer.model.search import Hypothesis
from vanilla_transformer.training.loop.validation import Validation
from vanilla_transformer.training.results.length_penalty import choose_length_penalty
from vanilla_transformer.translation.engine import Engine


@pytest.mark.parametrize(
    ("reference", "penalty"), [("the dog", 0.6), ("Xqz Vwk", 0.6), ("the dog runs far", 1.5)]
)
def test_the_least_penalty_that_gives_as_many_words_is_chosen(reference, penalty, monkeypatch):
    """Rare words take more tokens, and are no reason for longer translations."""
    tokenizer = train_tokenizer(["the dog runs far"] * 50, 400)
    short, long = tokenizer(["the dog", "the dog runs far"])["input_ids"]
    found = [Hypothesis(short, -1.0), Hypothesis(long, -1.05)]
    monkeypatch.setattr(Engine, "search", lambda _, sources, *more, **options: [found] * len(sources))
    pairs = Dataset.from_dict({"source": ["the"] * 100, "target": [reference] * 100})
    assert choose_length_penalty(toy_model(), Validation({"set": pairs}, tokenizer, 50)) == penalty
