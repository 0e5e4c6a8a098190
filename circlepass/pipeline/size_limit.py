"""Holds the written file to a limit on its size."""

from __future__ import annotations

from typing import NamedTuple

from circlepass.analysis.layers import LINEAR_LAYERS
from circlepass.errors import BudgetError
from circlepass.formats import Packed, pack
from circlepass.formats.byte_account import byte_account
from circlepass.formats.stripping import EXTRAS
from circlepass.ir import Model
from circlepass.ir.constants import packed_form
from circlepass.ir.copying import copy_model
from circlepass.pipeline.limits import LEAST, Limit


class TooLarge(BudgetError):
    """The file is over its limit, whatever is stripped."""


class Fitted(NamedTuple):
    model: Model
    packed: Packed
    stripped: dict[str, int]
    """What was left out, and the bytes that each part had."""


def within_size(model: Model, packed: Packed, limit: Limit) -> Fitted:
    """Strip a copy of `model`, whose file is `packed`, no further than it takes to fit."""
    room, best = 0 if limit == LEAST else limit, Fitted(model, packed, {})
    if packed.size <= room:
        return best
    copy = copy_model(model)
    size = pack(copy).size
    stripped = {"repeated vectors": packed.size - size} if size < packed.size else {}
    for extra in EXTRAS:
        if size <= room:
            break
        extra.strip(copy)
        if (saved := size - (size := pack(copy).size)) > 0:
            stripped[extra.name] = saved
    if size < packed.size:
        best = Fitted(copy, pack(copy), stripped)
    if limit != LEAST and best.packed.size > room:
        raise TooLarge(_shortfall(best.model, best.packed.size, room))
    return best


def least_size(model: Model) -> int:
    copy = copy_model(model)
    for extra in EXTRAS:
        extra.strip(copy)
    return pack(copy).size


def _shortfall(model: Model, size: int, limit: int) -> str:
    parts = ", ".join(f"{count:,} of {part}" for part, count in byte_account(model, size).items())
    message = f"the file does not fit into {limit:,} bytes: the least is {size:,}, with {parts}"
    weights = {packed_form(node.input(1)) for node in model.nodes() if node.op in LINEAR_LAYERS}
    if 2 * sum(len(each.buffer or ()) for each in weights if each.dtype.is_float) > size:
        message += ". Its weights are floats: `circlepass quantize --max-size` makes them smaller"
    return message
