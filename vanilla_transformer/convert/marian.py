"""To and from transformers' Marian, the format of the OPUS-MT models."""

import torch
from torch import Tensor
from transformers import GenerationConfig, MarianMTModel

from vanilla_transformer.checkpoints.parts.generation_settings import allow_whole_sentences, has_stock_limit
from vanilla_transformer.convert.limits import require_papers_function, require_plain_heads
from vanilla_transformer.convert.marian_layout import (
    SAME_FIELDS,
    marian_name,
    marian_with_weights_of,
    not_the_papers,
    reordered,
    sines_first,
)
from vanilla_transformer.errors import UserError
from vanilla_transformer.model.configuration import VanillaTransformerConfig
from vanilla_transformer.model.embedding import sinusoidal_table
from vanilla_transformer.model.modeling import VanillaTransformerForConditionalGeneration

EXPORTED_POSITIONS = 1024  # Marian needs a length limit; this is its default
EXPORTED_MAX_LENGTH = 512  # of a translation, as in OPUS-MT's checkpoints


def from_marian(marian: MarianMTModel) -> VanillaTransformerForConditionalGeneration:
    """A copy with the same logits, loss and translations, except that none is cut at 20 tokens."""
    model = VanillaTransformerForConditionalGeneration(_config_from_marian(marian))
    theirs = marian.state_dict()
    theirs["lm_head.bias"] = theirs["final_logits_bias"][0]
    order = sines_first(marian.config.d_model).argsort()
    weights = {}
    for name, weight in model.state_dict().items():
        if marian_name(name) not in theirs or theirs[marian_name(name)].shape != weight.shape:
            raise not_the_papers("Marian", f"Marian has no weight like {name}")
        weights[name] = reordered(name, theirs[marian_name(name)], order)
    model.load_state_dict(weights)
    require_papers_function(model, "Marian")  # the package's own source may have been edited
    model.generation_config = allow_whole_sentences(_stock_settings(marian.generation_config), model.config)
    return model.to(marian.device, marian.dtype).eval()


def to_marian(model: VanillaTransformerForConditionalGeneration) -> MarianMTModel:
    """A copy with the same logits and greedy translations."""
    require_plain_heads(model.config, "Marian")
    if model.config.learned_positions:
        raise UserError(
            "Marian has no learned_positions: export this model to ctranslate2, or use it as it is."
        )
    require_papers_function(model, "Marian")
    marian = marian_with_weights_of(model, EXPORTED_POSITIONS, "Marian")
    marian.generation_config = settings = _stock_settings(model.generation_config)
    if has_stock_limit(settings) or (settings.max_length or 0) > EXPORTED_POSITIONS:
        settings.max_length = EXPORTED_MAX_LENGTH
    return marian.to(model.device, model.dtype)


def _config_from_marian(marian: MarianMTModel) -> VanillaTransformerConfig:
    config, encoder, decoder = marian.config, marian.model.encoder, marian.model.decoder
    for field in ("ffn_dim", "attention_heads"):
        if getattr(config, f"encoder_{field}") != getattr(config, f"decoder_{field}"):
            raise UserError(
                f"This Marian model's encoder_{field} and decoder_{field} differ, and the paper's model has "
                "one size for both: run it with MarianMTModel."
            )
    # Whatever the config says, the stored weights decide what is tied and what the positions are.
    shared = config.share_encoder_decoder_embeddings
    tied = [marian.lm_head, encoder.embed_tokens] if shared else [marian.lm_head]
    learned = not all(_holds_sinusoids(stack.embed_positions.weight) for stack in (encoder, decoder))
    try:
        return VanillaTransformerConfig(
            **{field: getattr(config, field) for field in SAME_FIELDS},
            d_ff=config.encoder_ffn_dim,
            num_heads=config.encoder_attention_heads,
            activation="swish" if config.activation_function == "silu" else config.activation_function,
            label_smoothing=0.0,
            learned_positions=learned,
            max_position_embeddings=config.max_position_embeddings if learned else None,
            output_bias=bool(marian.final_logits_bias.any()),
            target_vocab_size=None if shared else config.decoder_vocab_size,
            tie_word_embeddings=config.tie_word_embeddings
            and all(torch.equal(module.weight, decoder.embed_tokens.weight) for module in tied),
        )
    except ValueError as error:
        raise UserError(
            f"This Marian model cannot be converted: {error} Run it with MarianMTModel."
        ) from error


def _holds_sinusoids(table: Tensor) -> bool:
    """True also if they were once rounded to half precision, whatever the table's type is now."""
    table = table.detach().to("cpu", torch.float32)
    length, d_model = table.shape
    error = (table - sinusoidal_table(length, d_model)[:, sines_first(d_model)]).abs().max()
    return bool(error <= 1e-6) or any(
        torch.equal(table, table.to(dtype).float()) and error <= torch.finfo(dtype).eps / 2
        for dtype in (torch.float16, torch.bfloat16)
    )


def _stock_settings(given: GenerationConfig) -> GenerationConfig:
    """The generation settings that transformers itself knows, in a form that it agrees to save."""
    known = vars(GenerationConfig())
    settings = {name: value for name, value in vars(given).items() if name in known and name[0] != "_"}
    if settings["length_penalty"] is None:  # the nearest that stock search has to the paper's penalty
        settings["length_penalty"] = getattr(given, "length_penalty_alpha", None)
    # Old checkpoints hold settings that their kind of search never reads, and saving refuses those.
    unread = [] if given.do_sample else ["temperature", "top_k", "top_p", "typical_p"]
    unread += [] if (given.num_beams or 1) > 1 else ["length_penalty", "early_stopping"]
    return GenerationConfig(**settings | dict.fromkeys(unread))
