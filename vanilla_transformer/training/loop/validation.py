"""Score the model in training on pairs that it does not train on."""

import copy
import math
import random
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
    """The usable pairs of a validation corpus, in a fixed random order so that they can be sampled."""

    def __init__(self, corpus: Dataset, tokenizer: PreTrainedTokenizerBase, max_tokens: int) -> None:
        self.tokenizer = tokenizer
        rows = random.Random(0).sample(range(len(corpus)), min(len(corpus), MAX_VALIDATION_PAIRS))
        self.pairs: list[dict[str, Any]] = []
        for pair in corpus.select(rows, keep_in_memory=True).to_list():
            if all(pair[side] and pair[side].strip() for side in ("source", "target")):
                pair |= tokenizer(
                    pair["source"], text_target=pair["target"], split_special_tokens=True, verbose=False
                )
                if max(len(pair["input_ids"]), len(pair["labels"])) <= max_tokens:
                    self.pairs.append(pair)
        if not self.pairs:
            raise UserError(
                f"No validation pair has text on both sides and at most {max_tokens} tokens: "
                "give --validation a corpus of sentences."
            )

    def __len__(self) -> int:
        return len(self.pairs)

    @property
    def tokens(self) -> int:
        return sum(len(pair["labels"]) for pair in self.pairs)

    def shrink_to(self, tokens: int) -> None:
        self.pairs = self.pairs[: math.ceil(len(self) * tokens / self.tokens)]

    def warm_up(self, model: PreTrainedModel) -> None:
        first_pair = copy.copy(self)
        first_pair.pairs = self.pairs[:1] * PartialState().num_processes
        first_pair.score(model, num_beams=1)

    def score(self, model: PreTrainedModel, num_beams: int, batch_size: int | None = None) -> dict[str, Any]:
        """BLEU, chrF and the loss without smoothing. Each pair goes to exactly one process."""
        state = PartialState()
        own = self.pairs[state.process_index :: state.num_processes]
        translator = Translator(model, self.tokenizer)
        log_probs = translator.engine.score(
            [pair["input_ids"] for pair in own], [pair["labels"] for pair in own]
        )
        loss = -sum(gather_object([sum(sentence) for sentence in log_probs])) / self.tokens
        if not math.isfinite(loss):
            raise Diverged
        translations = translator.translate(
            [pair["source"] for pair in own],
            num_beams=num_beams,
            batch_size=batch_size,
            raw=True,
            report_cut=False,  # early in training, most translations never end
        )
        references = [pair["target"] for pair in own]
        return score_translations(gather_object(translations), gather_object(references)) | {"loss": loss}
