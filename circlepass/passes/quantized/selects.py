"""A select that takes the larger or the smaller of two quantized tensors."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial

import numpy as np

from circlepass.ir import Node, Value
from circlepass.ops import SELECTS
from circlepass.ops.evaluation import Undefined
from circlepass.ops.integer_kernels import run_kernel
from circlepass.ops.quantization import quant_params
from circlepass.rewrite import Numbers, Patch, Rule, Stage

_GREATER = ("GREATER", "GREATER_EQUAL")


def extreme_of(select: Node, origin: Callable[[Value], Value] = lambda value: value) -> str | None:
    """MAXIMUM or MINIMUM, if its condition orders the origins of its branches."""
    condition, *branches = select.inputs
    order = condition.made_by(*_GREATER, "LESS", "LESS_EQUAL")
    if order is None or condition.shape != select.output.shape:
        return None
    compared, branches = [*map(origin, order.inputs)], [*map(origin, branches)]
    if compared not in (branches, branches[::-1]):
        return None
    return "MAXIMUM" if (compared == branches) == (order.op in _GREATER) else "MINIMUM"


def _before(conversion: str, value: Value) -> Value:
    node = value.made_by(conversion)
    return node.inputs[0] if node else value


class SameExtreme(Rule):
    roots = SELECTS
    stage = Stage.POLISH
    numbers = Numbers.QUANTIZED
    shares = True

    def extreme(self, op: Patch, node: Node) -> str | None:
        name, order = extreme_of(node, partial(_before, "DEQUANTIZE")), node.inputs[0].producer
        return name if name and order and _is_fine_enough(order) else None

    def rewrite(self, op: Patch, node: Node) -> Value | None:
        params, branches = quant_params(node.output), node.inputs[1:]
        if params is None or any(quant_params(each) != params for each in branches):
            return None
        name = self.extreme(op, node)
        return op.call(name, *branches, like=node.output) if name else None


def _is_fine_enough(order: Node) -> bool:
    """Whether the comparison tells neighbouring values apart. It works in steps of 1/256."""
    params = quant_params(order.inputs[0])
    if params is None:
        return not order.inputs[0].is_quantized
    low, high = params.all_values()[:-1], params.all_values()[1:]
    with suppress(Undefined):
        return bool(np.all(run_kernel(order, [low, high]) != run_kernel(order, [high, low])))
    return False


class RoundedExtreme(SameExtreme):
    """The comparison is coarse, or sees the branches before they get their common scale."""

    numbers = Numbers.REQUANTIZED

    def extreme(self, op: Patch, node: Node) -> str | None:
        def origin(value: Value) -> Value:
            is_branch = value in node.inputs[1:]
            return _before("DEQUANTIZE", _before("QUANTIZE", value) if is_branch else value)

        op.stop_at(*map(origin, node.inputs[1:]))
        return extreme_of(node, origin)
