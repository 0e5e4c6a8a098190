"""An operator whose inputs are all constant becomes a constant. One rule serves every switch."""

from __future__ import annotations

from collections.abc import Collection

from circlepass.ir import Array, DType
from circlepass.ir.constants import dequantized, reads_only_constants, stored_elements
from circlepass.limits import MAX_FOLDED_BYTES
from circlepass.ops import MOVEMENT, VIEWS, data_inputs, evaluate
from circlepass.passes.folding.branches import TakenBranch
from circlepass.passes.folding.choices import ChosenElements
from circlepass.passes.folding.growth import FOLDED, FREE_BYTES, Allowance, byte_size
from circlepass.patterns import Expr, Node, Patch, Pattern, Value, ops, require
from circlepass.rewrite import Numbers, Pass, Rule, Stage

_SMALL_BYTES = 1024
"""A float16 or 8-bit constant up to this size is a parameter or two, not compact storage."""
_IN_DOUBT = "only the runtime can tell what these constants give"


class Fold(Rule):
    stage = Stage.PREPARE
    numbers = Numbers.QUANTIZED
    grows = True

    def __init__(self, ops: Collection[str], *, expands: bool = False) -> None:
        """`expands` lifts the bound on growth, for switches whose purpose that is."""
        self.roots, self._expands = ops, expands

    def rewrite(self, op: Patch, node: Node) -> None:
        # An empty constant would read as none.
        if not reads_only_constants(node) or not all(value.size for value in node.outputs):
            return
        if node.op in FOLDED:
            _require_plain_numbers(node)
        elif node.input(0).buffer is None or (node.op == "DENSIFY" and node.input(0).pinned):
            return
        require(not any(value.opaque for value in node.inputs), "a constant here is compressed")
        data = _data(node)
        stays_half = (
            node.op in MOVEMENT
            and all(value.producer is not None for value in data)
            and len(node.outputs) == 1
            and not node.output.is_visible
        )
        if node.op in VIEWS and (stays_half or data[0].buffer is not None):
            stored = data[0].storage or data[0]
            require(stored.size == node.output.size, _IN_DOUBT)
            results = [Value(stored.dtype, node.output.shape, buffer=stored.buffer)]
        elif (
            self._expands
            or op.context.target.leaves_to_cpu(node)
            or _has_room(op, node, stays_half)
        ):
            arrays = evaluate(node, [_operand(value, stays_half) for value in node.inputs])
            doubt = f"only the runtime can tell what {node.kind} gives for these constants"
            results = [Value.constant(array) for array in require(arrays, doubt)]
        else:
            return
        op.take_activation(node)
        for old, new in zip(node.outputs, results, strict=True):
            new.quantization = None if stays_half else old.quantization
            op.replace(old, op.DEQUANTIZE(new) if stays_half else new)


def _data(node: Node) -> list[Value]:
    return [*data_inputs(node), *(node.inputs[2:] if node.op == "PADV2" else ())]


def _require_plain_numbers(node: Node) -> None:
    """Codes may be moved about, but arithmetic on them rounds as only the runtime knows."""
    tensors = [value for value in (*node.inputs, *node.outputs) if value]
    is_packed = any(value.sparsity or value.dtype.numpy is None for value in tensors)
    require(not is_packed, "a constant here is sparse or packed")
    if schemes := [v.quantization for v in tensors if v.quantization and not v.dtype.is_float]:
        moves = node.op in MOVEMENT and node.op != "PAD"  # Which fills with the zero point.
        alike = len({value.quantization for value in (*_data(node), *node.outputs)}) == 1
        keeps_codes = moves and (alike or node.op in VIEWS or node.op == "TRANSPOSE")
        require(keeps_codes and not any(each.details for each in schemes), _IN_DOUBT)


def _has_room(op: Patch, node: Node, stays_half: bool) -> bool:
    growth = sum(map(byte_size, node.outputs)) // (2 if stays_half else 1)
    if growth <= FREE_BYTES:
        return True
    require(growth <= MAX_FOLDED_BYTES, f"the constant would take {growth:,} bytes")
    allowance = op.context.remembered(Allowance)
    growth -= allowance.freed_by(node)
    if growth <= FREE_BYTES:
        return True
    if not stays_half and any(_is_widened(value.storage or value, node) for value in node.inputs):
        return False
    return require(allowance.grant(growth), f"it would add {growth:,} bytes to the file")


def _is_widened(stored: Value, node: Node) -> bool:
    is_narrow = (stored.dtype.bits or 0) < min(32, node.output.dtype.bits or 0)
    return is_narrow and stored.dtype is not DType.BOOL and byte_size(stored) > _SMALL_BYTES


def _operand(value: Value, stays_half: bool) -> Array | None:
    if value.producer is None:
        return stored_elements(value)
    return value.producer.inputs[0].array if stays_half else value.const


class DequantizedTable(Pattern):
    stage = Stage.PREPARE
    numbers = Numbers.QUANTIZED
    grows = True

    def pattern(self, table: Expr, indices: Expr) -> Expr:
        dense = table.where(lambda value: value.buffer is not None and not value.sparsity)
        return ops.DEQUANTIZE(ops.GATHER(dense, indices).named("gather"))

    def replacement(self, op: Patch, gather: Node, table: Value, indices: Value) -> Value:
        scheme = gather.output.quantization
        require(not scheme or scheme.per_tensor, "the scales follow the rows that were picked")
        require(4 * (table.size or 0) <= MAX_FOLDED_BYTES, "the table is too large", table)
        numbers = dequantized(stored_elements(table), scheme or table.quantization)
        require(numbers is not None, _IN_DOUBT, table)
        return op.clone(gather, [numbers, indices], like=op.root.output)


def _switch(name: str, op: str) -> Pass:
    summary = f"Do what fold_constants does, for {op.removeprefix('CUSTOM:')} alone."
    return Pass(f"fold_{name}", summary, Fold([op]))


PASSES = [
    Pass(
        "fold_constants",
        "Compute what depends only on constants, unless the file would grow much by it.",
        Fold(FOLDED),
        TakenBranch,
        ChosenElements,
    ),
    _switch("add_v2", "CUSTOM:AddV2"),
    _switch("cast", "CAST"),
    _switch("dwconv", "DEPTHWISE_CONV_2D"),
    _switch("fully_connected", "FULLY_CONNECTED"),
    _switch("gather", "GATHER"),
    _switch("mul", "MUL"),
    _switch("reshape", "RESHAPE"),
    _switch("squeeze", "SQUEEZE"),
    Pass(
        "fold_sparse_to_dense",
        "Turn a SPARSE_TO_DENSE of constants into a constant, even if the file grows.",
        Fold(["SPARSE_TO_DENSE"], expands=True),
    ),
    Pass(
        "fold_densify",
        "Store the sparse constant behind a DENSIFY in dense form. The file grows.",
        Fold(["DENSIFY"], expands=True),
    ),
    Pass(
        "fold_dequantize",
        "Store the float16 or quantized constant behind a DEQUANTIZE as float32. The file grows.",
        Fold(["DEQUANTIZE"], expands=True),
        DequantizedTable,
    ),
]
