"""Runs a model in float64, which shows what it computes apart from its rounding."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
from numpy.random import default_rng

from circlepass.ir import Array, DType, Graph, Node, Value
from circlepass.ir.constants import is_stored
from circlepass.ir.copying import Copier, model_of
from circlepass.ops import (
    CLAMPS,
    ELEMENTWISE,
    LAYERS,
    MOVEMENT,
    ShapeError,
    compute,
    entry_of,
    infer,
)
from circlepass.ops.evaluation import Undefined
from circlepass.runtime.child import Child, OutOfTime, RunFailure
from circlepass.runtime.float_layers import float_layer, is_streamed
from circlepass.runtime.inputs import Entry, entries
from circlepass.runtime.trials import Results, Runner, Trial

_MOST_TURNS = 10_000
_MOST_SIZES = 64
_WIDE_INTEGERS = DType.INT32, DType.INT64


class Overflow(Exception):
    """An integer leaves its type's range, so the model defines no result for these inputs."""


class ExactRunner:
    """An operator that NumPy cannot compute here runs alone in the child, as it is.

    With a `spread`, each operator that has to round its result is off by up to that share of it, in
    a direction that is random, and the opposite one for the opposite spread. One that is exact in
    float32 stays exact. That shows how far rounding can take the model, whatever its luck.
    """

    def __init__(
        self, child: Child, entry_points: Sequence[Entry], spread: float = 0.0, seed: int = 0
    ) -> None:
        self._child, self._entry_points, self._spread = child, entry_points, spread
        self._rng = default_rng(seed)
        self._variables: dict[Hashable, Array] = {}
        self._started: set[Graph] = set()
        self._history: dict[Node, list[Trial]] = {}

    def run(self, trials: Sequence[Trial]) -> Results:
        """State carries over from one trial to the next. Raises RunFailure and Overflow."""
        results = {}
        with np.errstate(all="ignore"):
            for trial in trials:
                entry = self._entry_points[trial.entry_id]
                given = dict(zip(entry.inputs.values(), map(_wide, trial.inputs), strict=True))
                found = self._graph(entry.graph, given, list(entry.outputs.values()))
                results[trial] = [*map(_narrow, entry.outputs.values(), found)]
        return results

    def _graph(
        self, graph: Graph, known: dict[Value, Array], outputs: Sequence[Value]
    ) -> list[Array]:
        last_reader = {value: node for node in graph.nodes for value in node.inputs}
        for node in graph.nodes:
            if node.outputs and node.output.is_const:
                continue
            operands = [known[v] if v in known else _constant(v) for v in node.inputs]
            known.update(zip(node.outputs, self._node(node, operands), strict=True))
            for value in node.inputs:
                if last_reader[value] is node and value not in outputs:
                    known.pop(value, None)
        return _present([known[v] if v in known else _constant(v) for v in outputs])

    def _call(self, graph: Graph, arguments: Sequence[Array]) -> list[Array]:
        return self._graph(graph, dict(zip(graph.inputs, arguments, strict=True)), graph.outputs)

    def _node(self, node: Node, operands: list[Array | None]) -> list[Array]:
        if (results := self._controlled(node, operands)) is not None:
            return results
        if (results := _in_numpy(node, operands)) is not None:
            if self._spread and node.op in ("MEAN", "SUM") and results[0].dtype == np.float64:
                drift = _drift(node, *_present(operands)).reshape(results[0].shape)
                results = [np.asarray(results[0] + np.sign(self._spread) * drift)]
            return [self._rounded(node, each, may_be_exact=True) for each in results]
        results = self._in_child(node, operands)
        return [self._rounded(node, each, node.op in MOVEMENT) for each in results]

    def _controlled(self, node: Node, operands: list[Array | None]) -> list[Array] | None:
        """Run a call, a loop, or an access to a variable. Return None for any other node."""
        match node.op:
            case "STABLEHLO_COMPOSITE":
                return self._call(node.subgraphs[0], _present(operands))
            case "IF":
                condition, *arguments = _present(operands)
                branch = "then_subgraph" if condition.all() else "else_subgraph"
                return self._call(node.option(branch), arguments)
            case "WHILE":
                state = _present(operands)
                for _ in range(_MOST_TURNS):
                    if not self._call(node.option("cond_subgraph"), state)[0].all():
                        return state
                    state = self._call(node.option("body_subgraph"), state)
                raise RunFailure("a loop does not end")
            case "CALL_ONCE":
                if node.subgraphs[0] not in self._started:
                    self._started.add(node.subgraphs[0])
                    self._call(node.subgraphs[0], [])
                return []
            case "VAR_HANDLE":
                return [np.asarray(repr([node.option("container"), node.option("shared_name")]))]
            case "ASSIGN_VARIABLE":
                handle, content = _present(operands)
                self._variables[handle.item()] = content
                return []
            case "READ_VARIABLE":
                return _present([self._variables.get(_present(operands)[0].item())])
        return None

    def _in_child(self, node: Node, operands: list[Array | None]) -> list[Array]:
        fed = {
            value: _narrow(value, array)
            for value, array in zip(node.inputs, operands, strict=True)
            if array is not None and not is_stored(value)
        }
        unpacking = [v.producer for v in node.inputs if v.producer and is_stored(v)]
        graph = Copier().part(fed, node.outputs, [*dict.fromkeys(unpacking), node])
        for value, array in zip(graph.inputs, fed.values(), strict=True):
            value.resize(array.shape)
        # The child keeps no state between requests, so the earlier calls are made again.
        trials = self._history.setdefault(node, []) if node.is_stateful else []
        trials.append(Trial(0, [*fed.values()]))
        model = model_of(graph)
        runner, kernels = Runner(self._child, model, entries(model)), self._child.kernels
        try:
            results = runner.run(kernels[0], trials)
        except OutOfTime:
            raise
        except RunFailure:  # Some of MediaPipe's operators run only in XNNPACK.
            results = runner.run(kernels[-1], trials)
        return [*map(_wide, results[trials[-1]])]

    def _rounded(self, node: Node, result: Array, may_be_exact: bool) -> Array:
        if not self._spread or result.dtype != np.float64 or not result.size:
            return result
        is_number = np.isfinite(result)
        if may_be_exact and (result.astype(np.float32) == result)[is_number].all():
            return result
        size = np.where(is_number, np.abs(result), 0)
        if node.op in LAYERS:  # A sum that comes out near 0 has the error of any in its channel.
            rows = size.reshape(-1, size.shape[-1])
            size = size + (size > 0) * (rows.mean(0) if len(rows) > 1 else rows.mean())
        noise = self._rng.uniform(-0.5, 0.5, result.shape)
        moved = result + self._spread * (noise + np.copysign(0.5, noise)) * size
        return _wide(np.asarray(moved, np.float32))


def _in_numpy(node: Node, operands: list[Array | None]) -> list[Array] | None:
    arrays = [array for value, array in zip(node.inputs, operands, strict=True) if value]
    kernel, values = entry_of(node.op).evaluate, (*node.inputs, *node.outputs)
    if is_streamed(node):
        return [float_layer(node, *_present([arrays[0], *arrays[2:]]))]
    if any(a is None for a in arrays) or any(v.is_quantized or v.is_variable for v in values):
        return None
    given = _present(arrays)
    if node.op == "SHAPE":
        return [np.array(given[0].shape, node.output.dtype.numpy)]
    if node.op == "CAST":
        _require_range(node, given[0] if given[0].dtype.kind == "f" else np.zeros(()))
    with suppress(Undefined, ShapeError, ValueError, IndexError, TypeError, ArithmeticError):
        is_clamp = not node.activation or node.activation in CLAMPS
        if node.op in ELEMENTWISE and is_clamp and node.output.dtype is DType.FLOAT32:
            return [compute(node.op, node.options, *given)]
        if node.op in ELEMENTWISE and is_clamp and node.output.dtype in _WIDE_INTEGERS:
            _require_range(node, compute(node.op, node.options, *(a.astype(float) for a in given)))
        if node.op == "CAST" and node.output.dtype is DType.FLOAT32 and given[0].dtype.kind != "c":
            return [given[0].astype(np.float64)]
        if kernel is not None:
            found = kernel(_with_sizes(node, operands), *operands)
            return [_wide(np.asarray(a)) for a in (found if isinstance(found, list) else [found])]
    return None


def _drift(node: Node, x: Array, axes: Array) -> Array:
    """How far a sum is off in float32 if it takes its terms one by one, as some kernels do."""
    along = sorted({axis % x.ndim for axis in axes.reshape(-1).tolist()}) if x.ndim else []
    count = math.prod(x.shape[axis] for axis in along)
    terms = np.moveaxis(x, along, range(len(along))).reshape(count, -1)
    error = np.cumsum(terms, 0, np.float32)[-1] - terms.sum(0)
    return np.asarray(
        np.nan_to_num(error, posinf=0, neginf=0) / (count if node.op == "MEAN" else 1)
    )


def _require_range(node: Node, numbers: Array) -> None:
    dtype = node.output.dtype
    if dtype in _WIDE_INTEGERS and not (np.abs(numbers) <= 2.0 ** ((dtype.bits or 0) - 1)).all():
        raise Overflow


def _with_sizes(node: Node, operands: list[Array | None]) -> Node:
    """The table's kernels go by the shapes of a node's values, which a file may leave open."""

    def stand_in(value: Value, array: Array | None) -> Value:
        if array is None:
            return value
        if array.size <= _MOST_SIZES and array.dtype.kind in "if":
            return Value.constant(_narrow(value, array))
        return Value(value.dtype, array.shape)

    node = replace(node, inputs=[*map(stand_in, node.inputs, operands)])
    outputs = [Value(*each) for each in infer(node) or ()]
    if len(outputs) != len(node.outputs) or any(each.size is None for each in outputs):
        raise Undefined
    return replace(node, outputs=outputs)


def _constant(value: Value) -> Array | None:
    """Return a constant's numbers, or None if it is absent or only the runtime can read it."""
    array = value.array if value.const is None else value.const
    return None if array is None or value.is_variable else _wide(array)


def _present(arrays: Sequence[Array | None]) -> list[Array]:
    found = [each for each in arrays if each is not None]
    if len(found) < len(arrays):
        raise RunFailure("a tensor cannot be read from the runtime")
    return found


def _wide(array: Array) -> Array:
    return array.astype(np.float64) if array.dtype == np.float32 else array


def _narrow(value: Value, array: Array) -> Array:
    return array.astype(np.float32) if value.dtype is DType.FLOAT32 else array
