"""The best record that this processor has the features for, and whose tiles compute the right numbers."""

import ctypes
import logging
import os
from typing import Any, NamedTuple

import llvmlite.binding as llvm

from vanilla_transformer.errors import UserError
from vanilla_transformer.runtime import native, store
from vanilla_transformer.runtime.products.packed import Kind
from vanilla_transformer.runtime.products.processors import PORTABLE, PROCESSORS, Processor
from vanilla_transformer.runtime.products.tile_table import MOST_ROWS, MOST_VECTORS, TABLE, place_in_table

logger = logging.getLogger(__name__)
SETTING = "VANILLA_TRANSFORMER_PROCESSOR"


class Tiles(NamedTuple):
    processor: Processor
    table: Any  # of the functions' addresses
    owner: Any  # of the memory that holds their code


def processor() -> Processor:
    return _tiles().processor


def _candidates() -> list[Processor]:
    present = {feature[1:] for feature in native.host()[2].split(",") if feature.startswith("+")}
    usable = [record for record in PROCESSORS if present.issuperset(record.features)]
    if not (name := os.environ.get(SETTING)):
        return usable
    records = {record.name: record for record in PROCESSORS}
    if name not in records:
        raise UserError(f"{SETTING} cannot be {name!r}: choose one of {', '.join(records)}.")
    return [records[name]._replace(is_emulated=records[name] not in usable), *usable]


@native.once
def _tiles() -> Tiles:
    candidates = _candidates()
    key = (
        "tiles",
        store.source_digest(*store.KERNEL_SOURCES),
        native.host(),
        candidates[0],
        store.library_stamp("llvmlite"),
    )
    saved: Any = store.load(key, key)
    if saved is None:
        saved = _first_that_passes(candidates)
        store.save(key, key, *saved)
    notes, code = saved
    engine, table = native.loaded(bytes(code)), (ctypes.c_int64 * (len(Kind) * MOST_ROWS * MOST_VECTORS))()
    for name, size in notes["functions"].items():
        table[place_in_table(*size)] = engine.get_function_address(name)
    llvm.add_symbol(TABLE, ctypes.addressof(table))
    return Tiles(candidates[notes["candidate"]], table, engine)


def _first_that_passes(candidates: list[Processor]) -> tuple[dict[str, Any], bytes]:
    from vanilla_transformer.runtime.products import checking, tile

    for number, record in enumerate(candidates):
        sizes = list(tile.tile_sizes(record))
        try:
            code = checking.compiled(record, sizes)
            fault = None if record == PORTABLE else checking.fault_of(record, code)
        except RuntimeError:  # another release of LLVM may declare an instruction differently
            fault = None if record == PORTABLE else "LLVM does not take them"
            if not fault:
                raise
        if not fault:
            return {"candidate": number, "functions": {tile.tile_name(*size): size for size in sizes}}, code
        logger.warning(f"The {record.name} kernels are not used, as {fault}. Slower ones take their place.")
    raise AssertionError("The portable record is always a candidate.")
