"""What must hold for any patch. The engine checks it for all rules, so that none can forget."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from operator import gt

from circlepass.analysis.failure import MatchFailure
from circlepass.formats import declared_shape
from circlepass.ir import Activation, DType, Graph, Node, Shape, Value
from circlepass.ir.constants import is_unpacked
from circlepass.limits import MAX_FOLDED_BYTES
from circlepass.ops import BINARY, CIRCLE_ONLY, CLAMPS, MOVEMENT, completed
from circlepass.ops.lowering import is_circle_only
from circlepass.rewrite.gain import Feature, check_gain
from circlepass.rewrite.guards.float16 import check_float16
from circlepass.rewrite.guards.layers import check_layers
from circlepass.rewrite.guards.miscompiles import check_miscompiles
from circlepass.rewrite.region import Region
from circlepass.rewrite.rule import Numbers, Rule
from circlepass.targets.litert import cpu as litert
from circlepass.targets.luci import ANY_TARGET

FREE_BYTES = 32 << 10
"""What one rewrite may add to the file without saying that it grows it."""


@dataclass(frozen=True)
class Permits:
    beyond_target: bool = False
    """A file may get operators that a secondary target refuses, and a Circle file any at all."""
    is_requested: bool = False
    sizes: Mapping[Graph, int] = field(default_factory=dict)
    """The number of operators that a rule which `spends` them may bring each graph up to."""
    features: set[Feature] = field(default_factory=set)
    """The kinds of operator and the options that the model uses already."""
    may_requantize: bool = False
    """The pass saves the NPU enough of the whole model's cycles for that."""
    is_interim: Callable[[Node], bool] = field(default=lambda _: False)
    """Whether a node that the target refuses will be taken apart in its turn."""
    is_curable: Callable[[Node], bool] = field(default=lambda _: False)
    """The same for a reader that the target would miscompute."""


def check(region: Region, rule: Rule, permits: Permits) -> None:
    """Raise a MatchFailure unless the patch is safe."""
    check_numbers(region, rule)
    _check_nodes(region)
    _check_users(region, rule)
    for old, new in region.patch.replacements.items():
        _check_replacement(region, old, new)
    for node in region.new_nodes:
        _check_support(region, node, permits)
    if region.added_bytes() > (MAX_FOLDED_BYTES if rule.grows else FREE_BYTES):
        raise MatchFailure(f"it would add {region.added_bytes():,} bytes to the file")
    if rule.spends:
        _check_size(region, permits)
    if not permits.is_requested:
        check_gain(region, rule, permits.features, permits.may_requantize)
    check_layers(region, rule, permits.is_requested)
    check_float16(region, rule, permits.is_requested)
    check_miscompiles(region, permits.beyond_target, permits.is_curable)


def _check_size(region: Region, permits: Permits) -> None:
    graph = region.patch.context.graph
    added = len(region.new_nodes) - len(region.nodes) + len(region.surviving)
    if added > 0 and graph in permits.sizes and len(graph) + added > permits.sizes[graph]:
        raise MatchFailure("the faster form has more operators: name the pass to get it")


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
                "this value is quantized, and the rewrite would round it anew", quantized[0]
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


def _check_it_can_be_verified(region: Region, node: Node) -> None:
    """An NPU has integer kernels that LiteRT lacks, where the result has to run first."""
    refusal = litert.TARGET.unsupported(node)
    if refusal and refusal not in map(litert.TARGET.unsupported, region.nodes):
        raise MatchFailure(
            f"LiteRT could not run this {node.kind} to check it", is_unsupported=True
        )


def _check_support(region: Region, node: Node, permits: Permits) -> None:
    context = region.patch.context
    is_circle, target = context.model.format == "circle", context.target
    if is_circle_only(node) and not is_circle:
        what = node.kind if node.op in CIRCLE_ONLY else "the shuffled weights format"
        reason = f"{what} exists only in Circle: run `circlepass convert` first"
        raise MatchFailure(reason, is_unsupported=True)
    if is_circle and permits.beyond_target and (is_circle_only(node) or not target.has(node.op)):
        target = ANY_TARGET
    if target.is_npu and any(value.is_quantized for value in node.outputs):
        _check_it_can_be_verified(region, node)
    refusal = target.unsupported(node)
    if refusal is None or permits.is_interim(node):
        return
    on_cpu = litert.TARGET.unsupported
    if target.takes_one_partition and any(map(on_cpu, region.nodes)) and not on_cpu(node):
        return  # The CPU runs it, and could not run the old form.
    if target.falls_back(node) and gt(*region.times()):
        return
    # What the target could not run before the rewrite is no reason to refuse it.
    feeding = [each.producer for old in region.nodes for each in old.inputs if each.is_const]
    if refusal not in [target.unsupported(old) for old in (*region.nodes, *feeding) if old]:
        raise MatchFailure(refusal, is_unsupported=True)
