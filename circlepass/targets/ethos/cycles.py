"""The cycles of an operator on an Ethos-U, fitted to Vela's estimates in its default memories.

Vela schedules a whole model, so a single operator is mostly within a factor of 2, and no nearer.
"""

from __future__ import annotations

from dataclasses import dataclass
from math import inf, prod

from circlepass.ir import DType, Node, Value
from circlepass.ops import BINARY, LAYERS, VIEWS, data, names
from circlepass.ops.conditions import rows
from circlepass.targets.ethos.limits import sizes

_RATES = """
ADD NEG SUB: 1.5 0.9 0.8
ABS MAXIMUM MINIMUM MUL PRELU: 0.75 0.6 0.8
MEAN: 1.2 1.4 2
SUM: 0.4 0.5 1
REDUCE_MAX REDUCE_MIN: 4 2 4
SOFTMAX: 17 9 6
SQUARED_DIFFERENCE: 9.5 7 4
PAD PADV2: 2 1.2 1.3
TRANSPOSE: 0.5 0.8 1.2
AVERAGE_POOL_2D MAX_POOL_2D: 0.25 0.3 0.27
SLICE SPLIT SPLIT_V STRIDED_SLICE UNPACK: 0.3 0.3 0.3
*: 1 0.8 0.8
"""
"""Cycles for each element, on the U55, the U65 and the U85. Slices are mostly read in place."""

_STEPS = {"MEAN": 3, "PAD": 5, "PADV2": 5, "SOFTMAX": 4, "SQUARED_DIFFERENCE": 3}
"""The number of NPU operations into which Vela takes these operators apart."""

_ON_THE_WAY_OUT = names(
    """ELU EXP GELU HARD_SWISH LEAKY_RELU LOG LOGISTIC RELU RELU6 RELU_0_TO_1 RELU_N1_TO_1 RSQRT
    TANH"""
)
"""These are a table or a clamp, which the operator before applies as it writes."""

_SLICES = names("SLICE SPLIT SPLIT_V STRIDED_SLICE UNPACK")
_WRITERS = LAYERS | names("ADD AVERAGE_POOL_2D MAX_POOL_2D MEAN MUL SUB")
_TRANSPOSE_STEPS = 4
"""The NPU transposes three axes at a time."""

_LANES = 8
_GATHERED_ROW = 100
_HANDOVER, _CPU_ELEMENT, _CPU_PRODUCT = 20_000, 100, 2


@dataclass(frozen=True)
class Chip:
    column: int
    """The chip's column in _RATES."""
    macs: int
    start: float
    """The cycles to start an operator that is not elementwise."""
    weight: float
    """The cycles to fetch a byte of weights."""
    constant: float
    """The cycles for each element of an image that meets a constant of more than one number."""
    product: float
    """The cycles for each multiplication of BATCH_MATMUL."""
    tap: float = 0
    """The cycles for each input that a convolution reads again from a slower memory."""
    longest_stride: float = 3

    def rates(self) -> dict[str, float]:
        return {op: float(text.split()[self.column]) for ops, text in rows(_RATES) for op in ops}


U55 = Chip(0, macs=128, start=250, weight=0.95, constant=8, product=0.95)
U65 = Chip(1, macs=256, start=500, weight=0.2, constant=1.3, product=0.7, tap=0.08)
U85 = Chip(
    2, macs=256, start=900, weight=0.25, constant=3, product=0.02, tap=0.25, longest_stride=inf
)

_RATES_OF = {chip: chip.rates() for chip in (U55, U65, U85)}


def npu_cycles(node: Node, chip: Chip) -> float:
    if node.op in VIEWS or not node.outputs or not node.inputs:
        return 0
    x, rates = data(node), _RATES_OF[chip]
    rate, width = rates.get(node.op, rates["*"]), 1.8 if x.dtype is DType.INT16 else 1
    if _strides_too_far(node, chip):
        once = chip.start + max(
            chip.weight * _count(node.input(1)), _in_lanes(x) / _pixels(node) / 8
        )
        return _pixels(node) * once
    if node.op in LAYERS:
        return chip.start + _layer_cycles(node, chip, width)
    if node.op in BINARY:
        is_image = prod(sizes(node.output)[:-2]) > 1
        is_fetched = is_image and any(v.buffer is not None and _count(v) > 1 for v in node.inputs)
        start = chip.start * _STEPS.get(node.op, 0.15)
        return start + max(rate, chip.constant * is_fetched) * _count(node.output)
    if node.op in _ON_THE_WAY_OUT and x.made_by(*_WRITERS) and len(x.users) <= 1:
        return 0.1 * _count(x)
    count = max(sum(map(_in_lanes, _computed(node))), _in_lanes(node.output))
    if node.op == "TRANSPOSE" and any(prod(sizes(v)[:-3]) > 1 for v in (x, node.output)):
        return _TRANSPOSE_STEPS * (chip.start + rate * width * count)
    if node.op == "GATHER":
        return chip.start + _GATHERED_ROW * _count(node.inputs[1]) + rate * _count(node.output)
    if node.op.endswith("POOL_2D"):
        count = max(count * 2, _in_lanes(node.output) * _window(node))
    elif node.op in _SLICES:
        return rate * _count(node.output) * len(node.outputs)
    return chip.start * _STEPS.get(node.op, len(_computed(node))) + rate * width * count


def cpu_cycles(node: Node) -> float:
    """Guess the cycles on a Cortex-M. Vela counts nothing for what it leaves there."""
    count = (
        0 if node.op in VIEWS else max(map(_count, (*_computed(node), *node.outputs)), default=0)
    )
    if node.op in LAYERS:
        return _HANDOVER + _CPU_ELEMENT * count + _CPU_PRODUCT * _products(node, lanes=1)
    return _HANDOVER + _CPU_ELEMENT * count


def _strides_too_far(node: Node, chip: Chip) -> bool:
    """Whether the stride is so long that each pixel of the result is an operation of its own."""
    if node.op not in ("AVERAGE_POOL_2D", "CONV_2D", "MAX_POOL_2D") or _pixels(node) < 2:
        return False
    return bool(max(node.option("stride_h"), node.option("stride_w")) > chip.longest_stride)


def _pixels(node: Node) -> int:
    return prod(sizes(node.output)[:-1])


def _layer_cycles(node: Node, chip: Chip, width: float) -> float:
    moved = sum(map(_in_lanes, (*_computed(node), node.output)))
    if node.op == "BATCH_MATMUL" or (node.op == "FULLY_CONNECTED" and not node.inputs[1].buffer):
        return chip.product * _products(node, lanes=1) + moved
    # A depthwise convolution keeps only a part of the multipliers busy.
    macs = chip.macs / (8 if node.op == "DEPTHWISE_CONV_2D" else 1)
    kernel = sizes(node.inputs[1]) or (1,)
    reread = _pixels(node) * (prod(kernel[1:-1]) - 1) * _rounded_up(kernel[-1], _LANES)
    work = width * (_products(node, _LANES) / macs + 0.2 * moved + chip.tap * reread)
    return max(work, chip.weight * _count(node.inputs[1]))


def _products(node: Node, lanes: int) -> float:
    """A TRANSPOSE_CONV runs as a convolution of its stretched input."""
    kernel, result = sizes(node.inputs[1]), sizes(node.output)
    if len(kernel) < 2 or not result:
        return 0
    written = prod(result[:-1]) * _rounded_up(result[-1], lanes)
    if node.op == "BATCH_MATMUL":
        return written * kernel[-1 if node.option("adj_y") else -2]
    if node.op == "DEPTHWISE_CONV_2D":
        return written * prod(kernel[:-1])
    return written * prod(kernel[1:-1]) * _rounded_up(kernel[-1], lanes)


def _window(node: Node) -> int:
    return int(node.option("filter_height") * node.option("filter_width"))


def _computed(node: Node) -> list[Value]:
    return [value for value in node.inputs if value and value.buffer is None]


def _count(value: Value) -> int:
    return prod(sizes(value))


def _in_lanes(value: Value) -> int:
    """Count the elements, with the channels rounded up to whole groups."""
    *outer, depth = sizes(value) or (1,)
    return prod(outer) * _rounded_up(depth, _LANES)


def _rounded_up(size: int, step: int) -> int:
    return -(-size // step) * step
