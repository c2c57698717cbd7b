"""The batches that the model trains on."""

import random
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from datasets import Dataset
from torch import Tensor, nn

from vanilla_transformer.model.loss import IGNORED
from vanilla_transformer.training.loop.variations import Variations


class PaddedPairs(torch.utils.data.Dataset):
    """An encoded corpus that a DataLoader reads a whole batch at a time, straight from Arrow."""

    def __init__(
        self, encoded: Dataset, pad_token_id: int, variations: Variations | None = None, seed: int = 0
    ) -> None:
        self.encoded = encoded.with_format("arrow")
        self.pad_token_id, self.variations, self.seed = pad_token_id, variations, seed

    def __len__(self) -> int:
        return len(self.encoded)

    def unvaried(self) -> PaddedPairs:
        return PaddedPairs(self.encoded, self.pad_token_id)

    def count_tokens(self, column: str, vocabulary: int) -> Tensor:
        """How often each token occurs there."""
        chunks = (chunk.flatten().to_numpy() for chunk in self.encoded[:][column].chunks)
        return torch.from_numpy(sum(np.bincount(ids, minlength=vocabulary) for ids in chunks))

    def __getitems__(self, indices: list[int]) -> dict[str, Tensor]:
        table = self.encoded[indices]
        sources, targets = table["input_ids"], table["labels"]
        if self.variations:
            chance = random.Random(repr((self.seed, indices)))  # each epoch has new batches
            pairs = zip(sources.to_pylist(), targets.to_pylist(), strict=True)
            varied = [self.variations(source, target, chance) for source, target in pairs]
            sources, targets = map(pa.array, zip(*varied, strict=True))
        input_ids, attention_mask = _pad(sources, self.pad_token_id)
        labels, _ = _pad(targets, IGNORED)
        return {"input_ids": input_ids, "attention_mask": attention_mask, "labels": labels}


def both_ways(batch: dict[str, Tensor], model: Any) -> dict[str, Tensor]:
    """Every second pair is turned round (after Ding et al. 2021), so both stacks learn from both languages.

    A turned pair's output starts from the end token, which tells the model the direction.
    """
    sides = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, IGNORED), batch["labels"]
    width = max(side.shape[1] for side in sides)
    sources, targets = (nn.functional.pad(side, (0, width - side.shape[1]), value=IGNORED) for side in sides)
    turned = torch.arange(len(sources), device=sources.device)[:, None] % 2 == 1
    sources, labels = targets.where(turned, sources), sources.where(turned, targets)
    decoder_input_ids = model.prepare_decoder_input_ids_from_labels(labels)
    decoder_input_ids[1::2, 0] = model.config.eos_token_id
    return {
        "input_ids": sources.masked_fill(sources == IGNORED, model.config.pad_token_id),
        "attention_mask": (sources != IGNORED).long(),
        "decoder_input_ids": decoder_input_ids,
        "labels": labels,
    }


def _pad(sentences: pa.Array | pa.ChunkedArray, filler: int) -> tuple[Tensor, Tensor]:
    lengths = pc.list_value_length(sentences).to_numpy()
    real = np.arange(lengths.max()) < lengths[:, None]  # [batch, length]
    ids = np.full(real.shape, filler, np.int64)
    ids[real] = pc.list_flatten(sentences).to_numpy()
    return torch.from_numpy(ids), torch.from_numpy(real).long()
