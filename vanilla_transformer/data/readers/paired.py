"""Two text files with a common prefix, one sentence a line: train.en and train.de."""

from collections.abc import Iterator
from itertools import zip_longest
from pathlib import Path

from vanilla_transformer.data.readers.columns import CorpusQuery, Pair, choose_columns
from vanilla_transformer.errors import UserError
from vanilla_transformer.text.lines import read_lines, uncompressed


def files_with_prefix(prefix: Path) -> dict[str, Path]:
    """The files PREFIX.X, PREFIX.X.txt and PREFIX.X.gz, by X. A plain file hides its compressed copy."""
    files: dict[str, Path] = {}
    for file in sorted(prefix.parent.iterdir()) if prefix.parent.is_dir() else []:
        if file.name.startswith(prefix.name + ".") and file.is_file():
            files.setdefault(uncompressed(file).name[len(prefix.name) + 1 :].removesuffix(".txt"), file)
    return {side: file for side, file in files.items() if side}


def choose_files(files: dict[str, Path], query: CorpusQuery) -> list[Path]:
    # "train.tok.en" is not the English side of "train", unless it is asked for as "tok.en".
    sides = [side for side in files if "." not in side or side in (query.source, query.target)]
    try:
        return [files[sides[index]] for index in choose_columns(sides, [], query)]
    except UserError as error:
        raise UserError(
            f"Cannot tell which two files of {query.corpus} to pair. There are "
            f"{', '.join(file.name for file in files.values())}: give two endings as --source and --target."
        ) from error


def read_paired(source_file: Path, target_file: Path, encoding: str | None) -> Iterator[Pair]:
    """Line n of one file with line n of the other. Blank lines at the end of either do not count."""
    for source, target in zip_longest(read_lines(source_file, encoding), read_lines(target_file, encoding)):
        if source is not None and target is not None:
            yield source, target
        elif (source or target or "").strip():
            counts = [sum(1 for _ in read_lines(file, encoding)) for file in (source_file, target_file)]
            raise UserError(
                f"{source_file} has {counts[0]} lines but {target_file} has {counts[1]}: "
                "each line must translate the same line of the other file."
            )
