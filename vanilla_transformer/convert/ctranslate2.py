"""Export to CTranslate2.

Its own converter for Marian assumes a start embedding of zeros and a last token of padding. Our models
have neither, and fine-tuning moves even OPUS-MT's start embedding, so the weights are handed over directly.
"""

import os
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedTokenizerBase

from vanilla_transformer.checkpoints.parts.vocabulary import vocabularies
from vanilla_transformer.convert.limits import require_papers_function, require_plain_heads
from vanilla_transformer.errors import UserError
from vanilla_transformer.model.decoding import ModelFacts
from vanilla_transformer.model.hf_settings import merge_settings, to_search_options
from vanilla_transformer.model.hf_workarounds import STOCK_DEFAULTS
from vanilla_transformer.model.modeling import VanillaTransformerForConditionalGeneration

# CTranslate2 stores sinusoids as a table. This is twice its default limit on a source's tokens.
EXPORTED_POSITIONS = 2048
BANNED_BIAS = -1e4  # a token with this bias is never chosen, and float16 can still hold it
# These change greedy output, and a CTranslate2 folder has no place for them.
LACKING_SETTINGS = (
    *("do_sample", "min_length", "min_new_tokens", "forced_bos_token_id", "begin_suppress_tokens"),
    *("no_repeat_ngram_size", "repetition_penalty", "sequence_bias", "exponential_decay_length_penalty"),
    *("encoder_no_repeat_ngram_size", "encoder_repetition_penalty"),
)


def save_ctranslate2(
    model: VanillaTransformerForConditionalGeneration,
    folder: str | os.PathLike[str],
    tokens: list[str],
    target_tokens: list[str] | None = None,
    unknown_token: str | None = None,
) -> None:
    """Write what `ctranslate2.Translator(folder)` loads. `tokens[i]` is the text of id i."""
    try:
        from ctranslate2.specs import Activation, TransformerSpec
    except ImportError as error:
        raise UserError("CTranslate2 is not installed: install vanilla-transformer[ctranslate2].") from error

    config, target_tokens = model.config, target_tokens or tokens
    require_plain_heads(config, "CTranslate2")
    require_papers_function(model, "CTranslate2")
    start_token, end_token, banned_tokens = _special_tokens(model)
    spec = TransformerSpec.from_config(
        (config.encoder_layers, config.decoder_layers),
        config.num_heads,
        pre_norm=False,
        activation=Activation[config.activation.upper()],
    )
    with torch.no_grad():
        _set_stack(spec.encoder, spec.encoder.embeddings[0], model.model.encoder)
        _set_stack(spec.decoder, spec.decoder.embeddings, model.model.decoder)
        _set_linear(spec.decoder.projection, model.lm_head)
        if banned_tokens:
            bias = spec.decoder.projection.bias if config.output_bias else torch.zeros(len(target_tokens))
            spec.decoder.projection.bias = bias.index_fill(0, torch.tensor(banned_tokens), BANNED_BIAS)

    spec.register_source_vocabulary(tokens)
    spec.register_target_vocabulary(target_tokens)
    spec.config.bos_token = spec.config.decoder_start_token = target_tokens[start_token]
    spec.config.eos_token = target_tokens[end_token]
    spec.config.unk_token = unknown_token or target_tokens[config.pad_token_id]  # CTranslate2 requires one
    spec.validate()
    spec.optimize()  # stores tied weights once
    Path(folder).mkdir(parents=True, exist_ok=True)
    spec.save(os.fspath(folder))


def tokens_by_id(
    model: VanillaTransformerForConditionalGeneration, tokenizer: PreTrainedTokenizerBase
) -> tuple[list[str], list[str]]:
    """A token for each row of the source's and of the target's embedding."""

    def by_id(ids: dict[str, int], rows: int) -> list[str]:
        tokens = {index: token for token, index in ids.items()}
        return [tokens.get(index, f"<unused {index}>") for index in range(rows)]

    source, target = vocabularies(tokenizer)
    return by_id(source, model.config.vocab_size), by_id(target, model.config.output_vocab_size)


def _special_tokens(model: VanillaTransformerForConditionalGeneration) -> tuple[int, int, tuple[int, ...]]:
    """The start token, the end token and those never generated."""
    settings, _ = merge_settings(vars(model.generation_config), {}, {})
    options = to_search_options(settings, ModelFacts.of(model.config))
    lacking = [name for name in LACKING_SETTINGS if settings[name] not in (None, STOCK_DEFAULTS.get(name))]
    lacking += ["bad_words_ids of several tokens"] if options.banned_sequences else []
    lacking += ["eos_token_id other than one token"] if len(options.end_tokens) != 1 else []
    if lacking:
        raise UserError(
            f"A CTranslate2 model cannot store {', '.join(lacking)}: take that out of "
            "generation_config.json, and give translate_batch its own option where it has one."
        )
    return options.start_token, options.end_tokens[0], options.banned_tokens


def _set_stack(spec: Any, embeddings: Any, stack: Any) -> None:
    positions = stack.config.position_limit or EXPORTED_POSITIONS
    device = stack.embed_tokens.weight.device
    embeddings.weight = _stored(stack.embed_tokens.weight)
    spec.scale_embeddings = stack.embedding_scale
    spec.position_encodings.encodings = _stored(stack.embed_positions(torch.arange(positions, device=device)))
    for layer_spec, layer in zip(spec.layer, stack.layers, strict=True):
        own = layer.self_attention
        _set_linear(layer_spec.self_attention.linear[0], own.q_proj, own.k_proj, own.v_proj)
        _set_linear(layer_spec.self_attention.linear[1], own.out_proj)
        _set_norm(layer_spec.self_attention, layer.self_attention_norm)
        if cross := getattr(layer, "cross_attention", None):
            _set_linear(layer_spec.attention.linear[0], cross.q_proj)
            _set_linear(layer_spec.attention.linear[1], cross.k_proj, cross.v_proj)
            _set_linear(layer_spec.attention.linear[2], cross.out_proj)
            _set_norm(layer_spec.attention, layer.cross_attention_norm)
        _set_linear(layer_spec.ffn.linear_0, layer.feed_forward.fc1)
        _set_linear(layer_spec.ffn.linear_1, layer.feed_forward.fc2)
        _set_norm(layer_spec.ffn, layer.feed_forward_norm)


def _set_linear(spec: Any, *linears: nn.Linear) -> None:
    """CTranslate2 joins the linears that read the same input into one matrix."""
    spec.weight = _stored(torch.cat([linear.weight for linear in linears]))
    if linears[0].bias is not None:
        spec.bias = _stored(torch.cat([linear.bias for linear in linears]))


def _set_norm(sublayer_spec: Any, norm: nn.LayerNorm) -> None:
    sublayer_spec.layer_norm.gamma = _stored(norm.weight)
    sublayer_spec.layer_norm.beta = _stored(norm.bias)


def _stored(weight: torch.Tensor) -> torch.Tensor:
    return weight.detach().to("cpu", torch.float32)
