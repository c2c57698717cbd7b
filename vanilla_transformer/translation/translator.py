"""Text in, translations out: the class behind the commands and the pipeline."""

import copy
import logging
import math
import os
from collections.abc import Iterable, Iterator, Sized
from typing import Any, NamedTuple, Self

import torch
from tqdm.auto import tqdm
from transformers import PreTrainedTokenizerBase

from vanilla_transformer.checkpoints.loading import load_checkpoint
from vanilla_transformer.errors import UserError
from vanilla_transformer.model.generation import search_options
from vanilla_transformer.model.search import Hypothesis, SearchOptions
from vanilla_transformer.model.shortcuts import Wiring
from vanilla_transformer.text.lines import arriving_lines
from vanilla_transformer.translation import streams
from vanilla_transformer.translation.codec import make_codec
from vanilla_transformer.translation.engine import PRECISIONS, Engine
from vanilla_transformer.translation.generating import search_with_generate
from vanilla_transformer.translation.segments import Segmenter, Segments

logger = logging.getLogger(__name__)

MAX_BEAMS = 1000  # a step weighs the square of this many candidates
LENGTH_LIMITS = {"max_new_tokens", "max_length", "max_extra_length"}


class Translation(NamedTuple):
    text: str
    score: float  # what the search ranks by: the log-probability over the length penalty
    tokens: list[int]  # the end token included
    log_probs: list[float]  # of each token
    source_tokens: list[int]


class Translator:
    """Translates with one model. Several threads may call it at once.

    It takes the model over: after changing the weights, make a new Translator.
    Wherever a method takes `**settings`, they are `generate`'s, and default to the checkpoint's.
    """

    _resolved: tuple[dict[str, Any], dict[str, SearchOptions | None]]

    def __init__(self, model: Any, tokenizer: PreTrainedTokenizerBase, precision: str | None = None) -> None:
        self.precision = _checked_precision(precision)
        self.model, self.tokenizer = _unwrapped(model).eval(), tokenizer
        config = self.model.config
        if len(tokenizer) > config.vocab_size:
            raise UserError(
                f"The tokenizer has {len(tokenizer)} tokens and the model {config.vocab_size}: "
                "use the model's own tokenizer, or call resize_token_embeddings."
            )
        self._codec = make_codec(tokenizer)
        self._segmenter = Segmenter(
            self._codec,
            getattr(config, "source_language", None),
            getattr(config, "max_position_embeddings", None),
        )
        self._start_engine()

    @classmethod
    def from_pretrained(
        cls,
        checkpoint: str | os.PathLike[str],
        precision: str | None = None,
        device: str | int | torch.device | None = None,
    ) -> Self:
        """Load a folder or Hub id. `precision` is fp32 (the default), bf16 or int8.

        The default device is a GPU if there is one, but int8 runs on the CPU.
        """
        device = _choose_device(device, _checked_precision(precision))
        model, tokenizer = load_checkpoint(checkpoint)
        return cls(model.to(device), tokenizer, precision)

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

        Without `split_sentences`, the model gets each text as it is. With `report_cut`, a translation that
        the checkpoint's length limit stopped is logged.
        """
        cut: list[int] = []
        results = self._translate(_as_list(texts), 1, cut, num_beams, batch_size, split_sentences, **settings)
        if report_cut:
            _report_cut(cut)
        return results

    def translate_stream(
        self, texts: Iterable[str], progress: bool | None = None, **options: Any
    ) -> Iterator[str]:
        """`translate` for any number of texts, in bounded memory. By default, a terminal shows progress."""
        done = 0
        cut: list[int] = []
        with _progress_bar(progress, total=len(texts) if isinstance(texts, Sized) else None) as bar:
            for chunk in streams.in_chunks(_not_one_text(texts)):
                yield from self._translate(chunk, done + 1, cut, **options)
                done += len(chunk)
                bar.update(len(chunk))
        _report_cut(cut)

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
        cut: list[int] = []
        with streams.open_input(file) as source, streams.open_output(output, source, overwrite) as sink:
            if progress is None and (source.isatty() or sink.isatty()):
                progress = False  # a bar would cut through the text
            status, done = streams.file_status(source), 0
            with _progress_bar(progress, total=status and status.st_size or None, unit="B") as bar:
                for lines, bytes_read in arriving_lines(source, encoding):
                    sink.write("\n".join(self._translate(lines, done + 1, cut, **options)) + "\n")
                    sink.flush()
                    done += len(lines)
                    bar.update(bytes_read - bar.n)
        _report_cut(cut)

    def n_best(
        self,
        texts: Iterable[str],
        n: int,
        num_beams: int | None = None,
        batch_size: int | None = None,
        log_probs: bool = True,
        **settings: Any,
    ) -> list[list[Translation]]:
        """The `n` best translations of each text as it is, best first. A blank text is its only translation.

        Each token's log-probability takes a further pass of the model, which `log_probs=False` saves.
        """
        _require_positive(n=n)
        width = num_beams or self.model.generation_config.num_beams or 1
        if n > width and not settings.get("do_sample"):  # widening it here could change the best one
            raise UserError(f"A beam of {width} cannot give {n} translations: pass num_beams={n} or more.")
        texts = _as_list(texts)
        parts, sources = self._segmenter.segment(texts, split_sentences=False)
        settings |= {"num_return_sequences": n}
        results, _ = self._search(sources, num_beams, batch_size, settings, with_scores=log_probs)

        candidates = [hypothesis.tokens for result in results for hypothesis in result]
        repeated = [source for source, result in zip(sources, results, strict=True) for _ in result]
        outputs = iter(self._decode(candidates))
        scored = iter(self._engine.score(repeated, candidates) if log_probs and sources else ())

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

    def score(self, sources: Iterable[str], targets: Iterable[str]) -> list[float]:
        """The log-probability of each target as the translation of its source."""
        return [sum(values) for values in self.token_log_probs(sources, targets)]

    def token_log_probs(self, sources: Iterable[str], targets: Iterable[str]) -> list[list[float]]:
        """The log-probability of each of a target's tokens, the end token included."""
        source_ids = self._segmenter.encode_whole(_as_list(sources), is_target=False)
        target_ids = self._segmenter.encode_whole(_as_list(targets), is_target=True)
        if len(source_ids) != len(target_ids):
            raise UserError(
                f"There are {len(source_ids)} sources and {len(target_ids)} targets: give one for each."
            )
        self._follow_model()
        return self._engine.score(source_ids, target_ids) if source_ids else []

    def _translate(
        self,
        texts: list[str],
        first_number: int,
        cut: list[int],
        num_beams: int | None = None,
        batch_size: int | None = None,
        split_sentences: bool = True,
        **settings: Any,
    ) -> list[str]:
        """Adds to `cut` the number of each text that ran into a length limit which the caller did not set."""
        if settings.setdefault("num_return_sequences", 1) != 1:
            raise UserError("translate gives one translation of each text: call n_best for several.")
        parts, sources = self._segmenter.segment(texts, split_sentences, first_number)
        results, best = self._search(sources, num_beams, batch_size, settings)
        if LENGTH_LIMITS.isdisjoint(settings) and (unfinished := self._unfinished(results)):
            numbers = [number for number, part in enumerate(parts, first_number) for _ in part.texts]
            cut += [numbers[index] for index in unfinished]
        outputs = iter(best)
        # Where settings leave no room for a single word, the source is better than a hole.
        return [part.join([next(outputs) or source for source in part.texts]) for part in parts]

    def _unfinished(self, results: list[list[Hypothesis]]) -> list[int]:
        """Which of the best hypotheses ran into the checkpoint's length limit."""
        stored, best = self.model.generation_config, enumerate(found[0].tokens for found in results)
        if stored.forced_eos_token_id is not None:  # as in OPUS-MT, where even a cut one has an end token
            limit = stored.max_new_tokens or (stored.max_length or math.inf) - 1
            return [index for index, tokens in best if len(tokens) >= limit]
        ending = [self.model.config.eos_token_id]
        return [index for index, tokens in best if tokens[-1:] != ending]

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
        results = self._run(sources, batch_size, settings, with_scores)
        best = self._decode([hypotheses[0].tokens for hypotheses in results])

        # Forbidding blanks from the start would change other sentences' beams, so only these go again.
        if blank := [index for index, text in enumerate(best) if not text.strip()]:
            banned = settings.get("begin_suppress_tokens", self.model.generation_config.begin_suppress_tokens)
            settings = settings | {"begin_suppress_tokens": [*(banned or ()), *self._codec.blank_tokens]}
            retried = self._run([sources[index] for index in blank], batch_size, settings, with_scores)
            for index, hypotheses in zip(blank, retried, strict=True):
                results[index], best[index] = hypotheses, self._decode([hypotheses[0].tokens])[0].strip()
        return results, best

    def _run(
        self, sources: list[list[int]], batch_size: int | None, settings: dict[str, Any], with_scores: bool
    ) -> list[list[Hypothesis]]:
        if not sources:
            return []
        self._follow_model()
        try:
            options = self._options(settings)
            if options is None and self.precision == "int8":
                raise ValueError("they need transformers' own loop, which has no int8; use fp32")
            if options is None:
                return search_with_generate(self.model, sources, batch_size, settings, with_scores)
        except (ValueError, TypeError) as error:
            raise UserError(
                f"Cannot translate with these settings: {' '.join(str(error).split())}"
            ) from error
        return self._engine.search(sources, options, batch_size)

    def _options(self, settings: dict[str, Any]) -> SearchOptions | None:
        """The engine's form of `settings`. Kept, since working it out takes as long as a sentence does."""
        stored, resolved = self._resolved
        if stored != vars(self.model.generation_config) or len(resolved) > 100:
            stored, resolved = self._resolved = copy.deepcopy(vars(self.model.generation_config)), {}
        key = repr(settings)
        if key not in resolved:
            resolved[key] = search_options(self.model, **settings)
        return resolved[key]

    def _start_engine(self) -> None:
        self._engine = self._make_engine()
        self._resolved = ({}, {})
        self._wiring = Wiring(self.model)

    def _follow_model(self) -> None:
        """The engine runs the model as it found it, and would pass by a hook or adapter added since."""
        if self._wiring.has_changed():
            if self.precision != "fp32":
                raise UserError(f"A model in {self.precision} takes no new hook or adapter: use fp32.")
            self._start_engine()

    def _make_engine(self) -> Any:
        return Engine(self.model, self.precision)

    def _decode(self, rows: list[list[int]]) -> list[str]:
        # Many readers would take a carriage return for the end of a line.
        return [text.replace("\r", " ") for text in self._codec.decode(rows)]


class LiveTranslator(Translator):
    """For a model that its owner may change between calls: it only translates, always through `generate`."""

    def _options(self, settings: dict[str, Any]) -> None:
        return None

    def _make_engine(self) -> None:
        return None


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


def _choose_device(wanted: str | int | torch.device | None, precision: str) -> torch.device:
    if wanted is None or wanted == "auto":
        gpu = None if precision == "int8" else torch.accelerator.current_accelerator(check_available=True)
        return gpu or torch.device("cpu")
    try:
        device = torch.empty(0, device=wanted).device
        torch.zeros(1, device=device).item()  # the meta device holds no values
    except (RuntimeError, AssertionError, ImportError) as error:  # which one depends on the kind of device
        raise UserError(f"There is no device {wanted!r} here: name another, such as cpu.") from error
    if precision == "int8" and device.type != "cpu":
        raise UserError(f"int8 runs on the CPU only: on {device}, use bf16.")
    return device


def _report_cut(numbers: list[int]) -> None:
    if numbers:
        first, *others = dict.fromkeys(numbers)
        logger.warning(
            f"The translation of line {first}{f' and of {len(others)} more' if others else ''} reached the "
            "model's length limit, and may be incomplete: give shorter sentences, or set --max-new-tokens."
        )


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


def _progress_bar(progress: bool | None, total: int | None, unit: str = " lines") -> tqdm:
    hidden = None if progress is None else not progress  # tqdm's None: unless standard error is a terminal
    return tqdm(desc="Translating", total=total, unit=unit, unit_scale=True, disable=hidden)
