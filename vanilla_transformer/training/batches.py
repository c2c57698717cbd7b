"""Padded tensors straight from Arrow, without a Python list in between."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from datasets import Dataset
from torch import Tensor

IGNORED_LABEL = -100


class PaddedPairs(torch.utils.data.Dataset):
    """An encoded corpus that a DataLoader reads a whole batch at a time."""

    def __init__(self, encoded: Dataset, pad_token_id: int) -> None:
        self.encoded = encoded.with_format("arrow")
        self.pad_token_id = pad_token_id

    def __len__(self) -> int:
        return len(self.encoded)

    def __getitems__(self, indices: list[int]) -> dict[str, Tensor]:
        table = self.encoded[indices]
        input_ids, attention_mask = _pad(table["input_ids"], self.pad_token_id)
        labels, _ = _pad(table["labels"], IGNORED_LABEL)
        return {"input_ids": input_ids, "attention_mask": attention_mask, "labels": labels}


def _pad(sentences: pa.ChunkedArray, filler: int) -> tuple[Tensor, Tensor]:
    lengths = pc.list_value_length(sentences).to_numpy()
    real = np.arange(lengths.max()) < lengths[:, None]  # [batch, length]
    ids = np.full(real.shape, filler, np.int64)
    ids[real] = pc.list_flatten(sentences).to_numpy()
    return torch.from_numpy(ids), torch.from_numpy(real).long()
