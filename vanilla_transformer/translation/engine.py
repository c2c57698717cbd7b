"""Token ids in, hypotheses out, at a chosen precision."""

from typing import Any

import torch

from ..model.search import Hypothesis, SearchOptions, beam_search
from ..model.steps import TorchSteps

PRECISIONS = ("fp32", "bf16", "int8")


class Engine:
    def __init__(self, model: Any, precision: str = "fp32") -> None:
        self.model = model.bfloat16() if precision == "bf16" else model

    @torch.inference_mode()
    def search(
        self, sources: list[list[int]], options: SearchOptions, batch_size: int | None = None
    ) -> list[list[Hypothesis]]:
        results = []
        for start in range(0, len(sources), batch_size or 64):
            batch = sources[start : start + (batch_size or 64)]
            results += beam_search(TorchSteps(self.model, batch), list(map(len, batch)), options)
        return results

    @torch.inference_mode()
    def score(self, sources: list[list[int]], targets: list[list[int]]) -> list[list[float]]:
        scores = []
        for source, target in zip(sources, targets, strict=True):
            labels = torch.tensor([target])
            logits = self.model(torch.tensor([source]), labels=labels).logits[0].float()
            scores.append(logits.log_softmax(1).gather(1, labels.T)[:, 0].tolist())
        return scores
