"""One byte-pair encoding for both languages (section 5.1) that gives back exactly the text it was given."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import regex
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerBase, PreTrainedTokenizerFast

from vanilla_transformer.errors import UserError

START, PAD, END = SPECIAL_TOKENS = ["<s>", "<pad>", "</s>"]

# Together these spell any text: a character outside the vocabulary is written as its UTF-8 bytes.
ASCII = [chr(code) for code in range(128)]
BYTE_TOKENS = [f"<0x{byte:02X}>" for byte in range(128, 256)]
MIN_VOCAB_SIZE = len(SPECIAL_TOKENS) + len(ASCII) + len(BYTE_TOKENS)

UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}]"  # scripts without spaces between words

# Merges stay inside these pieces. Letters never share one with punctuation, so no learned token can
# spell "</s>" or "<0x80>". A space belongs to the word after it, and stands for itself.
PIECE = "|".join(
    [
        r" ?[\p{L}\p{M}]{1,64}",
        r" ?\p{N}",  # digit by digit, so that a model can copy numbers it has never seen
        r" ?[^\s\p{L}\p{M}\p{N}]{1,16}",
        r"\s",
    ]
)

# A tokenizer is published with its model, and can be read like a word list. So that it holds no password
# or private name, a token must come from this many different pairs. A small corpus would be left with
# little but letters, so there the number is lower: 2, and one more for every hundred pairs.
MIN_PAIRS_PER_TOKEN, PAIRS_PER_STEP = 12, 100
# PIECE, but a word inside Chinese text is counted as the same word that it is elsewhere.
COUNTED_PIECE = regex.compile(
    rf" ?(?:{UNSPACED}[\p{{Lm}}\p{{M}}]*){{1,64}}| ?[[\p{{L}}\p{{M}}]--{UNSPACED}]{{1,64}}|{PIECE}", regex.V1
)
STARTS_UNSPACED = regex.compile(UNSPACED)


def train_tokenizer(texts: Iterable[str], vocab_size: int) -> PreTrainedTokenizerFast:
    """Learn at most `vocab_size` tokens from `texts`. The same texts always give the same tokenizer."""
    texts = list(texts)
    return _train(_lossless_tokenizer(models.BPE(byte_fallback=True)), texts, texts, vocab_size, 2)


def train_on_pairs(pairs: Sequence[tuple[str, str]], vocab_size: int) -> PreTrainedTokenizerFast:
    """As `train_tokenizer`, but a string that few pairs hold is no token, however often they repeat it."""
    min_pairs = min(MIN_PAIRS_PER_TOKEN, 2 + len(set(pairs)) // PAIRS_PER_STEP)
    texts = [text for pair in pairs for text in pair]
    if min_pairs == 2:
        return train_tokenizer(texts, vocab_size)
    return _train(
        Tokenizer(models.BPE(byte_fallback=True)), _distinct_pieces(pairs), texts, vocab_size, min_pairs
    )


def _distinct_pieces(pairs: Iterable[tuple[str, str]]) -> Iterator[list[str]]:
    """Each pair's pieces, once each. A sentence that came before adds nothing."""
    seen: set[str] = set()
    for pair in pairs:
        pieces: dict[str, str] = {}
        for sentence in map(str.strip, pair):
            if sentence not in seen:
                seen.add(sentence)
                spaced = sentence if STARTS_UNSPACED.match(sentence) else " " + sentence
                pieces |= {piece.lstrip(): piece for piece in COUNTED_PIECE.findall(spaced)}
        yield list(pieces.values())


def _train(
    learner: Tokenizer, material: Iterable[str | list[str]], texts: list[str], vocab_size: int, min_count: int
) -> PreTrainedTokenizerFast:
    """Merges are learned from `material`, and the alphabet from `texts`."""
    if vocab_size < MIN_VOCAB_SIZE:
        raise UserError(
            f"A vocabulary of {vocab_size} cannot spell every text: use {MIN_VOCAB_SIZE} or more."
        )
    alphabet = _choose_alphabet(texts, vocab_size)
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        min_frequency=min_count,
        special_tokens=SPECIAL_TOKENS + BYTE_TOKENS,
        initial_alphabet=alphabet,
        limit_alphabet=len(alphabet),
        show_progress=False,
    )
    learner.train_from_iterator(material, trainer)
    # Only the model is kept: the trainer marks byte tokens as special, and decoding would skip them.
    return wrap_tokenizer(_lossless_tokenizer(learner.model))


def wrap_tokenizer(backend: Tokenizer) -> PreTrainedTokenizerFast:
    """The stock transformers class, set up so that text which spells a special token stays text."""
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token=START,
        pad_token=PAD,
        eos_token=END,
        split_special_tokens=True,
        clean_up_tokenization_spaces=False,
        model_input_names=["input_ids", "attention_mask"],
    )


def readable_tokens(tokenizer: PreTrainedTokenizerBase, ids: Sequence[int]) -> list[str]:
    """One label for each id, with a word's leading space as a plain space.

    The bytes of a rare character are each labelled with that character and their place in it: "龘 1/3".
    """
    labels = tokenizer.convert_ids_to_tokens(list(ids))
    if " " not in tokenizer.get_vocab():  # SentencePiece, as in imported models, writes a space as U+2581
        labels = [label.replace("\u2581", " ") for label in labels]
    # Bytes that form no character come out of "surrogateescape" one by one, and keep their raw label.
    stream = bytes(int(label[1:-1], 16) if re.fullmatch("<0x[89A-F].>", label) else 0 for label in labels)
    position = 0
    for character in stream.decode(errors="surrogateescape"):
        size = len(character.encode(errors="surrogateescape"))
        if size > 1:
            labels[position : position + size] = [f"{character} {part + 1}/{size}" for part in range(size)]
        position += size
    return labels


def _choose_alphabet(texts: list[str], vocab_size: int) -> list[str]:
    """ASCII and the commonest other characters, leaving at least a quarter of the free tokens to merges."""
    counts: Counter[str] = Counter()
    for text in texts:
        if not text.isascii():
            counts.update(re.findall(r"[^\x00-\x7f]", text))
    room = (vocab_size - MIN_VOCAB_SIZE) * 3 // 4
    return ASCII + [character for character, _ in counts.most_common(room)]


def _lossless_tokenizer(model: models.Model) -> Tokenizer:
    tokenizer = Tokenizer(model)
    # A space in front gives the first word the tokens it has in mid-sentence. Chinese gets none: there it
    # would cost a token. The decoder takes the space away under exactly the same condition.
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend(" "), normalizers.Replace(Regex(rf"\A (?= *{UNSPACED})"), "")]
    )
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(PIECE), behavior="isolated")
    tokenizer.post_processor = processors.TemplateProcessing(
        single=f"$A {END}", pair=f"$A $B {END}", special_tokens=[(END, SPECIAL_TOKENS.index(END))]
    )
    tokenizer.decoder = decoders.Sequence(
        [decoders.ByteFallback(), decoders.Fuse(), decoders.Replace(Regex(rf"\A (?! *{UNSPACED})"), "")]
    )
    return tokenizer
