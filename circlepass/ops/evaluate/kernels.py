"""The table of kernels, and the checks that they share."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from circlepass.ir import Activation
from circlepass.ir.dtypes import DYNAMIC, Array
from circlepass.ir.node import Node
from circlepass.limits import MAX_FOLDED_BYTES
from circlepass.ops.kinds import CLAMPS
from circlepass.ops.shapes import ShapeError, infer

Kernel: TypeAlias = Callable[..., Any]
"""Takes the node and an array for each input. Gives the one result, or a list of them."""

KERNELS: dict[str, Kernel] = {}


class Undefined(Exception):
    """The runtime would fail on these operands, or runtimes would disagree."""


def kernel(*ops: str) -> Callable[[Kernel], Kernel]:
    def register(function: Kernel) -> Kernel:
        KERNELS.update(dict.fromkeys(ops, function))
        return function

    return register


def expect(condition: object) -> None:
    if not condition:
        raise Undefined


def evaluate(node: Node, operands: Sequence[Array | None]) -> list[Array] | None:
    """The node's results, or None where they are in doubt or past the limit on size.

    An absent input is None, and a quantized one its codes.
    """
    try:
        expect(node.op in KERNELS and _has_modest_results(node))
        with np.errstate(all="ignore"):
            found = KERNELS[node.op](node, *operands)
        results = [np.asarray(each) for each in (found if isinstance(found, list) else [found])]
        expect([each.shape for each in results] == [value.shape for value in node.outputs])
    except (Undefined, ShapeError, ValueError, IndexError, TypeError, ArithmeticError):
        return None  # All but the first mean operands or options that do not fit the operator.
    return results


def _has_modest_results(node: Node) -> bool:
    """Judged by inference, before anything is allocated: a file can declare any shape."""
    types = infer(node)
    if types is None:
        return False
    total = 0
    for (_, shape), value in zip(types, node.outputs, strict=True):
        if shape is None or DYNAMIC in shape or value.dtype.numpy is None:
            return False
        total += math.prod(shape) * value.dtype.numpy.itemsize
    return total <= MAX_FOLDED_BYTES


def finished(node: Node, result: Array) -> Array:
    """A computed result after the fused activation.

    Some kernels clamp an infinity to the largest float and others keep it, so none is accepted.
    """
    expect(result.dtype.kind != "f" or np.isfinite(result).all())
    if not node.activation:
        return result
    expect(node.activation in CLAMPS)
    low, high = CLAMPS[Activation(node.activation)]
    result = np.maximum(result, result.dtype.type(low))
    return np.asarray(result if high == math.inf else np.minimum(result, result.dtype.type(high)))
