"""Runs two whole models on the same inputs."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from functools import partial

import numpy as np

from circlepass.ir import Array, Model
from circlepass.runtime.child import Child, OutOfTime, RunFailure
from circlepass.runtime.inputs import USUAL, Entry, generated
from circlepass.runtime.mediapipe_ops import has_reference
from circlepass.runtime.parts import has_flex
from circlepass.runtime.samples import Picked
from circlepass.runtime.trials import Results, Runner
from circlepass.verify.metrics.closeness import TOLERANCE, Movement, furthest, largest, movement_of
from circlepass.verify.metrics.comparable import as_stored, on_floats
from circlepass.verify.metrics.comparison import Comparison, Reading, work_of
from circlepass.verify.model.interfaces import compare_interfaces
from circlepass.verify.regions.finding import Finding
from circlepass.verify.verdict import Verification, rest_on_regions

_HEAVY, _HEAVY_SAMPLES = 1 << 23, 4
_ROUNDS_WITH_STATE = 8
_STORED_MARGIN, _STORED_FLOOR = 4, 0.1
"""With its stored weights, the result may be this many times as far from the de-quantized model as
the original is, plus this share of the output's size."""


class Pair:
    """Two models as prepared for comparison, and the entry points that they share."""

    def __init__(self, first: Model, second: Model, runtime: str) -> None:
        self.stored = [as_stored(first, runtime), as_stored(second, runtime)]
        self.models = on_floats(self.stored, runtime)
        self.entry_points = [*zip(*compare_interfaces(*self.models).pairs, strict=True)]


class WholeRun:
    """A run of both models on the same inputs. Raises RunFailure if the first does not run."""

    def __init__(self, child: Child, pair: Pair, given: Picked) -> None:
        self._child, self._pair, self.given = child, pair, given
        reference, entry_points = pair.models[0], pair.entry_points[0]
        self._has_state = any(node.is_stateful for node in reference.nodes())
        self._kinds = USUAL * (_ROUNDS_WITH_STATE if self._has_state else 1)
        self._is_heavy = work_of(reference) > _HEAVY
        self.comparison = self._reference(reference, entry_points)
        self.failure: str | None = None
        """Why the second model does not run, or is far off, as it is stored."""
        self.readings: list[Reading] = []
        try:
            self.runner = Runner(child, pair.models[1], pair.entry_points[1])
            self.readings = self.comparison.against(self.runner)
        except OutOfTime:
            raise
        except RunFailure as failure:
            self.failure = f"only the first model runs: {failure}"
        self.apart = sorted(
            (r for r in self.readings if not r.is_close), key=lambda r: -r.gap.excess
        )
        """The outputs that are past the tolerance, from the worst."""
        self.movement = furthest(each.movement for each in self.readings)
        """The distance between the two models as they are stored, if both ran that way."""
        if self.failure is None and pair.models != pair.stored:
            self.failure = self._as_stored()

    def leave_out(self, places: Collection[tuple[int, int]]) -> None:
        """Stop counting these outputs of these entry points as apart: they are judged elsewhere."""
        self.apart = [r for r in self.apart if (r.trial.entry_id, r.output) not in places]

    @property
    def shows_every_operator(self) -> bool:
        """Whether the trials ran every operator, and every output varied with the input."""
        calls = {node.op for node in self._pair.models[0].nodes() if node.subgraphs}
        hides = self._has_state or self.comparison.skipped or calls - {"STABLEHLO_COMPOSITE"}
        return not hides and self.comparison.outputs_vary

    @property
    def distance(self) -> float:
        return largest(each.gap.error for each in self.readings).absolute

    def describe(self, reading: Reading) -> str:
        name = self.comparison.value(reading.trial, reading.output).name or reading.output
        return f"output {name!r} {self.comparison.describe(reading)}"

    def summary(self, findings: Sequence[Finding]) -> Verification:
        """`findings` are the regions that show any difference in the outputs to be rounding."""
        comparison, model = self.comparison, self._pair.models[0]
        ran = {comparison.entry_points[trial.entry_id].graph for trial in comparison.trials}
        error = largest(each.gap.error for each in self.readings)
        notes = [f"Not run with {what}: {why}" for what, why in comparison.skipped.items()]
        if self._pair.models != self._pair.stored:
            notes.append("Dynamic-range layers were compared with dequantized weights.")
        if any(map(has_flex, self._pair.models)):
            notes.append("Flex operators were run with TensorFlow's own kernels.")
        if any(map(has_reference, model.nodes())):
            notes.append("MediaPipe's operators were run with our own reference kernels.")
        is_complete = all(entry.graph in ran for entry in comparison.entry_points)
        result = Verification(
            "verified" if is_complete else "partly_verified",
            "whole_model",
            self._child.runtime,
            list(comparison.expected),
            signatures=[each.key or "" for each in model.signatures if each.graph in ran],
            trials=sum(map(len, comparison.expected.values())),
            max_abs_error=error.absolute,
            max_rel_error=error.relative,
            tolerance=TOLERANCE,
            notes=notes,
        )
        if self.apart:
            notes.append(
                f"The model amplifies rounding: its outputs move by up to {error.absolute:.2g}, "
                "although each region that differs agrees, also on the values that it gets there."
            )
            rest_on_regions(result, findings)
        return result

    def _reference(self, model: Model, entry_points: Sequence[Entry]) -> Comparison:
        """The regions carry the evidence, so a heavy model runs less."""
        run = partial(Comparison, self._child, model, entry_points, self._draws)
        samples = max(map(len, self.given.values()), default=0)
        if not self._is_heavy:
            count = max(len(self._kinds), samples)
            return run((count, count))
        count = len(USUAL) if any(entry.is_dynamic for entry in entry_points) else 2
        count = max(count, min(samples, _HEAVY_SAMPLES))
        try:
            return run((0, count))
        except OutOfTime:
            raise
        except RunFailure:
            return run((count, 0))

    def _draws(self, entry: Entry) -> Iterable[Sequence[Array]]:
        if entry.signature not in self.given:
            return (list(inputs.values()) for inputs in generated(entry, self._kinds))
        samples = [[each[key] for key in entry.inputs] for each in self.given[entry.signature]]
        return samples * (len(self._kinds) if self._has_state else 1)

    def _as_stored(self) -> str | None:
        """De-quantized weights say nothing of the kernels that take quantized weights."""
        runners = [
            Runner(self._child, model, entry_points)
            for model, entry_points in zip(self._pair.stored, self._pair.entry_points, strict=True)
        ]
        self.movement, movements = None, list[Movement]()
        value, gap = self.comparison.value, self.comparison.gap
        for kernels, reference in self.comparison.expected.items():
            if self._is_heavy:
                firsts = {trial.entry_id: trial for trial in reversed(reference)}
                reference = {t: reference[t] for t in reference if firsts[t.entry_id] is t}
            try:
                olds = runners[0].run(kernels, list(reference))
            except RunFailure:
                continue
            try:
                news = runners[1].run(kernels, list(reference))
            except RunFailure as failure:
                return f"only the first model runs with its weights as they are stored: {failure}"
            movements += (
                movement_of(value(trial, output), old, new, gap(trial, output, old, new))
                for trial in reference
                for output, (old, new) in enumerate(zip(olds[trial], news[trial], strict=True))
            )
            self.movement = furthest(movements)
            before, after = _distance(reference, olds), _distance(reference, news)
            if after > _STORED_MARGIN * before + _STORED_FLOOR:
                return (
                    f"with its weights as they are stored, the second model is {after:.2g} away "
                    f"from the dequantized ones, and the first {before:.2g}"
                )
        return None


def _distance(reference: Results, results: Results) -> float:
    """The mean share by which a float output is off."""
    shares = [
        np.nan_to_num(np.abs(b - a).sum(dtype=float) / np.abs(a).sum(dtype=float), nan=1, posinf=1)
        for trial, outputs in reference.items()
        for a, b in zip(outputs, results[trial], strict=True)
        if a.dtype.kind == "f" and a.shape == b.shape and a.any() and np.isfinite(a).all()
    ]
    return float(np.mean(shares or [0]))
