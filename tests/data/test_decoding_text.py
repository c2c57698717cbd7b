import codecs
import io

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from vanilla_transformer import UserError
from vanilla_transformer.text.lines import BLOCK_BYTES, MAX_LINE_CHARACTERS, arriving_lines

LINES = ["Der Bär läuft über die Straße.", "", "  Größere Häuser für müde Gäste – schön!"]


class Trickle(io.RawIOBase):
    """A pipe that hands over one piece a read."""

    def __init__(self, pieces):
        self.pieces = list(pieces)

    def readable(self):
        return True

    def readinto(self, buffer):
        piece = self.pieces.pop(0) if self.pieces else b""
        buffer[: len(piece)] = piece
        return len(piece)


def read(stream, encoding=None):
    return [line for lines, _ in arriving_lines(stream, encoding) for line in lines]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
@pytest.mark.parametrize(("ending", "last"), [("\n", "\n"), ("\r\n", "\r\n"), ("\n", "")])
def test_a_file_as_people_save_it_gives_the_same_lines(encoding, ending, last):
    assert read(io.BytesIO((ending.join(LINES) + last).encode(encoding))) == LINES


@pytest.mark.parametrize("line", ["It’s a dog.", "A man’s dog is 20 °C warm.", "A piñata.", "£5 for a dog"])
def test_a_little_windows_text_is_not_taken_for_a_rare_code_page(line):
    lines = ["plain"] * 100 + [line]
    assert read(io.BytesIO("\n".join(lines).encode("cp1252"))) == lines


@pytest.mark.parametrize("line", ["20 °C", "5 €", "It is 20 °C.", "Price: 5 €", "© 2020"])
def test_a_lone_sign_is_read_as_windows_text(line):
    assert read(io.BytesIO(f"{line}\n".encode("cp1252"))) == [line]


@pytest.mark.parametrize(
    ("line", "encoding"), [("3 × 4", "cp1252"), ("Café 5 €", "cp1252"), ("Děkuji", "cp1250")]
)
def test_too_little_evidence_for_another_code_page_is_refused(line, encoding):
    data = f"{line}\n".encode(encoding)
    with pytest.raises(UserError, match="Too little of the input is beyond ASCII.*give --encoding"):
        read(io.BytesIO(data))
    assert read(io.BytesIO(data), encoding) == [line]


def test_the_encoding_is_decided_where_ascii_ends():
    lines = ["plain"] * (BLOCK_BYTES // 3) + LINES
    assert read(io.BytesIO("\n".join(lines).encode("cp1252"))) == lines


@pytest.mark.parametrize("line", [LINES[0], "你好，车站在哪里？"])
@pytest.mark.parametrize("start", [b"", codecs.BOM_UTF8])
def test_one_damaged_byte_does_not_turn_utf_8_into_a_code_page(line, start):
    data = start + f"{line}\n".encode() + b"caf\xe9\n" + f"{line}\n".encode() * 3
    with pytest.raises(UserError, match="Line 2 of the input is not valid utf-8"):
        read(io.BytesIO(data))


@pytest.mark.parametrize("is_pipe", [False, True])
def test_a_stray_byte_long_before_any_other_utf_8_is_refused_by_line(is_pipe):
    data = b"plain\ncaf\xe9\n" + b"plain\n" * BLOCK_BYTES + f"{LINES[0]}\n".encode() * 3
    pieces = [data[start : start + 4096] for start in range(0, len(data), 4096)]
    with pytest.raises(UserError, match="Line 2 of the input is not valid utf-8"):
        read(io.BufferedReader(Trickle(pieces)) if is_pipe else io.BytesIO(data))


POLISH = [
    "Mężczyzna siedzi na ławce i śpiewa piosenkę.",
    "Psy biegną wzdłuż plaży, a dzieci śmieją się głośno.",
]
CZECH = [
    "Muž sedí na lavičce a čte si žlutou knížku.",
    "Naše děti běží přes náměstí, protože už začala škola.",
]
RUSSIAN = ["Мужчина сидит на скамейке и читает газету.", "Собака бежит по пляжу, а дети громко смеются."]


@pytest.mark.parametrize(
    ("lines", "encoding"),
    [
        *((lines, encoding) for lines in (POLISH, CZECH) for encoding in ("iso8859-2", "cp1250")),
        *((RUSSIAN, encoding) for encoding in ("iso8859-5", "cp1251", "koi8-r", "cp866")),
        (["犬が浜辺を走っている。"], "iso2022_jp"),
        (["A café."], "cp1252"),
    ],
)
def test_code_pages_are_read_right_also_where_the_evidence_is_late(lines, encoding):
    for text in (lines, [lines[0].split()[0], *["plain"] * BLOCK_BYTES, *lines]):
        assert read(io.BytesIO("\n".join(text).encode(encoding))) == text


def test_a_doubt_between_code_pages_is_named():
    with pytest.raises(UserError, match="Cannot tell whether the input is in .+ or .+: give --encoding"):
        read(io.BytesIO("Câinele și pisica stau în fața casei.".encode("iso8859-16")))


def test_a_line_without_end_is_refused_soon_after_the_limit():
    pipe = Trickle([b"one\n", *[b"a" * 8000] * 5000])
    with pytest.raises(UserError, match=f"Line 2 of the input is over the limit of {MAX_LINE_CHARACTERS:,}"):
        read(io.BufferedReader(pipe))
    assert len(pipe.pieces) > 3000


@pytest.mark.parametrize("times", [1, 5000])
def test_a_file_from_an_old_mac_has_its_lines(times):
    assert read(io.BytesIO("".join(line + "\r" for line in LINES * times).encode())) == LINES * times


def test_only_a_line_feed_ends_a_line():
    line = "a\x85b\u2028c\x0cd\re"
    assert read(io.BytesIO(f"{line}\n\n".encode())) == [line, ""]
    assert read(io.BytesIO(b"")) == []


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.text("ab é我😀", max_size=6), min_size=1, max_size=4), st.integers(1, 7))
def test_a_pipe_may_cut_anywhere(lines, size):
    data = "".join(line + "\n" for line in lines).encode()
    pieces = [data[start : start + size] for start in range(0, len(data), size)]
    assert read(io.BufferedReader(Trickle(pieces))) == lines


def test_a_line_is_handed_on_before_the_next_is_read():
    pipe = Trickle([b"one\n", "zwölf\n".encode(), b"three\n"])
    blocks = arriving_lines(io.BufferedReader(pipe), None)
    assert (next(blocks)[0], len(pipe.pieces)) == (["one"], 2)
    assert (next(blocks)[0], len(pipe.pieces)) == (["zwölf"], 1)


@pytest.mark.parametrize(
    ("data", "encoding", "message"),
    [
        (b"a\nb\nc\xff\n", "utf-8", "Line 3 of the input is not valid utf-8"),
        (b"a\n\xe6\x88", "utf-8", "Line 2 of the input is not valid utf-8"),
        (b"a", "klingon", "no encoding 'klingon'"),
        (b"a", "zip", "no encoding 'zip'"),
        (bytes(range(256)) * 4, None, "does not look like text"),
    ],
)
def test_undecodable_input_is_refused(data, encoding, message):
    with pytest.raises(UserError, match=message):
        read(io.BytesIO(data), encoding)
