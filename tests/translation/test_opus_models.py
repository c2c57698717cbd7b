"""Translator on converted Marian checkpoints, against transformers' own Marian."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from marian_checkpoints import SOURCES, TARGETS, save_marian
from short_translations import generated
from transformers import AutoTokenizer, MarianMTModel

from vanilla_transformer import Translator, UserError
from vanilla_transformer.convert.run import convert
from vanilla_transformer.translation import doubts


@pytest.fixture(scope="module", params=[False, True], ids=["shared", "separate"])
def opus(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("opus")
    marian = save_marian(folder / "marian", separate=request.param)
    convert(marian, folder / "ours")
    translator = Translator.from_pretrained(folder / "ours", device="cpu")
    return translator, MarianMTModel.from_pretrained(marian), AutoTokenizer.from_pretrained(marian)


def test_translations_and_scores_are_marians(opus):
    translator, marian, tokenizer = opus
    assert translator.translate(SOURCES, raw=True) == [generated(marian, tokenizer, text) for text in SOURCES]
    for source, target, values in zip(
        SOURCES, TARGETS, translator.token_log_probs(SOURCES, TARGETS), strict=True
    ):
        with torch.no_grad():
            loss = marian(**tokenizer(source, text_target=target, return_tensors="pt")).loss
        assert -sum(values) / len(values) == pytest.approx(loss.item(), abs=1e-3)


def test_a_language_tag_reaches_every_sentence_until_the_next_tag(opus, monkeypatch):
    translator, _, tokenizer = opus
    search, seen = translator.engine.search, []
    monkeypatch.setattr(
        translator.engine, "search", lambda sources, *rest: seen.extend(sources) or search(sources, *rest)
    )
    (result,) = translator.translate(
        [">>deu<< The dog sees. A cat follows.\n  Not red.\n>>nld<< ...\nOld house."]
    )
    sentences = [">>deu<< The dog sees.", ">>deu<< A cat follows.", ">>deu<< Not red.", ">>nld<< Old house."]
    assert seen[:4] == tokenizer(sentences)["input_ids"]
    assert result.split("\n")[1].startswith("  ") and result.split("\n")[2] == "..."


def test_an_unknown_language_tag_is_refused(opus):
    with pytest.raises(UserError, match="Line 2 asks for >>fra<<.* >>deu<< >>nld<<"):
        opus[0].translate([">>deu<< the dog", ">>fra<< the dog"])


def test_text_without_a_tag_is_refused_unless_one_is_given(opus):
    translator = opus[0]
    with pytest.raises(UserError, match="Line 1 names no language.* >>deu<< >>nld<<.*--target"):
        translator.translate(["the dog"])
    texts, tagged = ["the dog. a cat.", ">>deu<< the dog"], [">>nld<< the dog. a cat.", ">>deu<< the dog"]
    for tag in ("nld", ">>nld<<"):
        assert translator.translate(texts, language_tag=tag) == translator.translate(tagged)
        assert translator.score(texts, texts, language_tag=tag) == translator.score(tagged, texts)
    with pytest.raises(UserError, match="does not know the language tag >>fra<<"):
        translator.translate(texts, language_tag="fra")


def test_what_the_vocabulary_lacks_is_reported_on_either_side(opus, caplog):
    translator = copy.deepcopy(opus[0])
    bias, unknown = translator.model.lm_head.bias, translator.tokenizer.unk_token_id
    with torch.no_grad():
        bias[unknown] = -100
        translator.translate(["the dog", "not red Ж"], language_tag="deu", max_new_tokens=3)
        assert caplog.messages[-1] == doubts.MESSAGES[doubts.UNKNOWN_IN_SOURCE].format("line 2")
        bias[unknown] = 100
        translator.translate(["the dog"], language_tag="deu", max_new_tokens=3)
        assert caplog.messages[-1] == doubts.MESSAGES[doubts.UNKNOWN_IN_TRANSLATION].format("line 1")


def test_special_tokens_are_text(opus):
    translator, _, tokenizer = opus
    ((best,),) = translator.n_best(["the </s> dog <pad> sees"], 1, language_tag="deu", raw=True)
    assert best.source_tokens[-1] == tokenizer.eos_token_id
    assert not {tokenizer.eos_token_id, tokenizer.pad_token_id} & set(best.source_tokens[:-1])


def test_threads_do_not_mix_up_the_two_vocabularies(opus):
    def work(_):
        return opus[0].token_log_probs(SOURCES * 4, TARGETS * 4)

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(8))) == [work(0)] * 8
