"""Tensors, and the bytes behind the constant ones."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from operator import attrgetter
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
from numpy.typing import ArrayLike

from circlepass.ir.dtypes import DYNAMIC, Array, DType, Quantization, Shape

if TYPE_CHECKING:
    from circlepass.ir.node import Node

_CHUNK_BYTES = 4 << 20


class Backing(Protocol):
    """A mapped file, which is told what is read so that it can give other pages back."""

    def will_read(self, view: Array) -> None: ...


@dataclass(frozen=True, eq=False, slots=True)
class Buffer:
    """Immutable bytes that any number of values may share, usually a view into the input file."""

    raw: Array
    backing: Backing | None = None
    carried: Any = None

    @staticmethod
    def of(data: bytes | Array) -> Buffer:
        array = np.frombuffer(data, np.uint8) if isinstance(data, bytes) else data
        raw = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        raw.flags.writeable = False
        return Buffer(raw)

    def __len__(self) -> int:
        return self.raw.size

    def read(self, start: int, size: int) -> Array:
        view = self.raw[start : start + size]
        if self.backing is not None:
            self.backing.will_read(view)
        return view

    def chunks(self) -> Iterator[Array]:
        """The bytes piece by piece, without keeping the pieces in memory."""
        return (self.read(start, _CHUNK_BYTES) for start in range(0, len(self), _CHUNK_BYTES))


@dataclass(eq=False, slots=True, repr=False)
class Value:
    """A tensor. It knows the node that computes it and the nodes that read it."""

    dtype: DType
    shape: Shape | None
    """What a rule may rely on: None where even the rank is unknown, and DYNAMIC in a dimension that
    is set at run time, or that follows from an input which a caller can resize."""
    name: str | None = None
    quantization: Quantization | None = None
    buffer: Buffer | None = None
    sparsity: dict[str, Any] | None = None
    is_variable: bool = False
    is_input: bool = False
    is_output: bool = False
    pinned: bool = False
    """Something outside the graph refers to it, so it has to stay, under its name."""
    opaque: bool = False
    """A constant whose bytes are compressed or lie in another file."""
    producer: Node | None = None
    users: dict[Node, None] = field(default_factory=dict)
    """The nodes that read it, as an ordered set."""
    carried: dict[str, Any] = field(default_factory=dict)
    """What the file says beyond the above. Only `formats` looks inside."""
    declared: Shape | None = field(default=None, init=False)
    """The engine keeps `declared_shape` here while `shape` allows for resized inputs."""

    @staticmethod
    def constant(
        data: ArrayLike, name: str | None = None, quantization: Quantization | None = None
    ) -> Value:
        array = np.asarray(data)
        return Value(DType.of(array.dtype), array.shape, name, quantization, Buffer.of(array))

    def __repr__(self) -> str:
        shape = "?" if self.shape is None else list(self.shape)
        return f"<{self.name or 'value'} {self.dtype.name.lower()}{shape}>"

    @property
    def declared_shape(self) -> Shape | None:
        """The shape while no input is resized. A rule may use it to choose between forms that are
        right at every size, or that refuse other sizes."""
        return self.shape if self.declared is None else self.declared

    @property
    def dims(self) -> Shape:
        """The shape, or an empty one where the rank is unknown."""
        return self.shape or ()

    @property
    def rank(self) -> int | None:
        return None if self.shape is None else len(self.shape)

    @property
    def static_shape(self) -> Shape | None:
        """The shape, if every dimension is known."""
        return None if self.shape is None or DYNAMIC in self.shape else self.shape

    @property
    def size(self) -> int | None:
        shape = self.static_shape
        return None if shape is None else math.prod(shape)

    @property
    def is_quantized(self) -> bool:
        """Whether it holds quantized values. A scale on a float tensor means nothing."""
        return self.quantization is not None and not self.dtype.is_float

    @property
    def is_visible(self) -> bool:
        """Whether anything outside the graph reads it."""
        return self.is_output or self.pinned

    @property
    def sole_user(self) -> Node | None:
        return next(iter(self.users)) if len(self.users) == 1 and not self.is_visible else None

    def made_by(self, *ops: str) -> Node | None:
        """The producer, if it is one of `ops`."""
        node = self.producer
        return node if node is not None and node.op in ops else None

    @property
    def array(self) -> Array | None:
        """The stored elements of a dense constant, as a read-only view. They may be quantized."""
        dtype, size = self.dtype.numpy, self.size
        if self.buffer is None or self.sparsity or self.opaque or dtype is None or size is None:
            return None
        return self.buffer.read(0, size * dtype.itemsize).view(dtype).reshape(self.dims)

    @property
    def storage(self) -> Value | None:
        """The value that holds the numbers of `const`: itself, or float16 behind a DEQUANTIZE."""
        stored, node = self, self.producer
        if node is not None:
            if node.op != "DEQUANTIZE" or node.inputs[0].dtype is not DType.FLOAT16:
                return None
            stored = node.inputs[0]
        elif self.is_quantized:
            return None
        dense = stored.buffer is not None and not stored.sparsity and not stored.opaque
        return stored if dense and stored.dtype.numpy is not None else None

    @property
    def is_const(self) -> bool:
        """Whether `const` has an answer. Unlike `const`, this never reads the data."""
        return self.storage is not None

    @property
    def const(self) -> Array | None:
        """The numbers of a dense constant that is not quantized, also behind a DEQUANTIZE."""
        stored = self.storage
        array = None if stored is None else stored.array
        return array if array is None or stored is self else array.astype(np.float32)

    @property
    def scalar(self) -> float | None:
        """The one number that fills a real constant, whatever its shape."""
        stored = self.storage
        array = None if stored is None else stored.array
        if array is None or array.size == 0 or array.dtype.kind == "c":
            return None
        first = array.item(0)
        if array.size > 1 and (array.item(1) != first or not (array == first).all()):
            return None
        return float(first)

    @property
    def ints(self) -> Shape | None:
        """An integer constant as a flat tuple: axes, a permutation, a shape."""
        array = self.const if self.producer is None else None
        if array is None or array.dtype.kind not in "iu":
            return None
        return tuple(array.reshape(-1).tolist())

    def resize(self, shape: Shape | None) -> None:
        """Change the shape that is written. Assigning `shape` changes only what passes see."""
        self.shape = shape
        self.carried = {key: item for key, item in self.carried.items() if key != "stored_shape"}

    def detached(self) -> Value:
        """A copy that belongs to no graph. It shares the buffer."""
        copy = Value(*_fields_of(self))
        copy.producer, copy.users = None, {}
        copy.is_input = copy.is_output = False
        return copy


_fields_of = attrgetter(*(each.name for each in fields(Value) if each.init))
"""With it a copy takes a fraction of the time of `copy.copy`."""


class _Absent(Value):
    def __bool__(self) -> bool:
        return False

    def __repr__(self) -> str:
        return "<absent>"


ABSENT: Value = _Absent(DType.FLOAT32, None)
"""An optional input that was left out. It is false, and has no producer, users or data."""
