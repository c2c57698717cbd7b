import random
from collections import Counter

import pytest
from datasets import Dataset

from vanilla_transformer import UserError
from vanilla_transformer.data.cleaning import KEPT, REASONS, find_faults, refuse_shifted_lines

WORDS = {
    "en": "the old man walks with his little dog through green fields while children are playing",
    "de": "der alte Mann geht mit seinem kleinen Hund durch grüne Felder während Kinder dort spielen",
    "fr": "le vieil homme marche avec son petit chien dans les champs pendant que nous jouons",
    "xq": "zu brakto olmix tavrek qo ilzu pimbi kuxa vro zelki poxum dlaq tixi yumo grax",
}


def sentences(language, count=600, seed=0):
    """The same seed gives translations of each other."""
    chance, words = random.Random(seed), WORDS[language].split()
    return [" ".join(chance.choices(words, k=chance.randint(7, 30))).capitalize() + "." for _ in range(count)]


def faults(pairs, languages=("en", "de"), keep=()):
    corpus = Dataset.from_dict(dict(zip(("source", "target"), zip(*pairs, strict=True), strict=True)))
    refuse_shifted_lines(corpus, "it")
    return [
        "kept" if fault == KEPT else list(REASONS)[fault]
        for fault in find_faults(corpus, "it", languages, keep)
    ]


@pytest.mark.parametrize("language", ["en", "xq"], ids=["known to the identifier", "unknown"])
def test_as_many_bad_pairs_as_good_ones_are_found_and_each_rule_can_be_turned_off(language):
    good = list(zip(sentences(language), sentences("de"), strict=True))
    other = list(zip(*(sentences(name, 150, seed=1) for name in (language, "de", "fr")), strict=True))
    bad = {
        "copies": [(source, source) for source, _, _ in other],
        "turned": [(target, source) for source, target, _ in other],
        "language": [(source, third) for source, _, third in other],
        "repeats": good[:150],
    }
    pairs = good + [pair for kind in bad.values() for pair in kind]
    expected = ["kept"] * 600 + [rule for rule in bad for _ in range(150)]
    mistakes = Counter(
        pair for pair in zip(expected, faults(pairs, (language, "de")), strict=True) if len({*pair}) > 1
    )
    assert mistakes.keys() <= {("language", "kept")} and mistakes.total() < 8  # the identifier can miss
    for rule in bad:
        assert Counter(faults(pairs, (language, "de"), [rule]))["kept"] >= 750
    assert set(faults(pairs, (language, "de"), list(bad))) == {"kept"}


def test_rightful_copies_stay():
    names = [
        "OK",
        "New York Times",
        "PostScript Level 2",
        "%s",
        "東京都",
        '<a href="a b c d">LibreOffice</a>',
    ]
    pairs = [*zip(sentences("en"), sentences("de"), strict=True), *zip(names, names, strict=True)]
    assert set(faults(pairs)) == {"kept"}
    copies = list(zip(sentences("en"), sentences("en"), strict=True))
    assert (
        set(faults(copies, (None, None)))
        == set(faults(copies[:99] + pairs[-99:], ("en", "en-GB")))
        == {"kept"}
    )


def test_a_tiny_corpus_is_cleaned_too():
    pairs = [
        ("A dog runs on the beach.", "Ein Hund rennt am Strand."),
        ("A man sits on a bench.", "Ein Mann sitzt auf einer Bank."),
    ]
    pairs += [("Two children play in the park.", "Zwei Kinder spielen im Park.")] * 2
    assert faults([*pairs, pairs[0][:1] * 2, pairs[1][::-1]]) == ["kept"] * 3 + [
        "repeats",
        "copies",
        "turned",
    ]
    with pytest.raises(UserError, match="are swapped"):
        faults([pair[::-1] for pair in pairs])
    assert faults([pair[::-1] for pair in pairs[:3]], keep=["turned"]) == ["kept"] * 3


@pytest.mark.parametrize(("shift", "words"), [(1, "1 line above"), (-3, "3 lines below")])
def test_shifted_lines_are_named(shift, words):
    targets = sentences("de", 610)
    with pytest.raises(UserError, match=rf"pair 2[45]\d of it on, .* {words}"):
        faults(list(zip(sentences("en"), targets[:250] + targets[250 + shift :], strict=False)))
