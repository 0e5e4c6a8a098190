"""Checks that a patch fits the graph: its types, shapes and users, and what its rule can know."""

from __future__ import annotations

from collections.abc import Collection

from circlepass.analysis.failure import MatchFailure
from circlepass.formats import declared_shape
from circlepass.ir import Activation, DType, Node, Shape, Value
from circlepass.ir.constants import is_unpacked
from circlepass.ops import BINARY, CLAMPS, MOVEMENT, completed
from circlepass.rewrite.region import Region
from circlepass.rewrite.rule import Numbers, Rule


def check_structure(region: Region, rule: Rule) -> None:
    check_numbers(region, rule)
    _check_nodes(region)
    _check_users(region, rule)
    for old, new in region.patch.replacements.items():
        _check_replacement(region, old, new)


def check_numbers(region: Region, rule: Rule) -> None:
    if rule.numbers in (Numbers.QUANTIZED, Numbers.REQUANTIZED):
        return
    for node in region.nodes:
        computed = [value for value in node.inputs if value.buffer is None] + node.outputs
        quantized = [value for value in computed if value.is_quantized]
        only_moves = node.op in MOVEMENT and all(
            each.quantization and each.quantization.per_tensor for each in quantized
        )
        if quantized and not (
            rule.numbers is Numbers.EXACT
            and only_moves
            and len({value.quantization for value in quantized}) == 1
        ):
            raise MatchFailure(
                "this value is quantized, and the rewrite would requantize it", quantized[0]
            )
        for value in node.outputs:
            if rule.numbers is Numbers.FLOAT and value.dtype not in (DType.FLOAT32, DType.BOOL):
                raise MatchFailure(f"this value is {value.dtype.name.lower()}, not float32", value)


def _check_nodes(region: Region) -> None:
    for node in region.nodes:
        if node not in region.patch.handled:
            require_plain(node)
        if node not in region.patch.stateful:
            if node.is_stateful:
                raise MatchFailure(f"this {node.kind} has state or side effects", node.output)
            # In a recurrent cell, which is stateful, the field means something else.
            if node.activation and node.activation not in CLAMPS:
                raise MatchFailure(
                    "runtimes disagree on this operator's fused activation", node.output
                )
        if node.option("weights_format") or node.option("quant_spec"):
            raise MatchFailure("the weights are stored in a special layout", node.output)
        if opaque := [value for value in node.inputs if value.opaque]:
            raise MatchFailure("this constant is compressed or stored in another file", opaque[0])


def require_plain(node: Node) -> None:
    """This and `require_unshared` also serve a rule that would otherwise do costly work in vain."""
    if node.activation:
        name = next((each.name for each in Activation if each == node.activation), "activation")
        raise MatchFailure(f"this {node.kind} has a fused {name}", node.output)


def require_unshared(value: Value) -> None:
    if value.sole_user is None:
        raise _shared(value)


def _shared(value: Value) -> MatchFailure:
    where = "a graph output" if value.is_visible else "used elsewhere"
    return MatchFailure(f"this value is also {where}", value)


def _check_users(region: Region, rule: Rule) -> None:
    if rule.shares:
        return
    excused = region.upstream([*region.patch.kept, *region.read])
    for value in region.escaping():
        if value.producer not in excused:
            raise _shared(value)


def _check_replacement(region: Region, old: Value, new: Value) -> None:
    if old in region.read:
        raise MatchFailure("the replacement reads the value that it replaces", old)
    if new.dtype is not old.dtype:
        raise MatchFailure(f"the type would change from {old.dtype.name} to {new.dtype.name}", old)
    is_custom = old.producer is not None and old.producer.is_custom  # A builtin may know more.
    if new.shape != (completed(old.shape, new.shape) if is_custom else old.shape):
        before, after = ("unknown" if v.shape is None else list(v.shape) for v in (old, new))
        raise MatchFailure(f"the shape would change from {before} to {after}", old)
    if old.shape is None and _drops_broadcast(region, new):
        raise MatchFailure("the shape is unknown, and a constant may broadcast it", old)
    is_computed = new not in region.read
    inherits = old.dtype.is_float or (is_computed and new.quantization is None)
    if new.quantization != old.quantization and not inherits:
        raise MatchFailure("the quantization would change", old)
    if not old.is_visible:
        return
    context = region.patch.context
    if new.buffer is not None:
        if declared_shape(old) != old.shape:
            raise MatchFailure(
                "this output is declared with another shape than the constant's", old
            )
        if context.graph not in context.model.entry_graphs:
            raise MatchFailure(
                "this value is a subgraph's output, which an operator must compute", old
            )
    elif (
        new.producer is None
        or is_unpacked(new)  # XNNPACK never runs what unpacks it, and would leave it unwritten.
        or new.is_visible
        or sum(each is new for each in region.patch.replacements.values()) > 1
    ):
        raise MatchFailure("this value is a graph output, and needs an operator of its own", old)


def _drops_broadcast(region: Region, new: Value) -> bool:
    """Whether a constant could enlarge the old result, and none does as much for the new."""
    kept = _broadcast_shapes([*region.new_nodes, *filter(None, [new.producer])])
    return not all(any(_spans(n, old) for n in kept) for old in _broadcast_shapes(region.nodes))


def _broadcast_shapes(nodes: Collection[Node]) -> set[Shape]:
    unranked = (node for node in nodes if node.op in BINARY and node.output.shape is None)
    return {each.shape for node in unranked for each in node.inputs if each.is_const and each.shape}


def _spans(whole: Shape, part: Shape) -> bool:
    pairs = zip(reversed(whole), reversed(part), strict=False)
    return len(part) <= len(whole) and all(size in (1, full) for full, size in pairs)
