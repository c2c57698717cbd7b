"""The `convert` command."""

import os
from pathlib import Path

from transformers import PreTrainedTokenizerBase

from vanilla_transformer.checkpoints.loading import load_checkpoint, quietly, read_settings
from vanilla_transformer.checkpoints.publishing import check_destination, write_whole
from vanilla_transformer.convert.ctranslate2 import save_ctranslate2, vocabularies
from vanilla_transformer.convert.marian import from_marian, to_marian
from vanilla_transformer.convert.marian_loading import load_marian
from vanilla_transformer.errors import UserError
from vanilla_transformer.model.configuration import VanillaTransformerConfig
from vanilla_transformer.model.modeling import VanillaTransformerForConditionalGeneration

FORMATS = ("marian", "ctranslate2")


def convert(
    source: str | os.PathLike[str],
    destination: str | os.PathLike[str],
    to: str | None = None,
    overwrite: bool = False,
) -> None:
    """Import a Marian checkpoint (a folder or Hub id), or export one of ours `to` another format."""
    if to is not None and to not in FORMATS:
        raise UserError(f"There is no format {to!r}: choose {' or '.join(FORMATS)}.")
    name = os.path.expanduser(source)  # noqa: PTH111 (a Hub id is not a path)
    folder = Path(destination).expanduser()
    check_destination(folder, name, overwrite)
    with quietly():
        model, tokenizer = _load(name, to)

        def write(staging: Path) -> None:
            if to == "ctranslate2":
                if tokenizer is None:
                    raise UserError(f"CTranslate2 needs the vocabulary: save the tokenizer in {name} too.")
                save_ctranslate2(model, staging, *vocabularies(model, tokenizer), tokenizer.unk_token)
            else:
                (to_marian(model) if to == "marian" else model).save_pretrained(staging)
            if tokenizer is not None:
                tokenizer.save_pretrained(staging)

        write_whole(folder, write, overwrite)


def _load(
    name: str, to: str | None
) -> tuple[VanillaTransformerForConditionalGeneration, PreTrainedTokenizerBase | None]:
    settings = read_settings(name)
    model_type = settings.get("model_type")
    if model_type == VanillaTransformerConfig.model_type:
        if to is None:
            raise UserError(f"{name} needs no import. To export it, add --to marian or --to ctranslate2.")
        return load_checkpoint(name)
    if model_type != "marian":
        raise UserError(f"{name} holds a model of type {model_type!r}: only Marian models can be imported.")
    if to == "marian":
        raise UserError(f"{name} is a Marian checkpoint already. To import it, leave out --to.")

    marian, tokenizer = load_marian(name, settings)
    model = from_marian(marian)
    for side in ("source", "target"):
        language = getattr(tokenizer, f"{side}_lang", None)
        setattr(model.config, f"{side}_language", language if isinstance(language, str) else None)
    return model, tokenizer
