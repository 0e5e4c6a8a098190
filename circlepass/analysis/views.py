"""Operators that only change a shape, and how to tell one."""

from __future__ import annotations

from collections.abc import Callable

from circlepass.analysis.axes import keeps_order, permutation
from circlepass.analysis.symbols import Symbols
from circlepass.ir import DYNAMIC, Node, Shape, Value
from circlepass.ops import VIEWS, axis_cuts, data

_LONGEST = 2**31 - 1


def _moves_nothing(node: Node) -> bool:
    axes, shape = permutation(node), node.inputs[0].shape
    return axes is not None and shape is not None and keeps_order(shape, axes)


def _takes_everything(node: Node) -> bool:
    """Whether a slice leaves nothing out, even if its dynamic axes are as long as can be."""
    source, cuts = node.inputs[0], axis_cuts(node)
    if cuts is None or source.shape is None or 0 in source.shape or source.size != node.output.size:
        return False
    longest = [_LONGEST if size == DYNAMIC else size for size in source.shape]
    return all(each.keeps_all(1 if each.axis is None else longest[each.axis]) for each in cuts)


def _reverses_nothing(node: Node) -> bool:
    shape, axes = node.inputs[0].dims, node.inputs[1].ints
    return bool(axes) and all(shape[axis:][:1] == (1,) for axis in axes or ())


_ONLY_RESHAPES: dict[str, Callable[[Node], bool]] = {
    **dict.fromkeys(VIEWS, lambda _: True),
    **dict.fromkeys(("SPLIT", "SPLIT_V", "UNPACK"), lambda node: len(node.outputs) == 1),
    **dict.fromkeys(("SLICE", "STRIDED_SLICE"), _takes_everything),
    "PACK": lambda node: len(node.inputs) == 1,
    "REVERSE_V2": _reverses_nothing,
    "TRANSPOSE": _moves_nothing,
}


def reshaped_input(node: Node) -> Value | None:
    """The input whose elements `node` passes on, all of them and in their order."""
    return data(node) if _ONLY_RESHAPES[node.op](node) else None


def can_reshape_to(shape: Shape | None) -> bool:
    """Whether a RESHAPE can ask for `shape` with a constant. Runtimes disagree on what 0 means."""
    return shape is not None and shape.count(DYNAMIC) <= 1 and 0 not in shape


def has_same_shape(source: Value, view: Value) -> bool:
    """Whether two values with the same number of elements surely have the same shape."""
    if source.shape is None or source.shape != view.shape:
        return False
    if DYNAMIC not in source.shape or can_reshape_to(source.shape):
        return True
    symbols = Symbols()
    return symbols.shape(source) == symbols.shape(view)
