"""Reads a parallel corpus."""

from pathlib import Path

import datasets

from vanilla_transformer.errors import UserError


def read_corpus(
    path: str | Path,
    source: str | None = None,
    target: str | None = None,
    *,
    encoding: str | None = None,
    split: str | None = None,
) -> datasets.Dataset:
    """The pairs in `path`, as columns `source` and `target`."""
    files = [Path(f"{path}.{language}") for language in (source, target)]
    if all(file.is_file() for file in files):
        sides = [
            file.read_bytes().decode(encoding or "utf-8-sig").removesuffix("\n").split("\n") for file in files
        ]
        if len(sides[0]) != len(sides[1]):
            raise UserError(
                f"{files[0]} has {len(sides[0])} lines but {files[1]} has {len(sides[1])}: align them."
            )
        return datasets.Dataset.from_dict({"source": sides[0], "target": sides[1]})
    table = datasets.load_dataset(str(path), split=split or "train").flatten()
    names = [name if name in table.column_names else f"translation.{name}" for name in (source, target)]
    return table.select_columns(names).rename_columns(dict(zip(names, ["source", "target"], strict=True)))
