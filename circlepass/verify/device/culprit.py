"""Finds the first operator that a runtime computes differently from LiteRT's CPU.

The graph is halved until the place is found at which the two part. The few operators before it then
run alone, on the CPU's own values. If they agree there, it was rounding that had built up, and the
search starts afresh from that place.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import numpy as np

from circlepass.ir import Array, Format, Graph, Model, Node, Value
from circlepass.ir.change import Change
from circlepass.ir.copying import model_of
from circlepass.runtime.child import Child, OutOfTime, RunFailure
from circlepass.runtime.destination import deploy, fix_sizes
from circlepass.runtime.inputs import entries
from circlepass.runtime.trials import Runner, Trial
from circlepass.targets import named_target
from circlepass.verify.metrics.closeness import Error, gap_between, largest, typical_size
from circlepass.verify.metrics.comparable import as_stored, with_float_weights

_FLOAT, _HALF = 2e-3, 5e-2
"""A GPU's functions are coarser than the CPU's, also in float32."""
_STEPS, _SPAN = 2, 0.02
"""Integer kernels may differ by this many steps, plus this share of the values' span."""
_WINDOWS = 1, 2, 4, 8
"""An accelerator fuses neighbours, and may get only the group wrong."""
_MARGIN, _RESTARTS = 3, 24
_HUGE = 6e4
_ELUSIVE = "no operator shows that when it runs alone; if sizes are dynamic, try --input-shape"


@dataclass
class Bench:
    cpu: Child
    destination: Child
    format: Format

    def expected(self, model: Model, trials: Sequence[Sequence[Array]]) -> list[list[Array]]:
        on_floats = with_float_weights(as_stored(model, "litert"), {})
        runner = Runner(self.cpu, on_floats, entries(on_floats))
        calls = [Trial(0, each) for each in trials]
        # XNNPACK refuses some models, and the plain kernels others.
        with suppress(RunFailure):
            return [*runner.run("xnnpack", calls).values()]
        return [*runner.run("plain", calls).values()]

    def distance(
        self, values: Sequence[Value], expected: Sequence[Array], found: Sequence[Array]
    ) -> Error:
        """Return the largest error. Its relative part is in units of the tolerance."""
        return largest(map(self._distance, values, expected, found))

    def first_fault(self, graph: Graph, inputs: Sequence[Array]) -> str | None:
        """Describe the first operator that differs. Return None if only rounding does."""
        nodes = [node for node in graph.nodes if node.outputs and not node.output.is_const]
        if not all(node.is_pure or node.is_custom for node in graph.nodes):
            return "it has state, so that its operators cannot be run alone"
        search = _Search(self, nodes, dict(zip(graph.inputs, inputs, strict=True)))
        is_float = not any(v.quantization for node in nodes for v in node.outputs)
        start = 0
        for _ in range(_RESTARTS):
            rest = search.distance(start, len(nodes)) if start < len(nodes) else Error()
            if rest is None or rest.relative <= 1:
                return None if rest and start else _ELUSIVE
            ends = range(start + 1, len(nodes))
            end = start + 1 + bisect_left(ends, True, key=partial(search.is_apart, start))
            # Floats do not drift so far in one step. Integers do, if they go in wrong.
            firsts = [max(end - size, 0) for size in _WINDOWS]
            for first in [*firsts, start] if is_float else firsts:
                gap = search.distance(first, end)
                if gap and gap.relative > _MARGIN and not search.only_amplifies(first, end):
                    return _blame(nodes[first:end], gap, self.destination.runtime)
            start = end
        return "no one operator accounts for that"

    def _distance(self, value: Value, old: Array, new: Array) -> Error:
        new = new.reshape(old.shape) if new.size == old.size else new
        if old.dtype.kind == "f":
            is_half = self.destination.runtime == "gpu-float16"
            # A mask's fill counts as one value, whether it is kept, clamped or infinite.
            limit = _HUGE if is_half else _HUGE**2
            old, new = (np.clip(each, -limit, limit) for each in (old, new))
            error = gap_between(old, new, typical_size(old), skips_nan=True).error
            quantized = value.made_by("DEQUANTIZE")
            if quantized and (scheme := quantized.inputs[0].quantization) and scheme.per_tensor:
                allowed = _STEPS * float(scheme.scale[0]) + _SPAN * float(np.ptp(old))
                return error._replace(relative=error.absolute / allowed)
            return error._replace(relative=error.relative / (_HALF if is_half else _FLOAT))
        error = gap_between(old, new, 0).error
        if value.quantization is None or not error.absolute:
            return error._replace(relative=np.inf if error.relative else 0)
        return error._replace(
            relative=error.absolute / (_STEPS + _SPAN * np.ptp(old.astype(float)))
        )


def _blame(window: list[Node], gap: Error, runtime: str) -> str:
    node, target = window[-1], named_target(runtime.removesuffix("-float16"))
    feeding = [v.producer.kind for v in node.inputs if v.producer and v.producer in window]
    after = f", after {feeding[0]}," if feeding else ""
    place = f"the {node.kind}{after} that gives {node.output.name!r}"
    symptom = f"the first to differ is {place}, by {gap.absolute:.2g}"
    if not (known := target.miscompiles.of(node)):
        return symptom
    cause = f"{target.name} is known to miscompute {node.kind} {known[0]}"
    return f"{cause} (try `run --target {target.name}`); {symptom}"


class _Search:
    def __init__(self, bench: Bench, nodes: list[Node], known: dict[Value, Array]) -> None:
        self._bench, self._nodes, self._inputs = bench, nodes, dict(known)
        self._known = known
        """The CPU's values, as far as they have been needed."""

    def is_apart(self, start: int, end: int) -> bool:
        return (self.distance(start, end) or Error()).relative > 1

    def only_amplifies(self, start: int, end: int) -> bool:
        """Whether each of these integer operators is right alone, in a runtime that fuses none.

        A steep function or an ARG_MAX makes much of one step that was rounded the other way.
        """
        is_quantized = any(node.output.is_quantized for node in self._nodes[start:end])
        if self._bench.destination.runtime != "micro" or not is_quantized:
            return False
        gaps = (self.distance(place, place + 1) for place in range(start, end))
        return all(gap and gap.relative <= 1 for gap in gaps)

    def distance(self, start: int, end: int) -> Error | None:
        """Return the error in these operators' results, when they start from the CPU's values."""
        change = self._part(start, end)
        if missing := [value for value in change.inputs() if value not in self._known]:
            self._learn(missing)
        model, arrays = self._model(change, self._known)
        try:
            (expected,) = self._bench.expected(model, [arrays])
            for value, array in zip(model.main.outputs, expected, strict=True):
                value.resize(array.shape)
            (found,) = deploy(self._bench.destination, model, [arrays]).results
        except OutOfTime:
            raise
        except RunFailure:
            return None  # A cut can make a form that one of the two refuses.
        return self._bench.distance(change.old_outputs, expected, found)

    def _part(self, start: int, end: int) -> Change:
        nodes = dict.fromkeys(self._nodes[start:end])
        results = (value for node in nodes for value in node.outputs)
        outputs = [v for v in results if v.is_output or not v.users.keys() <= nodes.keys()]
        outputs = outputs or self._nodes[end - 1].outputs
        return Change(nodes, outputs, nodes, outputs)

    def _learn(self, values: list[Value]) -> None:
        last = max(self._nodes.index(value.producer) for value in values if value.producer)
        nodes = self._nodes[: last + 1]
        model, arrays = self._model(Change(nodes, values, nodes, values), self._inputs)
        self._known.update(zip(values, self._bench.expected(model, [arrays])[0], strict=True))

    def _model(self, change: Change, known: dict[Value, Array]) -> tuple[Model, list[Array]]:
        graph, arrays = change.sides()[0], [known[value] for value in change.inputs()]
        fix_sizes(graph, [array.shape for array in arrays])
        for number, value in enumerate(graph.values):
            value.name = f"part_{number}"
        is_circle = self._bench.destination.runtime == "onert"
        return model_of(graph, self._bench.format if is_circle else "tflite"), arrays
