"""What the vocabulary of an imported OPUS-MT model asks of a corpus: language tags, and no unknown text."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from datasets import Dataset
from transformers import PreTrainedTokenizerBase

from vanilla_transformer.data.pairs import as_dataset, as_table
from vanilla_transformer.errors import UserError
from vanilla_transformer.translation.codec import LANGUAGE_TAG


def known_tags(tokenizer: PreTrainedTokenizerBase) -> list[str]:
    return sorted(filter(LANGUAGE_TAG.fullmatch, tokenizer.get_vocab()))


def with_tags(pairs: Dataset, tag: str | None, known: list[str]) -> Dataset:
    """Put `tag` before each source that has none of its own. A model with several tags needs one."""
    choices = " ".join(known)
    if tag and tag not in known:
        fix = f"use one of {choices}" if known else "it takes none, so leave out --language-tag"
        raise UserError(f"The model does not know the tag {tag}: {fix}.")
    if not known:
        return pairs
    table = as_table(pairs)
    sources = pc.utf8_ltrim_whitespace(table["source"])
    own = pc.struct_field(pc.extract_regex(sources, f"^(?P<tag>{LANGUAGE_TAG.pattern})"), "tag")
    for unknown in sorted(set(own.drop_null().unique().to_pylist()) - set(known)):
        raise UserError(f"The corpus has the tag {unknown}, which the model does not know: use {choices}.")
    needs_tag = pc.and_(own.is_null(), pc.not_equal(sources, ""))
    untagged = pc.sum(needs_tag).as_py()
    if untagged and not tag and len(known) > 1:
        raise UserError(
            f"The model writes several languages, and {untagged:,} sources do not say which: "
            f"add --language-tag with one of {choices}."
        )
    if not tag:
        return pairs
    tagged = pc.if_else(needs_tag, pc.binary_join_element_wise(tag, sources, " "), sources)
    return as_dataset(table.set_column(0, "source", tagged))


def without_unknown_text(
    encoded: Dataset, tokenizer: PreTrainedTokenizerBase
) -> tuple[Dataset, dict[str, int]]:
    """Leave out pairs with <unk>, which would teach the model to guess at words or to drop them."""
    if tokenizer.unk_token is None:  # our own tokenizers can spell any text
        return encoded, {}
    target_id = getattr(tokenizer, "target_encoder", {}).get(tokenizer.unk_token, tokenizer.unk_token_id)
    table = encoded.data.table
    in_source = _contains(table["input_ids"], tokenizer.unk_token_id)
    in_target = _contains(table["labels"], target_id) & ~in_source
    counts = {"source": int(in_source.sum()), "target": int(in_target.sum())}
    left_out = {f"{side} outside the model's vocabulary": count for side, count in counts.items() if count}
    return (encoded.select(np.flatnonzero(~(in_source | in_target))) if left_out else encoded), left_out


def _contains(sentences: pa.ChunkedArray, token: int) -> np.ndarray:
    found = np.zeros(len(sentences), bool)
    found[pc.list_parent_indices(sentences).filter(pc.equal(pc.list_flatten(sentences), token))] = True
    return found
