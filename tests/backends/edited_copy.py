"""Run by test_edits.py: makes each edit to a copy of the package, and checks it in a forked process."""

import json
import multiprocessing
import sys
from pathlib import Path

import numba  # noqa: F401 (imported once, for all the processes)
import transformers.modeling_layers
import transformers.pipelines  # noqa: F401


def check(copy, backend, stock_scores):
    from every_path import assert_every_path_follows, seeded

    import vanilla_transformer

    assert Path(vanilla_transformer.__file__).is_relative_to(copy)
    assert_every_path_follows(seeded(), backend, stock_scores)


if __name__ == "__main__":
    copy, (edits, stock_scores) = Path(sys.argv[1]), json.load(sys.stdin)
    sys.path.insert(0, str(copy))
    statuses = {}
    for name, (file, backend, *replacements) in edits.items():
        path = copy / "vanilla_transformer/model" / file
        text = original = path.read_text(encoding="utf-8")
        for old, new in replacements:
            assert old in text, old
            text = text.replace(old, new)
        path.write_text(text, encoding="utf-8")
        child = multiprocessing.get_context("fork").Process(
            target=check, args=(copy, backend, stock_scores), name=name
        )
        child.start()
        child.join()
        statuses[name] = child.exitcode
        path.write_text(original, encoding="utf-8")
    print(json.dumps(statuses))
