"""Keeps what a model knew while it is fine-tuned, without the corpus that it learned that from.

The starting model translates random strings of its own words. At each step, the model in training is also
held to the starting model's probabilities on some of those.
"""

import copy
import random
from typing import Any

import torch
from torch import Tensor, nn

from vanilla_transformer.model.loss import IGNORED
from vanilla_transformer.training.loop.additions import Additions
from vanilla_transformer.translation.codec import Codec
from vanilla_transformer.translation.engine import Engine

FEWEST_STRINGS, MOST_STRINGS, TOKENS_A_STRING = 50, 4000, 10
SHORTEST, LONGEST = 3, 14  # words
FLATTENING = 30  # of Zipf's law, so that the commonest words do not fill the strings
SAMPLING = {"num_beams": 1, "do_sample": True, "top_k": 5, "max_new_tokens": 2 * LONGEST}


class Anchor:
    def __init__(
        self, start: Any, codec: Codec, tags: list[str], tokens_needed: float, device: torch.device
    ) -> None:
        self.teacher = copy.deepcopy(start).to(device).eval().requires_grad_(False)
        chance, vocabulary = random.Random(0), codec.vocabulary()
        # A vocabulary lists its tokens roughly from the commonest down.
        words = sorted(token for text, token in vocabulary.items() if _starts_a_word(text)) or sorted(
            vocabulary.values()
        )
        weights = [1 / (rank + FLATTENING) for rank in range(len(words))]
        ending = [*([vocabulary["."]] if "." in vocabulary else []), start.config.eos_token_id]
        longest = min(LONGEST, (start.config.position_limit or LONGEST + 3) - 3)
        sources = [
            [vocabulary[tag] for tag in chance.sample(tags, bool(tags))]
            + chance.choices(words, weights, k=chance.randint(min(SHORTEST, longest), longest))
            + ending
            for _ in range(int(min(MOST_STRINGS, max(FEWEST_STRINGS, tokens_needed / TOKENS_A_STRING))))
        ]
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            targets = [found[0].tokens for found in Engine(self.teacher).search(sources, SAMPLING)]
        self.pairs = Additions(list(zip(sources, targets, strict=True)), start.config.pad_token_id)

    def loss(self, model: nn.Module, tokens: float, seed: Any) -> Tensor:
        """The cross-entropy between the two models, which is least where they agree."""
        batch = {name: ids.to(self.teacher.device) for name, ids in self.pairs.batch(tokens, seed).items()}
        labels = batch.pop("labels")
        batch |= {"decoder_input_ids": self.teacher.prepare_decoder_input_ids_from_labels(labels)}
        with torch.no_grad():
            wanted = self.teacher(**batch, use_cache=False).logits[labels != IGNORED].float().softmax(dim=1)
        return nn.functional.cross_entropy(
            model(**batch, use_cache=False).logits[labels != IGNORED].float(), wanted
        )


def _starts_a_word(token: str) -> bool:
    """Chinese and Japanese words have no space before them."""
    return (token[0] in " ▁" and token[1:].isalpha()) or (token.isalpha() and token[0] >= "\u0e00")
