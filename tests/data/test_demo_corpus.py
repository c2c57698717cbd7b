import pytest

from vanilla_transformer.data.demo_corpus import MAX_SIZE, demo_corpus
from vanilla_transformer.errors import UserError


def test_every_source_has_one_translation_with_chinese_word_order():
    pairs = demo_corpus(MAX_SIZE, seed=0)[:]
    translations = dict(zip(pairs["source"], pairs["target"], strict=True))
    assert len(translations) == MAX_SIZE
    assert translations["Anna will sing in the park on Monday."] == "安娜星期一要在公园唱歌。"
    assert translations["Tom bought two tickets in Paris."] == "汤姆在巴黎买了两张票。"


def test_the_seed_decides_the_sentences():
    assert demo_corpus(20, seed=1)[:] == demo_corpus(20, seed=1)[:] != demo_corpus(20, seed=2)[:]


def test_more_than_the_grammar_has_is_refused():
    with pytest.raises(UserError, match=str(MAX_SIZE)):
        demo_corpus(10**6, seed=0)
