"""Custom operators that have a builtin of the same meaning."""

from circlepass.analysis.attributes import attributes
from circlepass.ir import FLEX, DType, Node, Value
from circlepass.ops import broadcast
from circlepass.passes.common.views import matrices_transposed
from circlepass.passes.convert.custom.resolver import Resolver, require_real_numbers, spellings
from circlepass.rewrite import Patch, require

_BROADCASTS = spellings("BroadcastTo")


class Add(Resolver):
    """Turn a custom AddV2 into ADD, without a broadcast before it that ADD makes needless."""

    name = "resolve_customop_add"
    roots = spellings("AddV2")

    def resolve(self, op: Patch, node: Node) -> list[Value]:
        # luci leaves int64, since most Circle back ends have AddV2 and no ADD for it.
        wide = [DType.INT64] if node.op.startswith(FLEX) else []
        require_real_numbers(node, (DType.FLOAT32, DType.INT32, DType.INT16, *wide))
        a, b = node.inputs
        if source := self._unbroadcast(op, b, a):
            b = source
        elif source := self._unbroadcast(op, a, b):
            a, b = b, source
        return [op.ADD(a, b, pot_scale_int16=False)]

    def _unbroadcast(self, op: Patch, value: Value, other: Value) -> Value | None:
        """What `value` is a broadcast of, if adding `other` broadcasts it just as far."""
        node = value.made_by("BROADCAST_TO", *_BROADCASTS)
        if node is None or len(node.inputs) != 2 or value is other:
            return None
        source, shape, given = node.inputs[0], node.inputs[1].ints, other.static_shape
        if shape is None or given is None or source.static_shape is None:
            return None
        if (source.dtype, source.quantization) != (value.dtype, value.quantization):
            return None
        if broadcast(source.static_shape, given) != broadcast(shape, given):
            return None
        op.keep(value)
        return source


class BatchMatMul(Resolver):
    """Turn a custom BatchMatMulV2 into BATCH_MATMUL."""

    name = "resolve_customop_batchmatmul"
    roots = spellings("BatchMatMul", "BatchMatMulV2", "BatchMatMulV3")
    expresses = ("adj_x", "adj_y")

    def resolve(self, op: Patch, node: Node) -> list[Value]:
        require_real_numbers(node)
        given = attributes(node)
        adj_x, adj_y = bool(given.get(b"adj_x")), bool(given.get(b"adj_y"))
        return [op.BATCH_MATMUL(*node.inputs, adj_x=adj_x, adj_y=adj_y)]


class MatMul(Resolver):
    """Turn a custom MatMul into FULLY_CONNECTED."""

    name = "resolve_customop_matmul"
    roots = spellings("MatMul")
    expresses = ("transpose_a", "transpose_b")

    def resolve(self, op: Patch, node: Node) -> list[Value]:
        require_real_numbers(node)
        a, b = node.inputs
        require((a.rank or 0) >= 2 and b.rank == 2, "the operands are not matrices")
        given = attributes(node)
        a = matrices_transposed(op, a) if given.get(b"transpose_a") else a
        b = b if given.get(b"transpose_b") else matrices_transposed(op, b)
        return [op.FULLY_CONNECTED(a, b, None, keep_num_dims=a.rank != 2)]


class SplitV(Resolver):
    """Turn a custom SplitV into SPLIT_V."""

    name = "resolve_customop_splitv"
    roots = spellings("SplitV")
    inputs, outputs = 3, None

    def resolve(self, op: Patch, node: Node) -> list[Value]:
        x, sizes, axis = node.inputs[0], node.inputs[1].ints or (), node.inputs[2].ints or ()
        require(len(axis) == 1 and sizes, "the sizes or the axis are not constant")
        require(len(sizes) == len(node.outputs), "there is not one size for each result")
        require(all(abs(each) < 2**31 for each in sizes + axis), "the sizes do not fit int32")
        for result in node.outputs:
            require(result.quantization == x.quantization, "the quantization would change", result)
        return op.node("SPLIT_V", [x, sizes, axis[0]], {"num_splits": len(sizes)}).outputs


class BroadcastTo(Resolver):
    """Turn a custom BroadcastTo into BROADCAST_TO."""

    name = "resolve_former_customop"
    roots = _BROADCASTS

    def resolve(self, op: Patch, node: Node) -> list[Value]:
        x, shape = node.inputs
        require(shape.dtype in (DType.INT32, DType.INT64), "the shape is not of integers", shape)
        require(x.quantization == node.output.quantization, "the quantization would change", x)
        return [op.BROADCAST_TO(x, shape)]
