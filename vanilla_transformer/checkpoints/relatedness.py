"""Whether checkpoints can be averaged, judged by their weights, as no file records which run made them.

Two runs learn their features in different orders, so their mean is noise although each of them translates.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

# Independent runs' matrices have a cosine of 0.00. In short runs, the first and last checkpoints' had 0.4.
MIN_COSINE = 0.02
LOSS_MARGIN = 0.1  # nats a token; neighbouring checkpoints differ by less
PROBE_SENTENCES, PROBE_LENGTH = 32, 12


def share_a_start(weights: Mapping[str, Tensor], model: nn.Module) -> bool:
    """Only parameters count, as a mask or a table is the same in every run."""
    cosines = [
        torch.cosine_similarity(weight.detach().flatten(), weights[name].flatten(), dim=0)
        for name, weight in model.named_parameters(remove_duplicate=False)
        if weight.dim() == 2 and weight.is_floating_point()
    ]
    return bool(torch.stack(cosines).median() >= MIN_COSINE)


class Probe:
    """One model's translations of random tokens. They stand in for a corpus, which `average` is not given."""

    @torch.no_grad()
    def __init__(self, model: Any) -> None:
        config = model.config
        length = min(PROBE_LENGTH, config.position_limit or PROBE_LENGTH)
        generator = torch.Generator().manual_seed(0)
        self.sources = torch.randint(config.vocab_size, (PROBE_SENTENCES, length), generator=generator)
        self.sources[:, -1] = config.eos_token_id
        self.targets = torch.full((PROBE_SENTENCES, 1), config.decoder_start_token_id)
        for _ in range(length):  # greedy search, whatever the checkpoint's own settings are
            likeliest = self._logits(model, self.targets)[:, -1:].argmax(dim=2)
            self.targets = torch.cat([self.targets, likeliest], dim=1)
        is_end = self.targets[:, 1:] == config.eos_token_id
        self.up_to_the_end = is_end.cumsum(dim=1) - is_end.long() == 0

    @torch.no_grad()
    def loss(self, model: Any) -> float:
        logits, labels = self._logits(model, self.targets[:, :-1]), self.targets[:, 1:]
        return nn.functional.cross_entropy(logits[self.up_to_the_end], labels[self.up_to_the_end]).item()

    def _logits(self, model: Any, decoder_input_ids: Tensor) -> Tensor:
        return model(self.sources, decoder_input_ids=decoder_input_ids, use_cache=False).logits


def is_worse_than_all(mean: Any, members: Iterable[Any], probes: list[Probe]) -> bool:
    """Runs with the same seed share a start, and may still drift too far apart to be averaged."""

    def loss(model: Any) -> float:
        return sum(probe.loss(model) for probe in probes) / len(probes)

    loss_of_mean = loss(mean)
    return all(loss_of_mean > loss(member) + LOSS_MARGIN for member in members)
