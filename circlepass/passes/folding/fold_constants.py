"""An operator whose inputs are all constant becomes a constant. One rule serves every switch."""

from __future__ import annotations

from collections.abc import Collection

from circlepass.ir import Array, DType, Node, Value
from circlepass.ir.change import is_stored
from circlepass.limits import MAX_FOLDED_BYTES
from circlepass.ops import (
    EVALUABLE,
    MOVEMENT,
    VIEWS,
    data_position,
    dequantized,
    evaluate,
    stored_elements,
)
from circlepass.passes.folding.branches import TakenBranch
from circlepass.passes.folding.growth import FREE_BYTES, Allowance, byte_size
from circlepass.rewrite import Numbers, Pass, Patch, Rule, Stage, require

_EXPANDING = frozenset({"DENSIFY", "DEQUANTIZE"})
_SMALL_BYTES = 1024
"""A float16 or 8-bit constant up to this size is a parameter or two, not compact storage."""


class Fold(Rule):
    stage = Stage.PREPARE
    numbers = Numbers.QUANTIZED
    grows = True

    def __init__(self, ops: Collection[str], *, expands: bool = False) -> None:
        """`expands` lifts the bound on growth, for switches whose purpose that is."""
        self.roots, self._expands = ops, expands

    def rewrite(self, op: Patch, node: Node) -> None:
        for value in node.inputs:
            if value and not is_stored(value):
                return
        if not _is_foldable(node) or not all(can_be_constant(op, each) for each in node.outputs):
            return
        data = _data_inputs(node)
        stays_half = (
            node.op in MOVEMENT
            and all(value.producer is not None for value in data)
            and len(node.outputs) == 1
            and not node.output.is_visible
        )
        if node.op in VIEWS and (stays_half or data[0].buffer is not None):
            stored = data[0].storage or data[0]
            if stored.size != node.output.size:
                return
            results = [Value(stored.dtype, node.output.shape, buffer=stored.buffer)]
        elif self._expands or _has_room(op, node, stays_half):
            arrays = evaluate(node, [_operand(value, stays_half) for value in node.inputs])
            results = [Value.constant(array) for array in arrays or ()]
        else:
            return
        op.take_activation(node)
        for old, new in zip(node.outputs, results, strict=False):
            new.quantization = None if stays_half else old.quantization
            op.replace(old, op.DEQUANTIZE(new) if stays_half else new)


def can_be_constant(op: Patch, value: Value) -> bool:
    """A called subgraph has to compute its outputs, and an empty constant reads as none."""
    is_returned = value.is_visible and op.context.graph not in op.context.model.entry_graphs
    return bool(value.size) and not is_returned and not value.is_variable


def _data_inputs(node: Node) -> list[Value]:
    if node.op in ("CONCATENATION", "PACK"):
        return node.inputs
    return [node.input(data_position(node.op)), *(node.inputs[2:] if node.op == "PADV2" else ())]


def _is_foldable(node: Node) -> bool:
    """Codes may be moved about, but arithmetic on them rounds as only the runtime knows."""
    if any(value.opaque for value in node.inputs):
        return False
    if node.op in _EXPANDING:
        return node.input(0).buffer is not None and not (
            node.op == "DENSIFY" and node.input(0).pinned
        )
    tensors = [value for value in (*node.inputs, *node.outputs) if value]
    if any(value.sparsity or value.dtype.numpy is None for value in tensors):
        return False
    schemes = {value.quantization for value in tensors if not value.dtype.is_float} - {None}
    if not schemes:
        return True
    if node.op not in MOVEMENT - {"PAD"} or any(each and each.details for each in schemes):
        return False  # PAD fills with the zero point.
    moved = {value.quantization for value in (*_data_inputs(node), *node.outputs)}
    return len(moved) == 1 or node.op in VIEWS or node.op == "TRANSPOSE"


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


class DequantizedTable(Rule):
    """DEQUANTIZE(GATHER(table)) becomes a GATHER from the dequantized table."""

    roots = ("DEQUANTIZE",)
    stage = Stage.PREPARE
    numbers = Numbers.QUANTIZED
    grows = True

    def rewrite(self, op: Patch, node: Node) -> Value | None:
        rows = node.inputs[0]
        gather = rows.made_by("GATHER")
        if gather is None or rows.sole_user is None or gather.inputs[0].sparsity:
            return None
        table, indices = gather.inputs
        if rows.quantization is not None and not rows.quantization.per_tensor:
            return None  # Its scales follow the rows that were picked, not those of the table.
        require(4 * (table.size or 0) <= MAX_FOLDED_BYTES, "the table is too large", table)
        codes, scheme = stored_elements(table), rows.quantization or table.quantization
        numbers = None if codes is None else dequantized(codes, scheme)
        return None if numbers is None else op.clone(gather, [numbers, indices], like=node.output)


def _switch(name: str, op: str) -> Pass:
    summary = f"Do what fold_constants does, for {op.removeprefix('CUSTOM:')} alone."
    return Pass(f"fold_{name}", summary, Fold([op]))


PASSES = [
    Pass(
        "fold_constants",
        "Compute what depends only on constants, unless the file would grow much by it.",
        Fold(EVALUABLE - _EXPANDING),
        TakenBranch,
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
