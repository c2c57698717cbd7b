"""Generation settings: the paper's defaults, and their translation into options for our search.

Two entries of our own give the paper's decoding (section 6.1), which no stock setting expresses:
`length_penalty_alpha` and `max_extra_length`. Each gives way to its stock counterpart if the user sets that.
Settings are plain dictionaries here, as `vars(generation_config)` is, so transformers is not needed.
"""

import math
from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any

from .decoding import ModelFacts
from .hf_workarounds import PLACEHOLDER_MAX_LENGTH, STOCK_DEFAULTS, is_a_users_choice
from .sampling import Sampling
from .search import SearchOptions

Settings = Mapping[str, Any]

UNSETTABLE = ("length_penalty", "max_length", "num_beams")  # None for these means "not given"
COUNTS = (
    *("num_beams", "num_return_sequences", "no_repeat_ngram_size", "forced_bos_token_id"),
    *("max_length", "max_new_tokens", "max_extra_length", "min_length", "min_new_tokens"),
)
SEARCH_READS = {
    *COUNTS,
    *("length_penalty", "length_penalty_alpha", "early_stopping", "renormalize_logits"),
    *("bos_token_id", "pad_token_id", "eos_token_id", "decoder_start_token_id", "forced_eos_token_id"),
    *("bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "transformers_version"),
}
SAMPLING_READS = {"do_sample", *Sampling._fields}


def paper_settings(config: Any) -> dict[str, Any]:
    return {
        "num_beams": 4,
        "length_penalty_alpha": 0.6,
        "max_extra_length": 50,
        "max_length": PLACEHOLDER_MAX_LENGTH,
        "suppress_tokens": sorted(
            {config.pad_token_id, config.decoder_start_token_id} - {config.eos_token_id}
        ),
        "decoder_start_token_id": config.decoder_start_token_id,
        "pad_token_id": config.pad_token_id,
        "eos_token_id": config.eos_token_id,
    }


def search_options(stored: Settings, facts: ModelFacts, **arguments: Any) -> SearchOptions | None:
    """What `generate(**arguments)` would search with; None if it needs transformers' loop."""
    settings, rest = merge_settings(stored, {}, arguments)
    return None if rest else covered_options(settings, facts)


def merge_settings(
    stored: Settings, given: Settings, arguments: Settings
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The settings in force for one call, and the arguments that are not settings.

    Arguments outrank a given generation config, which outranks the model's stored one.
    """
    arguments = without_unset(arguments)
    settings = dict.fromkeys([*stored, *given])
    for layer in (STOCK_DEFAULTS, stored, given):
        settings |= {name: value for name, value in layer.items() if value is not None}
    rest = {name: value for name, value in arguments.items() if name not in settings}
    settings |= {name: value for name, value in arguments.items() if name in settings}

    def is_chosen(name: str, over: str) -> bool:
        layers = (given, stored) if given.get(over) is None else (given,)
        return name in arguments or any(is_a_users_choice(layer, name) for layer in layers)

    if is_chosen("length_penalty", over="length_penalty_alpha") and "length_penalty_alpha" not in arguments:
        settings["length_penalty_alpha"] = None
    if is_chosen("max_length", over="max_extra_length") or settings["max_new_tokens"] is not None:
        if "max_extra_length" not in arguments:
            settings["max_extra_length"] = None
    elif settings.get("max_extra_length") is not None:
        settings["max_length"] = None
    elif stored.get("max_length") is None and given.get("max_length") is None:
        settings["max_new_tokens"] = settings["max_length"]  # transformers' default counts new tokens
    return settings, rest


def without_unset(arguments: Settings) -> dict[str, Any]:
    return {name: value for name, value in arguments.items() if value is not None or name not in UNSETTABLE}


def covered_options(settings: Settings, facts: ModelFacts, prefix_length: int = 1) -> SearchOptions | None:
    """None if a setting is beyond our search, or is wrong: transformers' loop has the error messages."""
    samples = _sampling(settings) is not None
    is_covered = (
        all(
            name in SEARCH_READS
            or (samples and name in SAMPLING_READS)
            or name.startswith("_")
            or value is None
            or (value == STOCK_DEFAULTS[name] if name in STOCK_DEFAULTS else value is False)
            for name, value in settings.items()
        )
        and all(isinstance(settings.get(name), Integral | None) for name in COUNTS)
        and all(
            isinstance(settings.get(name), Real | None) for name in ("length_penalty", "length_penalty_alpha")
        )
        and settings["early_stopping"] in (True, False, None, "never")
        and isinstance(settings["decoder_start_token_id"], int)
        and len(_ids(settings["forced_eos_token_id"])) <= 1
        and 1 <= (settings["num_return_sequences"] or 0) <= (math.inf if samples else settings["num_beams"])
    )
    if not is_covered:
        return None
    options = to_search_options(settings, facts, prefix_length)
    forced = [token for token in (options.forced_first_token, options.forced_last_token) if token is not None]
    banned = [*options.banned_tokens, *(token for word in options.banned_sequences for token in word)]
    tokens = options.start_token, *options.end_tokens, *forced, *banned
    is_valid = options.limit(0) >= 1 and options.no_repeat_ngram_size >= 0 and all(options.banned_sequences)
    return options if is_valid and all(0 <= token < facts.output_vocab_size for token in tokens) else None


def to_search_options(settings: Settings, facts: ModelFacts, prefix_length: int = 1) -> SearchOptions:
    # NumPy's narrow integers would overflow in the search's sizes.
    settings = {**settings} | {
        name: int(settings[name]) for name in COUNTS if isinstance(settings.get(name), Integral)
    }
    end_tokens = _ids(settings["eos_token_id"])
    # transformers never bans an end token as a bad word.
    bad_words = [
        tuple(word) for word in settings["bad_words_ids"] or () if len(word) != 1 or word[0] not in end_tokens
    ]
    suppressed, suppressed_first = (
        tuple(token for token in _ids(tokens) if 0 <= token < facts.output_vocab_size)
        for tokens in (settings["suppress_tokens"], settings["begin_suppress_tokens"])
    )
    limits = [settings["max_new_tokens"]]
    if settings["max_new_tokens"] is None and settings["max_length"] is not None:
        limits = [settings["max_length"] - prefix_length]
    if facts.position_limit:
        limits.append(facts.position_limit - prefix_length + 1)
    alpha = settings.get("length_penalty_alpha")
    return SearchOptions(
        start_token=settings["decoder_start_token_id"],
        end_tokens=end_tokens,
        num_beams=settings["num_beams"],
        num_results=settings["num_return_sequences"],
        length_penalty=settings["length_penalty"] if alpha is None else alpha,
        paper_penalty=alpha is not None,
        early_stopping=settings["early_stopping"],
        min_length=(
            (settings["min_length"] or 0) - prefix_length
            if settings["min_new_tokens"] is None
            else settings["min_new_tokens"]
        ),
        max_length=min((limit for limit in limits if limit is not None), default=None),
        max_extra_length=settings.get("max_extra_length"),
        banned_tokens=suppressed + tuple(word[0] for word in bad_words if len(word) == 1),
        banned_first_tokens=suppressed_first,
        banned_sequences=tuple(word for word in bad_words if len(word) > 1),
        no_repeat_ngram_size=settings["no_repeat_ngram_size"] or 0,
        forced_first_token=settings["forced_bos_token_id"] if prefix_length == 1 else None,
        forced_last_token=next(iter(_ids(settings["forced_eos_token_id"])), None),
        renormalize=bool(settings["renormalize_logits"]),
        sampling=_sampling(settings),
    )


def _sampling(settings: Settings) -> Sampling | None:
    """None too for sampling with beams, and for values that transformers refuses or reads in its own way."""
    if settings["do_sample"] is not True or settings["num_beams"] != 1:
        return None
    given = Sampling(**{name: settings[name] for name in Sampling._fields if settings[name] is not None})
    is_valid = (
        isinstance(given.temperature, Real) and isinstance(given.top_p, Real) and type(given.top_k) is int
    )
    return (
        given
        if is_valid and 1e-30 < given.temperature < 1e30 and 0 < given.top_p <= 1 and given.top_k >= 0
        else None
    )


def _ids(value: Any) -> tuple[int, ...]:
    if value is None:
        return ()
    if hasattr(value, "tolist"):  # from torch or NumPy
        value = value.tolist()
    return (value,) if isinstance(value, int) else tuple(int(token) for token in value)
