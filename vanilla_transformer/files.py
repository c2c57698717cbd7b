"""Writing files so that nothing is lost. For a model's folder, see checkpoints/publishing.py."""

import errno
import io
import os
import shutil
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from typing import IO, Any

from vanilla_transformer.errors import UserError


@contextmanager
def written_whole(path: Path) -> Iterator[Path]:
    """Gives a draft to write, which takes the place of `path` if the block ends without an error."""
    draft = path.with_name(f"{path.name}.{uuid.uuid4().hex}.partial")
    try:
        yield draft
        keep_mode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def keep_mode(replaced: Path, draft: Path) -> None:
    """Give a draft the permissions of the file that it will replace, if there is one."""
    with suppress(FileNotFoundError):
        shutil.copymode(replaced, draft)


def flush_to_disk(file: Path) -> None:
    """Without this, a power cut can leave a file with its new name and no content."""
    with file.open("rb+") as stream:
        os.fsync(stream.fileno())


@contextmanager
def sole_writer(output: object, lock_file: Path) -> Iterator[None]:
    """Refuse to write `output` while another process or thread does. A killed writer's lock is void."""
    from filelock import FileLock, Timeout

    lock = FileLock(lock_file, timeout=0)
    try:
        lock.acquire()
    except Timeout as error:
        raise UserError(f"Another run is writing to {output}: stop it, or choose another output.") from error
    try:
        yield
    finally:
        with suppress(OSError):  # before the release, or it could be the next writer's lock that goes
            lock_file.unlink()
        lock.release()


@contextmanager
def outliving_readers(stdout: bool = True) -> Iterator[None]:
    """Carry on when the reader of our messages goes away, as `| head` does. The work matters more."""
    output: Any = _MessageStream(sys.stdout)
    errors: Any = _MessageStream(sys.stderr)
    with redirect_stderr(errors), redirect_stdout(output) if stdout else nullcontext():
        yield


class _MessageStream:
    def __init__(self, stream: IO[str] | None) -> None:
        self.stream = stream or io.StringIO()  # it is None if the program was started with it closed

    def write(self, text: str) -> int:
        with self._surviving_the_reader():
            self.stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._surviving_the_reader():
            self.stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)

    @contextmanager
    def _surviving_the_reader(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno not in (errno.EPIPE, errno.EIO):  # a closed pipe, a closed terminal
                raise
            silence(self.stream)


def silence(stream: IO[str]) -> None:
    """Send the rest of a broken stream nowhere. Python would otherwise fail when it flushes on exit."""
    with suppress(OSError), Path(os.devnull).open("w") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())
