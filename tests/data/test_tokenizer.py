import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from vanilla_transformer.data.tokenizer import MIN_VOCAB_SIZE, readable_tokens, train_tokenizer
from vanilla_transformer.errors import UserError

# The special spellings are frequent here, so that they would be learned if they could be.
TEXTS = ["dogs and dogs run </s> <pad> <s> <0xE4> ▁", "我们喜欢狗。", "Die Hunde laufen über 12 Wiesen."] * 20
FRAGMENTS = [
    " ",
    "  ",
    "▁",
    "</s>",
    "<pad>",
    "<s>",
    "<0xE4>",
    "我们",
    "龘",
    "dogs",
    "\n",
    "\t",
    "\0",
    " .",
    "e\u0301",
]


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    train_tokenizer(TEXTS, 400).save_pretrained(folder)
    return AutoTokenizer.from_pretrained(folder)


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(text=st.text() | st.lists(st.sampled_from(FRAGMENTS), max_size=12).map("".join))
@example(text=" 我们")
@example(text="it 's , isn 't it ?")
def test_any_text_round_trips_after_a_reload(tokenizer, text):
    *ids, last = tokenizer(text).input_ids
    assert last == tokenizer.eos_token_id
    assert not set(ids) & set(tokenizer.all_special_ids)
    assert tokenizer.decode([0, *ids, last, 1], skip_special_tokens=True) == text


def test_gives_the_model_what_it_expects(tokenizer):
    assert (tokenizer.bos_token_id, tokenizer.pad_token_id, tokenizer.eos_token_id) == (0, 1, 2)
    batch = tokenizer(["dogs", "dogs run"], text_target=["Hunde", "Die Hunde"], padding=True)
    assert set(batch) == {"input_ids", "attention_mask", "labels"}
    assert batch["input_ids"][0][1:] == batch["labels"][0][1:] == [2, 1]


def test_a_first_word_has_its_usual_token_and_chinese_gets_no_space(tokenizer):
    assert tokenizer.tokenize("dogs and dogs") == [" dogs", " and", " dogs"]
    assert tokenizer.tokenize("我们喜欢狗。") == ["我们喜欢狗", "。"]


def test_labels_show_rare_characters(tokenizer):
    ids = tokenizer("dogs龘。").input_ids
    assert readable_tokens(tokenizer, ids) == [" dogs", "龘 1/3", "龘 2/3", "龘 3/3", "。", "</s>"]
    assert readable_tokens(tokenizer, ids[:2]) == [" dogs", "<0xE9>"]


def test_added_tokens_keep_the_spaces_around_them():
    tokenizer = train_tokenizer(TEXTS, 400)
    tokenizer.add_tokens(["quokka"])
    ids = tokenizer("quokka and quokka run").input_ids
    assert ids.count(len(tokenizer) - 1) == 2
    assert tokenizer.decode(ids, skip_special_tokens=True) == "quokka and quokka run"


def test_more_characters_than_room_gives_the_same_bounded_vocabulary_each_time():
    texts = [chr(code) + chr(code + 1) for code in range(0x4E00, 0x5000)] * 2
    first, second = (train_tokenizer(texts, 300) for _ in range(2))
    assert len(first) <= 300
    assert first.backend_tokenizer.to_str() == second.backend_tokenizer.to_str()


def test_too_small_a_vocabulary_is_refused():
    with pytest.raises(UserError, match=str(MIN_VOCAB_SIZE)):
        train_tokenizer(TEXTS, 100)
