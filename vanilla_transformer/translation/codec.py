"""Text to token ids and back: quick, safe in threads, and never taking text for a special token."""

import functools
import re
import threading
from typing import Any

from tokenizers import Tokenizer

SMALLEST_PARALLEL_BATCH = 8  # fewer texts are done before the tokenizer's threads are awake
LANGUAGE_TAG = re.compile(r">>[\w-]+<<")  # tells a multilingual OPUS-MT model what to translate into

# Each call sets a transformers tokenizer's padding, or its choice of source or target vocabulary.
_tokenizer_state = threading.Lock()


class Codec:
    max_length: int  # of a sentence, in tokens
    unknown_token: int | None  # None if every text can be spelled

    def encode(self, texts: list[str], is_target: bool = False) -> list[list[int]]:
        raise NotImplementedError

    def decode(self, rows: list[list[int]]) -> list[str]:
        raise NotImplementedError

    def vocabulary(self, is_target: bool = False) -> dict[str, int]:
        raise NotImplementedError

    def spellings(self, ids: list[int], is_target: bool) -> list[str]:
        """As the vocabulary has them."""
        return [self._by_id[is_target].get(token, "") for token in ids]

    @functools.cached_property
    def _by_id(self) -> list[dict[int, str]]:
        return [{token: text for text, token in self.vocabulary(side).items()} for side in (False, True)]

    def keep_no_words(self) -> None:
        """For a program of many threads. Each would fill a cache of its own, of some megabytes."""

    def to_json(self) -> dict[str, Any] | None:
        """What `codec_from_json` takes; None if the codec needs transformers."""
        return None

    @functools.cached_property
    def language_tags(self) -> set[str]:
        return set(filter(LANGUAGE_TAG.fullmatch, self.vocabulary()))

    @functools.cached_property
    def blank_tokens(self) -> list[int]:
        """The output tokens that show nothing: spaces and special tokens."""
        tokens = sorted(self.vocabulary(is_target=True).values())
        texts = self.decode([[token] for token in tokens])
        return [token for token, text in zip(tokens, texts, strict=True) if not text.strip()]


def make_codec(tokenizer: Any) -> Codec:
    from transformers import PreTrainedTokenizerFast

    if type(tokenizer) is not PreTrainedTokenizerFast or tokenizer.clean_up_tokenization_spaces:
        return TokenizerCodec(tokenizer)
    return BackendCodec(
        tokenizer.backend_tokenizer.to_str(), tokenizer.model_max_length, tokenizer.unk_token_id
    )


def codec_from_json(saved: dict[str, Any]) -> Codec:
    codec = BackendCodec(**saved["arguments"])
    codec.language_tags = set(saved["language_tags"])
    return codec


class TokenizerCodec(Codec):
    """Serves any tokenizer, such as Marian's, through its usual calls."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self.max_length, self.unknown_token = tokenizer.model_max_length, tokenizer.unk_token_id

    def encode(self, texts: list[str], is_target: bool = False) -> list[list[int]]:
        tokenizer, encoded = self.tokenizer, []
        specials, marks = tokenizer.all_special_tokens, (tokenizer.eos_token_id, tokenizer.pad_token_id)
        for text in texts:
            # Only where needed, as the option also hides a Python tokenizer's ordinary added tokens.
            spells_special = any(special in text for special in specials)
            side = {"text_target" if is_target else "text": text}
            with _tokenizer_state:
                ids = tokenizer(**side, split_special_tokens=spells_special, verbose=False)["input_ids"]
            if spells_special:  # SentencePiece hands on a run of unknown characters as one piece
                ids[:-1] = [tokenizer.unk_token_id if token in marks else token for token in ids[:-1]]
            encoded.append(ids)
        return encoded

    def decode(self, rows: list[list[int]]) -> list[str]:
        with _tokenizer_state:
            return [self.tokenizer.decode(row, skip_special_tokens=True) for row in rows]

    def vocabulary(self, is_target: bool = False) -> dict[str, int]:
        return (is_target and getattr(self.tokenizer, "target_encoder", None)) or self.tokenizer.get_vocab()


class BackendCodec(Codec):
    """Serves the tokenizers that `train` makes, from a copy of their Rust backend that nothing changes."""

    def __init__(self, definition: str, max_length: int, unknown_token: int | None) -> None:
        self.max_length, self.unknown_token = max_length, unknown_token
        self.backend = Tokenizer.from_str(definition)
        self.backend.no_padding()
        self.backend.no_truncation()
        self.backend.encode_special_tokens = True

    def __reduce__(self) -> tuple:
        return codec_from_json, (self.to_json(),)  # pickling the backend would lose the last setting above

    def keep_no_words(self) -> None:
        if resize := getattr(self.backend.model, "_resize_cache", None):
            resize(0)

    def to_json(self) -> dict[str, Any]:
        arguments = {
            "definition": self.backend.to_str(),
            "max_length": self.max_length,
            "unknown_token": self.unknown_token,
        }
        return {"arguments": arguments, "language_tags": sorted(self.language_tags)}

    def encode(self, texts: list[str], is_target: bool = False) -> list[list[int]]:
        if len(texts) < SMALLEST_PARALLEL_BATCH:
            return [self.backend.encode(text).ids for text in texts]
        return [encoding.ids for encoding in self.backend.encode_batch_fast(texts)]

    def decode(self, rows: list[list[int]]) -> list[str]:
        if len(rows) < SMALLEST_PARALLEL_BATCH:
            return [self.backend.decode(row) for row in rows]
        return self.backend.decode_batch(rows)

    def vocabulary(self, is_target: bool = False) -> dict[str, int]:
        return self.backend.get_vocab()
