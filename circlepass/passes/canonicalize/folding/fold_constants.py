"""Operators whose inputs are all constant become constants. One rule serves every switch."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator, Sequence

from circlepass.ir import Array
from circlepass.ir.constants import dequantized, reads_only_constants, stored_elements
from circlepass.limits import MAX_FOLDED_BYTES
from circlepass.ops import MEASURES, MOVEMENT, VIEWS, Builder, evaluate
from circlepass.passes.canonicalize.folding.branches import TakenBranch
from circlepass.passes.canonicalize.folding.choices import ChosenElements
from circlepass.passes.canonicalize.folding.growth import (
    FOLDED,
    FREE_BYTES,
    Ledger,
    Regions,
    byte_size,
    moved_inputs,
    stays_half,
    undoes_compact_storage,
)
from circlepass.patterns import Expr, Node, Patch, Pattern, Value, ops, require
from circlepass.rewrite import MatchFailure, Numbers, Pass, Rule, Stage
from circlepass.rewrite.patch import Context

_UNCERTAIN = "only the runtime can tell what these constants give"
_MAX_ATTEMPTS = 4


class _Uncertain(Exception):
    def __init__(self, node: Node, miss: MatchFailure) -> None:
        self.node, self.miss = node, miss


class Fold(Rule):
    stage = Stage.PREPARE
    numbers = Numbers.QUANTIZED

    def __init__(self, ops: Collection[str], *, expands: bool = False) -> None:
        """`expands` lifts the bound on growth, for switches whose purpose that is."""
        self.roots, self._kinds, self._expands = ops, frozenset(ops) - MEASURES, expands

    def patches(self, context: Context, node: Node) -> Iterator[Patch | MatchFailure]:
        # An empty constant would read as none.
        needed = [v for v in node.outputs if v.users or v.is_visible] or node.outputs
        if not reads_only_constants(node) or not all(value.size for value in needed):
            return
        is_packed = node.input(0).buffer is not None
        if node.op not in FOLDED and (
            not is_packed or (node.op == "DENSIFY" and node.input(0).pinned)
        ):
            return
        try:
            # Where the guards refuse one step, they may still take it with those that follow.
            if is_free := self._folds_alone(context, node):
                yield _folded(context, node, [node])
            yield from self._with_its_region(context, node)
            if not is_free and context.target.leaves_to_cpu(node):
                yield _folded(context, node, [node])
        except _Uncertain as uncertain:
            yield uncertain.miss

    def _folds_alone(self, context: Context, node: Node) -> bool:
        if self._expands or sum(map(byte_size, node.outputs)) <= FREE_BYTES:
            return True
        ledger = context.remembered(Ledger)
        if _is_view_of_stored(node):
            ledger.share((node.inputs[0].storage or node.inputs[0]).buffer, node.output)
            return True
        return ledger.growth([node]) <= 0

    def _regions(self, context: Context) -> tuple[Regions, set[Node]]:
        """Return the regions, and the operators whose region has been judged in this sweep."""
        return Regions(context.remembered(Ledger), self._kinds, context.graph.nodes), set()

    def _with_its_region(self, context: Context, root: Node) -> Iterator[Patch | MatchFailure]:
        regions, judged = context.remembered(self._regions)
        if root in judged:
            return
        regions.extend([root])
        for _ in range(_MAX_ATTEMPTS):
            nodes = regions.around(root)
            judged.update(nodes)
            try:
                yield from _affordable(context, root, nodes)
                return
            except _Uncertain as uncertain:
                regions.drop([uncertain.node])
                if uncertain.node is root:
                    raise


def _affordable(context: Context, root: Node, nodes: list[Node]) -> Iterator[Patch | MatchFailure]:
    """A whole region may draw on the allowance. A part of one has to pay for itself.

    No limit holds for an operator that would send part of the model to the CPU.
    """
    ledger = context.remembered(Ledger)
    growth = ledger.growth(nodes or [root])
    is_compact = undoes_compact_storage(nodes or [root])
    is_needed = growth <= MAX_FOLDED_BYTES and any(map(context.target.leaves_to_cpu, nodes))
    is_granted = bool(nodes) and growth > 0
    is_granted = is_granted and (is_needed or (not is_compact and ledger.covers(growth)))
    # A guard may refuse the last steps, as where a runtime wants an operand to be computed.
    inner = {v.producer for node in nodes for v in node.inputs}
    parts = (
        ledger.longest_within(each, growth if is_granted else 0)
        for each in (nodes, [node for node in nodes if node in inner])
    )
    for attempt, part in enumerate(filter(None, parts)):
        patch = _folded(context, root, part)
        ledger.spent += growth if is_granted and not (attempt or is_needed) else 0
        yield patch
    if growth > 0 and not (is_granted or is_compact):
        amount = f"{growth:,.0f} bytes" if growth <= MAX_FOLDED_BYTES else "too many bytes"
        yield MatchFailure(f"it would add {amount} to the file")


def _folded(context: Context, root: Node, nodes: Sequence[Node]) -> Patch:
    """Only the results that something else reads are kept."""
    op, known = Patch(context, root), dict[Value, Value]()
    reads = Counter(value for node in nodes for value in set(node.inputs))
    unread = reads.copy()
    for node in nodes:
        operands = [known.get(each, each) for each in node.inputs]
        try:
            results = _results(
                Node(node.op, operands, node.outputs, node.options, node.custom_options)
            )
        except MatchFailure as miss:
            raise _Uncertain(node, miss) from None
        op.take_activation(node)
        known.update(zip(node.outputs, results, strict=True))
        for value in set(node.inputs):
            unread[value] -= 1
            if not unread[value] and reads[value] == len(value.users) and not value.is_visible:
                known.pop(value, None)
    for old, new in known.items():
        if old.size:
            op.replace(old, op.DEQUANTIZE(new.storage) if new.producer else new)
    return op


def _results(node: Node) -> list[Value]:
    """Fold `node` into constants, or into float16 behind a DEQUANTIZE."""
    if node.op in FOLDED:
        _require_plain_numbers(node)
    require(not any(value.opaque for value in node.inputs), "a constant here is compressed")
    is_half = stays_half(node)
    if _is_view_of_stored(node):
        stored = node.inputs[0].storage or node.inputs[0]
        require(stored.size == node.output.size, _UNCERTAIN)
        results = [Value(stored.dtype, node.output.shape, buffer=stored.buffer)]
    else:
        arrays = evaluate(node, [_operand(value, is_half) for value in node.inputs])
        uncertain = f"only the runtime can tell what {node.kind} gives for these constants"
        results = [Value.constant(array) for array in require(arrays, uncertain)]
    if is_half:
        return [Builder().DEQUANTIZE(results[0])]
    for old, new in zip(node.outputs, results, strict=True):
        new.quantization = old.quantization
    return results


def _is_view_of_stored(node: Node) -> bool:
    return node.op in VIEWS and (stays_half(node) or node.inputs[0].buffer is not None)


def _require_plain_numbers(node: Node) -> None:
    """Quantized values may be moved, but arithmetic on them rounds as only the runtime knows."""
    tensors = [value for value in (*node.inputs, *node.outputs) if value]
    is_packed = any(value.sparsity or value.dtype.numpy is None for value in tensors)
    require(not is_packed, "a constant here is sparse or packed")
    if schemes := [v.quantization for v in tensors if v.quantization and not v.dtype.is_float]:
        moves = node.op in MOVEMENT and node.op != "PAD"  # Which fills with the zero point.
        alike = len({value.quantization for value in (*moved_inputs(node), *node.outputs)}) == 1
        keeps_integers = moves and (alike or node.op in VIEWS or node.op == "TRANSPOSE")
        require(keeps_integers and not any(each.details for each in schemes), _UNCERTAIN)


def _operand(value: Value, is_half: bool) -> Array | None:
    if value.producer is None:
        return stored_elements(value)
    return value.producer.inputs[0].array if is_half else value.const


class DequantizedTable(Pattern):
    stage = Stage.PREPARE
    numbers = Numbers.QUANTIZED

    def pattern(self, table: Expr, indices: Expr) -> Expr:
        dense = table.where(lambda value: value.buffer is not None and not value.sparsity)
        return ops.DEQUANTIZE(ops.GATHER(dense, indices).named("gather"))

    def replacement(self, op: Patch, gather: Node, table: Value, indices: Value) -> Value:
        scheme = gather.output.quantization
        require(not scheme or scheme.per_tensor, "the scales follow the rows that were picked")
        require(4 * (table.size or 0) <= MAX_FOLDED_BYTES, "the table is too large", table)
        numbers = dequantized(stored_elements(table), scheme or table.quantization)
        require(numbers is not None, _UNCERTAIN, table)
        return op.clone(gather, [numbers, indices], like=op.root.output)


def _switch(name: str, op: str) -> Pass:
    summary = f"Like fold_constants, for {op.removeprefix('CUSTOM:')} alone."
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
