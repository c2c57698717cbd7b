"""A Translator whose model is a Python function from text to text."""

import functools
import re

import numpy as np
from short_translations import short_model
from toy_models import toy_model

from vanilla_transformer import Translator
from vanilla_transformer.data.tokenizer import train_tokenizer
from vanilla_transformer.model.search import Hypothesis
from vanilla_transformer.translation.faithful.words import token_places

WORDS = dict(
    pair.split(":")
    for pair in "A:Ein a:ein The:Der the:dem dog:Hund dogs:Hunde man:Mann runs:rennt run:rennen on:auf "
    "beach:Strand sees:sieht red:roter and:und sits:sitzt bench:Bank file:Datei files:Dateien reads:liest "
    "street:Straße holds:hält balloons:Ballons children:Kinder play:spielen One:Eine has:hat".split()
)


def word_for_word(text):
    """Like many a real model, it drops what it does not know, and always ends with a stop."""
    words = [WORDS[word] for word in re.findall(r"\w+", text) if word in WORDS]
    return " ".join(words or ["Nichts"]) + "."


def keeping_the_rest(text):
    return re.sub(r"\w+", lambda word: WORDS.get(word[0], word[0]), text)


@functools.cache
def _parts():
    tokenizer = train_tokenizer([" ".join([*WORDS, *WORDS.values()])] * 3, 600)
    model = toy_model(vocab_size=len(tokenizer))
    model.generation_config = short_model().generation_config
    return model, tokenizer


def scripted(function=word_for_word, languages=("en", "de"), again=None):
    """`again` answers a search that forbids repeats. `translator.given` lists what the model has read."""
    model, tokenizer = _parts()
    translator = Translator.__new__(Translator)
    engine = Scripted(model, function, again or function, languages)
    translator._start(engine, Translator(model, tokenizer)._codec, tokenizer)
    engine.codec, translator.given = translator._codec, engine.given
    return translator


class Scripted:
    precision = "fp32"

    def __init__(self, model, function, again, languages):
        from vanilla_transformer.model.decoding import ModelFacts

        self.function, self.again, self.given = function, again, []
        self.settings = vars(model.generation_config)
        self.facts = ModelFacts.of(model.config)._replace(
            source_language=languages[0], target_language=languages[1]
        )

    def search(self, sources, settings, *_):
        texts = self.codec.decode(sources)
        self.given += texts
        function = self.again if "no_repeat_ngram_size" in settings else self.function
        return [[Hypothesis(ids, -1.0)] for ids in self.codec.encode(list(map(function, texts)))]

    def score(self, sources, targets):
        return [[-0.1] * len(target) for target in targets]

    def source_attention(self, sources, targets, reduce):
        """A word looks at the words that it translates. Any other looks at those that nothing translates."""
        found = []
        for source, target in zip(sources, targets, strict=True):
            read, written = self._words(source), self._words(target)
            match = np.array([[word in (own, WORDS.get(own)) for own in read] for word in written], float)
            match += np.outer(~match.any(axis=1), ~match.any(axis=0)) + 1e-3
            found.append(reduce(match[None] / match.sum(axis=1, keepdims=True)))
        return found

    def _words(self, ids):
        (text,) = self.codec.decode([ids])
        units = list(re.finditer(r"\w+|\S", text))
        places = token_places(self.codec.spellings(ids, False), text)
        return [
            next((unit[0] for unit in units if unit.start() < end and start < unit.end()), "")
            for start, end in places
        ]
