"""To and from transformers' Marian, the format of the OPUS-MT models.

Marian computes the paper's model under other names, but its position table has all the sines before all the
cosines. Nothing else treats one of the d_model features differently from another, so reordering them in every
weight turns one model into the other.
"""

import torch
from torch import Tensor
from transformers import GenerationConfig, MarianConfig, MarianMTModel

from vanilla_transformer.convert.limits import require_plain_heads
from vanilla_transformer.errors import UserError
from vanilla_transformer.model.configuration import VanillaTransformerConfig
from vanilla_transformer.model.embedding import sinusoidal_table
from vanilla_transformer.model.modeling import VanillaTransformerForConditionalGeneration

MARIAN_NAMES = {
    "self_attention": "self_attn",
    "self_attention_norm": "self_attn_layer_norm",
    "cross_attention": "encoder_attn",
    "cross_attention_norm": "encoder_attn_layer_norm",
    "feed_forward": "",
    "feed_forward_norm": "final_layer_norm",
}
SAME_FIELDS = (
    *("vocab_size", "d_model", "encoder_layers", "decoder_layers", "dropout", "scale_embedding"),
    *("decoder_start_token_id", "bos_token_id", "pad_token_id", "eos_token_id"),
)
EXPORTED_POSITIONS = 1024  # Marian needs a length limit; this is its default


def from_marian(marian: MarianMTModel) -> VanillaTransformerForConditionalGeneration:
    """A copy with the same logits, loss and translations."""
    model = VanillaTransformerForConditionalGeneration(_config_from_marian(marian))
    theirs = marian.state_dict()
    theirs["lm_head.bias"] = theirs["final_logits_bias"][0]
    order = _sines_first(marian.config.d_model).argsort()
    model.load_state_dict(
        {name: _reordered(name, theirs[_marian_name(name)], order) for name in model.state_dict()}
    )
    model.generation_config = _stock_settings(marian.generation_config)
    return model.to(marian.device, marian.dtype).eval()


def to_marian(model: VanillaTransformerForConditionalGeneration) -> MarianMTModel:
    """A copy with the same logits and greedy translations."""
    marian = MarianMTModel(_config_to_marian(model.config))
    order = _sines_first(model.config.d_model)
    weights = {
        _marian_name(name): _reordered(name, weight, order) for name, weight in model.state_dict().items()
    }
    weights["final_logits_bias"] = weights.pop("lm_head.bias", marian.final_logits_bias).view(1, -1)
    if marian.config.share_encoder_decoder_embeddings:
        weights["model.shared.weight"] = weights["model.encoder.embed_tokens.weight"]
    tables = {name: table for name, table in marian.state_dict().items() if "embed_positions" in name}
    marian.load_state_dict(weights | tables)
    marian.generation_config = _stock_settings(model.generation_config)
    return marian.to(model.device, model.dtype).eval()


def _marian_name(name: str) -> str:
    return ".".join(filter(None, (MARIAN_NAMES.get(part, part) for part in name.split("."))))


def _sines_first(d_model: int) -> Tensor:
    """For each of Marian's features, which of the paper's it is."""
    return torch.cat([torch.arange(0, d_model, 2), torch.arange(1, d_model, 2)])


def _reordered(name: str, weight: Tensor, order: Tensor) -> Tensor:
    """The weight with its d_model axis, if it has one, in the given order."""
    module = name.split(".")[-2]
    if module in ("out_proj", "fc2") or module.endswith("_norm"):  # these write the features
        return weight[order]
    return weight[:, order] if weight.dim() == 2 else weight  # the others read them, or are embeddings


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
    sinusoids = sinusoidal_table(config.max_position_embeddings, config.d_model)[
        :, _sines_first(config.d_model)
    ]
    learned = not all(
        torch.allclose(table, sinusoids.to(table), atol=1e-6)
        for table in (encoder.embed_positions.weight, decoder.embed_positions.weight)
    )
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


def _config_to_marian(config: VanillaTransformerConfig) -> MarianConfig:
    require_plain_heads(config, "Marian")
    if config.learned_positions:
        raise UserError(
            "Marian has no learned_positions: export this model to ctranslate2, or use it as it is."
        )
    return MarianConfig(
        **{field: getattr(config, field) for field in SAME_FIELDS},
        encoder_ffn_dim=config.d_ff,
        decoder_ffn_dim=config.d_ff,
        encoder_attention_heads=config.num_heads,
        decoder_attention_heads=config.num_heads,
        activation_function=config.activation,
        max_position_embeddings=EXPORTED_POSITIONS,
        decoder_vocab_size=config.output_vocab_size,
        share_encoder_decoder_embeddings=config.target_vocab_size is None,
        tie_word_embeddings=config.tie_word_embeddings,
        forced_eos_token_id=None,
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
