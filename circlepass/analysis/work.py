"""How much an operator has to do, in any runtime. A target turns that into time."""

from __future__ import annotations

from math import prod

from circlepass.ir import DYNAMIC, Node, Shape, Value
from circlepass.ir.wiring import Wiring
from circlepass.ops import LAYERS, data

FAST_TAPS = 25
"""The largest depthwise filter for which XNNPACK has a kernel."""

_USUAL_SIZE = 32
"""This stands in for a dynamic size."""


def usual_shape(value: Value) -> Shape:
    return tuple(_USUAL_SIZE if size == DYNAMIC else size for size in value.dims)


def elements(value: Value) -> int:
    return prod(usual_shape(value))


def products(node: Node) -> int:
    """The multiplications of a layer, and 0 for any other operator."""
    if node.op not in LAYERS or not (weights := usual_shape(node.inputs[1])):
        return 0
    if node.op == "BATCH_MATMUL":
        return elements(node.output) * weights[-2:][-1 if node.option("adj_y") else 0]
    # Each position of the smaller side meets every weight once.
    side = data(node) if node.op == "TRANSPOSE_CONV" else node.output
    return elements(side) // max((1, *usual_shape(side)[-1:])) * prod(weights)


def pads_a_convolution(node: Node, wiring: Wiring) -> bool:
    """Whether it only puts zeros around an image, for one convolution. XNNPACK merges the two."""
    widths = node.inputs[1].ints if node.op == "PAD" else None
    if not widths or len(widths) != 8 or any(widths[:2] + widths[6:]):
        return False
    readers = [each.op for each in wiring.readers(node.output)]
    return readers in (["CONV_2D"], ["DEPTHWISE_CONV_2D"]) and not wiring.is_output(node.output)
