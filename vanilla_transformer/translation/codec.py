"""Text to token ids and back: quick, safe in threads, and never taking text for a special token."""

import functools
import re
import threading

from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerBase, PreTrainedTokenizerFast

SMALLEST_PARALLEL_BATCH = 8  # fewer texts are done before the tokenizer's threads are awake
LANGUAGE_TAG = re.compile(r">>[\w-]+<<")  # tells a multilingual OPUS-MT model what to translate into

# Each call sets a transformers tokenizer's padding, or its choice of source or target vocabulary.
_tokenizer_state = threading.Lock()


def make_codec(tokenizer: PreTrainedTokenizerBase) -> "Codec":
    is_plain = type(tokenizer) is PreTrainedTokenizerFast and not tokenizer.clean_up_tokenization_spaces
    return BackendCodec(tokenizer) if is_plain else Codec(tokenizer)


class Codec:
    """Serves any tokenizer, such as Marian's, through its usual calls."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.tokenizer = tokenizer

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

    @functools.cached_property
    def language_tags(self) -> set[str]:
        return set(filter(LANGUAGE_TAG.fullmatch, self.tokenizer.get_vocab()))

    @functools.cached_property
    def blank_tokens(self) -> list[int]:
        """The output tokens that show nothing: spaces and special tokens."""
        size = len(getattr(self.tokenizer, "target_encoder", self.tokenizer))
        texts = self.decode([[token] for token in range(size)])
        return [token for token, text in enumerate(texts) if not text.strip()]


class BackendCodec(Codec):
    """Serves the tokenizers that `train` makes, from a copy of their Rust backend that nothing changes."""

    def __init__(self, tokenizer: PreTrainedTokenizerFast) -> None:
        super().__init__(tokenizer)
        self.backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        self.backend.no_padding()
        self.backend.no_truncation()
        self.backend.encode_special_tokens = True

    def encode(self, texts: list[str], is_target: bool = False) -> list[list[int]]:
        if len(texts) < SMALLEST_PARALLEL_BATCH:
            return [self.backend.encode(text).ids for text in texts]
        return [encoding.ids for encoding in self.backend.encode_batch_fast(texts)]

    def decode(self, rows: list[list[int]]) -> list[str]:
        if len(rows) < SMALLEST_PARALLEL_BATCH:
            return [self.backend.decode(row) for row in rows]
        return self.backend.decode_batch(rows)
