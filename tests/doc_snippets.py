"""Runs a page's Python snippets, in a process of their own that test_docs.py starts."""

import functools
import io
import os
import re
from contextlib import chdir, redirect_stdout

BLOCK = re.compile(r"^( *)```(\w*)\n(.*?)^\1```$", re.DOTALL | re.MULTILINE)
TRAINING_STEPS = 2


def code_blocks(page):
    """(language, line number, code) of each fenced block."""
    text = page.read_text(encoding="utf-8")
    return [
        (match[2], text.count("\n", 0, match.start(3)) + 1, re.sub(rf"(?m)^{match[1]}", "", match[3]))
        for match in BLOCK.finditer(text)
    ]


def prepare_process(environment):
    os.environ.update(environment)  # the Hub's client reads it on import

    from transformers import Trainer

    from vanilla_transformer.training import run

    def train_briefly(trainer, *args, train=Trainer.train, **options):
        trainer.args.max_steps = TRAINING_STEPS
        return train(trainer, *args, **options)

    def run_briefly(train, *args, **options):
        return train(*args, **options | {"max_steps": TRAINING_STEPS})

    Trainer.train = train_briefly
    run.train = functools.partial(run_briefly, run.train)


def run_snippets(page, folder):
    """In order and in one namespace. An `output` block must equal what the snippet before it printed."""
    namespace, printed = {"__name__": "__main__"}, None
    with chdir(folder):
        for language, line, code in code_blocks(page):
            if language == "python":
                with redirect_stdout(io.StringIO()) as printed:
                    exec(compile("\n" * (line - 1) + code, page, "exec"), namespace)
            elif language == "output":
                assert printed.getvalue() == code, f"{page.name}:{line}: it printed\n{printed.getvalue()}"
