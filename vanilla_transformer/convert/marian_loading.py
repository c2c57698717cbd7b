"""Read a Marian checkpoint whole or not at all, without running anything that came with it."""

from pathlib import Path
from typing import Any

import torch
from transformers import (
    AutoTokenizer,
    GenerationConfig,
    MarianConfig,
    MarianMTModel,
    PreTrainedTokenizerBase,
)
from transformers.utils import cached_file

from vanilla_transformer.checkpoints.loading import check_weights, reading

TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json", "vocab.json", "source.spm")


def load_marian(name: str, settings: dict[str, Any]) -> tuple[MarianMTModel, PreTrainedTokenizerBase | None]:
    """`settings` is the checkpoint's config.json. The tokenizer is None if the checkpoint has none."""
    with reading(name, "config.json"):
        known = vars(MarianConfig())
        config = MarianConfig(
            **{key: value for key, value in settings.items() if key in known and key[0] != "_"}
        )
    with reading(name, "generation settings"):
        if _find(name, "generation_config.json"):
            generation_config = GenerationConfig.from_pretrained(name)
        else:  # older checkpoints keep them in config.json
            generation_config = GenerationConfig.from_model_config(dict(settings))
    with reading(name, "tokenizer"):
        tokenizer = None
        if any(_find(name, file) for file in TOKENIZER_FILES):
            tokenizer = AutoTokenizer.from_pretrained(name, config=config, trust_remote_code=False)
    with reading(name, "weights"):
        # Given a Hub id with only a pickle, transformers would ask a bot to open a pull request there.
        pickle = None if _find(name, "model.safetensors") else _find(name, "pytorch_model.bin")
        marian, report = MarianMTModel.from_pretrained(
            Path(pickle).parent if pickle else name,
            config=config,
            dtype=torch.float32,
            weights_only=True,  # a pickle may hold tensors and nothing else
            ignore_mismatched_sizes=True,  # so that they reach the report
            output_loading_info=True,
        )
    check_weights(name, marian, report)
    marian.generation_config = generation_config
    return marian, tokenizer


def _find(name: str, file: str) -> str | None:
    return cached_file(name, file, _raise_exceptions_for_missing_entries=False)
