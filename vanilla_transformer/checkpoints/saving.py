"""A model and its tokenizer, written the same way for checkpoints and for the finished model."""

from pathlib import Path

from transformers import PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils import logging


def save_model(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, folder: Path) -> None:
    had_bars = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()  # a bar for every save would bury the run's own
    try:
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
    finally:
        if had_bars:
            logging.enable_progress_bar()
