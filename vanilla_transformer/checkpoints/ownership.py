"""Which files in a model's folder we wrote. All others are the user's, whatever their names."""

import hashlib
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from vanilla_transformer.checkpoints.cards import is_our_card

RECORD = "written_files.json"
SUMMARY, HISTORY, CURVES = "training_summary.json", "trainer_state.json", "training_curves.png"

# A card or code that was edited holds the user's work, and is theirs from then on. Edited settings or
# weights are still the model, which is what --overwrite asks to replace.
AUTHORED_SUFFIXES = (".md", ".py")


def describe(files: Iterable[Path]) -> dict[str, str | None]:
    """The content of RECORD: each file's name, with a digest if an edit would make it the user's."""
    return {file.name: _digest(file) for file in sorted(files)}


def our_files(folder: Path) -> set[str]:
    """The names of the files that we wrote, apart from RECORD itself."""
    present = {file.name for file in folder.glob("*") if file.is_file()}
    record = read_json(folder / RECORD)
    unchanged = {name for name in present & record.keys() if record[name] in (None, _digest(folder / name))}
    return unchanged | (present & _recognize(folder) - record.keys())


def perhaps_edited(folder: Path) -> set[str]:
    """Our card and code where no record has their digests, so that an edit would not show."""
    unrecorded = our_files(folder) - read_json(folder / RECORD).keys()
    return {name for name in unrecorded if name.endswith(AUTHORED_SUFFIXES)}


def read_json(file: Path) -> dict[str, Any]:
    """Empty if the file is missing or holds anything but a JSON object, as a user's file may."""
    try:
        content = json.loads(file.read_bytes())
    except OSError, ValueError:
        return {}
    return content if isinstance(content, dict) else {}


def _digest(file: Path) -> str | None:
    return hashlib.sha256(file.read_bytes()).hexdigest() if file.suffix in AUTHORED_SUFFIXES else None


def _recognize(folder: Path) -> set[str]:
    """Without a record, as after `save_pretrained`, a model consists of what its own settings call for."""
    config, tokenizer = read_json(folder / "config.json"), read_json(folder / "tokenizer_config.json")
    if config.get("model_type") in ("vanilla_transformer", "marian"):
        shards = read_json(folder / "model.safetensors.index.json").get("weight_map", {}).values()
        names = {"generation_config.json", "model.safetensors", "model.safetensors.index.json", *shards}
        for reference in config.get("auto_map", {}).values():
            module, _, class_name = reference.rpartition(".")
            _add_code(folder, module, class_name, names)
    elif "add_source_eos" in config:  # CTranslate2
        names = {"model.bin", *(f"{side}_vocabulary.json" for side in ("shared", "source", "target"))}
    else:
        return set()

    if tokenizer.get("tokenizer_class") == "MarianTokenizer" or "source_lang" in tokenizer:
        names |= {"tokenizer_config.json", "vocab.json", "source.spm", "target.spm"}
        names |= {"target_vocab.json"} if tokenizer.get("separate_vocabs") else set()
    elif tokenizer:
        names |= {"tokenizer_config.json", "tokenizer.json"}
    if "plan" in read_json(folder / SUMMARY):
        names |= {SUMMARY, HISTORY, CURVES}
    if is_our_card(_read_text(folder / "README.md")):
        names.add("README.md")
    return names | {"config.json"}


def _add_code(folder: Path, module: str, imported_name: str, names: set[str]) -> None:
    """Follow the model's imports. A file that lacks what is imported from it only shares the name."""
    code = _read_text(folder / f"{module}.py")
    if f"{module}.py" not in names and re.search(rf"\b{re.escape(imported_name)}\b", code):
        names.add(f"{module}.py")
        for sibling, name in re.findall(r"from \.(\w+) import \(?\s*(\w+)", code):
            _add_code(folder, sibling, name, names)


def _read_text(file: Path) -> str:
    return file.read_text(encoding="utf-8", errors="replace") if file.is_file() else ""
