"""The builds of tflite-micro whose needs for memory are known, and the bytes of a tensor there."""

from __future__ import annotations

import math
from typing import Literal, NamedTuple

from circlepass.analysis.attributes import attributes
from circlepass.analysis.failure import MatchFailure
from circlepass.errors import ModelError
from circlepass.ir import DType, Node, Shape, Value

ALIGNMENT = 16
"""Tensors, scratch buffers and the kernels' own data start on multiples of this."""


class Kernels(NamedTuple):
    """One build of tflite-micro."""

    name: str
    cmsis_nn: Literal["plain", "dsp", "mve"] | None = None
    """The instructions that CMSIS-NN uses. Without it, the kernels are the reference ones."""
    is_armclang: bool = False
    is_for_size: bool = False
    """With KERNELS_OPTIMIZED_FOR_SIZE, sums of weights are computed anew in each run."""

    @property
    def pointer(self) -> int:
        return 4 if self.cmsis_nn else 8


WHEEL = Kernels("the Python wheel")
"""A 32-bit board with the reference kernels needs less than this 64-bit build."""
M0 = Kernels("a Cortex-M0", "plain")
M4 = Kernels("a Cortex-M4", "dsp")
"""It stands for the M7 and the M33 too."""
M55 = Kernels("a Cortex-M55", "mve")
"""It stands for the M85 too."""

BUILDS = (
    WHEEL,
    M0,
    M4,
    M4._replace(is_armclang=True),
    *(
        M55._replace(is_armclang=is_armclang, is_for_size=is_for_size)
        for is_armclang in (False, True)
        for is_for_size in (False, True)
    ),
)
"""Smaller buffers can make the greedy planner's result larger, so no build stands for another."""


def aligned(size: int, alignment: int = ALIGNMENT) -> int:
    return -(-size // alignment) * alignment


def dims(value: Value, rank: int = 0) -> Shape:
    """The sizes, with 1 for a dynamic one, and with ones in front up to `rank`."""
    shape = value.declared_shape or ()
    return (1,) * (rank - len(shape)) + tuple(map(abs, shape))


def elements(value: Value) -> int:
    return math.prod(dims(value)) if value else 0


def width(value: Value) -> int:
    """The bytes of one element."""
    return 4 if value.dtype is DType.RESOURCE else max(1, (value.dtype.bits or 8) // 8)


def data_bytes(value: Value) -> int:
    return elements(value) * width(value)


def tensor_bytes(value: Value) -> int:
    """The bytes that the planner sets aside for a computed tensor."""
    return aligned(data_bytes(value))


def setting(node: Node, name: str) -> int:
    """A size among the options of a custom operator."""
    try:
        found = attributes(node).get(name.encode())
    except MatchFailure:
        found = None
    if not isinstance(found, int) or found < 0:
        raise ModelError(f"{node.kind} has no readable option {name}")
    return found
