"""Text in, translations out: the class behind the commands and the pipeline."""

import math
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import contextmanager
from typing import Any, NamedTuple, Self

from vanilla_transformer.errors import UserError
from vanilla_transformer.model.decoding import Choice
from vanilla_transformer.model.hf_settings import merge_settings, to_search_options
from vanilla_transformer.model.search import MAX_BEAMS, Hypothesis
from vanilla_transformer.translation import doubts, streams
from vanilla_transformer.translation.codec import Codec, make_codec
from vanilla_transformer.translation.engine import PRECISIONS, Engine, LiveEngine
from vanilla_transformer.translation.opening import open_checkpoint
from vanilla_transformer.translation.segments import Segmenter, Segments

LENGTH_LIMITS = {"max_new_tokens", "max_length", "max_extra_length"}


class Translation(NamedTuple):
    text: str
    score: float  # what the search ranks by: the log-probability over the length penalty
    tokens: list[int]  # the end token included
    log_probs: list[float]  # of each token
    source_tokens: list[int]


class Translator:
    """Translates with one model, which it never changes. Several threads may call it at once.

    Wherever a method takes `**settings`, they are `generate`'s, and default to the checkpoint's.
    `beam_margin` drops hypotheses that are that many nats behind the best: faster, but inexact.
    `language_tag` tells a multilingual OPUS-MT model the target language of texts that name none.
    """

    _engine_class = Engine

    def __init__(self, model: Any, tokenizer: Any, precision: str | None = None) -> None:
        model = _unwrapped(model)
        if len(tokenizer) > model.config.vocab_size:
            raise UserError(
                f"The tokenizer has {len(tokenizer)} tokens and the model {model.config.vocab_size}: "
                "use the model's own tokenizer, or call resize_token_embeddings."
            )
        self._start(
            self._engine_class(model, _checked_precision(precision)), make_codec(tokenizer), tokenizer
        )

    @classmethod
    def from_pretrained(
        cls,
        checkpoint: str | os.PathLike[str],
        precision: str | None = None,
        device: Any = None,
        revision: str | None = None,
    ) -> Self:
        """Load a folder or Hub id. `precision` is fp32 (the default), bf16 or int8.

        The default device is a GPU if there is one, but int8 runs on the CPU.
        """
        translator = cls.__new__(cls)
        translator._start(*open_checkpoint(checkpoint, _checked_precision(precision), device, revision))
        return translator

    def _start(self, engine: Engine, codec: Codec, tokenizer: Any) -> None:
        self.engine, self._codec, self._tokenizer, self.precision = engine, codec, tokenizer, engine.precision
        self._segmenter = Segmenter(codec, engine.facts.source_language, engine.facts.position_limit)

    @property
    def model(self) -> Any:
        """After a quick start, the first use of this or of `tokenizer` imports torch and loads them."""
        return self.engine.model

    @property
    def tokenizer(self) -> Any:
        return self.engine.tokenizer if self._tokenizer is None else self._tokenizer  # type: ignore[attr-defined]

    @property
    def backend(self) -> Choice:
        """The name of what runs the search, and the reason."""
        return self.engine.choice

    def translate(
        self,
        texts: Iterable[str],
        num_beams: int | None = None,
        batch_size: int | None = None,
        split_sentences: bool = True,
        report_cut: bool = True,
        **settings: Any,
    ) -> list[str]:
        """One translation for each text, with its line breaks, blank lines and indentation.

        Without `split_sentences`, the model gets each text as it is. With `report_cut`, doubtful results
        are logged, such as a translation that the checkpoint's length limit stopped.
        """
        found = doubts.Doubts()
        results = self._translate(
            _as_list(texts), 1, found, num_beams, batch_size, split_sentences, **settings
        )
        if report_cut:
            found.report()
        return results

    def translate_stream(
        self, texts: Iterable[str], progress: bool | None = None, **options: Any
    ) -> Iterator[str]:
        """`translate` for any number of texts, in bounded memory. By default, a terminal shows progress."""
        done, found = 0, doubts.Doubts()
        with _progress_bar(progress, total=len(texts) if isinstance(texts, Sized) else None) as show:
            for chunk in streams.in_chunks(_not_one_text(texts)):
                yield from self._translate(chunk, done + 1, found, **options)
                done += len(chunk)
                show(done)
        found.report()

    def translate_file(
        self,
        file: streams.File,
        output: streams.File | None = None,
        *,
        encoding: str | None = None,
        overwrite: bool = False,
        progress: bool | None = None,
        **options: Any,
    ) -> None:
        """`translate` each line of a path or binary stream into a path or text stream (standard output)."""
        found = doubts.Doubts()
        with streams.open_input(file) as source, streams.open_output(output, source, overwrite) as sink:
            if progress is None and (source.isatty() or sink.isatty()):
                progress = False  # a bar would cut through the text
            status, done = streams.file_status(source), 0
            with _progress_bar(progress, total=status and status.st_size or None, unit="B") as show:
                for lines, bytes_read in streams.checked_lines(source, encoding):
                    sink.write("\n".join(self._translate(lines, done + 1, found, **options)) + "\n")
                    sink.flush()
                    done += len(lines)
                    show(bytes_read)
        found.report()

    def n_best(
        self,
        texts: Iterable[str],
        n: int,
        num_beams: int | None = None,
        batch_size: int | None = None,
        log_probs: bool = True,
        language_tag: str | None = None,
        **settings: Any,
    ) -> list[list[Translation]]:
        """The `n` best translations of each text as it is, best first. A blank text is its only translation.

        Each token's log-probability takes a further pass of the model, which `log_probs=False` saves.
        """
        _require_positive(n=n)
        if n > MAX_BEAMS:
            raise UserError(f"n cannot be {n}: give at most {MAX_BEAMS}.")
        width = num_beams or self.engine.settings["num_beams"] or 1
        if n > width and not settings.get("do_sample"):  # widening it here could change the best one
            raise UserError(f"A beam of {width} cannot give {n} translations: pass num_beams={n} or more.")
        texts = _as_list(texts)
        parts, sources = self._segmenter.segment(texts, False, language_tag=language_tag, may_divide=False)
        settings |= {"num_return_sequences": n}
        results, _ = self._search(
            sources, num_beams, batch_size, settings, with_scores=log_probs or width == 1
        )

        candidates = [hypothesis.tokens for result in results for hypothesis in result]
        repeated = [source for source, result in zip(sources, results, strict=True) for _ in result]
        outputs = iter(self._decode(candidates))
        scored = iter(self.engine.score(repeated, candidates) if log_probs and sources else ())

        def describe(hypothesis: Hypothesis, source: list[int], part: Segments) -> Translation:
            values: list[float] = next(scored, [])
            score = hypothesis.score
            score = sum(values) if values and math.isnan(score) else score  # as after sampling
            return Translation(part.join([next(outputs)]), score, hypothesis.tokens, values, source)

        searched, answers = zip(sources, results, strict=True), []
        for text, part in zip(texts, parts, strict=True):
            if part.texts:
                source, hypotheses = next(searched)
                answers.append([describe(hypothesis, source, part) for hypothesis in hypotheses])
            else:
                answers.append([Translation(text, 0.0, [], [], [])])
        return answers

    def score(
        self, sources: Iterable[str], targets: Iterable[str], language_tag: str | None = None
    ) -> list[float]:
        """The log-probability of each target as the translation of its source."""
        return [sum(values) for values in self.token_log_probs(sources, targets, language_tag)]

    def token_log_probs(
        self, sources: Iterable[str], targets: Iterable[str], language_tag: str | None = None
    ) -> list[list[float]]:
        """The log-probability of each of a target's tokens, the end token included."""
        source_ids = self._segmenter.encode_whole(_as_list(sources), False, language_tag)
        target_ids = self._segmenter.encode_whole(_as_list(targets), is_target=True)
        if len(source_ids) != len(target_ids):
            raise UserError(
                f"There are {len(source_ids)} sources and {len(target_ids)} targets: give one for each."
            )
        return self.engine.score(source_ids, target_ids) if source_ids else []

    def _translate(
        self,
        texts: list[str],
        first_number: int,
        found: doubts.Doubts,
        num_beams: int | None = None,
        batch_size: int | None = None,
        split_sentences: bool = True,
        language_tag: str | None = None,
        **settings: Any,
    ) -> list[str]:
        if settings.setdefault("num_return_sequences", 1) != 1:
            raise UserError("translate gives one translation of each text: call n_best for several.")
        parts, sources = self._segmenter.segment(texts, split_sentences, first_number, language_tag)
        results, best = self._search(sources, num_beams, batch_size, settings)
        numbers = [number for number, part in enumerate(parts, first_number) for _ in part.texts]
        unknown, has_own_limit = self._codec.unknown_token, not LENGTH_LIMITS.isdisjoint(settings)
        is_cut = self._cut_test()
        for number, source, (hypothesis, *_) in zip(numbers, sources, results, strict=True):
            if parts[number - first_number].is_divided:
                found.note(doubts.DIVIDED, number)
            if unknown is not None and unknown in source:
                found.note(doubts.UNKNOWN_IN_SOURCE, number)
            if unknown is not None and unknown in hypothesis.tokens:
                found.note(doubts.UNKNOWN_IN_TRANSLATION, number)
            if not has_own_limit and is_cut(source, hypothesis.tokens):
                found.note(doubts.CUT, number)
        outputs = iter(best)
        # Where settings leave no room for a single word, the source is better than a hole.
        return [part.join([next(outputs) or source for source in part.texts]) for part in parts]

    def _cut_test(self) -> Callable[[list[int], list[int]], bool]:
        """Tells whether a source's translation ran into the checkpoint's length limit."""
        stored, ending = self.engine.settings, [self.engine.facts.eos_token_id]
        if stored["forced_eos_token_id"] is None:
            return lambda _, tokens: tokens[-1:] != ending
        # As in OPUS-MT, where even a cut one has an end token.
        options = to_search_options(merge_settings(stored, {}, {})[0], self.engine.facts)
        return lambda source, tokens: len(tokens) >= options.limit(len(source))

    def _search(
        self,
        sources: list[list[int]],
        num_beams: int | None,
        batch_size: int | None,
        settings: dict[str, Any],
        with_scores: bool = False,
    ) -> tuple[list[list[Hypothesis]], list[str]]:
        """Each source's hypotheses, and the text of its best one."""
        _require_positive(num_beams=num_beams, batch_size=batch_size)
        if num_beams is not None:
            if num_beams > MAX_BEAMS:
                raise UserError(f"num_beams cannot be {num_beams}: give at most {MAX_BEAMS}.")
            settings["num_beams"] = num_beams
        results = self.engine.search(sources, settings, batch_size, with_scores) if sources else []
        best = self._decode([hypotheses[0].tokens for hypotheses in results])

        # Forbidding blanks from the start would change other sentences' beams, so only these go again.
        if blank := [index for index, text in enumerate(best) if not text.strip()]:
            banned = settings.get("begin_suppress_tokens", self.engine.settings["begin_suppress_tokens"])
            settings = settings | {"begin_suppress_tokens": [*(banned or ()), *self._codec.blank_tokens]}
            retried = self.engine.search(
                [sources[index] for index in blank], settings, batch_size, with_scores
            )
            for index, hypotheses in zip(blank, retried, strict=True):
                results[index], best[index] = hypotheses, self._decode([hypotheses[0].tokens])[0].strip()
        return results, best

    def _decode(self, rows: list[list[int]]) -> list[str]:
        # Many readers would take a carriage return for the end of a line.
        return [text.replace("\r", " ") for text in self._codec.decode(rows)]


class LiveTranslator(Translator):
    """For a model whose owner may change its weights in any way between calls."""

    _engine_class = LiveEngine


def _unwrapped(model: Any) -> Any:
    """The model inside a PEFT wrapper. LoRA's adapters are in its layers, so they stay in force."""
    if not hasattr(model, "get_base_model"):
        return model
    if model.active_peft_config.is_prompt_learning:
        raise UserError("Translator cannot apply learned prompts: call the PEFT model's generate().")
    return model.get_base_model()


def _checked_precision(precision: str | None) -> str:
    if precision is not None and precision not in PRECISIONS:
        raise UserError(f"There is no precision {precision!r}: choose one of {', '.join(PRECISIONS)}.")
    return precision or "fp32"


def _not_one_text(texts: Iterable[str]) -> Iterable[str]:
    if isinstance(texts, str | bytes):
        raise UserError("Expected a list of texts, not one text: put it in a list.")
    return texts


def _as_list(texts: Iterable[str]) -> list[str]:
    return list(_not_one_text(texts))


def _require_positive(**values: int | None) -> None:
    for name, value in values.items():
        if value is not None and (not isinstance(value, int) or value < 1):
            raise UserError(f"{name} cannot be {value!r}: give a whole number from 1 up.")


@contextmanager
def _progress_bar(
    progress: bool | None, total: int | None, unit: str = " lines"
) -> Iterator[Callable[[int], Any]]:
    """Gives a function to call with the amount done. By default, only a terminal shows the bar."""
    if not (
        sys.stderr and sys.stderr.isatty() or "ipykernel" in sys.modules if progress is None else progress
    ):
        yield lambda done: None
        return
    from tqdm.auto import tqdm

    with tqdm(desc="Translating", total=total, unit=unit, unit_scale=True) as bar:
        yield lambda done: bar.update(done - bar.n)
