"""The folder that a conversion writes to. A failure leaves it as it was."""

import tempfile
from collections.abc import Callable
from pathlib import Path

from vanilla_transformer import model as model_package
from vanilla_transformer.errors import UserError

# What a saved model consists of, in any of the formats. Other files are the user's, and are left alone.
MODEL_FILES = [
    *("config.json", "generation_config.json", "adapter_config.json", "adapter_model.safetensors"),
    *("model.safetensors", "model.safetensors.index.json", "model-*-of-*.safetensors", "pytorch_model.bin"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "target_vocab.json", "merges.txt", "source.spm", "target.spm"),
    *("model.bin", "shared_vocabulary.json", "source_vocabulary.json", "target_vocabulary.json"),
    *(file.name for file in Path(model_package.__file__).parent.glob("[!_]*.py")),
]


def check_destination(folder: Path, source: str, overwrite: bool) -> None:
    if folder.exists() and not folder.is_dir():
        raise UserError(f"{folder} is a file: give a folder as the destination.")
    if folder.resolve() == Path(source).resolve():
        raise UserError(f"Writing to {folder} would replace the source: choose another destination.")
    if not overwrite:
        _refuse(folder, _model_files(folder))


def write_whole(folder: Path, write: Callable[[Path], None], overwrite: bool) -> None:
    """Have `write` fill a temporary folder, and only then put its files in the place of an earlier model."""
    is_new = not folder.exists()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".converting-", dir=folder) as staging:
            write(Path(staging))
            # config.json goes first and comes last, so a mix of two models is never loaded.
            files = sorted(Path(staging).iterdir(), key=lambda file: file.name == "config.json")
            if not overwrite:
                _refuse(folder, [file for file in files if (folder / file.name).exists()])
            for file in _model_files(folder):
                file.unlink()
            for file in files:
                file.replace(folder / file.name)
    except UserError:
        raise
    except Exception as error:  # safetensors and tokenizers have errors of their own for a full disk
        cause = " ".join(str(error).split())
        raise UserError(f"Cannot write to {folder} ({cause}): choose another destination.") from error
    finally:
        if is_new and folder.is_dir() and not any(folder.iterdir()):
            folder.rmdir()


def _model_files(folder: Path) -> list[Path]:
    return [file for pattern in MODEL_FILES for file in folder.glob(pattern)]


def _refuse(folder: Path, in_the_way: list[Path]) -> None:
    if in_the_way:
        raise UserError(
            f"{folder} already holds a model or a file named like part of one ({in_the_way[0].name}): "
            "choose another destination, or add --overwrite."
        )
