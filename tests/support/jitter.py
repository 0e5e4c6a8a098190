"""Moves a model's numbers a little, to show how much of a difference is rounding."""

import numpy as np

from circlepass.ir import Buffer, DType
from circlepass.ir.copying import copy_model
from circlepass.ops import Builder

_JITTERED_ELEMENTS = 1 << 16


def _nudged(array, amount, rng):
    """Whole numbers stay, since they may be ids, masks or a mask's fill."""
    if array.dtype.kind != "f":
        return array
    factors = np.where(array == np.floor(array), 1, 1 + amount * rng.uniform(-1, 1, array.shape))
    return np.asarray(array * factors).astype(array.dtype)


def jittered_model(model, amount, rng):
    """With its smaller weights, and all that it quantizes, moved by a fraction `amount`."""
    model = copy_model(model)
    for graph in model.graphs:
        graph.changed = True
        for value in graph.values:
            small = value.dtype.is_float and (value.size or 0) <= _JITTERED_ELEMENTS
            array = value.array if small else None
            if array is not None and np.modf(64 * np.modf(array)[0])[0].any():
                value.buffer = Buffer.of(_nudged(array, amount, rng))
        _scale_before_rounding(graph, 1 + amount)
    return model


def _scale_before_rounding(graph, factor):
    for node in graph.nodes:
        if node.op == "QUANTIZE" and node.inputs[0].dtype is DType.FLOAT32:
            op = Builder()
            graph.remove(node)
            node.inputs = [op.MUL(node.inputs[0], factor, like=node.inputs[0])]
            for each in (*op.nodes, node):
                graph.add(each, node.position)
