"""Takes a part out of a tensor: by operators, or out of a constant however it is stored."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np

from circlepass.analysis.failure import MatchFailure, require
from circlepass.analysis.symbols import plain_shape
from circlepass.analysis.views import can_reshape_to
from circlepass.ir import DYNAMIC, Buffer, Quantization, Shape, Value
from circlepass.ir.constants import is_unpacked, packed_form
from circlepass.ops.shapes import with_size
from circlepass.passes.common.views import INEXPRESSIBLE, sliced
from circlepass.passes.slice.parts import LAST, Lookup, Part, Picks
from circlepass.rewrite import Patch
from circlepass.rewrite.patch import Context


def taken(op: Patch, value: Value, sizes: Shape, part: Part, most_slices: int) -> Value:
    """`part` of `value`. Up to `most_slices` runs are sliced and joined, which XNNPACK can do."""
    if isinstance(part.picks, tuple):
        if len(part.picks) == part.length and part.picks == tuple(range(part.length)):
            return value
        if is_unpacked(value):
            return _from_constant(op, value, part)
    pick = partial(_picked, op, picks=part.picks, most_slices=most_slices)
    if part.spans(sizes):
        return pick(value, part.axis)
    rounds, rest = divmod(sizes[part.axis], part.length * part.inner)
    rounds = DYNAMIC if rest or rounds < 0 else rounds
    outer = sizes[: part.axis] if rounds == 1 else (*sizes[: part.axis], rounds)
    apart = plain_shape((*outer, part.length, part.stride(sizes)))
    require(can_reshape_to(apart) and can_reshape_to(part.shape_in(sizes)), INEXPRESSIBLE, value)
    return op.RESHAPE(pick(op.RESHAPE(value, apart), len(outer)), part.shape_in(sizes))


def _picked(op: Patch, value: Value, axis: int, picks: Picks, most_slices: int) -> Value:
    if isinstance(picks, Lookup):
        return op.GATHER(value, _listed(op, picks), axis=axis)
    if picks == LAST:
        return _strided(op, value, axis, range(-1, 0))
    starts = [0, *(n for n in range(1, len(picks)) if picks[n] != picks[n - 1] + 1), len(picks)]
    if len(starts) - 1 <= most_slices:
        runs = [sliced(op, value, axis, picks[a], b - a) for a, b in pairwise(starts)]
        return runs[0] if len(runs) == 1 else op.CONCATENATION(*runs, axis=axis)
    steps = range(picks[0], picks[-1] + 1, max(1, picks[1] - picks[0]))
    if tuple(steps) == picks and value.dims[axis] != DYNAMIC:
        return _strided(op, value, axis, steps)
    return op.GATHER(value, picks, axis=axis)


def _strided(op: Patch, value: Value, axis: int, steps: range) -> Value:
    sizes = with_size(value.dims, axis, len(steps))
    bounds = zip((0, 0, 1), (steps.start, steps.stop, steps.step), strict=True)
    begins, ends, strides = (with_size((n,) * len(sizes), axis, own) for n, own in bounds)
    to_end = sum(1 << place for place, end in enumerate(ends) if not end)
    result = op.STRIDED_SLICE(value, begins, ends, strides, end_mask=to_end)
    if result.shape == sizes or (value.declared_shape or ())[axis] != DYNAMIC:
        result.shape = sizes
        return result
    # It would clamp its bounds to a shorter axis, so only a view can fix its size.
    if can_reshape_to(sizes):
        return op.RESHAPE(result, sizes)
    require(len(steps) == 1, INEXPRESSIBLE, value)
    return op.EXPAND_DIMS(op.SQUEEZE(result, squeeze_dims=[axis]), axis)


def _listed(op: Patch, lookup: Lookup) -> Value:
    """The indices at rank 1, which keeps the rank of what they index."""
    indices, rank = lookup.indices, lookup.indices.rank or 0
    if lookup.column is not None and indices.size != len(lookup):
        indices = sliced(op, indices, rank - 1, lookup.column, 1)
    return indices if rank == 1 else op.RESHAPE(indices, [len(lookup)])


def can_cut_constant(value: Value, part: Part) -> bool:
    stored = unpacking.inputs[0] if (unpacking := value.made_by("DEQUANTIZE")) else value
    if stored.buffer is None or stored.sparsity or stored.opaque or not stored.size:
        return False
    if stored.quantization and stored.quantization.details:
        return False
    if isinstance(part.picks, Lookup):
        return stored.is_const
    shape, bits = stored.dims, stored.dtype.bits
    if bits is None or part.stride(shape) * bits % 8:
        return False
    # With one scale left, a kernel may take another path, and round in another way.
    kept = _cut_scales(stored, part)
    return kept is None or kept is stored.quantization or np.unique(kept.scale).size > 1


def _from_constant(op: Patch, value: Value, part: Part) -> Value:
    if not can_cut_constant(value, part):
        raise MatchFailure("this constant is stored in a form that cannot be cut", value)
    if value.producer is not None:
        return op.DEQUANTIZE(cut_constant(value.producer.inputs[0], part))
    return cut_constant(value, part)


def cut_constant(value: Value, part: Part) -> Value:
    """`part` of a stored tensor for which `can_cut_constant` holds."""
    assert value.buffer is not None
    shape, bits = value.dims, value.dtype.bits or 0
    rows = value.buffer.read(0, (value.size or 0) * bits // 8)
    rows = rows.reshape(-1, part.length, part.stride(shape) * bits // 8)
    kept = Buffer.of(rows.take(np.asarray(part.picks), 1))
    return Value(value.dtype, part.shape_in(shape), None, _cut_scales(value, part), kept)


def _cut_scales(stored: Value, part: Part) -> Quantization | None:
    whole = stored.quantization
    # Old converters give a bias the axis of its weights.
    if whole is None or whole.scale.size <= 1 or (whole.axis != part.axis and stored.rank != 1):
        return whole
    rounds = np.arange(whole.scale.size).reshape(-1, part.length, part.inner)
    places = rounds.take(np.asarray(part.picks), 1).reshape(-1)
    zero_point = whole.zero_point[places] if whole.zero_point.size > 1 else whole.zero_point
    return replace(whole, scale=whole.scale[places], zero_point=zero_point, carried={})


def require_own_weights(context: Context, copies: Iterable[tuple[Value, int]]) -> None:
    """Refuse to copy many bytes out of constants that another signature may still hold.

    The guards count what a graph lets go of as freed.
    """
    holders = context.remembered(_holders)
    copied = sum(size for value, size in copies if holders[packed_form(value).buffer] > 1)
    require(
        copied <= context.objective.free_bytes,
        f"it would add {copied:,} bytes of shared weights to the file",
    )


def _holders(context: Context) -> Counter[Buffer | None]:
    return Counter(value.buffer for graph in context.model.graphs for value in graph.values)
