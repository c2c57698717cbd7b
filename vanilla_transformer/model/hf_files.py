"""What `save_pretrained` owes the folder that it writes to."""

import stat
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def usual_modes(folder: Path) -> Iterator[None]:
    """safetensors makes its files private. New ones follow the umask, and a replaced one keeps its mode."""
    earlier = {file: file.stat() for file in folder.glob("*.safetensors") if file.exists()}
    yield
    for file in folder.glob("*.safetensors"):
        with suppress(FileNotFoundError):  # a dead link, or a shard that another process has just removed
            if file not in earlier:
                follow_umask(file)
            elif file.stat().st_ino != earlier[file].st_ino:
                _set_mode(file, earlier[file].st_mode)


def follow_umask(file: Path) -> None:
    # Python reads the umask only by changing it, which other threads would feel.
    probe = file.with_name(f".{uuid.uuid4().hex}")
    probe.touch()
    try:
        _set_mode(file, probe.stat().st_mode)
    finally:
        probe.unlink()


def _set_mode(file: Path, mode: int) -> None:
    with suppress(PermissionError):  # some network and FAT file systems have no modes to set
        file.chmod(stat.S_IMODE(mode))
