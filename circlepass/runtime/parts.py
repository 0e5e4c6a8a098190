"""Runs a model in parts: some operators outside the interpreter, and what lies between in LiteRT.

Flex operators run in TensorFlow, since no interpreter of today has the Flex delegate. This does its
work, and knows none of the passes. NumPy runs MediaPipe's operators and an RFFT2D of a length that
no kernel takes, and may run large dynamic-range layers on floats.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import groupby
from typing import Any, TypeAlias

import numpy as np

from circlepass.formats import load, pack, tensor_numbers
from circlepass.ir import FLEX, Array, DType, Graph, Model, Node, Value
from circlepass.ir.change import Change
from circlepass.ir.copying import model_of, reachable_graphs
from circlepass.ops import is_uneven_fft
from circlepass.runtime.float_layers import float_layer, is_streamed
from circlepass.runtime.inputs import entries
from circlepass.runtime.mediapipe_ops import has_reference, reference_results

_Run: TypeAlias = Callable[[Sequence[Any]], Sequence[Any]]
_Stage: TypeAlias = tuple[_Run, Sequence[Value], Sequence[Value]]
"""A function, with the values that it reads and those that it gives."""


def has_flex(model: Model) -> bool:
    return any(node.op.startswith(FLEX) for node in model.nodes())


def lacks_kernels(model: Model) -> bool:
    return any(map(_has_no_kernel, model.nodes()))


def _has_no_kernel(node: Node) -> bool:
    return node.op.startswith(FLEX) or is_uneven_fft(node) or has_reference(node)


def has_resources(model: Model) -> bool:
    """Whether it has variables or tables, which its parts could not share."""
    return any(v.dtype is DType.RESOURCE for graph in model.graphs for v in graph.values)


class PartedModel:
    """It is called and probed like a model in an interpreter."""

    def __init__(
        self,
        source: str | bytes,
        interpreter: Callable[[bytes], Any],
        float_layers: bool,
        keep_tensors: bool,
    ) -> None:
        self._model = load(source)
        self._interpreter, self._keeps_tensors = interpreter, keep_tensors
        self._has_float_layers = float_layers
        if has_resources(self._model):
            raise ValueError("variables and tables cannot be run beside Flex operators")
        self._entry_points = {entry.signature: entry for entry in entries(self._model)}
        self._stages: dict[Graph, list[_Stage]] = {}
        self._seen: dict[Value, Any] = {}

    def call(self, signature: str | None, inputs: dict[Any, Any]) -> dict[Any, Any]:
        entry = self._entry_points[signature]
        self._seen = self._run(entry.graph, {v: inputs[key] for key, v in entry.inputs.items()})
        if any(v.dtype is DType.VARIANT or not self._seen[v].size for v in entry.outputs.values()):
            raise ValueError("an output is a list or is empty, and an interpreter gives neither")
        return {key: self._seen[value] for key, value in entry.outputs.items()}

    def probe(self, subgraph: int, tensors: list[int]) -> Iterator[tuple[int, Any]]:
        numbers, wanted = tensor_numbers(self._model.graphs[subgraph]), set(tensors)
        for value, array in self._seen.items():
            is_wanted = numbers.get(value) in wanted and value.dtype is not DType.VARIANT
            # An infinity is no measure for the plain kernels.
            if is_wanted and not (value.dtype.is_float and np.isinf(array).any()):
                yield numbers[value], array

    def _run(self, graph: Graph, inputs: dict[Value, Any]) -> dict[Value, Any]:
        if graph not in self._stages:
            self._stages[graph] = self._plan(graph)
        known = _Known(inputs)
        for run, operands, results in self._stages[graph]:
            known.update(zip(results, run([known[each] for each in operands]), strict=True))
        return known

    def _called(self, graph: Graph, operands: Sequence[Any]) -> list[Any]:
        known = self._run(graph, dict(zip(graph.inputs, operands, strict=True)))
        return [known[each] for each in graph.outputs]

    def _plan(self, graph: Graph) -> list[_Stage]:
        stages: list[_Stage] = []
        nodes = [node for node in graph.nodes if not (node.outputs and node.output.is_const)]
        for is_special, group in groupby(nodes, self._is_special):
            if is_special:
                stages += map(self._stage, group)
            else:
                stages += self._stretch(dict.fromkeys(group))
        return stages

    def _is_special(self, node: Node) -> bool:
        inner = (each for graph in reachable_graphs(node.subgraphs) for each in graph.nodes)
        return any(
            _has_no_kernel(each)
            or (self._has_float_layers and is_streamed(each))
            or (
                bool(each.is_custom or each.subgraphs)
                and any(v.dtype is DType.VARIANT for v in each.inputs)
            )
            for each in (node, *inner)
        )

    def _stage(self, node: Node) -> _Stage:
        if node.op == "FULLY_CONNECTED":
            operands = [each for each in (node.inputs[0], node.input(2)) if each]
            return lambda arrays: [float_layer(node, *arrays)], operands, node.outputs
        return self._special(node), node.inputs, node.outputs

    def _special(self, node: Node) -> _Run:
        if node.op == "WHILE":
            return partial(self._loop, node)
        if node.op == "IF":
            branches = node.option("else_subgraph"), node.option("then_subgraph")
            return lambda operands: self._called(branches[bool(operands[0])], operands[1:])
        if node.op == "STABLEHLO_COMPOSITE":
            return partial(self._called, node.option("decomposition_subgraph"))
        if node.op == "RFFT2D":
            return lambda operands: [_real_fft(*operands)]
        if has_reference(node):
            return partial(reference_results, node)
        from circlepass.runtime.tensorflow_ops import Operator

        return Operator(node)

    def _loop(self, node: Node, operands: Sequence[Any]) -> Sequence[Any]:
        while self._called(node.option("cond_subgraph"), operands)[0]:
            operands = self._called(node.option("body_subgraph"), operands)
        return operands

    def _stretch(self, nodes: dict[Node, None]) -> list[_Stage]:
        """Plan a run of builtins as a model of its own."""
        results = [
            value
            for node in nodes
            for value in node.outputs
            if self._keeps_tensors or value.is_output or not value.users.keys() <= nodes.keys()
        ]
        if not results:
            return []
        part = Change(nodes, results, nodes, results)
        model = self._interpreter(pack(model_of(part.sides()[0])).to_bytes())

        def run(operands: Sequence[Any]) -> list[Any]:
            return [*model.call(None, dict(enumerate(operands))).values()]

        return [(run, part.inputs(), results)]


def _real_fft(x: Array, lengths: Array) -> Array:
    return np.fft.rfft2(x.astype(np.float64), lengths.tolist()).astype(np.complex64)


class _Known(dict[Value, Any]):
    def __missing__(self, value: Value) -> Any:
        array = value.const if value.is_const else value.array
        if array is None:
            raise ValueError(f"tensor {value.name!r} cannot be read from the interpreter")
        return array
