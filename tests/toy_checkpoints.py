"""A toy model with a real tokenizer, and a few sentence pairs for it."""

import functools
import itertools

from toy_models import toy_model

from vanilla_transformer.data.tokenizer import train_tokenizer

SUBJECTS = {"The dog": "狗", "A child": "孩子", "My old teacher": "我的老师", "She": "她"}
ACTIONS = {
    "runs.": "跑。",
    "eats rice.": "吃饭。",
    "reads a book in the garden.": "在花园里看书。",
    "sleeps.": "睡觉。",
}
PAIRS = [(f"{s} {a}", SUBJECTS[s] + ACTIONS[a]) for s, a in itertools.product(SUBJECTS, ACTIONS)]
TEXTS = ["The dog runs.", "My old teacher reads a book in the garden.", "Größe\t龘"]


def toy_tokenizer():
    return train_tokenizer(itertools.chain(*PAIRS), 320)


@functools.cache
def _vocab_size():
    return len(toy_tokenizer())


def text_model(seed=0, **settings):
    return toy_model(seed, vocab_size=_vocab_size(), **settings)


def save_checkpoint(folder, model=None):
    (model or text_model()).save_pretrained(folder)
    toy_tokenizer().save_pretrained(folder)
    return folder
