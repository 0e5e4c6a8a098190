"""The numbers at which a region's result may turn, traced back to the inputs that give them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from circlepass.ir import Array, Graph, Node, Value
from circlepass.ir.copying import reachable_graphs
from circlepass.ops import COMPARISONS, MOVEMENT, data_inputs, names
from circlepass.runtime.sampling import sample

THRESHOLDS = COMPARISONS | names("MAXIMUM MINIMUM")
_TURN_AT = THRESHOLDS | names("DIV FLOOR_DIV FLOOR_MOD SQUARED_DIFFERENCE SUB")
_KEEP_NUMBERS = names(
    "ADD CAST CEIL FLOOR FLOOR_MOD LEAKY_RELU MAXIMUM MAX_POOL_2D MEAN MINIMUM REDUCE_MAX "
    "REDUCE_MIN RELU ROUND SELECT SELECT_V2 SUB"
)
_INVERSES: dict[str, Callable[[Array], Array]] = {
    "ABS": lambda y: np.concatenate([y, -y]),
    "EXP": np.log,
    "LOG": np.exp,
    "NEG": np.negative,
    "SQRT": np.square,
    "SQUARE": np.sqrt,
}
_FEW = 8
"""This many of a large constant's numbers stand for it, beside its two extremes."""
_NONE = np.zeros(0)


def landmarks(graph: Graph) -> list[Array]:
    """For each input, the numbers that make some operand meet a constant, or cancel it."""
    return traced(graph, {}, _own)


def traced(
    graph: Graph,
    wanted: Mapping[Value, Array],
    own: Callable[[Node], Array] = lambda _: _NONE,
) -> list[Array]:
    """For each input, the numbers that give the `wanted` ones, as far as operators invert."""
    found = dict(wanted)
    with np.errstate(all="ignore"):
        for node in reversed(graph.nodes):
            later = _joined([found.get(value, _NONE) for value in node.outputs])
            pairs = [(value, own(node)) for value in node.inputs if not value.is_const]
            if later.size:
                pairs += _undone(node, later)
            for callee in node.subgraphs:
                inner = traced(callee, wanted, own)
                pairs += zip(node.inputs[node.op == "IF" :], inner, strict=False)
            for value, numbers in pairs:
                if numbers.size:
                    found[value] = _joined([found.get(value, _NONE), numbers])
    return [found.get(value, _NONE) for value in graph.inputs]


def nodes_within(*graphs: Graph) -> list[Node]:
    return [node for graph in reachable_graphs(graphs) for node in graph.nodes]


def numbers_in(value: Value) -> Array:
    """A few finite numbers of a constant, with its extremes. Any other value has none."""
    array = value.const
    if array is None or not array.size or array.dtype.kind not in "fiu":
        return _NONE
    return _joined([sample(array, _FEW).reshape(-1), np.array([array.min(), array.max()])])


def _own(node: Node) -> Array:
    if node.op not in _TURN_AT and node.op != "ADD":
        return _NONE
    numbers = _joined([*map(numbers_in, node.inputs)])
    return -numbers if node.op == "ADD" else numbers


def _undone(node: Node, results: Array) -> Iterator[tuple[Value, Array]]:
    place = next((n for n, value in enumerate(node.inputs) if value.is_const), None)
    if node.op in ("ADD", "DIV", "MUL", "SUB") and place is not None and len(node.inputs) == 2:
        numbers = numbers_in(node.inputs[place])
        for c in {*numbers[:1], *numbers[-1:]}:
            operands = {
                "ADD": results - c,
                "DIV": results * c if place else c / results,
                "MUL": results / c,
                "SUB": results + c if place else c - results,
            }
            yield node.inputs[1 - place], operands[node.op]
    elif node.op in _INVERSES:
        yield node.inputs[0], _INVERSES[node.op](results)
    elif node.op in MOVEMENT or node.op in _KEEP_NUMBERS:
        yield from ((value, results) for value in data_inputs(node))


def _joined(parts: Sequence[Array]) -> Array:
    numbers = np.concatenate([_NONE, *parts], dtype=np.float64)
    return np.unique(numbers[np.isfinite(numbers)])
