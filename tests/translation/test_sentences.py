import pytest
import sentencex
from hypothesis import given, settings
from hypothesis import strategies as st

from vanilla_transformer.text import sentences
from vanilla_transformer.text.sentences import split_text


@pytest.mark.parametrize(
    ("text", "language", "expected"),
    [
        ("A dog runs.", None, ["A dog runs."]),
        ("Dr. Li paid 3.50 today. Why? Go!", "en", ["Dr. Li paid 3.50 today.", "Why?", "Go!"]),
        ("Am 3. Oktober kam er. Sie ging.", "de-AT", ["Am 3. Oktober kam er.", "Sie ging."]),
        ("你好。走吧！好吗？好", "zh", ["你好。", "走吧！", "好吗？", "好"]),
        (
            "Es war Sonntag, 3. November. Gleis 3. Los!",
            "de",
            ["Es war Sonntag, 3. November.", "Gleis 3.", "Los!"],
        ),
        ("你好。走吧！", None, ["你好。", "走吧！"]),
        ("他说：“走吧。好吗？”我们走了。", "zh", ["他说：“走吧。", "好吗？”", "我们走了。"]),
        ('"It rains. We stay." She left.', "en", ['"It rains.', 'We stay."', "She left."]),
        ('"Go!" he said.', "en", ['"Go!" he said.']),
        ("Use System.IO or www.Example.com now.", "en", ["Use System.IO or www.Example.com now."]),
        ("1. Buy milk.", "en", ["Buy milk."]),
        ("42", "en", ["42"]),
        ("one\u2028two\x85three\x0cfour", "en", ["one\u2028two\x85three\x0cfour"]),
    ],
)
def test_finds_the_sentences(text, language, expected):
    assert split_text(text, language).sentences == expected


def test_layout_and_lines_of_punctuation_are_kept():
    split = split_text("  One.  Two.\r\n\n\t* * *\n……\n\u3000Three \n")
    assert split.sentences == ["One.", "Two.", "Three"]
    assert split.line_numbers == [1, 1, 5]
    assert split.join(["Eins.", "Zwei.", "Drei"]) == "  Eins.  Zwei.\r\n\n\t* * *\n……\n\u3000Drei \n"


@pytest.mark.parametrize("text", ["", " ", "\n\n", "?!", "--- 🙂"])
def test_text_without_words_passes_through(text):
    assert split_text(text).join([]) == text


@pytest.mark.parametrize(
    ("text", "translations", "expected"),
    [
        ("Hello. Go!", ["你好。", "走！"], "你好。走！"),
        ('Say "hi." Go!', ["说“你好。”", "走！"], "说“你好。”走！"),
        ("Ask Tom. Go!", ["问Tom。", "走！"], "问Tom。走！"),
        ("Hello.\tGo!", ["你好。", "走！"], "你好。\t走！"),
        ("你好。走！", ["Hello.", "Go!"], "Hello. Go!"),
        ("你好。走！", ["안녕.", "가!"], "안녕. 가!"),
        ("Hello.", ["Guten\nTag."], "Guten Tag."),
    ],
)
def test_spacing_follows_the_translation(text, translations, expected):
    assert split_text(text).join(translations) == expected


@pytest.mark.parametrize("sentence", ["你好。", "Dr. Li runs home. "])
def test_a_long_line_reaches_the_splitter_in_bounded_windows(sentence, monkeypatch):
    sizes, segment = [], sentencex.segment
    monkeypatch.setattr(
        sentencex, "segment", lambda code, text: sizes.append(len(text)) or segment(code, text)
    )
    assert split_text(sentence * 3000).sentences == [sentence.strip()] * 3000
    assert max(sizes) <= sentences.WINDOW + 2 * sentences.MARGIN
    assert sum(sizes) < 2 * 3000 * len(sentence)


FRAGMENTS = [*"aB1 .!?\"'()“”。！你\n\r\t\u2028\x85…", "Dr. ", "Go. "]


@settings(derandomize=True, database=None, deadline=None, max_examples=200)
@given(st.text() | st.lists(st.sampled_from(FRAGMENTS), max_size=40).map("".join))
def test_no_character_is_lost_and_every_letter_is_translated(text):
    split = split_text(text)
    pieces = zip(split.kept, [*split.sentences, ""], strict=True)
    assert "".join(kept + sentence for kept, sentence in pieces) == text
    assert not any(character.isalpha() for character in "".join(split.kept))
    assert all(sentence and sentence == sentence.strip() for sentence in split.sentences)
    assert split.join(["x"] * len(split.sentences)).count("\n") == text.count("\n")
