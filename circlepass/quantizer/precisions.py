"""The precisions that a layer can have, and what a target's tables say of them."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from circlepass.ir import DType, Node, Quantization, Value
from circlepass.ir.constants import is_unpacked
from circlepass.ir.wiring import Wiring
from circlepass.ops import VIEWS
from circlepass.quantizer.layers import Layer, is_float
from circlepass.quantizer.rounding import Grid, Rounded
from circlepass.targets.target import Target

_RUINOUS = 4
"""A form that takes this many times the target's plain estimate is not offered."""


@dataclass(frozen=True)
class Precision:
    name: str
    grid: Grid
    activations: DType | None = None
    """The type of the layer's input and result, if they are quantized."""
    is_dynamic: bool = False
    """Its kernel reads the quantized weights, and quantizes the float input as it runs."""


FLOAT32 = Precision("float32", Grid(32))
FLOAT16 = Precision("float16 weights", Grid(16))
INT8_WEIGHTS = Precision("int8 weights", Grid(8))
DYNAMIC_INT8 = Precision("dynamic int8", Grid(8), is_dynamic=True)
STATIC_INT8 = Precision("static int8", Grid(8), DType.INT8)
INT16 = Precision("16-bit activations", Grid(8), DType.INT16)
PRECISIONS = (
    *(FLOAT32, FLOAT16, INT8_WEIGHTS, DYNAMIC_INT8, STATIC_INT8, INT16),
    Precision("int4 in blocks of 32", Grid(4, 32), is_dynamic=True),
    Precision("int4 in blocks of 128", Grid(4, 128), is_dynamic=True),
    Precision("int4 by channel", Grid(4), is_dynamic=True),
    Precision("static int4", Grid(4), DType.INT8),
)


@dataclass(eq=False)
class Option:
    """One precision for one layer."""

    precision: Precision
    rounded: Rounded
    """Its values have the shape of the weights."""
    time: float = 0
    size: int = 0
    error: float = 0
    """An estimate of the squared error in the layer's own results."""
    noise: float | None = None
    """What it adds to the worst output's noise, once that is measured."""


Plan = dict[Layer, Option]
"""A layer that it lacks stays in float32."""


def slowdown(target: Target, node: Node) -> float | None:
    """None for a form of which the target's table says nothing."""
    return next(iter(target.cost.precisions.of(node)), None)


def runs_well(target: Target, node: Node) -> bool:
    factor = slowdown(target, node)
    return node.op in VIEWS or (factor is not None and factor < _RUINOUS)


def needs_integers(target: Target) -> bool:
    """Whether it runs float layers badly, or not at all."""
    x, weights, y = (Value(DType.FLOAT32, (1, 1)) for _ in range(3))
    layers = [Node(op, [x, weights], [y]) for op in ("CONV_2D", "FULLY_CONNECTED")]
    return not any(has_kernel(target, n.op, x.dtype) and runs_well(target, n) for n in layers)


def estimated_time(target: Target, nodes: Iterable[Node]) -> float:
    total = 0.0
    for node in nodes:
        if (node.outputs and is_unpacked(node.output)) or target.cost.merges(node, Wiring()):
            continue
        total += target.cost.time(node) * (slowdown(target, node) or 1)
    return total


def on_integers(node: Node, dtype: DType) -> Node:
    """A stand-in for `node` with `dtype` in place of its floats, to ask a target about."""

    def stand_in(value: Value) -> Value:
        if not is_float(value):
            return value
        return Value(dtype, value.shape, None, Quantization.of(1), value.buffer)

    return Node(
        node.op, [*map(stand_in, node.inputs)], [*map(stand_in, node.outputs)], node.options
    )


def has_kernel(target: Target, op: str, dtype: DType) -> bool:
    """In some form: the pipeline can then legalize the others."""
    return target.has(op) and dtype not in target.types.refused.get(op, ())
