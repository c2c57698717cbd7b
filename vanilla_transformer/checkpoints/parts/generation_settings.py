"""A checkpoint's generation settings: refusing absurd ones, and completing those that are left out."""

from collections.abc import Callable
from typing import Any, NamedTuple

from transformers import GenerationConfig, PreTrainedConfig

from vanilla_transformer.checkpoints.parts.model_settings import CONFIG_FILE
from vanilla_transformer.checkpoints.parts.reading import Location, bad_setting, reading
from vanilla_transformer.model.configuration import VanillaTransformerConfig
from vanilla_transformer.model.hf_base import mended_generation_config, paper_generation_config
from vanilla_transformer.model.search import MAX_BEAMS

GENERATION_FILE = "generation_config.json"
MAX_LENGTH = 10_000  # tokens; a translation that never ends runs up to its limit
STOCK_MAX_LENGTH = 20  # transformers' default, which it has written into many checkpoints


class Rule(NamedTuple):
    allows: Callable[[Any], bool]
    expected: str


def read_generation_config(
    location: Location, model_settings: dict[str, Any], config: PreTrainedConfig
) -> GenerationConfig:
    """`model_settings` is the checkpoint's config.json, and `config` what was built from it."""
    is_ours = isinstance(config, VanillaTransformerConfig)
    file, stored = GENERATION_FILE, location.read_json(GENERATION_FILE)
    if is_ours and (stored is None or stored.get("_from_model_config")):
        # The mark shows that transformers made the file up, for a checkpoint that had lost its own.
        chosen = {name: value for name, value in (stored or {}).items() if value is not None}
        if chosen.get("max_length") == STOCK_MAX_LENGTH:
            del chosen["max_length"]
        stored = paper_generation_config(config).to_diff_dict() | chosen
    elif stored is None:  # older Marian checkpoints keep these settings in config.json
        known = vars(GenerationConfig())
        file, stored = CONFIG_FILE, {name: value for name, value in model_settings.items() if name in known}
    # Given `_from_model_config`, transformers would drop the settings of our own.
    stored = {name: value for name, value in stored.items() if name[:1] != "_"}
    for name in ("decoder_start_token_id", "eos_token_id", "pad_token_id"):
        if stored.get(name) is None:
            stored[name] = getattr(config, name)
    separate_size = config.target_vocab_size if is_ours else config.decoder_vocab_size
    rules = _rules(stored, max(config.vocab_size, separate_size or 0))
    for name, rule in rules.items():
        if stored.get(name) is not None and not rule.allows(stored[name]):
            raise bad_setting(location, file, name, stored[name], rule.expected)
    with reading(location, file):
        settings = GenerationConfig(**stored)
    return allow_whole_sentences(mended_generation_config(settings, config), config) if is_ours else settings


def has_stock_limit(settings: GenerationConfig) -> bool:
    """Nobody chose a length limit, so transformers would cut every translation at 20 tokens."""
    return settings.max_length in (None, STOCK_MAX_LENGTH) and settings.max_new_tokens is None


def allow_whole_sentences(settings: GenerationConfig, config: VanillaTransformerConfig) -> GenerationConfig:
    """Give the paper's length limit to settings that have none."""
    if has_stock_limit(settings) and getattr(settings, "max_extra_length", None) is None:
        paper = paper_generation_config(config)
        settings.max_length, settings.max_extra_length = paper.max_length, paper.max_extra_length
    return settings


def _rules(stored: dict[str, Any], vocab_size: int) -> dict[str, Rule]:
    longest = stored.get("max_new_tokens") or stored.get("max_length")
    token = _whole(0, vocab_size - 1)
    tokens = _list_of(token)
    one_or_more_tokens = Rule(
        lambda value: token.allows(value) or (tokens.allows(value) and bool(value)),
        f"{token.expected}, or a list of them",
    )
    # Ids past the vocabulary are harmless here, and remain when a vocabulary is pruned.
    any_ids = _list_of(_whole(0, 2**31))
    suppressed = Rule(
        lambda value: any_ids.allows(value) and not set(value).issuperset(range(vocab_size)),
        "a list of token ids that leaves some token allowed",
    )
    switch = Rule(lambda value: type(value) is bool, "true or false")
    unavailable = Rule(lambda value: not value, "null, as transformers no longer has that kind of search")
    groups = {
        ("num_beams", "num_return_sequences"): _whole(1, MAX_BEAMS),
        ("max_length",): _whole(2, MAX_LENGTH),  # it counts the start token
        ("max_new_tokens", "max_cache_len"): _whole(1, MAX_LENGTH),
        ("min_length", "min_new_tokens"): _whole(0, longest if type(longest) is int else MAX_LENGTH),
        ("max_extra_length",): _whole(0, MAX_LENGTH),
        ("no_repeat_ngram_size", "encoder_no_repeat_ngram_size"): _whole(0, MAX_LENGTH),
        ("top_k",): _whole(0, 2**31),
        ("length_penalty", "length_penalty_alpha"): _number(-10, 10),
        ("repetition_penalty", "encoder_repetition_penalty"): _number(0.01, 100),
        ("temperature",): _number(0.0001 if stored.get("do_sample") else 0, 100),
        ("top_p", "min_p", "typical_p", "epsilon_cutoff", "eta_cutoff"): _number(0, 1),
        ("max_time",): _number(0.001, 86_400),
        ("decoder_start_token_id", "bos_token_id", "pad_token_id", "forced_bos_token_id"): token,
        ("eos_token_id", "forced_eos_token_id"): one_or_more_tokens,
        ("suppress_tokens", "begin_suppress_tokens"): suppressed,
        ("bad_words_ids",): _list_of(Rule(lambda word: tokens.allows(word) and bool(word), tokens.expected)),
        ("do_sample", "use_cache", "renormalize_logits", "remove_invalid_values"): switch,
        ("early_stopping",): Rule(lambda value: value in (True, False, "never"), 'true, false or "never"'),
        ("num_beam_groups",): Rule(lambda value: value == 1, unavailable.expected),
        ("penalty_alpha", "dola_layers", "constraints", "force_words_ids"): unavailable,
    }
    return {name: rule for names, rule in groups.items() for name in names}


def _whole(low: int, high: int) -> Rule:
    return Rule(
        lambda value: type(value) is int and low <= value <= high, f"a whole number from {low} to {high:,}"
    )


def _number(low: float, high: float) -> Rule:
    return Rule(
        lambda value: type(value) in (int, float) and low <= value <= high, f"a number from {low} to {high:,}"
    )


def _list_of(item: Rule) -> Rule:
    return Rule(
        lambda value: isinstance(value, list) and all(map(item.allows, value)),
        f"a list in which each item is {item.expected}",
    )
