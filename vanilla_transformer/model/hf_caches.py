"""transformers' growing key/value cache, behind the cache contract of scope.py."""

import dataclasses
import warnings
from collections.abc import Callable

from transformers import EncoderDecoderCache
from transformers.modeling_outputs import Seq2SeqLMOutput

from .probing import is_compiling
from .scope import Cache, KeysAndValues, Layout

# transformers renamed the argument and the output field between 5.17 and 5.27.
_OUTPUT_FIELDS = {field.name for field in dataclasses.fields(Seq2SeqLMOutput)}
CACHE_NAME = "cache" if "cache" in _OUTPUT_FIELDS else "past_key_values"


def given_cache(
    cache: EncoderDecoderCache | None, past_key_values: EncoderDecoderCache | None
) -> EncoderDecoderCache | None:
    """The caller's cache under either name. Like transformers' own models, this warns of the old one."""
    if past_key_values is not None and CACHE_NAME == "cache" and not is_compiling():
        warnings.warn("`past_key_values` is deprecated: use `cache`.", FutureWarning, stacklevel=4)
    return past_key_values if cache is None else cache


def self_attention_cache(cache: EncoderDecoderCache, layout: Layout, heads: int) -> Cache:
    """Adds the new tokens' keys and values to those of the earlier ones."""

    def extend(layer_index: int, project: Callable[[], KeysAndValues]) -> KeysAndValues:
        keys, values = (layout.split_heads(rows, heads) for rows in project())
        return cache.self_attention_cache.update(keys, values, layer_index)

    return extend


def cross_attention_cache(cache: EncoderDecoderCache, layout: Layout, heads: int) -> Cache:
    """Projects the encoder's output on the first call only."""

    def recall(layer_index: int, project: Callable[[], KeysAndValues]) -> KeysAndValues:
        if not cache.is_updated.get(layer_index):
            keys, values = (layout.split_heads(rows, heads) for rows in project())
            cache.cross_attention_cache.update(keys, values, layer_index)
            cache.is_updated[layer_index] = True
        stored = cache.cross_attention_cache.layers[layer_index]
        return stored.keys, stored.values

    return recall
