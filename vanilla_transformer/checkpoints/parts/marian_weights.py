"""What the weight files of Marian checkpoints need before they can be trusted."""

import torch
from transformers import MarianConfig

from vanilla_transformer.checkpoints.parts.reading import REPAIR, Location
from vanilla_transformer.checkpoints.parts.weight_files import (
    PICKLE,
    SAFETENSORS,
    Weights,
    name_from_top,
    read_weights,
)
from vanilla_transformer.errors import UserError

SHARED, HEAD = "model.shared.weight", "lm_head.weight"
ENCODER, DECODER = "model.encoder.embed_tokens.weight", "model.decoder.embed_tokens.weight"


def read_marian_weights(location: Location, config: MarianConfig) -> Weights:
    """The weights that the checkpoint's author ran. Older checkpoints have only a pickle."""
    weights = read_weights(location, SAFETENSORS)
    # transformers 5 writes no pickles, whatever wrote the config beside one.
    by_transformers_4 = weights is None or (config.transformers_version or "4").startswith(("2.", "3.", "4"))
    if weights is None and (weights := read_weights(location, PICKLE)) is None:
        raise UserError(f"{location} has no weights: neither {SAFETENSORS} nor {PICKLE}. {REPAIR}")
    weights = name_from_top(weights)

    if config.share_encoder_decoder_embeddings and SHARED in weights:
        # transformers 5 shares this matrix between the stacks only if the last linear is tied too.
        weights = dict.fromkeys((ENCODER, DECODER), weights[SHARED]) | weights
    if config.tie_word_embeddings and HEAD in weights and DECODER in weights:
        # Many OPUS-MT files hold a last linear that was never trained. transformers 4 replaced it with the
        # embedding on loading. transformers 5 keeps it, and may since have trained it.
        if not by_transformers_4 and not torch.equal(weights[HEAD], weights[DECODER]):
            raise UserError(
                f"The config.json of {location} ties {HEAD} to the embeddings, but transformers 5 saved it "
                "with other values. If it was trained so, set tie_word_embeddings to false. If not, convert "
                "the checkpoint that this one was saved from."
            )
        del weights[HEAD]

    if not any("embed_positions" in name for name in weights):
        # Marian would fill a table of this length with sinusoids, and an imported model needs no table.
        config.max_position_embeddings = min(
            config.max_position_embeddings, MarianConfig.max_position_embeddings
        )
    return weights
