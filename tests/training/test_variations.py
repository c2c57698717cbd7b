import itertools
import random
import re
from types import SimpleNamespace

import pytest

from vanilla_transformer.data.tokenizer import train_tokenizer
from vanilla_transformer.training.loop.variations import Variations
from vanilla_transformer.training.plan.recipes import VARIATIONS
from vanilla_transformer.translation.codec import make_codec

NOUNS, VERBS = (
    {"dog": "Hund", "man": "Mann", "bird": "Vogel"},
    {"runs": "rennt", "sits": "sitzt", "sings": "singt"},
)
PAIRS = [(f"A {n} {v}.", f"Ein {NOUNS[n]} {VERBS[v]}.") for n, v in itertools.product(NOUNS, VERBS)]
CODEC = make_codec(train_tokenizer(list(itertools.chain(*PAIRS)) * 2, 400))


def varied(count=1, max_tokens=99, **shares):
    pairs = [tuple(CODEC.encode(list(pair))) for pair in PAIRS]
    vary = Variations(SimpleNamespace(**dict.fromkeys(VARIATIONS, 0) | shares), CODEC, pairs, max_tokens)
    return ["|".join(CODEC.decode(list(vary(*pairs[0], random.Random(seed))))) for seed in range(count)]


@pytest.mark.parametrize(
    ("share", "pattern"),
    [
        ("upper_case_share", r"A DOG RUNS\.\|EIN HUND RENNT\."),
        ("title_case_share", r"A Dog Runs\.\|Ein Hund rennt\."),
        ("no_stop_share", r"A dog runs\|Ein Hund rennt"),
        ("term_share", r"A (Hund runs|dog rennt)\.\|Ein Hund rennt\."),
        ("noise_share", r"A dog (\S+) runs\.\|Ein Hund \1 rennt\.|A dog runs (\S+)\.\|Ein Hund rennt \2\."),
        ("name_share", r"(?:A )?([A-Z].*) runs\.\|(?:Ein )?\1 rennt\.|A dog ([A-Z].*)\.\|Ein Hund \2\."),
    ],
)
def test_each_change_keeps_the_pair_a_translation_and_has_its_share(share, pattern):
    results = varied(400, **{share: 0.25})
    changed = [pair for pair in results if pair != "|".join(PAIRS[0])]
    assert all(re.fullmatch(pattern, pair) for pair in changed)
    assert len(changed) == pytest.approx(100, abs=25)
    assert results == varied(400, **{share: 0.25})


def test_a_pair_that_would_grow_too_long_stays():
    assert varied(max_tokens=6, upper_case_share=1) == ["|".join(PAIRS[0])]
