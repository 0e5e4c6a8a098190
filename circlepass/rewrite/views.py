"""Operators that only change a shape: how to tell one, and how to write one."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

from circlepass.analysis.symbols import Symbols
from circlepass.ir import DYNAMIC, Node, Shape, Value
from circlepass.ops import VIEWS, Builder, data_position, infer

MOVERS = ("RESHAPE", "TRANSPOSE")

_LONGEST = 2**31 - 1


def permutation(node: Node) -> Shape | None:
    """That of a TRANSPOSE, without negative entries."""
    axes = node.inputs[1].ints if node.op == "TRANSPOSE" else None
    return None if axes is None else tuple(axis % len(axes) for axis in axes)


def keeps_order(shape: Shape, axes: Shape) -> bool:
    """Whether the permutation `axes` moves only axes of size 1."""
    longer = [axis for axis in axes if shape[axis] != 1]
    return longer == sorted(longer)


def _moves_nothing(node: Node) -> bool:
    axes, shape = permutation(node), node.inputs[0].shape
    return axes is not None and shape is not None and keeps_order(shape, axes)


def _takes_everything(node: Node) -> bool:
    """Whether a slice leaves nothing out, even if its dynamic axes are as long as can be."""
    source, *bounds = node.inputs
    if source.shape is None or 0 in source.shape or source.size != node.output.size:
        return False
    if any(bound.ints is None for bound in bounds):
        return False
    if any(bounds[0].ints or ()) if node.op == "SLICE" else min(bounds[2].ints or (1,)) < 0:
        return False
    longest = Value(source.dtype, tuple(_LONGEST if n == DYNAMIC else n for n in source.shape))
    types = infer(replace(node, inputs=[longest, *bounds]))
    shape = types[0].shape if types else None
    return shape is not None and DYNAMIC not in shape and math.prod(shape) == longest.size


_ONLY_RESHAPES: dict[str, Callable[[Node], bool]] = {
    **dict.fromkeys(VIEWS, lambda _: True),
    **dict.fromkeys(("SPLIT", "SPLIT_V", "UNPACK"), lambda node: len(node.outputs) == 1),
    **dict.fromkeys(("SLICE", "STRIDED_SLICE"), _takes_everything),
    "PACK": lambda node: len(node.inputs) == 1,
    "TRANSPOSE": _moves_nothing,
}


def viewed(node: Node) -> Value | None:
    """The input whose elements `node` passes on, all of them and in their order."""
    return node.inputs[data_position(node.op)] if _ONLY_RESHAPES[node.op](node) else None


def is_spellable(shape: Shape | None) -> bool:
    """Whether a RESHAPE can ask for `shape` with a constant. Runtimes disagree on what 0 means."""
    return shape is not None and shape.count(DYNAMIC) <= 1 and 0 not in shape


def has_same_shape(source: Value, view: Value) -> bool:
    """For two values with the same number of elements."""
    if source.shape is None or source.shape != view.shape:
        return False
    if DYNAMIC not in source.shape or is_spellable(source.shape):
        return True
    symbols = Symbols()
    return symbols.shape(source) == symbols.shape(view)


def reshaped(op: Builder, source: Value, like: Value) -> Value | None:
    """A RESHAPE of `source` that can stand for `like`."""
    if not is_spellable(like.shape):
        return None
    result = op.RESHAPE(source, like.shape, like=like)
    result.shape = like.shape
    return result


def reshaped_as(op: Builder, source: Value, reshape: Node) -> Value:
    """`reshape` on `source`, with the same target, be that computed or constant."""
    old = reshape.output
    result = op.node("RESHAPE", [source, *reshape.inputs[1:]], reshape.options, [old]).output
    result.shape = old.shape
    return result


def can_stand_for(source: Value, old: Value) -> bool:
    """A graph output needs an operator of its own."""
    return not old.is_visible or (source.producer is not None and not source.is_visible)


def passed_on(op: Builder, source: Value, old: Value) -> Value:
    """`source` in the place of its equal `old`: by a RESHAPE where there has to be an operator."""
    return source if can_stand_for(source, old) else reshaped(op, source, old) or source
