"""Score the model in training on pairs that it does not train on."""

import copy
import math
import random
from collections.abc import Iterator
from itertools import chain, zip_longest
from statistics import fmean
from typing import Any

from accelerate import PartialState
from accelerate.utils import gather_object
from datasets import Dataset
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from vanilla_transformer.errors import UserError
from vanilla_transformer.training.plan.recipes import MAX_VALIDATION_PAIRS
from vanilla_transformer.translation.metrics import score_translations
from vanilla_transformer.translation.translator import Translator


class Diverged(Exception):
    """The loss is no longer finite."""


class Validation:
    """The usable pairs of each set in turn, in a fixed random order so that they can be sampled."""

    def __init__(self, sets: dict[str, Dataset], tokenizer: PreTrainedTokenizerBase, max_tokens: int) -> None:
        self.tokenizer, self.names = tokenizer, list(sets)
        each = [list(self._usable(name, corpus, max_tokens)) for name, corpus in sets.items()]
        self.pairs: list[dict[str, Any]] = list(filter(None, chain.from_iterable(zip_longest(*each))))
        del self.pairs[max(len(sets), MAX_VALIDATION_PAIRS) :]
        if not all(each):
            raise UserError(
                f"No validation pair has text on both sides and at most {max_tokens} tokens: "
                "give --validation a corpus of sentences."
            )

    def _usable(self, name: str, corpus: Dataset, max_tokens: int) -> Iterator[dict[str, Any]]:
        rows = random.Random(0).sample(range(len(corpus)), min(len(corpus), MAX_VALIDATION_PAIRS))
        for pair in corpus.select(rows, keep_in_memory=True).to_list():
            if all(pair[side] and pair[side].strip() for side in ("source", "target")):
                pair |= self.tokenizer(
                    pair["source"], text_target=pair["target"], split_special_tokens=True, verbose=False
                )
                if max(len(pair["input_ids"]), len(pair["labels"])) <= max_tokens:
                    yield pair | {"set": name}

    def __len__(self) -> int:
        return len(self.pairs)

    @property
    def tokens(self) -> int:
        return sum(len(pair["labels"]) for pair in self.pairs)

    def shrink_to(self, tokens: int) -> None:
        self.pairs = self.pairs[: max(len(self.names), math.ceil(len(self) * tokens / self.tokens))]

    def warm_up(self, model: PreTrainedModel) -> None:
        first_pair = copy.copy(self)
        first_pair.pairs = self.pairs[:1] * PartialState().num_processes
        first_pair.score(model, num_beams=1)

    def score(self, model: PreTrainedModel, num_beams: int, batch_size: int | None = None) -> dict[str, Any]:
        """BLEU, chrF and the loss without smoothing. Of several sets, the means, and each one's own."""
        state = PartialState()
        own = self.pairs[state.process_index :: state.num_processes]
        translator = Translator(model, self.tokenizer)
        log_probs = translator.engine.score(
            [pair["input_ids"] for pair in own], [pair["labels"] for pair in own]
        )
        totals = gather_object([sum(sentence) for sentence in log_probs])
        if not math.isfinite(sum(totals)):
            raise Diverged
        translations = translator.translate(
            [pair["source"] for pair in own],
            num_beams=num_beams,
            batch_size=batch_size,
            raw=True,
            report_cut=False,  # early in training, most translations never end
        )
        found, sets = list(zip(gather_object(own), gather_object(translations), totals, strict=True)), {}
        for name in dict.fromkeys(pair["set"] for pair in self.pairs):
            pairs, texts, sums = zip(*(entry for entry in found if entry[0]["set"] == name), strict=True)
            loss = -sum(sums) / sum(len(pair["labels"]) for pair in pairs)
            sets[name] = score_translations(texts, [pair["target"] for pair in pairs]) | {"loss": loss}
        first, *others = sets.values()
        means = {key: fmean(scores[key] for scores in sets.values()) for key in ("bleu", "chrf", "loss")}
        return first | means | {"segments": len(self), "sets": sets} if others else first
