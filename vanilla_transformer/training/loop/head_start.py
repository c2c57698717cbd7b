"""Starting weights that spare a new model its slowest lessons: which words belong together, and that the
decoder should look them up in the source. docs/benchmarks.md has what they are worth.
"""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor, nn

CONTEXTS = 2048  # the commonest tokens, by whose company all tokens are described
EMBEDDING_NORM, RANDOM_SHARE = 0.7, 0.3  # the random part tells apart tokens that always come together
SPARE_DIRECTIONS = 16  # make the randomised SVD more exact


@torch.no_grad()
def match_cross_attention(model: nn.Module) -> None:
    """Each head starts by seeking source tokens that resemble its query, and hands on what it finds.

    That is W^Q = W^K and W^O = the transpose of W^V, after Trockman and Kolter (2023).
    """
    for name, attention in model.named_modules():
        parts = [getattr(attention, f"{part}_proj", None) for part in ("q", "k", "v", "out")]
        if name.endswith(".cross_attention") and all(isinstance(part, nn.Linear) for part in parts):
            queries, keys, values, out = (part.weight for part in parts)  # type: ignore[union-attr]
            if queries.shape == keys.shape and values.shape == out.T.shape:
                keys.copy_(nn.init.orthogonal_(queries))
                out.copy_(nn.init.orthogonal_(values).T)


@torch.no_grad()
def embed_by_company(embeddings: Tensor, pairs: Iterable[list[int]]) -> None:
    """Tokens that occur in the same pairs start close together, as a word and its translation do.

    Each of the `pairs` is the tokens of both its sides. This is latent semantic analysis.
    """
    company = _count_company([np.unique(tokens) for tokens in pairs], len(embeddings))
    is_seen = company.any(dim=1)
    company = company[is_seen]
    chance = company.sum(dim=1, keepdim=True), company.sum(dim=0) / company.sum()
    company.div_(chance[0]).div_(chance[1]).log1p_()  # like pointwise mutual information, but 0 stays 0
    company = nn.functional.normalize(company.sub_(company.mean(dim=0)))

    rank = min(embeddings.shape[1], *company.shape)
    directions, strengths, _ = torch.svd_lowrank(company, min(rank + SPARE_DIRECTIONS, *company.shape))
    vectors = nn.functional.normalize((directions * strengths.sqrt())[:, :rank])
    rotation = nn.init.orthogonal_(vectors.new_empty(rank, embeddings.shape[1]))  # evens out the columns
    embeddings[is_seen] = EMBEDDING_NORM * vectors @ rotation + RANDOM_SHARE * embeddings[is_seen]


def _count_company(pairs: list[np.ndarray], vocabulary: int) -> Tensor:
    """How often each token shares a pair with each context. A long pair says less. [vocabulary, contexts]"""
    counts = np.bincount(np.concatenate(pairs), minlength=vocabulary)
    contexts = np.argsort(-counts, kind="stable")[: min(CONTEXTS, np.count_nonzero(counts))]
    column_of = np.full(vocabulary, -1)
    column_of[contexts] = np.arange(len(contexts))
    company = np.zeros((vocabulary, len(contexts)), np.float32)
    for tokens in pairs:
        columns = column_of[tokens]
        company[tokens[:, None], columns[columns >= 0]] += 1 / len(tokens)
    return torch.from_numpy(company)
