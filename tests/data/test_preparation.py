import pytest
from datasets import Dataset, concatenate_datasets

from vanilla_transformer.data import preparation
from vanilla_transformer.data.demo_corpus import demo_corpus
from vanilla_transformer.data.preparation import (
    count_overlap,
    encode_corpus,
    fingerprint,
    hold_out,
    learn_tokenizer,
)
from vanilla_transformer.data.tokenizer import train_tokenizer
from vanilla_transformer.errors import UserError


def corpus_of(pairs):
    return Dataset.from_dict({"source": [pair[0] for pair in pairs], "target": [pair[1] for pair in pairs]})


def pairs_of(corpus):
    return list(zip(corpus["source"], corpus["target"], strict=True))


def test_fingerprint_follows_the_content_alone():
    pairs = [("a", "x"), ("bc", "y"), ("d", "z")]
    pieces = concatenate_datasets([corpus_of(pairs[:1]), corpus_of(pairs[1:])])
    reordered = corpus_of(pairs[::-1])
    assert fingerprint(corpus_of(pairs)) == fingerprint(pieces) == fingerprint(reordered.select([2, 1, 0]))
    changed = [
        reordered,
        corpus_of([("ab", "x"), ("c", "y"), ("d", "z")]),
        corpus_of([pair[::-1] for pair in pairs]),
    ]
    assert len({fingerprint(corpus) for corpus in [pieces, *changed]}) == 4


@pytest.mark.parametrize("seed", range(5))
def test_holding_out_loses_nothing_and_shares_no_sentence(seed):
    pairs = [(f"source {number % 80}", f"target {number}") for number in range(200)]
    pairs += [("SOURCE 3 ", "again"), ("", "no source"), ("no target", " "), ("one", "same"), ("two", "same")]
    train, validation = hold_out(corpus_of(pairs), 60, seed)
    assert sorted(pairs_of(train) + pairs_of(validation)) == sorted(pairs)
    assert 56 <= len(validation) <= 60
    for side in ("source", "target"):
        held = {text.strip().lower() for text in validation[side]}
        assert "" not in held and not held & {text.strip().lower() for text in train[side]}
    assert pairs_of(hold_out(corpus_of(pairs), 60, seed)[1]) == pairs_of(validation)
    assert pairs_of(hold_out(corpus_of(pairs), 60, seed + 1)[1]) != pairs_of(validation)


def test_holding_out_leaves_something_to_train_on():
    train, validation = hold_out(corpus_of([("a", "x"), ("b", "y")]), 100, seed=0)
    assert (len(train), len(validation)) == (1, 1)
    with pytest.raises(UserError, match="two different sources"):
        hold_out(corpus_of([("a", "x"), ("a", "y")]), 1, seed=0)


def test_overlap_counts_validation_sources_seen_in_training():
    train = corpus_of([("A dog.", "x"), ("A dog.", "y"), ("", "z")])
    assert count_overlap(train, corpus_of([("a dog. ", "w"), ("A cat.", "x"), ("", "z")])) == 1


def test_encoding_counts_what_it_leaves_out():
    good = [(" a b ", "c </s>"), ("a", "b " * 10)]
    bad = [("", "a"), ("a", " "), (None, "a"), ("a " * 50, "b " * 50), ("a", "b" * 10**4), ("a", "b " * 30)]
    corpus = corpus_of(bad + good)
    tokenizer = learn_tokenizer(corpus, 300)
    encoded, left_out = encode_corpus(corpus, tokenizer, max_tokens=40)
    assert left_out == {"empty side": 3, "too long": 2, "absurd length ratio": 1}
    assert len(encoded) == 2
    ids, labels = tokenizer("a b").input_ids, tokenizer("c </s>").input_ids
    assert encoded[0] == {
        "input_ids": ids,
        "labels": labels,
        "source_length": 3,
        "target_length": len(labels),
    }
    nothing, left_out = encode_corpus(corpus_of(bad[:2]), tokenizer, max_tokens=40)
    assert (len(nothing), left_out) == (0, {"empty side": 2})


def test_a_second_run_comes_from_the_cache_and_a_changed_one_does_not(monkeypatch, cache_folder):
    def prepare(corpus, vocab_size=500, max_tokens=14):
        encoded, left_out = encode_corpus(corpus, learn_tokenizer(corpus, vocab_size), max_tokens)
        return encoded[:], left_out

    first = prepare(demo_corpus(100, 0))
    assert first[1]["too long"] > 0
    assert first not in [
        prepare(demo_corpus(100, 1)),
        prepare(demo_corpus(100, 0), 450),
        prepare(demo_corpus(100, 0), 500, 99),
    ]
    for file in cache_folder.glob("ids-findings-*"):  # as if killed between two writes
        file.unlink()
    assert prepare(demo_corpus(100, 0)) == first
    monkeypatch.delattr(preparation, "train_on_pairs")
    monkeypatch.delattr(preparation, "_encode_batch")
    assert prepare(demo_corpus(100, 0)) == first


def test_a_large_corpus_is_sampled_evenly_for_the_vocabulary(monkeypatch):
    monkeypatch.setattr(preparation, "TOKENIZER_SAMPLE_BYTES", 1000)
    seen, train = [], preparation.train_on_pairs
    monkeypatch.setattr(
        preparation, "train_on_pairs", lambda pairs, size: seen.extend(pairs) or train(pairs, size)
    )
    learn_tokenizer(corpus_of([(f"{number:05}", "fixed") for number in range(3000)]), 300)
    assert [int(source) for source, _ in seen] == list(range(0, 3000, 30))


@pytest.mark.parametrize(
    "pair",
    [
        ("The password is {secret} for door {n}.", "Das Passwort für Tür {n} ist „{secret}“."),
        ("The password is {secret} for door {n}.", "{n}号门的密码是{secret}啊。"),
        ("Say {secret}, {secret} and {secret} at door {n}.", "Sprich an Tür {n}."),
    ],
)
def test_a_string_from_few_sentences_is_not_a_token(pair):
    def tokens(secret, distinct, repeats):
        secrets = [tuple(side.format(secret=secret, n=n) for side in pair) for n in range(distinct)] * repeats
        return learn_tokenizer(corpus_of(pairs_of(demo_corpus(1500, 0)) + secrets), 2000).get_vocab()

    assert not [
        token
        for token in tokens("qzxvjkwq", 10, 20)
        if token.strip() in "qzxvjkwq" and len(token.strip()) > 1
    ]
    assert "qzxvjkwq" in map(str.strip, tokens("qzxvjkwq", 40, 1))


def test_leaving_out_rare_strings_costs_ordinary_text_few_tokens():
    corpus, held_out = demo_corpus(1500, 0), [text for pair in pairs_of(demo_corpus(100, 1)) for text in pair]
    unguarded = train_tokenizer([text for pair in pairs_of(corpus) for text in pair], 600)
    lengths = [
        sum(map(len, tokenizer(held_out).input_ids))
        for tokenizer in (learn_tokenizer(corpus, 600), unguarded)
    ]
    assert lengths[0] < 1.05 * lengths[1]
