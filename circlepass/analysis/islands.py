"""The float operators between a QUANTIZE and the DEQUANTIZEs above it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from circlepass.analysis.accuracy import SPREADS, likelihoods
from circlepass.analysis.failure import require
from circlepass.analysis.simulation import POINTWISE, Numbers, sole_number, stored_numbers
from circlepass.ir import DYNAMIC, Array, DType, Node, Shape, Value
from circlepass.ir.constants import is_stored
from circlepass.ops import COMPARISONS
from circlepass.ops.quantization import quant_params

_MAX_NODES = 64
_SHORT_AXIS = 8
_ENOUGH_RESULTS, _MAX_TRIALS, _MAX_ELEMENTS = 4096, 128, 1 << 20


@dataclass(frozen=True)
class Island:
    nodes: tuple[Node, ...]
    """The nodes in execution order, from the DEQUANTIZEs to the QUANTIZE."""
    sources: tuple[Value, ...]
    """The quantized inputs, and the masks of selects."""

    def measured(self, runs: Sequence[Callable[[Numbers], Array]]) -> tuple[list[Array], Array]:
        """What each of `runs` gives on the same inputs, and a row of weights for each of SPREADS.

        A function of one tensor gets every input value. Any other island gets random ones.
        """
        first = quant_params(self.sources[0])
        if first and len(self.sources) == 1 and self._shapes_of_constants() == []:
            x = first.numbers(first.all_values())
            return [run({self.sources[0]: x}) for run in runs], likelihoods(first, x)
        results: list[list[Array]] = []
        groups: list[Array] = []
        for number, spread in enumerate(SPREADS):
            count = 0
            for trial in self._trials(spread):
                results.append([run(trial).ravel() for run in runs])
                groups.append(np.full(results[-1][0].size, number))
                if (count := count + groups[-1].size) >= _ENOUGH_RESULTS:
                    break
        weights = np.concatenate(groups) == np.arange(len(SPREADS))[:, None]
        return [*map(np.concatenate, zip(*results, strict=True))], weights.astype(float)

    def _shapes_of_constants(self) -> list[Shape] | None:
        """Return the shapes of non-uniform constants, or None unless all nodes are pointwise."""
        if any(node.op not in POINTWISE for node in self.nodes):
            return None
        stored = (v for node in self.nodes for v in node.inputs if is_stored(v))
        return [each.dims for each in stored if sole_number(each) is None]

    def _trial_shape(self, value: Value) -> Shape:
        shape = [1 if size == DYNAMIC else size for size in value.dims]
        constants = self._shapes_of_constants()
        if constants == []:  # Elements do not meet, so a small tensor need not mean few of them.
            return (_ENOUGH_RESULTS,)
        for axis in range(-len(shape), 0) if constants is not None else ():
            if all(len(each) < -axis or each[axis] == 1 for each in constants or ()):
                shape[axis] = min(shape[axis], _SHORT_AXIS)
        require(0 < np.prod(shape) <= _MAX_ELEMENTS, "it is too large to try, or empty", value)
        return tuple(shape)

    def _trials(self, spread: float) -> Iterator[Numbers]:
        rng = np.random.default_rng(0)

        def drawn(value: Value) -> Array:
            shape, params = self._trial_shape(value), quant_params(value)
            if params is None:
                return np.asarray(rng.random(shape) < 0.5)
            low, high = params.range
            if spread == np.inf:
                return params.numbers(params.nearest(rng.uniform(low, high, shape)))
            numbers = rng.normal(0, spread * (high - low), shape)
            return params.numbers(params.nearest(np.abs(numbers) if low == 0 else numbers))

        for _ in range(_MAX_TRIALS):
            yield {value: drawn(value) for value in self.sources}


def island_above(quantize: Node) -> Island | None:
    """Return None unless all the floats that it reads come from quantized values and constants."""
    order: dict[Node, None] = {}
    sources: dict[Value, None] = {}
    seen: set[Node] = set()

    def visit(node: Node | None) -> bool:
        if node is None or len(seen) > _MAX_NODES or node.subgraphs or len(node.outputs) != 1:
            return False
        if node in seen:
            return True
        seen.add(node)
        for value in filter(None, node.inputs):
            if is_stored(value):
                is_fine = stored_numbers(value) is not None
            elif value.dtype is DType.FLOAT32 or _compares_floats(value):
                is_fine = visit(value.producer)
            else:
                is_quantized = node.op == "DEQUANTIZE" and quant_params(value) is not None
                is_fine = (is_quantized or value.dtype is DType.BOOL) and value.shape is not None
                sources[value] = None
            if not is_fine:
                return False
        order[node] = None
        return True

    is_from_floats = quantize.inputs[0].dtype is DType.FLOAT32
    if quant_params(quantize.output) and is_from_floats and visit(quantize):
        return Island(tuple(order), tuple(sources)) if any(map(quant_params, sources)) else None
    return None


def _compares_floats(value: Value) -> bool:
    node = value.made_by(*COMPARISONS)
    return node is not None and node.inputs[0].dtype is DType.FLOAT32
