import io
import os
import stat

import pytest

from vanilla_transformer import UserError
from vanilla_transformer.text.lines import arriving_lines
from vanilla_transformer.translation.streams import checked_lines, open_output

SOURCE = io.BytesIO()


def test_a_second_writer_is_refused_and_disturbs_nothing(tmp_path):
    (tmp_path / "link").symlink_to("out")
    with open_output(tmp_path / "out", SOURCE, overwrite=False) as first:
        print("first", file=first, flush=True)
        for name in ("out", "link"):
            with pytest.raises(UserError, match="Another run"), open_output(tmp_path / name, SOURCE, True):
                pass
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {
        "out": "first\n",
        "link": "first\n",
    }


def test_a_private_file_stays_private_and_so_does_its_draft(tmp_path):
    output, draft = tmp_path / "out", tmp_path / "out.partial"
    output.touch(0o600)
    draft.write_text("of a run that was killed")
    with open_output(output, SOURCE, overwrite=True) as sink:
        sink.write("new")
        assert stat.S_IMODE(draft.stat().st_mode) == 0o600
    assert (output.read_text(), stat.S_IMODE(output.stat().st_mode)) == ("new", 0o600)


@pytest.mark.parametrize(("text", "left"), [("", []), ("done so far", ["out.partial"])])
def test_a_failure_keeps_the_draft_if_it_holds_work(tmp_path, text, left):
    with pytest.raises(KeyboardInterrupt), open_output(tmp_path / "out", SOURCE, overwrite=False) as sink:
        sink.write(text)
        raise KeyboardInterrupt
    assert [file.name for file in tmp_path.iterdir()] == left


def test_a_bad_line_late_in_a_file_is_found_before_the_first_is_given(tmp_path):
    good = "Die Größe ist schön.\n".encode() * 20_000
    (tmp_path / "in").write_bytes(good + b"\xff\n")
    with (tmp_path / "in").open("rb") as file, pytest.raises(UserError, match="20,?001"):
        next(checked_lines(file, "utf-8"))
    stream = io.BytesIO(b"read already\n" + good)
    stream.readline()
    assert list(checked_lines(stream, None)) == list(arriving_lines(io.BytesIO(good), None))


def test_a_pipe_is_answered_as_it_arrives():
    reading, writing = os.pipe()
    with open(reading, "rb") as pipe, open(writing, "wb", buffering=0) as feed:  # noqa: PTH123
        feed.write(b"one\n")
        assert next(checked_lines(pipe, None)) == (["one"], 4)
