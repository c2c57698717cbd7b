import errno
import multiprocessing
import os
import signal

import pytest
from corpus_files import PAIRS, pairs_in, tsv

from vanilla_transformer.data import cache
from vanilla_transformer.data.cache import cached_file
from vanilla_transformer.data.demo_corpus import demo_corpus
from vanilla_transformer.data.preparation import encode_corpus, learn_tokenizer
from vanilla_transformer.errors import UserError

DAMAGE = {
    "zeroed": lambda data: (
        data[: len(data) // 2].ljust(len(data) // 2 + 4096, b"\0") + data[len(data) // 2 + 4096 :]
    ),
    "cut short": lambda data: data[: len(data) // 2],
    "emptied": lambda data: b"",
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damaged_entries_are_made_again(damage, save, cache_folder):
    path = save("c.tsv", tsv([("en", "de"), *PAIRS * 100]))

    def prepare():
        corpus = demo_corpus(300, 0)
        encoded, left_out = encode_corpus(corpus, learn_tokenizer(corpus, 500), 14)
        return pairs_in(path), encoded[:], left_out

    first = prepare()
    whole = {entry: entry.read_bytes() for entry in cache_folder.iterdir()}
    for entry, data in whole.items():
        entry.write_bytes(DAMAGE[damage](data))
    assert prepare() == first
    assert {entry: entry.read_bytes() for entry in cache_folder.iterdir()} == whole


def test_the_entries_used_longest_ago_make_room_unless_they_are_in_use(cache_folder, monkeypatch):
    def entry(name):
        return cached_file(name, (), lambda file: file.write(bytes(1000)))

    monkeypatch.setenv(cache.SIZE_VARIABLE, str(3500 / 1e9))
    paths = [entry(name) for name in "abcd"]
    assert all(path.exists() for path in paths)
    while cache._held:  # as when the run ends
        cache._held.pop().close()
    for time, path in enumerate(paths):
        os.utime(path, (time, time))
    entry("a")
    entry("e")
    assert sorted(path.name[0] for path in cache_folder.iterdir()) == ["a", "d", "e"]


def test_a_killed_run_leaves_nothing(cache_folder):
    def write(file):
        file.write(bytes(100_000))
        os.kill(os.getpid(), signal.SIGKILL)

    process = multiprocessing.get_context("fork").Process(target=cached_file, args=("test", (), write))
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL and not list(cache_folder.iterdir())


def test_an_abandoned_draft_is_cleared_away(cache_folder):
    cache_folder.mkdir()
    abandoned, fresh = cache_folder / "a.partial", cache_folder / "b.partial"
    abandoned.touch(), fresh.touch()
    os.utime(abandoned, (0, 0))
    cached_file("test", (), lambda file: file.write(b"x"))
    assert fresh.exists() and not abandoned.exists()


def test_a_full_disk_leaves_nothing_half_written(cache_folder):
    def write(file):
        file.write(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(UserError, match="No space left.*HF_DATASETS_CACHE"):
        cached_file("test", (), write)
    assert not list(cache_folder.iterdir())
