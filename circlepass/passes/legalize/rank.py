"""Any operator at rank 4, between RESHAPEs that cancel against those of its neighbours."""

from collections.abc import Mapping, Sequence

import numpy as np

from circlepass.analysis.axes import permutation
from circlepass.analysis.slices import kept_ranges
from circlepass.ir import DYNAMIC, Node, Shape, Value
from circlepass.ir.constants import is_stored, is_unpacked, reads_only_constants
from circlepass.ops import (
    BINARY,
    ELEMENTWISE,
    PADS,
    REDUCTIONS,
    SELECTS,
    data,
    names,
    pad_widths,
    padded,
    product,
    worked_axes,
)
from circlepass.passes.common.low_rank import (
    RANK,
    aligned,
    along,
    cast,
    expanded,
    sliced,
    tiled,
    transposed,
    viewed,
)
from circlepass.passes.common.views import matrices_transposed, passed_on
from circlepass.rewrite import Numbers, Pass, Patch, require
from circlepass.rewrite.workaround import Workaround

_COMPUTED = "its sizes or axes are computed"


class AtRankFour(Workaround):
    materializations = ("RESHAPE",)

    def results(self, op: Patch, node: Node, x: Value, shape: Shape) -> Sequence[Value] | None:
        """Build each result with the right elements in order, in any shape. `x` is the data."""
        raise NotImplementedError

    def lower(self, op: Patch, node: Node) -> Sequence[Value] | None:
        if reads_only_constants(node) or any(each.size == 0 for each in node.outputs):
            return None
        found = self.results(op, node, data(node), data(node).dims)
        return found and [
            passed_on(op, viewed(op, new, old.dims), old)
            for new, old in zip(found, node.outputs, strict=True)
        ]


class Elementwise(AtRankFour):
    roots = ELEMENTWISE | SELECTS | names("ADD_N CAST DEQUANTIZE QUANTIZE")
    numbers = Numbers.QUANTIZED  # Each element meets the same kernel with the same scales.

    def results(self, op: Patch, node: Node, x: Value, shape: Shape) -> list[Value] | None:
        whole, scheme = node.output.dims, node.output.quantization
        if scheme and not scheme.per_tensor:
            return None
        given = list(node.inputs)
        if node.op == "SELECT" and given[0].rank == 1 < len(whole):  # It chooses whole rows.
            given[0] = viewed(op, given[0], (*given[0].dims, *[1] * (len(whole) - 1)))
        elif node.op == "SELECT" and given[0].shape not in ((), whole):
            return None
        is_select = node.op in SELECTS
        full = [place for place in (1, 2) if is_select and node.inputs[place].size != 1]
        operands = aligned(op, given, whole, full=full)
        batches = {padded(each.shape)[0] for each in operands}
        if len(batches) > 1 and any(is_unpacked(v) and padded(v.shape)[0] != 1 for v in operands):
            # GPUs take the batch from the computed operand.
            operands = [_with_batch(op, each, max(batches - {1})) for each in operands]
        if is_select:
            branches = [viewed(op, v, ()) if v.size == 1 and v.is_const else v for v in operands]
            like = Value(node.output.dtype, None, None, scheme)
            return [op.SELECT_V2(operands[0], *branches[1:], like=like)]
        return [op.clone(node, operands)]


class InShapeOfSource(AtRankFour):
    """Compute in the shape that an operand had before it was viewed at a higher rank.

    LiteRT may overwrite another view of it, which others still need.
    """

    roots = BINARY
    numbers = Numbers.QUANTIZED

    def results(self, op: Patch, node: Node, x: Value, shape: Shape) -> list[Value] | None:
        whole = node.output.dims
        views = (each.made_by("RESHAPE") for each in node.inputs if each.shape == whole)
        sources = [view.inputs[0].dims for view in views if view and view.inputs[0].size]
        fitting = [each for each in sources if len(each) == RANK and each[-1:] == whole[-1:]]
        if len(whole) <= RANK or not fitting:
            return None
        shapes = {whole: fitting[0], padded(whole[-1:], len(whole)): padded(whole[-1:])}
        wanted = [shapes.get(padded(each.shape, len(whole))) for each in node.inputs]
        operands = [viewed(op, v, s) for v, s in zip(node.inputs, wanted, strict=True) if s]
        return [op.clone(node, operands)] if all(wanted) else None


def _with_batch(op: Patch, value: Value, batch: int) -> Value:
    shape = padded(value.shape)
    return value if is_stored(value) else expanded(op, value, shape, (batch, *shape[1:]))


class View(AtRankFour):
    roots = ("EXPAND_DIMS", "SQUEEZE")

    def results(self, op: Patch, node: Node, x: Value, shape: Shape) -> list[Value]:
        return [x]


class Transpose(AtRankFour):
    roots = ("TRANSPOSE",)

    def results(self, op: Patch, node: Node, x: Value, shape: Shape) -> list[Value]:
        return [transposed(op, x, shape, require(permutation(node), _COMPUTED))]


class Slice(AtRankFour):
    roots = names("REVERSE_V2 SLICE SPLIT SPLIT_V STRIDED_SLICE UNPACK")

    def results(self, op: Patch, node: Node, x: Value, shape: Shape) -> list[Value]:
        return [sliced(op, x, shape, kept_ranges(node, each)) for each in node.outputs]


class Join(AtRankFour):
    roots = ("CONCATENATION", "PACK")

    def results(self, op: Patch, node: Node, x: Value, shape: Shape) -> list[Value]:
        if len(node.inputs) == 1:
            return [x]
        whole = node.output.dims
        axis = node.option("axis") % len(whole)
        parts = []
        for each in node.inputs:
            length = 1 if node.op == "PACK" else each.dims[axis]
            parts.append(
                viewed(op, each, _around((*whole[:axis], length, *whole[axis + 1 :]), axis))
            )
        like = Value(x.dtype, None, None, node.output.quantization)
        return [op.CONCATENATION(*parts, axis=_place(whole, axis), like=like)]


def _around(shape: Shape, axis: int) -> Shape:
    """Return a shape of rank 4 that has `axis` at `_place`."""
    after = [product(shape[axis + 1 :])] if axis < len(shape) - 1 else []
    return padded((product(shape[:axis]), shape[axis], *after))


def _place(shape: Shape, axis: int) -> int:
    return RANK - 2 if axis < len(shape) - 1 else RANK - 1


class AlongOneAxis(AtRankFour):
    roots = names("ARG_MAX ARG_MIN CUMSUM L2_NORMALIZATION LOG_SOFTMAX SOFTMAX")
    numbers = Numbers.QUANTIZED

    def results(self, op: Patch, node: Node, x: Value, shape: Shape) -> list[Value] | None:
        if not shape:
            return None
        axis = require(worked_axes(node), _COMPUTED)[0]
        rest = [_place(shape, axis)] if node.input(1) else []
        return [op.clone(node, [viewed(op, x, _around(shape, axis)), *rest])]


class Reduce(AtRankFour):
    roots = REDUCTIONS

    def results(self, op: Patch, node: Node, x: Value, shape: Shape) -> list[Value] | None:
        if not shape or (node.op == "MEAN" and not x.dtype.is_float):  # Each step would round.
            return None
        axes = require(worked_axes(node), _COMPUTED)
        runs: list[int] = []
        reduced = {}
        for axis, size in enumerate(shape):
            if axis in axes and axis - 1 in axes:
                runs[-1] = product((runs[-1], size))
                continue
            if axis in axes:
                reduced[len(runs)] = 1
            runs.append(size)

        def step(part: Value, places: Mapping[int, int]) -> Value:
            return op.clone(node, [part, list(places)], keep_dims=True)

        return [along(op, x, tuple(runs), reduced, step)]


class Pad(AtRankFour):
    roots = PADS

    def results(self, op: Patch, node: Node, x: Value, shape: Shape) -> list[Value]:
        widths = require(pad_widths(node), _COMPUTED)
        lengths = {a: n for a, n in enumerate(node.output.dims) if any(widths[a])}

        def step(part: Value, axes: Mapping[int, int]) -> Value:
            rows = [widths[axes[place]] if place in axes else (0, 0) for place in range(RANK)]
            return op.clone(node, [part, rows, *node.inputs[2:]])

        return [along(op, x, shape, lengths, step)]


class Tile(AtRankFour):
    roots = ("TILE",)

    def results(self, op: Patch, node: Node, x: Value, shape: Shape) -> list[Value]:
        return [tiled(op, x, shape, require(node.inputs[1].ints, _COMPUTED))]


class Broadcast(AtRankFour):
    """Lower BROADCAST_TO to TILE."""

    name = "decompose_broadcast_to"
    roots = ("BROADCAST_TO",)

    def results(self, op: Patch, node: Node, x: Value, shape: Shape) -> list[Value]:
        whole = require(node.inputs[1].ints, _COMPUTED)
        require(DYNAMIC not in shape, "a dynamic size may be a 1 that is broadcast", x)
        return [expanded(op, x, padded(shape, len(whole)), whole)]


class Gather(AtRankFour):
    roots = ("GATHER",)

    def results(self, op: Patch, node: Node, x: Value, shape: Shape) -> list[Value]:
        axis, indices = node.option("axis") % len(shape), node.inputs[1]
        if batch_dims := node.option("batch_dims"):
            require(batch_dims == axis, "there are axes between its batch and the one it indexes")
            count = product(shape[:axis])
            require(x.size and indices.size, "the shape is dynamic", x)
            starts = op.constant(np.arange(count).reshape(1, 1, -1, 1) * shape[axis], indices.dtype)
            indices = op.ADD(
                viewed(op, indices, (1, 1, count, (indices.size or 0) // count)), starts
            )
            shape, axis = (count * shape[axis], product(shape[axis + 1 :])), 0
            x = viewed(op, x, shape)
        indices = viewed(op, indices, (product(indices.dims),))
        if len(shape) > RANK:
            x, axis = viewed(op, x, _around(shape, axis)), _place(shape, axis)
        if x.storage in (None, x):
            return [op.clone(node, [x, indices], axis=axis, batch_dims=0)]
        # The table stays in float16, and only the chosen rows are widened.
        return [cast(op, op.GATHER(x.storage, indices, axis=axis), x.dtype)]


class GatherNd(AtRankFour):
    roots = ("GATHER_ND",)

    def results(self, op: Patch, node: Node, x: Value, shape: Shape) -> list[Value]:
        indices = node.inputs[1]
        *outer, depth = indices.dims
        require(depth > 0 and DYNAMIC not in shape[1:depth], "the shape is dynamic", x)
        if depth > 1:
            strides = np.array([product(shape[axis + 1 : depth]) for axis in range(depth)])
            if indices.is_const:
                indices = op.constant(np.asarray(indices.const) @ strides, indices.dtype)
            else:
                rows = viewed(op, indices, (1, 1, product(outer), depth))
                indices = op.SUM(op.MUL(rows, strides.reshape(1, 1, 1, -1)), [3], keep_dims=True)
        table = viewed(op, x, (product(shape[:depth]), product(shape[depth:])))
        return [op.GATHER(table, viewed(op, indices, (product(outer),)))]


class FullyConnected(AtRankFour):
    roots = ("FULLY_CONNECTED",)
    numbers = Numbers.QUANTIZED

    def results(self, op: Patch, node: Node, x: Value, shape: Shape) -> list[Value]:
        depth = node.inputs[1].dims[-1]
        require(depth > 0, "the depth of the weights is not known", node.inputs[1])
        rows = viewed(op, x, (1, 1, DYNAMIC if x.size is None else x.size // depth, depth))
        return [op.clone(node, [rows, *node.inputs[1:]], keep_num_dims=True)]


class FlatRows(AtRankFour):
    """Without `keep_num_dims` the kernel flattens its input by itself."""

    roots = ("FULLY_CONNECTED",)
    numbers = Numbers.QUANTIZED

    def results(self, op: Patch, node: Node, x: Value, shape: Shape) -> list[Value] | None:
        return [op.clone(node, keep_num_dims=False)] if node.option("keep_num_dims") else None


class MergedBatches(AtRankFour):
    roots = ("BATCH_MATMUL",)
    numbers = Numbers.QUANTIZED

    def results(self, op: Patch, node: Node, x: Value, shape: Shape) -> list[Value] | None:
        whole = node.output.dims
        if len(whole) <= RANK or min(each.rank or 0 for each in node.inputs) < 2:
            return None
        return [op.clone(node, aligned(op, node.inputs, whole[:-2], tail=2))]


class Product(AtRankFour):
    """Transpose, broadcast or swap the operands of a BATCH_MATMUL where the target needs that."""

    name = "decompose_batch_matmul"
    roots = ("BATCH_MATMUL",)
    numbers = Numbers.FLOAT

    def results(self, op: Patch, node: Node, x: Value, shape: Shape) -> list[Value] | None:
        if min(each.rank or 0 for each in node.inputs) < 2:
            return None
        sides = [(x, node.option("adj_x")), (node.inputs[1], node.option("adj_y"))]
        if is_swapped := is_stored(x):
            sides = [(value, not is_adjoint) for value, is_adjoint in sides[::-1]]
        operands = [_flipped(op, value) if is_adjoint else value for value, is_adjoint in sides]
        if is_stored(operands[1]) and set(operands[1].dims[:-2]) <= {1}:
            left, right = operands[0], viewed(op, operands[1], padded(operands[1].shape)[-2:])
            if (left.rank or 0) > RANK:
                left = viewed(op, left, _as_matrices(left))
            operands = [left, right]
        elif len({each.dims[:-2] for each in operands}) > 1 or len(shape) > RANK:
            operands = aligned(op, operands, node.output.dims[:-2], tail=2, full=(0, 1))
        result = op.clone(node, operands, adj_x=False, adj_y=False)
        return [_flipped(op, result) if is_swapped else result]


def _as_matrices(value: Value) -> Shape:
    shape = value.dims
    return (1, product(shape[:-2]), *shape[-2:])


def _flipped(op: Patch, value: Value) -> Value:
    *batch, rows, columns = value.dims
    if (stored := value.storage) is not None:
        flipped = op.constant(np.swapaxes(np.asarray(stored.array), -1, -2))
        return flipped if stored is value else op.DEQUANTIZE(flipped)
    require(not is_stored(value), "this constant is quantized or packed", value)
    source = value if len(batch) + 2 <= RANK else viewed(op, value, _as_matrices(value))
    return viewed(op, matrices_transposed(op, source), (*batch, columns, rows))


PASSES = [
    Pass(
        "decompose_to_rank_4",
        "Compute an operator at rank 4, if the target fails on its rank or its broadcast.",
        *(Elementwise, InShapeOfSource, Transpose, Slice, Join, AlongOneAxis, Reduce, Pad, Tile),
        *(FullyConnected, FlatRows, MergedBatches, View),
    ),
    Pass(
        "flatten_gather_indices",
        "Lower GATHER or GATHER_ND to a GATHER with indices of rank 1.",
        *(Gather, GatherNd),
    ),
]
