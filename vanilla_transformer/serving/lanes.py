"""Lets calls from many threads share the model's batches.

Each request runs an ordinary `Translator` in a thread of its own. Only the engine's work is pooled, so a
request's errors stay its own, and a document or a long paragraph can be taken a few sentences at a time.
"""

import copy
import threading
import time
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from vanilla_transformer.model.search import Hypothesis
from vanilla_transformer.translation.engine import Engine
from vanilla_transformer.translation.translator import Translator

ROUND_SECONDS = 0.2  # for a document's sentences, which a new request may have to wait for
FEWEST_IN_A_ROUND, SMALLEST_SHARE = 8, 4  # sentences: in all, and of each call
LINGERING = 0.05  # of a round's time
LONG_SENTENCE = 200  # tokens

Work = Callable[[list], list]
has_left: ContextVar[threading.Event] = ContextVar("has_left")  # set when the request's client has gone


class Abandoned(Exception):
    """Nobody waits for the answer any more."""


@dataclass(eq=False)
class Call:
    kind: Hashable  # calls of one kind can share a batch
    work: Work
    items: Sequence
    has_left: threading.Event
    results: list = field(default_factory=list)
    future: Future = field(default_factory=Future)


class Lane:
    """One thread that works in rounds. In each, the waiting calls of one kind get an equal share."""

    def __init__(self, smallest_share: int = SMALLEST_SHARE, fewest: int = FEWEST_IN_A_ROUND) -> None:
        self._smallest_share, self._fewest = smallest_share, fewest
        self._waiting: list[Call] = []
        self._arrival = threading.Condition()
        self._round_sizes: dict[Hashable, int] = {}  # by kind, the items that take ROUND_SECONDS
        threading.Thread(target=self._work, name="batches", daemon=True).start()

    def run(self, kind: Hashable, work: Work, items: Sequence) -> list:
        call = Call(kind, work, items, has_left.get(threading.Event()))
        with self._arrival:
            self._waiting.append(call)
            self._arrival.notify()
        return call.future.result()

    def _work(self) -> None:
        while True:
            with self._arrival:
                self._arrival.wait_for(lambda: self._waiting)
                kind = self._waiting[0].kind
                calls = [call for call in self._waiting if call.kind == kind]
                self._waiting = [call for call in self._waiting if call.kind != kind]
            start = time.perf_counter()
            self._round(calls)
            self._answer(calls, LINGERING * (time.perf_counter() - start))
            del calls  # or their text would stay until the next request

    def _round(self, calls: list[Call]) -> None:
        for call in calls:
            if call.has_left.is_set():
                call.future.set_exception(Abandoned())
        if not (calls := [call for call in calls if not call.future.done()]):
            return
        kind, least = calls[0].kind, min(len(call.items) - len(call.results) for call in calls)
        fitting = self._round_sizes.get(kind, self._fewest) // len(calls)
        share = max(self._smallest_share, min(least, fitting))
        parts = [call.items[len(call.results) : len(call.results) + share] for call in calls]
        batch, start = [item for part in parts for item in part], time.perf_counter()
        try:
            results = iter(calls[0].work(batch))
        except Exception as error:
            if len(calls) == 1:
                calls[0].future.set_exception(error)
            for call in calls if len(calls) > 1 else ():  # so that only the one at fault fails
                self._round([call])
            return
        rate = len(batch) / (time.perf_counter() - start + 1e-6)
        self._round_sizes[kind] = max(self._fewest, min(int(rate * ROUND_SECONDS), 4 * len(batch)))
        for call, part in zip(calls, parts, strict=True):
            call.results += [next(results) for _ in part]

    def _answer(self, calls: list[Call], lingering: float) -> None:
        """Clients that got an answer tend to ask again at once. A short wait keeps them in one batch."""
        with self._arrival:
            expected = len(self._waiting) + len(calls)
            for call in calls:
                if call.future.done():
                    continue
                if len(call.results) == len(call.items):
                    call.future.set_result(call.results)
                else:
                    self._waiting.append(call)
            if len(calls) > 1:
                self._arrival.wait_for(lambda: len(self._waiting) >= expected, lingering)


class Lanes:
    """All models share them, as they share the processor. A very long sentence would fill a round alone."""

    def __init__(self) -> None:
        self.usual, self.long = Lane(), Lane(smallest_share=1, fewest=1)

    def shared(self, translator: Translator) -> Translator:
        translator = copy.copy(translator)
        translator.engine = SharedEngine(translator.engine, self)  # type: ignore[assignment]
        return translator


class SharedEngine:
    """An `Engine` whose work goes through the lanes."""

    def __init__(self, engine: Engine, lanes: Lanes) -> None:
        self._engine, self._lanes = engine, lanes

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    def search(self, sources: list[list[int]], *options: Any) -> list[list[Hypothesis]]:
        return self._run("search", [sources], options)

    def score(self, sources: list[list[int]], targets: list[list[int]]) -> list[list[float]]:
        return self._run("score", [sources, targets], ())

    def source_attention(self, sources: list[list[int]], targets: list[list[int]], reduce: Any) -> list:
        return self._run("source_attention", [sources, targets], (reduce,))

    def _run(self, method: str, sides: list[list[list[int]]], options: tuple) -> list:
        def work(rows: list) -> list:
            return getattr(self._engine, method)(*map(list, zip(*rows, strict=True)), *options)

        rows, results = list(zip(*sides, strict=True)), dict[int, Any]()
        for lane, is_long in ((self._lanes.usual, False), (self._lanes.long, True)):
            own = [index for index, row in enumerate(rows) if (len(row[0]) > LONG_SENTENCE) == is_long]
            if own:
                own.sort(key=lambda index: len(rows[index][0]))  # sentences of one length end together
                found = lane.run((self, method, repr(options)), work, [rows[index] for index in own])
                results.update(zip(own, found, strict=True))
        return [results[index] for index in range(len(rows))]
