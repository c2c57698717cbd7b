"""Where each of our weights lies in a Marian model.

Marian computes the paper's model under other names, but its position table has all the sines before all the
cosines. Nothing else treats one of the d_model features differently from another, so reordering them in every
weight turns one model into the other.
"""

import torch
from torch import Tensor
from transformers import MarianConfig, MarianMTModel

from vanilla_transformer.checkpoints.parts.reading import quietly
from vanilla_transformer.errors import UserError
from vanilla_transformer.model.configuration import VanillaTransformerConfig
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


def not_the_papers(format_name: str, evidence: str) -> UserError:
    return UserError(
        f"{format_name} computes the paper's model, and this one does not ({evidence}). A subclass, a "
        "patched method or an edit to model/ cannot be converted: undo the change, or use the model as it is."
    )


def marian_with_weights_of(
    model: VanillaTransformerForConditionalGeneration, positions: int, format_name: str
) -> MarianMTModel:
    """In fp32 on the CPU. Weights that the paper's model lacks are left out."""
    if any(".base_layer." in name for name in model.state_dict()):  # PEFT's name for an adapted layer
        raise UserError(f"{format_name} has no adapters: merge them into the model with merge_and_unload().")
    config = _config_to_marian(model.config, positions)
    with torch.device("meta"):
        shapes = {name: weight.shape for name, weight in MarianMTModel(config).state_dict().items()}
    ours = {marian_name(name): (name, weight) for name, weight in model.state_dict().items()}
    ours["final_logits_bias"] = ours.get(
        "lm_head.bias", ("lm_head.bias", torch.zeros(config.decoder_vocab_size))
    )
    if "model.encoder.embed_tokens.weight" in ours:
        ours["model.shared.weight"] = ours["model.encoder.embed_tokens.weight"]
    order, weights = sines_first(config.d_model), {}
    for their_name, shape in shapes.items():
        if "embed_positions" in their_name and not model.config.learned_positions:
            continue  # Marian computes its own sinusoids
        if their_name not in ours or ours[their_name][1].numel() != shape.numel():
            raise not_the_papers(format_name, f"it has no weight like Marian's {their_name}")
        name, weight = ours[their_name]
        weights[their_name] = reordered(name, weight.to("cpu", torch.float32), order).reshape(shape).clone()
    with quietly():
        return MarianMTModel.from_pretrained(None, config=config, state_dict=weights, dtype=torch.float32)


def marian_name(name: str) -> str:
    return ".".join(filter(None, (MARIAN_NAMES.get(part, part) for part in name.split("."))))


def sines_first(d_model: int) -> Tensor:
    """For each of Marian's features, which of the paper's it is."""
    return torch.cat([torch.arange(0, d_model, 2), torch.arange(1, d_model, 2)])


def reordered(name: str, weight: Tensor, order: Tensor) -> Tensor:
    """The weight with its d_model axis, if it has one, in the given order."""
    module = name.split(".")[-2]
    if module in ("out_proj", "fc2") or module.endswith("_norm"):  # their outputs are the features
        return weight[order]
    return weight[:, order] if weight.dim() == 2 else weight  # the features are the others' columns


def _config_to_marian(config: VanillaTransformerConfig, positions: int) -> MarianConfig:
    return MarianConfig(
        **{field: getattr(config, field) for field in SAME_FIELDS},
        encoder_ffn_dim=config.d_ff,
        decoder_ffn_dim=config.d_ff,
        encoder_attention_heads=config.num_heads,
        decoder_attention_heads=config.num_heads,
        activation_function=config.activation,
        max_position_embeddings=positions,
        decoder_vocab_size=config.output_vocab_size,
        share_encoder_decoder_embeddings=config.target_vocab_size is None,
        tie_word_embeddings=config.tie_word_embeddings,
        forced_eos_token_id=None,
    )
