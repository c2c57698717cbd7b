"""The `convert` command."""

import os
from pathlib import Path

import torch
from transformers import PreTrainedTokenizerBase

from vanilla_transformer.checkpoints.loading import Checkpoint
from vanilla_transformer.checkpoints.parts.reading import quietly
from vanilla_transformer.checkpoints.publishing import check_destination, write_whole
from vanilla_transformer.checkpoints.saving import save_model
from vanilla_transformer.convert.ctranslate2 import save_ctranslate2, tokens_by_id
from vanilla_transformer.convert.marian import from_marian, to_marian
from vanilla_transformer.errors import UserError
from vanilla_transformer.model.modeling import VanillaTransformerForConditionalGeneration

FORMATS = ("marian", "ctranslate2")


def convert(
    source: str | os.PathLike[str],
    destination: str | os.PathLike[str],
    to: str | None = None,
    overwrite: bool = False,
    revision: str | None = None,
) -> None:
    """Import a Marian checkpoint (a folder or Hub id), or export one of ours `to` another format.

    A LoRA adapter is merged into its base model first.
    """
    if to is not None and to not in FORMATS:
        raise UserError(f"There is no format {to!r}: choose {' or '.join(FORMATS)}.")
    name = os.path.expanduser(source)  # noqa: PTH111 (a Hub id is not a path)
    folder = Path(destination).expanduser()
    check_destination(folder, name, overwrite)
    model, tokenizer = _load(Checkpoint(name, revision), to)

    def write(staging: Path) -> None:
        if to is None:
            save_model(model, tokenizer, staging)
            return
        assert tokenizer is not None  # only an import can do without one
        if to == "marian":
            to_marian(model).save_pretrained(staging)
        else:
            save_ctranslate2(model, staging, *tokens_by_id(model, tokenizer), tokenizer.unk_token)
        tokenizer.save_pretrained(staging)

    with quietly():
        write_whole(folder, write, overwrite)


def _load(
    checkpoint: Checkpoint, to: str | None
) -> tuple[VanillaTransformerForConditionalGeneration, PreTrainedTokenizerBase | None]:
    name = checkpoint.location
    if checkpoint.is_marian and to == "marian":
        raise UserError(f"{name} is a Marian checkpoint already. To import it, leave out --to.")
    model = checkpoint.load_model(dtype=torch.float32)
    if to is None and not checkpoint.is_marian and not checkpoint.adapter:
        raise UserError(f"{name} needs no import. To export it, add --to marian or --to ctranslate2.")
    can_do_without = checkpoint.is_marian and to is None and not checkpoint.has_tokenizer
    tokenizer = None if can_do_without else checkpoint.load_tokenizer(model)
    if checkpoint.is_marian:
        with quietly():
            model = from_marian(model)
        model.config.source_language = getattr(tokenizer, "source_lang", None)
        model.config.target_language = getattr(tokenizer, "target_lang", None)
    return model, tokenizer
