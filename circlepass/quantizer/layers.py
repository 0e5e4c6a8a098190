"""The weights for which the search picks a precision, and how they look as matrices."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import Enum, auto

import numpy as np

from circlepass.analysis.attention import MASKING
from circlepass.ir import Array, DType, Graph, Node, Value
from circlepass.ops import RECURRENT, data, names, windows_of

WEIGHTED = names("CONV_2D DEPTHWISE_CONV_2D FULLY_CONNECTED TRANSPOSE_CONV")
FILL = 1e30
"""A number of this size stands for an infinity."""

_SMALLEST_CONSTANT = 1024
"""With fewer elements, a narrower type saves less than its DEQUANTIZE takes."""
_READ_ANY_OPERAND = RECURRENT | names("ADD BATCH_MATMUL CONCATENATION CONV_3D MUL SUB")


class Role(Enum):
    PRODUCT = auto()
    """The weights of a convolution or a FULLY_CONNECTED."""
    TABLE = auto()
    """Rows that ids pick."""
    CONSTANT = auto()
    """Any other large operand, such as an embedding of positions."""


@dataclass(eq=False)
class Layer:
    """One array of weights, and all the operators that read it in one role."""

    role: Role
    weights: Value
    nodes: list[Node] = field(default_factory=list)
    is_tied: bool = False
    """Another layer has the same weights. Both round them plainly, and so still share them."""

    @property
    def node(self) -> Node:
        return self.nodes[0]

    @property
    def is_private(self) -> bool:
        """Whether its weights and its bias can change for the sake of one operator."""
        bias = bias_of(self.node)
        is_alone = self.role is Role.PRODUCT and len(self.nodes) == 1 and not self.is_tied
        return is_alone and (not bias or bias.is_const)

    @property
    def axis(self) -> int:
        """The axis of the weights that has a scale for each place."""
        return 3 if self.node.op == "DEPTHWISE_CONV_2D" else 0

    @property
    def groups(self) -> int:
        """How many sets of input channels have filters of their own."""
        if self.node.op not in ("CONV_2D", "DEPTHWISE_CONV_2D"):
            return 1
        taken = 1 if self.axis else (self.weights.shape or (1,))[-1]
        return max((data(self.node).shape or (1,))[-1] // taken, 1)

    @property
    def channels(self) -> int:
        """How many channels a product reads."""
        return self.groups * (1 if self.axis else (self.weights.shape or (1,))[-1])

    def matrix(self) -> Array:
        """The weights as [groups, results of a group, terms of a result]."""
        array = np.moveaxis(np.asarray(self.weights.const), self.axis, 0)
        return array.reshape(self.groups, len(array) // self.groups, -1)

    def stored(self, matrix: Array) -> Array:
        """The reverse of `matrix`."""
        shape = list(self.weights.dims)
        return np.moveaxis(matrix.reshape(shape.pop(self.axis), *shape), 0, self.axis)

    def patches(self, node: Node, x: Array, count: int, rng: np.random.Generator) -> Array:
        """What up to `count` results of `node` multiply by `matrix`, as [groups, count, terms]."""
        if node.op == "FULLY_CONNECTED":
            rows = x.reshape(-1, self.channels)
            return rows[None, chosen(len(rows), count, rng)]
        down, across = windows_of(node)
        x = np.pad(x, [(0, 0), down.margin(x.shape[1]), across.margin(x.shape[2]), (0, 0)])
        seen = np.lib.stride_tricks.sliding_window_view(x, (down.span, across.span), (1, 2))[
            :, :: down.stride, :: across.stride, :, :: down.dilation, :: across.dilation
        ]
        places = chosen(int(np.prod(seen.shape[:3])), count, rng)
        picked = seen[np.unravel_index(places, seen.shape[:3])]
        grouped = picked.reshape(len(places), self.groups, -1, down.taps * across.taps)
        return grouped.transpose(1, 0, 3, 2).reshape(self.groups, len(places), -1)


def chosen(total: int, count: int, rng: np.random.Generator) -> Array:
    """Up to `count` different numbers below `total`."""
    return np.arange(total) if total <= count else rng.choice(total, count, replace=False)


def bias_place(node: Node) -> int:
    return 3 if node.op == "TRANSPOSE_CONV" else 2


def bias_of(node: Node) -> Value:
    return node.input(bias_place(node))


def is_float(value: Value) -> bool:
    return bool(value) and value.dtype is DType.FLOAT32


def is_activation(value: Value) -> bool:
    return is_float(value) and not value.is_const


def find_layers(graphs: Iterable[Graph]) -> list[Layer]:
    found: dict[object, Layer] = {}
    for node in (node for graph in graphs for node in graph.nodes):
        for place, value in enumerate(node.inputs):
            if is_float(value) and value.is_const and (role := _role(node, place, value)):
                key = value.buffer, value.shape, role, role is Role.PRODUCT and node.op
                if key in found or _is_ordinary(np.asarray(value.const), role):
                    found.setdefault(key, Layer(role, value)).nodes.append(node)
    owners = Counter(layer.weights.buffer for layer in found.values())
    for layer in found.values():
        layer.is_tied = owners[layer.weights.buffer] > 1
    return list(found.values())


def _is_ordinary(numbers: Array, role: Role) -> bool:
    """A mask's fill would leave its other numbers no step."""
    limit = MASKING if role is Role.CONSTANT else FILL
    return bool(-limit < numbers.min() <= numbers.max() < limit)


def _role(node: Node, place: int, value: Value) -> Role | None:
    if not value.size or len(node.outputs) != 1:
        return None
    if node.op in WEIGHTED and place == 1:
        is_plain = value.rank == (2 if node.op == "FULLY_CONNECTED" else 4)
        is_plain = is_plain and not node.option("weights_format")
        return Role.PRODUCT if is_plain and is_activation(data(node)) else None
    if value.size < _SMALLEST_CONSTANT:
        return None
    if node.op == "EMBEDDING_LOOKUP":
        return Role.TABLE if value.rank == 2 else Role.CONSTANT
    if node.op == "GATHER":
        picks_rows = value.rank == 2 and node.option("axis") in (0, -2)
        return Role.TABLE if picks_rows and not node.option("batch_dims") else Role.CONSTANT
    is_vector = value.size in value.dims  # A bias or a gain is small, and matters much.
    return Role.CONSTANT if node.op in _READ_ANY_OPERAND and not is_vector else None
