"""Stretches of operators that compute each element from one element of one quantized tensor."""

from __future__ import annotations

from collections.abc import Hashable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from circlepass.analysis import simulation
from circlepass.analysis.accuracy import Accuracy, likelihoods
from circlepass.analysis.simulation import CONVERSIONS, POINTWISE, sole_number
from circlepass.ir import Array, DType, Node, Value
from circlepass.ir.constants import is_stored
from circlepass.ops import CLAMPS, COMPARISONS, SELECTS
from circlepass.ops.evaluation import Undefined
from circlepass.ops.quantization import QuantParams, quant_params

_CHANGE_TYPE = COMPARISONS.union(CONVERSIONS, SELECTS)
_MAX_NODES = 48
_MAX_PARTS = 64
_SAMPLES = 512


@dataclass(frozen=True, eq=False)
class Curve:
    """A function from one quantized tensor to another, as samples without rounding."""

    source: QuantParams
    result: QuantParams
    x: Array
    y: Array

    @cached_property
    def weights(self) -> Array:
        return likelihoods(self.source, self.x)

    @cached_property
    def _key(self) -> Hashable:
        return self.source, self.result, self.x.tobytes(), self.y.tobytes()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Curve) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)


def samples(params: QuantParams) -> Array:
    """Return the reals of all 8-bit values, or of some 16-bit ones, among them 0 and both ends."""
    integers = params.all_values()
    return params.numbers(
        np.append(integers[:: 2**16 // _SAMPLES], integers[-1]) if params.is_wide else integers
    )


@dataclass(frozen=True)
class Function:
    source: Value
    result: Value
    nodes: tuple[Node, ...]
    """The nodes, in execution order."""

    @cached_property
    def params_pair(self) -> tuple[QuantParams, QuantParams]:
        source, result = quant_params(self.source), quant_params(self.result)
        assert source is not None and result is not None
        return source, result

    @property
    def state(self) -> Hashable:
        """A key that changes with what bears on its best form: operands, sizes and readers."""
        values = (self.source, *(node.output for node in self.nodes))
        wiring = tuple((v.producer, v.shape, len(v.users), v.is_visible) for v in values)
        return wiring, *(tuple(node.inputs) for node in self.nodes)

    @property
    def domain(self) -> Array:
        """The real number of each quantized input value."""
        return self.params_pair[0].numbers(self.params_pair[0].all_values())

    @cached_property
    def sampled(self) -> Curve:
        return self.curve(samples(self.params_pair[0]))

    def reference(self, x: Array) -> Array:
        return simulation.unrounded(self.nodes, {self.source: x})[self.result]

    def curve(self, x: Array) -> Curve:
        """Sample the function at `x`, without the places where the result is NaN."""
        exact = simulation.intended(self.nodes, {self.source: x})[self.result]
        y = np.clip(exact, *self.params_pair[1].range)
        return Curve(*self.params_pair, x[~np.isnan(y)], y[~np.isnan(y)])

    def table(self, x: Array) -> Array | None:
        """What the kernels give, if that is certain."""
        with suppress(Undefined):
            return simulation.certain(self.nodes, {self.source: x}, self.result)
        return None

    def accuracy(self, curve: Curve) -> Accuracy:
        try:
            original = simulation.as_kernels(self.nodes, {self.source: curve.x})
        except Undefined:
            original = simulation.rounded_once(self.nodes, {self.source: curve.x})
        return Accuracy(curve.y, self.reference(curve.x), original[self.result], curve.weights)


def functions_ending_at(result: Value) -> list[Function]:
    """Return the functions that end at `result`, from the shortest to the longest."""
    if result.shape is None or not quant_params(result):
        return []
    found: list[Function] = []
    waiting = {result: None}
    taken: list[Node] = []
    unpacking: dict[Node, None] = {}
    # Upwards, always through the operator that runs last, until one tensor is all that is read.
    while waiting and len(taken) < _MAX_NODES:
        node = max(waiting, key=lambda v: v.producer.position if v.producer else -1).producer
        if node is None or not _is_pointwise(node):
            break
        del waiting[node.output]
        taken.append(node)
        for value in node.inputs:
            above = value.made_by("DEQUANTIZE")
            if above and above.inputs[0].is_quantized and is_stored(above.inputs[0]):
                unpacking[above] = None
            elif not is_stored(value):
                waiting[value] = None
        # New operators share a position until the next sweep, and may have come in a wrong order.
        if any(v.producer in taken for v in node.inputs) or not all(map(_is_pointwise, unpacking)):
            break
        source = next(iter(waiting)) if len(waiting) == 1 else None
        if source and source.shape == result.shape and quant_params(source):
            found.append(Function(source, result, (*unpacking, *reversed(taken))))
    return found


def _is_pointwise(node: Node) -> bool:
    if node.op not in POINTWISE or (node.activation and node.activation not in CLAMPS):
        return False
    if node.op not in _CHANGE_TYPE and any(v.dtype is not node.output.dtype for v in node.inputs):
        return False
    for value in (*node.inputs, node.output):
        if value.dtype not in (DType.FLOAT32, DType.BOOL) and not quant_params(value):
            return False
        if is_stored(value) and sole_number(value) is None:
            return False
    return True


def goes_on(result: Value) -> bool:
    """Whether the operator that computes `result` is part of a function that ends further down."""
    pending = [result]
    seen: set[Node] = set()
    for value in pending:
        for user in value.users:
            if user.op in POINTWISE and user not in seen and len(seen) < _MAX_NODES:
                seen.add(user)
                if not user.output.is_quantized:
                    pending.append(user.output)
                elif any(result.producer in f.nodes for f in functions_ending_at(user.output)[-1:]):
                    return True
    return False


def parts_of(result: Value) -> list[Function]:
    """Each function within the longest that ends at `result`, the longer ones first."""
    found = functions_ending_at(result)
    inner = found[-1].nodes[:-1] if found else ()
    found += [each for node in inner for each in functions_ending_at(node.output)]
    return sorted(found, key=lambda each: -len(each.nodes))[:_MAX_PARTS]
