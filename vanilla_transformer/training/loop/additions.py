"""A pool of encoded pairs, from which a few at a time are drawn."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from vanilla_transformer.model.loss import IGNORED

Sentences = list[list[int]]
Batch = dict[str, Tensor]


class Additions:
    def __init__(self, pairs: list[tuple[list[int], list[int]]], pad_token_id: int) -> None:
        self.pairs, self.pad_token_id = pairs, pad_token_id
        self.mean_length = sum(len(target) for _, target in pairs) / max(1, len(pairs))

    def batch(self, tokens: float, seed: Any) -> Batch:
        """About that many target tokens. Each pair is as likely as any other."""
        random = np.random.default_rng(seed)
        count = min(len(self.pairs), max(1, round(tokens / self.mean_length)))
        pairs = [self.pairs[row] for row in random.choice(len(self.pairs), count, replace=False)]
        sources, labels = (
            pad_sequence([torch.tensor(pair[side], device="cpu") for pair in pairs], True, IGNORED)
            for side in (0, 1)
        )
        is_real = sources != IGNORED
        return {
            "input_ids": sources.where(is_real, self.pad_token_id),
            "attention_mask": is_real.long(),
            "labels": labels,
        }

    def added_to(self, batch: Batch, share: float, seed: Any) -> Batch:
        if not self.pairs:
            return batch
        more = self.batch(share * int((batch["labels"] != IGNORED).sum()), seed)
        fillers = {"input_ids": self.pad_token_id, "attention_mask": 0, "labels": IGNORED}
        for name, filler in fillers.items():
            parts = batch[name], more[name].to(batch[name].device)
            width = max(part.shape[1] for part in parts)
            more[name] = torch.cat(
                [nn.functional.pad(part, (0, width - part.shape[1]), value=filler) for part in parts]
            )
        return more
