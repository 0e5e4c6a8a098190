"""Folds a SELECT of constants, one of which is undefined only where it is not chosen.

Exporters spell `where(n < 8, n, log(n))` so, and LOG then meets a 0.
"""

import numpy as np

from circlepass.ir import Array, Node, Value
from circlepass.ops import ELEMENTWISE, evaluate
from circlepass.rewrite import Numbers, Patch, Rule, Stage

_LONGEST_CHAIN = 12


class ChosenElements(Rule):
    roots = ("SELECT", "SELECT_V2")
    stage = Stage.PREPARE
    numbers = Numbers.EXACT
    shares = True

    def rewrite(self, op: Patch, node: Node) -> Value | None:
        condition, *branches = node.inputs
        if not condition.is_const or condition.shape != node.output.shape or not condition.size:
            return None
        if all(each.is_const for each in branches):
            return None
        chosen = np.asarray(condition.const)
        first, second = (
            _numbers(each, wanted, _LONGEST_CHAIN)
            for each, wanted in zip(branches, (chosen, ~chosen), strict=True)
        )
        if first is None or second is None:
            return None
        return op.constant(np.where(chosen, first, second), node.output.dtype)


def _numbers(value: Value, wanted: Array, depth: int) -> Array | None:
    """Evaluate `value` where it is `wanted`. Elsewhere one of those results is repeated."""
    node = value.made_by("CAST", *ELEMENTWISE)
    if value.quantization or (value.size != 1 and value.shape != wanted.shape):
        return None
    if (numbers := value.const) is not None:
        return (
            numbers if value.size == 1 else np.where(wanted, numbers, numbers.flat[wanted.argmax()])
        )
    if node is None or not depth:
        return None
    operands = []
    for each in node.inputs:
        if (operand := _numbers(each, wanted, depth - 1)) is None:
            return None
        operands.append(operand)
    results = evaluate(node, operands)
    return results[0] if results else None
