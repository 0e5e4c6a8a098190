"""Two kinds of layer show any change in how they round. These checks hold for every rule.

One takes differences, and so magnifies the last bits of its terms. The other is dynamic-range, and
quantizes its input by the range of the elements that share a scale.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable

from circlepass.analysis.cancellation import WeightedSums
from circlepass.analysis.dynamic_range import WEIGHTED, input_rounding, quantized_weights
from circlepass.analysis.failure import MatchFailure
from circlepass.ir import Node, Value
from circlepass.ir.constants import is_unpacked
from circlepass.ir.model import execution_order
from circlepass.ops import MOVEMENT, data, names
from circlepass.rewrite.region import Region
from circlepass.rewrite.rule import Rule, Stage

_EXACT = MOVEMENT | {"RESIZE_NEAREST_NEIGHBOR"}
_SUMS = names("ADD ADD_N SUB")
_REGROUPED = "these weights take differences, which would lose digits on inputs with an offset"
_REQUANTIZED = "a dynamic-range layer would round its input another way: name the pass to get it"


def check_layers(region: Region, rule: Rule, is_requested: bool) -> None:
    """Raise a MatchFailure if such a layer would round in another way, and need not."""
    if rule.lossy or not any(node.op in WEIGHTED for node in (*region.nodes, *region.new_nodes)):
        return
    fault = region.patch.context.target.fault
    if rule.stage is Stage.LEGALIZE and fault(region.patch.root):
        return
    _check_differences(region)
    if not is_requested and requantizes_inputs(region):
        before, after = (Counter(map(fault, each)) for each in (_gone(region), region.new_nodes))
        if not any(before - after):
            raise MatchFailure(_REQUANTIZED, region.patch.root.output)


def requantizes_inputs(region: Region) -> bool:
    """Whether a dynamic-range layer comes to quantize other numbers, in other groups, or none."""
    gone = _gone(region)
    if not any(map(quantized_weights, gone)):
        return False
    old, new = ([n for n in nodes if n.op in WEIGHTED] for nodes in (gone, region.new_nodes))
    if sum(not quantized_weights(each) for each in new) > sum(
        not quantized_weights(each) for each in old
    ):
        return True
    depths = _depths(region)

    def rounds_alike(before: Node, after: Node) -> bool:
        if input_rounding(before) != input_rounding(after):
            return False
        fewer = depths[data(before)] - depths[data(after)]
        # What computes its input may be fused, so long as none of it enters or passes the layer.
        is_last = region.patch.replacements.get(before.output) is after.output
        return fewer == 0 or (fewer > 0 and is_last and _constants(before) == _constants(after))

    return not all(
        any(rounds_alike(before, after) for before in filter(quantized_weights, old))
        for after in filter(quantized_weights, new)
    )


def _constants(layer: Node) -> list[Hashable]:
    return [each.buffer or each for each in layer.inputs if each is not data(layer)]


def _gone(region: Region) -> list[Node]:
    return [node for node in region.nodes if node not in region.surviving]


def _check_differences(region: Region) -> None:
    """A layer that takes differences keeps its sums, and nothing more is rounded ahead of it."""
    gone = _gone(region)
    old, new = ([*filter(None, map(WeightedSums.of, each))] for each in (gone, region.new_nodes))
    if not (old or new) or not any(map(_rounds, region.new_nodes)):
        return
    depths = _depths(region)
    deepest: dict[Hashable, int] = {}
    for layer in old:
        deepest[layer.identity] = max(depths[layer.source], deepest.get(layer.identity, 0))
    kept = {each.identity for each in new}
    kept -= {each.identity for each in new if depths[each.source] > deepest.get(each.identity, -1)}
    for layer in old:
        if layer.identity not in kept and layer.takes_differences():
            ahead = (each for each in new if depths[each.source] <= depths[layer.source])
            if not any(each.repeats(layer) for each in ahead):
                raise MatchFailure(_REGROUPED, layer.weights)
    # A difference of two branches may have been exact, as in x - previous(x) + x / 10,000.
    if any(node.op in _SUMS and not any(map(is_unpacked, node.inputs)) for node in gone):
        for layer in (each for each in new if each.identity not in deepest):
            is_inexact = layer.takes_differences() and not layer.has_round_weights()
            if is_inexact and not any(map(layer.repeats, old)):
                raise MatchFailure(_REGROUPED, region.patch.root.output)


def _rounds(node: Node) -> bool:
    is_float = any(value.dtype.is_float and not is_unpacked(value) for value in node.outputs)
    return is_float and node.op not in _EXACT


def _depths(region: Region) -> Counter[Value]:
    """How often each value has been rounded since the region began, on the longest way to it."""
    depths: Counter[Value] = Counter()
    for node in (*execution_order(region.nodes), *region.new_nodes):
        depth = max((depths[each] for each in node.inputs), default=0) + _rounds(node)
        for value in node.outputs:
            depths[value] = depth
    return depths
