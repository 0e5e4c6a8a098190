"""A function of each element gives the same before and after the elements are copied."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from circlepass.ir import DType, Node, Value
from circlepass.ops import ELEMENTWISE, padded
from circlepass.passes.reparameterize.move_layers import Faster
from circlepass.passes.reparameterize.paths import COPIES, MOVES, Path, source_of
from circlepass.rewrite import Pass, Patch

_MAX_STEPS = 12


def _constant_axes(node: Node) -> set[int]:
    """The axes along which a constant operand has several elements, counted from the back."""
    shapes = (each.dims for each in node.inputs if each.is_const)
    return {n for shape in shapes for n, size in enumerate(shape, -len(shape)) if size != 1}


def _is_pointwise(node: Node) -> bool:
    """Whether its computed operands all have the result's shape."""
    if node.op not in ELEMENTWISE or node.output.dtype is not DType.FLOAT32:
        return False
    shape = node.output.shape
    return bool(shape) and all(each.is_const or each.shape == shape for each in node.inputs)


def _laid_out(op: Patch, constant: Value, axis: int | None, beside: Value) -> Value:
    shape = () if constant.size == 1 or axis is None else (constant.size or 0, *[1] * (-1 - axis))
    rank = constant.rank or 0
    if rank <= (beside.rank or 0) and constant.shape == padded(shape, rank):
        return constant
    return op.constant(np.asarray(constant.const).reshape(shape))


def _repeated(
    op: Patch, steps: Iterable[Node], values: dict[Value, Value], axis: int | None
) -> None:
    """Add to `values` what each step gives on them. Constants vary only along `axis` of those."""
    for node in steps:
        like = next(values[each] for each in node.inputs if each in values)
        inputs = [values.get(each) or _laid_out(op, each, axis, like) for each in node.inputs]
        op.take_activation(node)
        values[node.output] = op.clone(node, inputs, like=like)


def _steps_below(value: Value) -> list[Node]:
    """The operators that compute on `value` alone, with constants along one axis at most."""
    known, steps, axes = [value], list[Node](), set[int]()
    for each in known:
        if len(each.users) > _MAX_STEPS:
            continue
        for user in each.users:
            if user in steps or len(steps) == _MAX_STEPS or not _is_pointwise(user):
                continue
            is_ready = all(operand in known or operand.is_const for operand in user.inputs)
            if is_ready and len(axes | _constant_axes(user)) <= 1:
                axes |= _constant_axes(user)
                steps.append(user)
                known.append(user.output)
    return steps


class FunctionFirst(Faster):
    roots = COPIES
    shares = True

    def rewrite(self, op: Patch, node: Node) -> None:
        if node.output.dtype is not DType.FLOAT32 or source_of(op.context, node) is None:
            return
        end = node.output
        for _ in range(_MAX_STEPS):
            if (move := end.sole_user) is None or move.op not in MOVES:
                break
            end = move.output
        steps = _steps_below(end)
        # Constants that differ between the copies end the part that can move.
        for count in range(len(steps), 0, -1):
            axis = min((n for each in steps[:count] for n in _constant_axes(each)), default=None)
            if path := Path(end, axis).from_smallest(op.context, COPIES):
                self._move(op, path, end, steps[:count])
                return

    def _move(self, op: Patch, path: Path, end: Value, steps: list[Node]) -> None:
        values = {end: path.start}
        _repeated(op, steps, values, path.axis)
        for result in (each.output for each in steps):
            if result.is_visible or any(user not in steps for user in result.users):
                op.replace(result, path.repeated(op, values[result]))


class FunctionLast(Faster):
    roots = ("RESIZE_NEAREST_NEIGHBOR",)

    def rewrite(self, op: Patch, node: Node) -> Value | None:
        end = source_of(op.context, node)
        if end is None or not (found := _steps_above(node, end)):
            return None
        start, steps = found
        values = {start: op.clone(node, [start, node.inputs[1]], like=node.output)}
        _repeated(op, steps, values, -1)
        return values[end]


def _steps_above(reader: Node, end: Value) -> tuple[Value, list[Node]] | None:
    """The nearest value of which `end` is a function that only `reader` needs, and its steps."""
    steps: list[Node] = []
    operands = {end: None}
    while len(steps) < _MAX_STEPS:
        inside = {reader, *steps}
        ready = [v for v in operands if not v.is_visible and v.users.keys() <= inside]
        nodes = (v.producer for v in ready if v.producer and _is_pointwise(v.producer))
        if (node := next((n for n in nodes if _constant_axes(n) <= {-1}), None)) is None:
            break
        steps.insert(0, node)
        del operands[node.output]
        operands |= {each: None for each in node.inputs if not each.is_const}
        if len(operands) == 1:
            return next(iter(operands)), steps
    return None


PASSES = [
    Pass(
        "move_functions_to_small_tensors",
        "Swap an elementwise function with a nearest resize, a broadcast or another copy, where "
        "that is faster.",
        FunctionFirst,
        FunctionLast,
    )
]
