"""Reading a checkpoint's tokenizer, and telling whether it is the one that the model was trained with."""

import codecs
import hashlib
import json
import math
from typing import Any, NoReturn

from transformers import AutoTokenizer, PreTrainedConfig, PreTrainedTokenizerBase

from vanilla_transformer.checkpoints.parts.model_settings import CONFIG_FILE
from vanilla_transformer.checkpoints.parts.reading import REPAIR, Location, bad_setting, reading
from vanilla_transformer.errors import UserError

SETTINGS_FILE = "tokenizer_config.json"
JSON_FILES = (SETTINGS_FILE, "tokenizer.json", "vocab.json", "special_tokens_map.json", "added_tokens.json")
FINGERPRINT = "tokenizer_fingerprint"  # its name in config.json


def has_tokenizer(location: Location) -> bool:
    return any(location.find(file) for file in (*JSON_FILES, "source.spm"))


def read_tokenizer(location: Location, config: PreTrainedConfig) -> PreTrainedTokenizerBase:
    if not has_tokenizer(location):
        raise UserError(f"{location} has no tokenizer: save the model's tokenizer there too.")
    for file in JSON_FILES:  # transformers' errors would not name the file
        location.read_json(file)
        if (path := location.find(file)) and path.read_bytes().startswith(
            (codecs.BOM_UTF8, codecs.BOM_UTF16_LE)
        ):
            raise UserError(
                f"The {file} of {location} starts with a byte-order mark, which transformers cannot read: "
                "save it as plain UTF-8."
            )
    stored = location.read_json(SETTINGS_FILE) or {}
    limit = stored.get("model_max_length")
    if limit is not None and not (type(limit) in (int, float) and limit >= 2):
        raise bad_setting(location, SETTINGS_FILE, "model_max_length", limit, "a whole number from 2 up")
    for name in ("source_lang", "target_lang"):
        if not isinstance(stored.get(name), str | None):
            raise bad_setting(location, SETTINGS_FILE, name, stored[name], "a language's code in quotes")
    with reading(location, "tokenizer"):
        tokenizer = AutoTokenizer.from_pretrained(
            location.name, config=config, trust_remote_code=False, **location.hub_options
        )
        tokenizer("a")  # some settings are first read here
    return tokenizer


def vocabularies(tokenizer: PreTrainedTokenizerBase) -> tuple[dict[str, int], dict[str, int]]:
    """The ids of the source's and of the target's tokens. Only Marian's tokenizer can have two sets."""
    source = tokenizer.get_vocab()
    return source, getattr(tokenizer, "target_encoder", source)


def fingerprint(tokenizer: PreTrainedTokenizerBase, tokens: int | None = None) -> dict[str, Any]:
    """A digest of the first `tokens` tokens, so that adding tokens later does not change it."""
    source, target = vocabularies(tokenizer)
    if tokens is None:
        tokens = _size(source)
    content: list[Any] = [sorted((index, token) for token, index in source.items() if index < tokens)]
    if target is not source:
        content.append(sorted(target.items()))
    if splitter := getattr(tokenizer, "spm_source", None):  # OPUS-MT's two directions can share a vocabulary
        content.append(splitter.id_to_piece(list(range(len(splitter)))))
    return {"tokens": tokens, "sha256": hashlib.sha256(json.dumps(content).encode()).hexdigest()}


def check_tokenizer(location: Location, tokenizer: PreTrainedTokenizerBase, model: Any) -> None:
    def refuse(fault: str, fix: str = REPAIR) -> NoReturn:
        raise UserError(f"The tokenizer in {location} does not belong to its model: {fault}. {fix}")

    config = model.config
    with reading(location, "tokenizer"):
        source, target = vocabularies(tokenizer)
        sizes = [(_size(source), config.vocab_size)]
        if target is not source:
            sizes.append((_size(target), model.get_output_embeddings().out_features))
    for size, rows in sizes:
        # resize_token_embeddings can round the rows up, and OPUS-MT's models may have any number to spare.
        rounded = [math.ceil(size / multiple) * multiple for multiple in (1, 8, 16, 32, 64, 128)]
        if size > rows or (tokenizer.is_fast and rows not in rounded):
            refuse(f"it has {size} tokens and the model {rows}")
    if target is source and tokenizer.eos_token_id != config.eos_token_id:
        refuse(f"its end token is {tokenizer.eos_token_id} and the model's {config.eos_token_id}")

    recorded = getattr(config, FINGERPRINT, None)
    if recorded is None:
        return
    if not isinstance(recorded, dict) or type(recorded.get("tokens")) is not int:
        raise bad_setting(location, CONFIG_FILE, FINGERPRINT, recorded, "null")
    # A model with fewer rows than it had then was given another vocabulary on purpose.
    if recorded["tokens"] <= config.vocab_size and fingerprint(tokenizer, recorded["tokens"]) != recorded:
        refuse(
            "the model was saved with other tokens",
            f"Put its own tokenizer back. If you retrained it with this one, delete {FINGERPRINT} from "
            "config.json.",
        )


def _size(vocabulary: dict[str, int]) -> int:
    return max(vocabulary.values(), default=-1) + 1
