"""Generation settings: the paper's defaults, and their translation into options for our search.

Two entries of our own give the paper's decoding (section 6.1), which no stock setting expresses:
`length_penalty_alpha` and `max_extra_length`. Each gives way to its stock counterpart if the user sets that.
"""

from typing import Any

from transformers import GenerationConfig

from .configuration import VanillaTransformerConfig
from .search import SearchOptions

# Stored so that Seq2SeqTrainer does not fill in its 20. It stands for "no limit of the user's".
PLACEHOLDER_MAX_LENGTH = 512
STOCK_DEFAULTS = GenerationConfig._get_default_generation_params()
UNSETTABLE = ("length_penalty", "max_length", "num_beams")  # None for these means "not given"

SEARCH_READS = {
    *("num_beams", "num_return_sequences", "length_penalty", "length_penalty_alpha", "early_stopping"),
    *("max_length", "max_new_tokens", "max_extra_length", "min_length", "min_new_tokens"),
    *("bos_token_id", "pad_token_id", "eos_token_id", "decoder_start_token_id"),
    *("bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "no_repeat_ngram_size"),
    *("forced_bos_token_id", "forced_eos_token_id", "renormalize_logits", "transformers_version"),
}


def paper_generation_config(config: VanillaTransformerConfig) -> GenerationConfig:
    return GenerationConfig(
        num_beams=4,
        length_penalty_alpha=0.6,
        max_extra_length=50,
        max_length=PLACEHOLDER_MAX_LENGTH,
        suppress_tokens=sorted({config.pad_token_id, config.decoder_start_token_id} - {config.eos_token_id}),
        decoder_start_token_id=config.decoder_start_token_id,
        pad_token_id=config.pad_token_id,
        eos_token_id=config.eos_token_id,
    )


def merge_settings(
    model: Any, given: GenerationConfig | None, arguments: dict[str, Any]
) -> tuple[GenerationConfig, dict[str, Any]]:
    """The settings in force for one call, and the arguments that are not settings."""
    arguments = {
        name: value for name, value in arguments.items() if value is not None or name not in UNSETTABLE
    }
    settings, rest = model._prepare_generation_config(given, **arguments)
    stored = [config for config in (given, model.generation_config) if config is not None]

    def is_chosen(name: str, over: str) -> bool:
        configs = stored if getattr(given, over, None) is None else stored[:1]  # `given` outranks the model's
        return name in arguments or any(_holds_a_choice(config, name) for config in configs)

    if is_chosen("length_penalty", over="length_penalty_alpha") and "length_penalty_alpha" not in arguments:
        settings.length_penalty_alpha = None
    if is_chosen("max_length", over="max_extra_length") or settings.max_new_tokens is not None:
        if "max_extra_length" not in arguments:
            settings.max_extra_length = None
    elif getattr(settings, "max_extra_length", None) is not None:
        settings.max_length = None
    elif all(config.max_length is None for config in stored):
        settings.max_new_tokens = settings.max_length  # transformers' default counts new tokens
    return settings, rest


def _holds_a_choice(config: GenerationConfig, name: str) -> bool:
    value = getattr(config, name)
    # Seq2SeqTrainer writes every stock default into the config, this obscure one included.
    filled_in = config.assistant_lookbehind is not None and value == STOCK_DEFAULTS[name]
    placeholder = (
        name == "max_length" and value == PLACEHOLDER_MAX_LENGTH and hasattr(config, "max_extra_length")
    )
    return value is not None and not filled_in and not placeholder


def is_covered(settings: GenerationConfig) -> bool:
    """Every setting is one that our search reads, or has its default value."""
    return (
        all(
            name in SEARCH_READS
            or name.startswith("_")
            or value is None
            or (value == STOCK_DEFAULTS[name] if name in STOCK_DEFAULTS else value is False)
            for name, value in vars(settings).items()
        )
        and isinstance(settings.decoder_start_token_id, int)
        and len(_ids(settings.forced_eos_token_id)) <= 1
        and 1 <= settings.num_return_sequences <= settings.num_beams
    )


def to_search_options(
    settings: GenerationConfig, config: VanillaTransformerConfig, prefix_length: int = 1
) -> SearchOptions:
    end_tokens = _ids(settings.eos_token_id)
    # transformers never bans an end token as a bad word.
    bad_words = [
        tuple(word) for word in settings.bad_words_ids or () if len(word) != 1 or word[0] not in end_tokens
    ]
    suppressed, suppressed_first = (
        tuple(token for token in _ids(tokens) if 0 <= token < config.output_vocab_size)
        for tokens in (settings.suppress_tokens, settings.begin_suppress_tokens)
    )
    limits = [settings.max_new_tokens]
    if settings.max_new_tokens is None and settings.max_length is not None:
        limits = [settings.max_length - prefix_length]
    if config.learned_positions and config.max_position_embeddings:
        limits.append(config.max_position_embeddings - prefix_length + 1)
    alpha = getattr(settings, "length_penalty_alpha", None)
    return SearchOptions(
        start_token=settings.decoder_start_token_id,
        end_tokens=end_tokens,
        num_beams=settings.num_beams,
        num_results=settings.num_return_sequences,
        length_penalty=settings.length_penalty if alpha is None else alpha,
        paper_penalty=alpha is not None,
        early_stopping=settings.early_stopping,
        min_length=(
            (settings.min_length or 0) - prefix_length
            if settings.min_new_tokens is None
            else settings.min_new_tokens
        ),
        max_length=min((limit for limit in limits if limit is not None), default=None),
        max_extra_length=getattr(settings, "max_extra_length", None),
        banned_tokens=suppressed + tuple(word[0] for word in bad_words if len(word) == 1),
        banned_first_tokens=suppressed_first,
        banned_sequences=tuple(word for word in bad_words if len(word) > 1),
        no_repeat_ngram_size=settings.no_repeat_ngram_size or 0,
        forced_first_token=settings.forced_bos_token_id if prefix_length == 1 else None,
        forced_last_token=next(iter(_ids(settings.forced_eos_token_id)), None),
        renormalize=bool(settings.renormalize_logits),
    )


def is_valid(options: SearchOptions, vocab_size: int) -> bool:
    """What is not goes to transformers' loop, which has the error messages."""
    forced = [token for token in (options.forced_first_token, options.forced_last_token) if token is not None]
    banned = [*options.banned_tokens, *(token for word in options.banned_sequences for token in word)]
    return (
        options.limit(0) >= 1
        and options.no_repeat_ngram_size >= 0
        and all(
            0 <= token < vocab_size for token in (options.start_token, *options.end_tokens, *forced, *banned)
        )
    )


def _ids(value: Any) -> tuple[int, ...]:
    if value is None:
        return ()
    if hasattr(value, "tolist"):  # from torch or NumPy
        value = value.tolist()
    return (value,) if isinstance(value, int) else tuple(int(token) for token in value)
