"""Text in, translations out: the class behind the commands and the pipeline."""

import os
from collections.abc import Iterable, Iterator, Sized
from dataclasses import fields
from typing import Any, Self

from vanilla_transformer.errors import UserError
from vanilla_transformer.model.decoding import Choice
from vanilla_transformer.translation import doubts, streams
from vanilla_transformer.translation.codec import Codec, make_codec
from vanilla_transformer.translation.directions import choose_direction, directions_of
from vanilla_transformer.translation.engine import PRECISIONS, Engine, LiveEngine
from vanilla_transformer.translation.faithful.glossary import Glossary, Memory, Tables
from vanilla_transformer.translation.file_job import FileJob
from vanilla_transformer.translation.opening import open_checkpoint
from vanilla_transformer.translation.reviewing import Review, Translation, alternatives, reviews
from vanilla_transformer.translation.segments import Reading, Segmenter
from vanilla_transformer.translation.translating import Translating

READING_OPTIONS = {field.name for field in fields(Reading)}
OWN_OPTIONS = {"batch_size", "source", "target", *READING_OPTIONS}


class Translator:
    """Translates with one model, which it never changes. Several threads may call it at once.

    Wherever a method takes `**options`, they are `generate`'s, which default to the checkpoint's, and these:

    raw           give exactly `generate`'s output for each text
    glossary      terms to enforce, as a dict or a corpus. One that maps to itself is left untranslated.
    memory        translations to return for exact matches, as a dict or a corpus
    join_lines    join the lines of each hard-wrapped paragraph
    target        for a model that writes several languages: that of texts which start with no tag
    source        for a model that reads several: it decides how sentences are split and numbers are read
    language_tag  the target, as one of the model's own tags
    beam_margin   drop hypotheses that are that many nats behind the best: faster, but inexact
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
        facts = engine.facts
        self._segmenter = Segmenter(codec, facts.source_language, facts.position_limit)
        self._segmenters, self._tables = {facts.source_language: self._segmenter}, dict[Any, Tables]()

    @property
    def model(self) -> Any:
        """After a quick start, the first use of this or of `tokenizer` imports torch and loads them."""
        return self.engine.model

    @property
    def tokenizer(self) -> Any:
        return self.engine.tokenizer if self._tokenizer is None else self._tokenizer  # type: ignore[attr-defined]

    @property
    def directions(self) -> list[tuple[str | None, str | None]]:
        """Each source language with a target language that the model has for it. None where it names none."""
        return directions_of(self.engine.facts, self._codec.language_tags)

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
        first_line: int = 1,
        **options: Any,
    ) -> list[str]:
        """One translation for each text, with its layout, tags, placeholders, addresses and numbers.

        Without `split_sentences`, each text is one sentence. With `report_cut`, doubtful results are logged,
        such as a translation that the checkpoint's length limit stopped. Messages count from `first_line`.
        """
        found = doubts.Doubts()
        options |= {"num_beams": num_beams, "batch_size": batch_size, "split_sentences": split_sentences}
        results = self._translating(options).texts(_as_list(texts), first_line, found)
        if report_cut:
            found.report()
        return [result.translation() for result in results]

    def review(self, texts: Iterable[str], **options: Any) -> list[Review]:
        """`translate`, with each result's confidence and what may be wrong with it. Nothing is logged."""
        texts = _as_list(texts)
        return reviews(self.engine, self._codec, texts, self._translating(options).texts(texts))

    def translate_stream(
        self, texts: Iterable[str], progress: bool | None = None, **options: Any
    ) -> Iterator[str]:
        """`translate` for any number of texts, in bounded memory. By default, a terminal shows progress."""
        done, found, translating = 0, doubts.Doubts(), self._translating(options)
        with streams.progress_bar(progress, total=len(texts) if isinstance(texts, Sized) else None) as show:
            for chunk in streams.in_chunks(_not_one_text(texts)):
                yield from (result.translation() for result in translating.texts(chunk, done + 1, found))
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
        format: str | None = None,
        report: streams.File | None = None,
        n_best: int | None = None,
        name: str | None = None,
        **options: Any,
    ) -> None:
        """Translate a path or binary stream into a path or stream (standard output).

        A document, known by its ending or by `format`, keeps its format. Anything else goes line by line.
        `report` gets each segment's `Review` as JSON Lines, and `n_best` writes lists of that length.
        `name` is a stream's, for its ending and for messages.
        """
        job = FileJob(self, file, name, encoding, format, n_best, options)
        job.run(output, report, overwrite, progress)

    def n_best(
        self,
        texts: Iterable[str],
        n: int,
        num_beams: int | None = None,
        batch_size: int | None = None,
        log_probs: bool = True,
        language_tag: str | None = None,
        **options: Any,
    ) -> list[list[Translation]]:
        """The `n` best translations of each text, best first. A text without words is its only translation.

        Each token's log-probability takes a further pass of the model, which `log_probs=False` saves.
        """
        options |= {"num_beams": num_beams, "batch_size": batch_size, "language_tag": language_tag}
        translating = self._translating({"split_sentences": False} | options, n)
        return alternatives(self.engine, translating.texts(_as_list(texts)), log_probs)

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

    def _translating(self, options: dict[str, Any], alternatives: int | None = None) -> Translating:
        settings = {name: value for name, value in options.items() if name not in OWN_OPTIONS}
        if settings.get("num_beams") is None:
            settings.pop("num_beams", None)
        if settings.setdefault("num_return_sequences", 1) != 1:
            raise UserError("translate gives one translation of each text: call n_best for several.")
        own = {name: options[name] for name in options.keys() & READING_OPTIONS}
        if own.get("raw") and (own.get("glossary") is not None or own.get("memory") is not None):
            raise UserError("A raw translation is the model's own: leave out the glossary and the memory.")
        source, target, own["language_tag"] = choose_direction(
            self.engine.facts,
            self._codec.language_tags,
            options.get("source"),
            options.get("target"),
            own.get("language_tag"),
        )
        if source not in self._segmenters:
            self._segmenters[source] = Segmenter(self._codec, source, self.engine.facts.position_limit)
        tables = self._tables.setdefault((source, target), Tables(source, target))
        for name, build in (("glossary", Glossary), ("memory", Memory)):
            own[name] = tables.get(own.get(name), build, name)  # type: ignore[arg-type]
        return Translating(
            self.engine,
            self._segmenters[source],
            Reading(**own),
            target,
            settings,
            options.get("batch_size"),
            alternatives,
        )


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
