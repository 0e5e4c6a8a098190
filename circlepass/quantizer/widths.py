"""Gives the operators between the layers their types, by those of the layers.

Such an operator has 8 bits where it stands between others that have, and is not delicate. Else it
is wide: float32, or 16 bits on a target that needs integers.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from circlepass.ir import DType, Node, Value
from circlepass.ops import UNARY
from circlepass.quantizer.layers import bias_of, is_activation, is_float
from circlepass.quantizer.operators import (
    LOWERED_IN_16_BITS,
    ONE_SCALE,
    PICKING,
    RESCALING,
    is_delicate,
)
from circlepass.quantizer.precisions import has_kernel, needs_integers, on_integers, runs_well
from circlepass.targets import named_target
from circlepass.targets.target import Target

Widths = dict[Node, DType]
"""The operators that compute on integers."""


class Typist:
    def __init__(self, target: Target, nodes: Sequence[Node]) -> None:
        """`nodes` are those whose tensors are calibrated, in execution order."""
        self._target, self._nodes = target, nodes
        self.needs_integers = needs_integers(target)
        wide = Value(DType.INT16, (1,))
        self._has_16_bits = runs_well(target, Node("ADD", [wide, wide], [wide]))
        self._known: dict[tuple[Node, DType], DType | None] = {}

    def widths(self, layers: Mapping[Node, DType | None], is_all_narrow: bool = False) -> Widths:
        """`layers` have the type of their activations already."""
        others = [node for node in self._nodes if node not in layers and _has_integer_form(node)]
        narrow = {node for node, dtype in layers.items() if dtype is DType.INT8}
        for node in others:
            sources = [each.producer for each in node.inputs if is_activation(each)]
            follows = sources and narrow.issuperset(sources) and not is_delicate(node)
            if is_all_narrow or (follows and self._possible(node, DType.INT8) is DType.INT8):
                narrow.add(node)
        for node in () if is_all_narrow else reversed(others):
            readers = [user for each in node.outputs if is_float(each) for user in each.users]
            if readers and narrow.isdisjoint(readers):
                narrow.discard(node)
            elif readers and narrow.issuperset(readers) and node.op in PICKING:
                is_moved = self.needs_integers or any(map(is_activation, node.inputs))
                if is_moved and not any(each.is_visible for each in node.outputs):
                    narrow.add(node)
        found = dict(layers)
        for node in others:
            if node in narrow or self.needs_integers:
                found[node] = self._possible(node, DType.INT8 if node in narrow else DType.INT16)
        return {node: dtype for node, dtype in found.items() if dtype is not None}

    def _possible(self, node: Node, wanted: DType) -> DType | None:
        if (node, wanted) not in self._known:
            self._known[node, wanted] = self._nearest(node, wanted)
        return self._known[node, wanted]

    def _nearest(self, node: Node, wanted: DType) -> DType | None:
        target = self._target
        if not self.needs_integers:
            probe = on_integers(node, wanted)
            return wanted if runs_well(target, probe) and not target.fault(probe) else None
        op = "GATHER" if node.op == "EMBEDDING_LOOKUP" else node.op
        # The search measures in LiteRT, so that has to run it too.
        litert = named_target("litert")
        types = dict.fromkeys([wanted, DType.INT8, DType.INT16])
        usable = [each for each in types if has_kernel(litert, op, each)]
        usable = [each for each in usable if each is DType.INT8 or self._has_16_bits]
        if wanted is DType.INT16 and self._has_16_bits and op in LOWERED_IN_16_BITS:
            return wanted if wanted in usable else None
        if op not in UNARY and op not in PICKING:
            for dtype in usable:
                if not target.unsupported(on_integers(node, dtype)):
                    return dtype
        for runtime in filter(None, (target, target.fallback)):
            for dtype in usable:
                if has_kernel(runtime, op, dtype):
                    return dtype
        # The pipeline can lower any function of 8 bits to a table.
        return DType.INT8 if op in UNARY and DType.INT8 in usable else next(iter(usable), None)


def _has_integer_form(node: Node) -> bool:
    if node.op == "FULLY_CONNECTED" and bias_of(node) and not bias_of(node).is_const:
        return False
    is_known = node.op in ONE_SCALE or node.op in RESCALING
    return is_known and any(map(is_float, node.inputs))
