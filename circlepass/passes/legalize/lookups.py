"""Look-ups in a constant table, in the forms that the GPU delegates get right."""

from __future__ import annotations

import numpy as np

from circlepass.ir import DType, Node, Value
from circlepass.limits import MAX_FOLDED_BYTES
from circlepass.ops import product
from circlepass.passes.common.low_rank import transposed, viewed
from circlepass.rewrite import Numbers, Pass, Patch, require
from circlepass.rewrite.workaround import Workaround


class RowsOfAMatrix(Workaround):
    """A float16 table becomes float32: one GPU refuses it here, and the other's CPU in a GATHER."""

    roots = ("EMBEDDING_LOOKUP", "GATHER")
    materializations = ("RESHAPE",)

    def lower(self, op: Patch, node: Node) -> Value | None:
        table, ids = node.inputs[::-1] if node.op == "EMBEDDING_LOOKUP" else node.inputs
        shape = table.dims
        if not (shape and table.is_const and table.dtype is DType.FLOAT32 and table.size):
            return None
        if ids.is_const or ids.dtype is not DType.INT32 or node.option("batch_dims"):
            return None
        axis = (node.option("axis") or 0) % len(shape)
        outer, inner, count = map(product, (shape[:axis], shape[axis + 1 :], ids.dims))
        if outer > 1 or table.buffer is None:
            require(4 * table.size <= MAX_FOLDED_BYTES, "the table would be too large", table)
            table = op.constant(np.moveaxis(np.asarray(table.const), axis, 0))
        matrix = viewed(op, table, (shape[axis], outer * inner))
        rows = op.EMBEDDING_LOOKUP(viewed(op, ids, (count,)), matrix)
        if outer > 1:
            rows = transposed(op, rows, (count, outer, inner), (1, 0, 2))
        return viewed(op, rows, node.output.dims)


class QuantizedRows(Workaround):
    roots = ("EMBEDDING_LOOKUP",)
    numbers = Numbers.QUANTIZED

    def lower(self, op: Patch, node: Node) -> Value | None:
        ids, table = node.inputs
        scheme = table.quantization
        if table.dtype is not DType.INT8 or scheme is None or not scheme.per_tensor:
            return None
        if node.output.dtype is table.dtype:
            return op.GATHER(table, ids, like=node.output)
        # EMBEDDING_LOOKUP ignores a zero point, and DEQUANTIZE does not.
        require(not scheme.zero_point.any(), "the table has a zero point", table)
        return op.DEQUANTIZE(op.GATHER(table, ids, like=Value(table.dtype, None, None, scheme)))


PASSES = [
    Pass(
        "lower_table_lookups",
        "Turn a GATHER from a constant table into EMBEDDING_LOOKUP, or back. A float16 table "
        "becomes float32.",
        *(RowsOfAMatrix, QuantizedRows),
    )
]
