"""A checkpoint as the kernels need it, kept between runs, so that translating needs no torch.

An entry serves only the very files, package source and libraries that it was made from.
"""

import json
import os
import sys
from pathlib import Path
from typing import Any, NamedTuple

from vanilla_transformer.model.decoding import ModelFacts
from vanilla_transformer.runtime import store
from vanilla_transformer.runtime.driving.runner import KernelDecoding
from vanilla_transformer.runtime.lowering import Code
from vanilla_transformer.runtime.products.selecting import processor
from vanilla_transformer.runtime.program import Program
from vanilla_transformer.text.hub_ids import is_hub_id
from vanilla_transformer.translation.codec import Codec, codec_from_json

GPU_DRIVERS = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg", "/dev/dri")


class Origin(NamedTuple):
    """Where a checkpoint lies, and how its files stand now."""

    name: str  # a folder's full path, or a Hub id
    revision: str | None
    files: list[tuple]

    @classmethod
    def of(cls, checkpoint: str | os.PathLike[str], revision: str | None) -> Origin | None:
        """None if there is no plain checkpoint there. The loader then says why, or finds an adapter."""
        name = os.path.expanduser(checkpoint)  # noqa: PTH111 (a Hub id is not a path)
        try:
            if Path(name).is_dir():
                folder = Path(name).resolve()
                name = str(folder)
            elif is_hub_id(name):
                from huggingface_hub import hf_hub_download

                folder = Path(hf_hub_download(name, "config.json", revision=revision)).parent
            else:
                return None
            files = [file for file in sorted(folder.iterdir()) if _may_be_read_by_the_loader(file)]
            if any(file.name.startswith("adapter_") for file in files):  # its base model lies elsewhere
                return None
            return cls(name, revision, [(str(file), *store.file_stamp(file)) for file in files])
        except Exception:  # the Hub's client passes on the errors of whichever HTTP library it uses
            return None


class Prepared(NamedTuple):
    decoding: KernelDecoding
    codec: Codec
    settings: dict[str, Any]  # for generation


def load(origin: Origin, precision: str, on_any_device: bool) -> Prepared | None:
    """With `on_any_device`, an entry serves only if torch would find no GPU, as when it was made."""
    saved = store.load((origin.name, origin.revision, precision), _key(origin))
    if saved is None:
        return None
    notes, block = saved
    if on_any_device and notes["without_gpu"] != _gpu_signs():
        return None
    decoding = KernelDecoding(
        Code(Program.from_json(notes["program"]), precision), block, ModelFacts(*notes["facts"])
    )
    return Prepared(decoding, codec_from_json(notes["codec"]), notes["settings"])


def save(origin: Origin, prepared: Prepared, has_gpu: bool) -> bool:
    decoding, codec, settings = prepared
    notes = {
        "program": decoding.code.program,
        "facts": decoding.facts,
        "codec": codec.to_json(),
        "settings": settings,
        "without_gpu": None if has_gpu else _gpu_signs(),
    }
    try:
        json.dumps(settings)
    except TypeError:  # one of transformers' own objects, such as a watermark's config
        return False
    name = origin.name, origin.revision, decoding.code.precision
    return notes["codec"] is not None and store.save(name, _key(origin), notes, decoding.block)


def code_is_as_on_disk() -> bool:
    """An entry follows the package's source, so it must not hide a patch made in this process."""
    choice: Any = sys.modules.get("vanilla_transformer.backends.choice")  # imported along with the model
    return not hasattr(choice, "code_is_as_imported") or choice.code_is_as_imported()


def _may_be_read_by_the_loader(file: Path) -> bool:
    """Not a text that someone translates into the model's folder, say."""
    return file.suffix in (".json", ".safetensors", ".spm", ".model") or file.name == "merges.txt"


def _key(origin: Origin) -> tuple:
    libraries = map(store.library_stamp, ("torch", "transformers", "tokenizers"))
    return origin.files, processor().name, store.source_digest(*store.PROGRAM_SOURCES), *libraries


def _gpu_signs() -> list:
    """What decides whether torch finds a GPU, besides torch's own version."""
    chosen = sorted(
        f"{name}={value}" for name, value in os.environ.items() if name.endswith("VISIBLE_DEVICES")
    )
    return [*chosen, *(driver for driver in GPU_DRIVERS if Path(driver).exists())]
