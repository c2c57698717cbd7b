"""A model and its tokenizer, written the same way by `train`, `convert` and `average`."""

from pathlib import Path

from transformers import PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils import logging

from vanilla_transformer.checkpoints.parts.vocabulary import FINGERPRINT, fingerprint


def save_model(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase | None, folder: Path) -> None:
    """The config records which tokenizer this is, so that the loader can refuse any other."""
    had_bars = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()  # a bar for every save would bury the run's own
    try:
        if tokenizer is not None:
            setattr(model.config, FINGERPRINT, fingerprint(tokenizer))
            tokenizer.save_pretrained(folder)
        model.save_pretrained(folder)
    finally:
        if had_bars:
            logging.enable_progress_bar()
