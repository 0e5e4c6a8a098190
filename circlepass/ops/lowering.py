"""Circle's own operators and layouts, spelt in TFLite's builtins by their definitions."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TypeAlias

import numpy as np

from circlepass.ir import Activation
from circlepass.ir.dtypes import DYNAMIC, DType
from circlepass.ir.model import Model
from circlepass.ir.node import Node
from circlepass.ir.value import Value
from circlepass.ops.builder import Builder
from circlepass.ops.kinds import CIRCLE_ONLY, CLAMPS, SHUFFLED_FLOAT
from circlepass.ops.shapes import ShapeError, settle_shapes

Lowering: TypeAlias = Callable[[Builder, Node], Value | None]
"""Builds what a node of one float32 result computes, or returns None where it cannot."""


def lower(model: Model, lowerings: Mapping[str, Lowering]) -> None:
    """Expand each operator that has a lowering. No rule and no guard takes part."""
    for graph in model.graphs:
        nodes = [node for node in graph.nodes if node.op in lowerings]
        try:
            if any(node.op != "FULLY_CONNECTED" or is_circle_only(node) for node in nodes):
                settle_shapes(graph)
        except ShapeError:
            continue
        for node in nodes:
            op = Builder()
            is_float = [value.dtype for value in node.outputs] == [DType.FLOAT32]
            result = lowerings[node.op](op, node) if is_float else None
            if result is None or result.producer is None:
                continue
            graph.remove(node)
            for new in op.nodes:
                new.lineage = node.lineage
                graph.add(new, node.position)
            graph.swap_output(result.producer, result, node.output)
            # onert crashes on a tensor without a name.
            values = (each for new in op.nodes for each in (*new.inputs, *new.outputs) if each)
            for number, value in enumerate(values):
                value.name = value.name or f"{node.output.name}/lowered_{number}"


def is_circle_only(node: Node) -> bool:
    return node.op in CIRCLE_ONLY or node.option("weights_format") == SHUFFLED_FLOAT


def _normalised(op: Builder, x: Value, axes: list[int], epsilon: float) -> Value:
    power = op.MEAN(op.MUL(x, x), axes, keep_dims=True)
    return op.MUL(x, op.RSQRT(op.ADD(power, epsilon)))


def _rms_norm(op: Builder, node: Node) -> Value:
    x, gamma = node.inputs
    return op.MUL(_normalised(op, x, [(x.rank or 0) - 1], node.option("epsilon")), gamma)


def _instance_norm(op: Builder, node: Node) -> Value | None:
    x, gamma, beta = node.inputs
    if x.rank not in (3, 4) or (node.activation and node.activation not in CLAMPS):
        return None
    axes = [1, 2] if x.rank == 4 else [2]
    if x.rank == 3:  # There the channels come before the length.
        gamma, beta = op.RESHAPE(gamma, [-1, 1]), op.RESHAPE(beta, [-1, 1])
    centred = op.SUB(x, op.MEAN(x, axes, keep_dims=True))
    scaled = op.MUL(_normalised(op, centred, axes, node.option("epsilon")), gamma)
    return op.ADD(scaled, beta, fused_activation_function=node.activation)


def _rope(op: Builder, node: Node) -> Value | None:
    x, sin, cos = node.inputs
    if node.option("mode") or not x.shape or x.shape[-1] == DYNAMIC:
        return None
    axis = len(x.shape) - 1
    low, high = op.node("SPLIT", [axis, x], {"num_splits": 2}).outputs
    turned = op.CONCATENATION(op.NEG(high), low, axis=axis)
    return op.ADD(op.MUL(x, cos), op.MUL(turned, sin))


def _gru(op: Builder, node: Node) -> Value | None:
    x, input_weights, input_bias, state_weights, state_bias, state = node.inputs
    shape = x.static_shape
    unusual = node.activation not in (Activation.NONE, Activation.TANH) or state.is_variable
    if shape is None or shape[1:2] != (1,) or unusual or node.option("return_sequences"):
        return None

    def thirds(source: Value, weights: Value, bias: Value) -> list[Value]:
        gates = op.FULLY_CONNECTED(source, weights, bias)
        return op.node("SPLIT", [1, gates], {"num_splits": 3}).outputs

    for step in op.node("UNPACK", [x], {"num": shape[0], "axis": 0}).outputs:
        a, b = thirds(step, input_weights, input_bias), thirds(state, state_weights, state_bias)
        update, reset = op.LOGISTIC(op.ADD(a[0], b[0])), op.LOGISTIC(op.ADD(a[1], b[1]))
        candidate = op.TANH(op.ADD(a[2], op.MUL(reset, b[2])))
        state = op.ADD(op.MUL(update, state), op.MUL(op.SUB(1, update), candidate))
    return op.RESHAPE(state, [1, 1, -1])


def _unshuffled(op: Builder, node: Node) -> Value | None:
    x, weights, *bias = node.inputs
    stored = weights.array if is_circle_only(node) else None
    if stored is None or stored.dtype != np.float32 or len(stored) % 16:
        return None
    plain = stored.reshape(-1, stored.shape[1], 16).transpose(0, 2, 1).reshape(stored.shape)
    return op.FULLY_CONNECTED(x, plain, *bias, **node.options | {"weights_format": 0})


CIRCLE_LOWERINGS: dict[str, Lowering] = {
    "FULLY_CONNECTED": _unshuffled,
    "GRU": _gru,
    "INSTANCE_NORM": _instance_norm,
    "RMS_NORM": _rms_norm,
    "ROPE": _rope,
}
