"""Seeded inputs that a model can take: ids within their table, masks that keep something."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from itertools import cycle, islice, repeat

import numpy as np
from numpy.random import default_rng  # Loading it can swallow a Ctrl-C, so not in mid-work.

from circlepass.ir import DYNAMIC, Array, DType, Graph, Model, Shape, Value
from circlepass.ir.constants import dequantized
from circlepass.limits import MAX_INPUT_BYTES
from circlepass.runtime.child import RunFailure
from circlepass.runtime.roles import SENTINEL, fixed_depth, is_mask, rows_indexed

_SIZES = [(2, 7), (3, 4), (1, 5), (1, 16), (2, 2), (3, 3), (1, 32), (1, 64), (1, 1), (1, 224)]
"""Sizes for a dynamic first dimension and for the others. Later pairs serve where earlier fail."""

_PERIOD = 65_521
"""Larger tensors repeat their draws, which saves time. A prime fits no axis."""

_WORDS = np.array([b"a graph", b"of", b"the same values", b"Hello, world!"], dtype=object)


class Kind(Enum):
    NORMAL = auto()
    POSITIVE = auto()
    """Positive numbers suit roots and logarithms."""
    LARGE = auto()
    SMALL = auto()
    """Small numbers show an epsilon."""
    WHOLE = auto()
    """Whole numbers give ties, zeros, and masks that are floats."""
    HUGE = auto()
    """Huge numbers pass every constant of the graph that cannot be a mask's fill."""
    VAST = auto()
    """Vast numbers reach what even huge ones do not."""
    ZEROS = auto()
    """Zeros are the last resort for integers of unknown meaning, which may be indices."""


USUAL = Kind.NORMAL, Kind.POSITIVE, Kind.LARGE

_LEAST_REACH = 32.0


@dataclass(frozen=True, eq=False)
class Entry:
    """An entry point of a model: its main graph or a signature."""

    graph: Graph
    number: int
    signature: str | None
    """The key is None for the main graph, whose tensors go by position."""
    inputs: dict[int | str, Value]
    outputs: dict[int | str, Value]

    @property
    def is_dynamic(self) -> bool:
        return any(value.static_shape is None for value in self.inputs.values())


def entries(model: Model) -> list[Entry]:
    main, numbers = model.main, {graph: number for number, graph in enumerate(model.graphs)}
    found = [Entry(main, 0, None, dict(enumerate(main.inputs)), dict(enumerate(main.outputs)))]
    for each in model.signatures:
        if each.graph is not main:
            inputs: dict[int | str, Value] = {name or "": value for name, value in each.inputs}
            outputs: dict[int | str, Value] = {name or "": value for name, value in each.outputs}
            found.append(Entry(each.graph, numbers[each.graph], each.key or "", inputs, outputs))
    return found


Inputs = dict[int | str, Array]


def generated(entry: Entry, kinds: Sequence[Kind] = USUAL) -> Iterator[Inputs]:
    """Yield inputs, of which the caller takes the first few that the model can run."""
    count = len(kinds) + (len(_SIZES) - len(USUAL) if entry.is_dynamic else 0)
    plans = [
        *islice(zip(cycle(_SIZES), cycle(kinds), repeat(0)), count),
        (_SIZES[0], Kind.ZEROS, 0),
    ]
    if any(value.shape is None for value in entry.inputs.values()):
        plans += [(_SIZES[5], kind, rank) for rank in range(1, 5) for kind in kinds[:3]]
    reach = 0.0 if set(kinds) <= set(USUAL) else _reach(entry.graph)
    scales = {Kind.LARGE: 4.0, Kind.SMALL: 0.01, Kind.HUGE: reach, Kind.VAST: 1000 * reach}
    for trial, (sizes, kind, rank) in enumerate(plans):
        shapes = {key: _sized(value, *sizes, rank) for key, value in entry.inputs.items()}
        needed = sum(
            math.prod(shapes[k]) * (v.dtype.bits or 64) // 8 for k, v in entry.inputs.items()
        )
        if needed > MAX_INPUT_BYTES:
            raise RunFailure(f"its inputs need {needed:,} bytes; the limit is {MAX_INPUT_BYTES:,}")
        rng = default_rng([entry.number, trial])
        yield {
            key: _filled(value, shapes[key], kind, scales.get(kind, 1.0), rng)
            for key, value in entry.inputs.items()
        }


def redrawn(entry: Entry, first: Sequence[Array], seed: int) -> Iterator[list[Array]]:
    """Yield endless trials shaped like `first`. An input that feeds a QUANTIZE fills its range."""
    rng = default_rng([entry.number, seed, 1])
    for kind in cycle((Kind.NORMAL, Kind.POSITIVE, Kind.SMALL)):
        pairs = zip(entry.inputs.values(), first, strict=True)
        yield [_redrawn(value, array.shape, kind, rng) for value, array in pairs]


def _redrawn(value: Value, shape: Shape, kind: Kind, rng: np.random.Generator) -> Array:
    node = value.sole_user if value.dtype is DType.FLOAT32 and not is_mask(value) else None
    if node is not None and node.op == "QUANTIZE":
        numbers = dequantized(_quantized(node.output, shape, kind, rng), node.output.quantization)
        if numbers is not None:
            return numbers
    is_plain = kind is Kind.SMALL and not value.is_quantized
    return _filled(value, shape, Kind.LARGE if is_plain else kind, 4.0 if is_plain else 1.0, rng)


def _reach(graph: Graph) -> float:
    constants = [v.const for v in graph.values if v.dtype.is_float and (v.size or 0) <= 4096]
    sizes = [np.abs(each) for each in constants if each is not None]
    return max([_LEAST_REACH, *(2 * float(each[each < SENTINEL].max(initial=0)) for each in sizes)])


def _sized(value: Value, first: int, other: int, rank: int) -> Shape:
    """`rank` serves where the file gives none, which mostly stands for a scalar."""
    sizes = enumerate((DYNAMIC,) * rank if value.shape is None else value.shape)
    shape = tuple(n if n != DYNAMIC else other if axis else first for axis, n in sizes)
    depth = fixed_depth(value) if value.shape and value.shape[-1] == DYNAMIC else None
    return (*shape[:-1], depth) if depth else shape


def _filled(
    value: Value, shape: Shape, kind: Kind, scale: float, rng: np.random.Generator
) -> Array:
    dtype = value.dtype.numpy
    if value.dtype is DType.STRING:
        return np.asarray(rng.choice(_WORDS, shape), dtype=object)
    if dtype is None:
        raise RunFailure(f"no input of type {value.dtype.name} can be given to the interpreter")
    rows = rows_indexed(value)
    numbers: Array
    if rows is not None:
        numbers = rng.integers(0, rows, shape)
    elif dtype.kind == "b" and kind not in USUAL:
        numbers = np.asarray(rng.random(shape) < (0.5 if kind is Kind.HUGE else 0.1))
    elif dtype.kind == "b" and math.prod(shape) == 1:
        numbers = np.full(shape, kind is not Kind.POSITIVE)
    elif dtype.kind == "b" or (kind in (*USUAL, Kind.ZEROS) and is_mask(value)):
        numbers = _mask(shape, rng)
    elif dtype.kind in "fc":
        if kind is Kind.WHOLE and any(node.op in ("DIV", "LOG", "RSQRT") for node in value.users):
            kind = Kind.POSITIVE  # At their poles, each form overflows in its own way.
        numbers = np.resize(_floats(min(math.prod(shape), _PERIOD), kind, scale, rng), shape)
        if dtype.kind == "c":
            numbers = numbers + 1j * _floats(numbers.size, kind, scale, rng).reshape(shape)
    elif value.quantization is not None or dtype.itemsize <= 2:
        numbers = _quantized(value, shape, kind, rng)
    elif kind is Kind.ZEROS:
        numbers = np.zeros(shape)
    elif kind in (Kind.LARGE, Kind.HUGE):  # A count, a size or a position.
        numbers = rng.integers(1, 4 if kind is Kind.LARGE else int(_LEAST_REACH), shape)
    else:  # It may be a mask.
        numbers = _mask(shape, rng)
    return np.asarray(numbers).astype(dtype, copy=False)


def _floats(count: int, kind: Kind, scale: float, rng: np.random.Generator) -> Array:
    if kind is Kind.POSITIVE:
        return 0.05 + 0.95 * rng.random(count, np.float32)
    if kind is Kind.WHOLE:
        return rng.integers(0, 2, count, np.int8)
    return rng.standard_normal(count, np.float32) * scale


def _quantized(value: Value, shape: Shape, kind: Kind, rng: np.random.Generator) -> Array:
    """Draw from the whole range, or from a part around zero that does not saturate what follows."""
    limits = np.iinfo(value.dtype.numpy or np.int8)
    low, high = int(limits.min), int(limits.max)
    if (share := {Kind.POSITIVE: 8, Kind.SMALL: 64}.get(kind)) and value.quantization is not None:
        zero = min(max(int(next(iter(value.quantization.zero_point), 0)), low), high)
        width = (high - low) // share
        low, high = max(low, zero - width), min(high, zero + width)
    return rng.integers(low, high, shape, limits.dtype, endpoint=True)


def _mask(shape: Shape, rng: np.random.Generator) -> Array:
    """Draw a mask of mostly ones, with a one at the start of each row."""
    mask = np.asarray(rng.random(shape) < 0.75)
    mask[(..., slice(1)) if shape else ()] = True
    return mask
