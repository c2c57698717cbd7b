"""Load a checkpoint whole or not at all, without running anything that came with it.

`from_pretrained` alone is forgiving: it fills missing weights at random, and replaces damaged generation
settings with its own. A model loaded like that still translates, only wrongly.
"""

import math
import os
import re
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

import torch
from transformers import AutoTokenizer, GenerationConfig, PreTrainedConfig, PreTrainedTokenizerBase
from transformers.utils import logging

from vanilla_transformer.errors import UserError
from vanilla_transformer.model.configuration import VanillaTransformerConfig
from vanilla_transformer.model.modeling import VanillaTransformerForConditionalGeneration

REPAIR = "Copy or save the whole checkpoint again."
# These would have transformers fetch a kernel from the Hub, or read the weights in another way.
UNSAFE_SETTING = re.compile("_implementation|quantization_config|transformers_weights")
_loading = threading.Lock()  # loading switches process-wide settings, in transformers and here


def load_checkpoint(
    path: str | os.PathLike[str], dtype: torch.dtype = torch.float32
) -> tuple[VanillaTransformerForConditionalGeneration, PreTrainedTokenizerBase]:
    """Return the model and tokenizer in a folder or Hub repository. Any fault in it is a `UserError`."""
    name = os.path.expanduser(path)  # noqa: PTH111 (a Hub id is not a path)
    with _loading, quietly():
        config = _load_config(name)
        with reading(name, "generation settings"):
            generation_config = GenerationConfig.from_pretrained(name)
        with reading(name, "tokenizer"):
            tokenizer = AutoTokenizer.from_pretrained(name, config=config, trust_remote_code=False)
        with reading(name, "weights"):
            model, report = VanillaTransformerForConditionalGeneration.from_pretrained(
                name,
                config=config,
                dtype=dtype,
                use_safetensors=True,  # never a pickle
                ignore_mismatched_sizes=True,  # so that they reach the report
                output_loading_info=True,
            )
    model.generation_config = generation_config
    check_weights(name, model, report)
    _check_tokenizer(name, tokenizer, config)
    return model, tokenizer


def read_settings(name: str) -> dict[str, Any]:
    """The config.json of a checkpoint of any kind."""
    folder = Path(name)
    if folder.is_file():
        raise UserError(f"{name} is a file. Give the checkpoint's folder.")
    if folder.is_dir() and not (folder / "config.json").exists():
        adapter = (folder / "adapter_config.json").exists()
        fix = "Merge the adapter into its model and save that." if adapter else "Give a folder that has one."
        raise UserError(f"{name} is not a checkpoint: it has no config.json. {fix}")
    try:
        settings, _ = PreTrainedConfig.get_config_dict(name)
    except (OSError, ValueError, TypeError) as error:
        if folder.is_dir():
            raise UserError(f"Cannot read {folder / 'config.json'}. {REPAIR}") from error
        raise UserError(
            f"{name} is neither a folder nor a model that can be reached on the Hub. Check the name."
        ) from error
    return {key: value for key, value in settings.items() if not UNSAFE_SETTING.search(key)}


def _load_config(name: str) -> VanillaTransformerConfig:
    settings = read_settings(name)
    model_type = settings.get("model_type")
    if model_type == "marian":
        raise UserError(
            f"{name} is a Marian checkpoint. Run `vanilla-transformer convert {name} DEST` first."
        )
    if model_type != VanillaTransformerConfig.model_type:
        raise UserError(
            f"{name} holds a model of type {model_type!r}. Give one made by `train` or `convert`."
        )
    with reading(name, "config.json"):
        return VanillaTransformerConfig.from_dict(settings)


def check_weights(name: str, model: torch.nn.Module, report: dict[str, Any]) -> None:
    faults = {
        "missing": report["missing_keys"],
        "of another shape than config.json says": [key for key, *_ in report["mismatched_keys"]],
        "not in the model that config.json describes": report["unexpected_keys"],
        "not finite": [key for key, weight in model.named_parameters() if not weight.isfinite().all()],
    }
    for fault, keys in faults.items():
        if keys:
            others = f" and {len(keys) - 1} more" if len(keys) > 1 else ""
            raise UserError(f"Weights in {name} are {fault}: {min(keys)}{others}. {REPAIR}")


def _check_tokenizer(name: str, tokenizer: PreTrainedTokenizerBase, config: VanillaTransformerConfig) -> None:
    def refuse(fault: str) -> NoReturn:
        raise UserError(f"The tokenizer in {name} does not belong to its model: {fault}. {REPAIR}")

    # Marian's tokenizer may hold a second vocabulary for the target side.
    source = tokenizer.get_vocab()
    target = getattr(tokenizer, "target_encoder", {})
    for vocabulary, rows in ((source, config.vocab_size), (target, config.output_vocab_size)):
        size = max(vocabulary.values(), default=-1) + 1
        # resize_token_embeddings can round the rows up, and imported models may have some to spare.
        rounded = [math.ceil(size / 2**power) * 2**power for power in (0, 3, 4, 5, 6, 7)]
        if size > rows or (vocabulary and tokenizer.is_fast and rows not in rounded):
            refuse(f"it has {size} tokens and the model {rows}")
    if not target and tokenizer.eos_token_id != config.eos_token_id:
        refuse(f"its end token is {tokenizer.eos_token_id} and the model's {config.eos_token_id}")


@contextmanager
def reading(name: str, part: str) -> Iterator[None]:
    """Whatever goes wrong inside becomes one line that names the damaged part."""
    try:
        yield
    except ImportError as error:
        raise UserError(
            f"The {part} of {name} needs a package that is missing ({_first_sentence(error)}). "
            "For OPUS-MT models, install vanilla-transformer[marian]."
        ) from error
    except Exception as error:  # the parsers share no error type, and `tokenizers` raises a bare Exception
        raise UserError(f"Cannot read the {part} of {name} ({_first_sentence(error)}). {REPAIR}") from error


def _first_sentence(error: Exception) -> str:
    return " ".join(str(error).split()).partition(". ")[0].rstrip(".")


@contextmanager
def quietly() -> Iterator[None]:
    """No loading bar and no report: what matters in the report becomes an error."""
    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    with warnings.catch_warnings(action="ignore"):
        logging.set_verbosity_error()
        logging.disable_progress_bar()
        try:
            yield
        finally:
            logging.set_verbosity(verbosity)
            if had_bars:
                logging.enable_progress_bar()
