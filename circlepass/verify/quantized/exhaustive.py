"""Exhaustive trials for regions that apply one function to each element of an integer tensor."""

from __future__ import annotations

import math

import numpy as np

from circlepass.ir import Array, Graph, Node, Value
from circlepass.ir.constants import is_unpacked
from circlepass.ops import ELEMENTWISE, VIEWS, names
from circlepass.verify.quantized.float_reference import is_int_activation

_POINTWISE = ELEMENTWISE | names("CAST DEQUANTIZE FLOOR_DIV FLOOR_MOD PRELU QUANTIZE SELECT")
_MOST_TRIALS = 1024
_ORDERS = 4


def exhaustive_trials(old: Graph, new: Graph) -> list[list[Array]]:
    """Return trials in which the only input takes every value, and each element several of them.

    There are none unless both graphs compute an element from that one element alone.
    """
    if len(old.inputs) != 1 or not is_int_activation(source := old.inputs[0]) or not source.shape:
        return []
    nodes = [*old.nodes, *new.nodes]
    if not all(map(_is_pointwise, nodes)):
        return []
    limits = np.iinfo(source.dtype.numpy or np.int8)
    integers = np.arange(limits.min, limits.max + 1).astype(limits.dtype)
    shape = source.static_shape
    is_fixed = any(map(is_unpacked, (*old.outputs, *new.outputs)))
    if not is_fixed and all(_takes_any_size(node, source) for node in nodes):
        shape = (*[1] * (len(source.shape) - 1), integers.size)
    if not shape or math.prod(shape) * _MOST_TRIALS < integers.size:
        return []
    size, rng = math.prod(shape), np.random.default_rng(0)
    rounds = -(-max(integers.size, _ORDERS * size) // size)
    orders = [rng.permutation(integers) for _ in range(-(-rounds * size // integers.size))]
    return [[each] for each in np.concatenate(orders)[: rounds * size].reshape(rounds, *shape)]


def _is_pointwise(node: Node) -> bool:
    if node.op in VIEWS:
        return True
    if node.op == "GATHER":
        table = node.inputs[0]
        return table.buffer is not None and table.rank == 1 and not node.option("batch_dims")
    computed = {value.shape for value in node.inputs if not is_unpacked(value)}
    return (
        node.op in _POINTWISE
        and len(computed) <= 1
        and all(_is_uniform(value) for value in node.inputs if value.buffer is not None)
    )


def _is_uniform(constant: Value) -> bool:
    array, scheme = constant.array, constant.quantization
    is_one_scale = scheme is None or scheme.per_tensor
    return is_one_scale and array is not None and bool((array == array.flat[:1]).all())


def _takes_any_size(node: Node, source: Value) -> bool:
    constants = [] if node.op == "GATHER" else filter(is_unpacked, node.inputs)
    return node.op not in VIEWS and all(
        each.size == 1 and len(each.dims) <= len(source.dims) for each in constants
    )
