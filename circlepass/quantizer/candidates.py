"""Builds the models that the search asks about, and measures them in LiteRT."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from itertools import islice

from circlepass.analysis.work import products
from circlepass.ir import DType, Model, Node, Value
from circlepass.quantizer.calibration import Calibrator, Histogram
from circlepass.quantizer.conversion import converted
from circlepass.quantizer.layers import Role
from circlepass.quantizer.measuring import (
    RUINED,
    Metric,
    Outputs,
    outputs_of,
    score_of,
    worst_noise,
)
from circlepass.quantizer.precisions import Plan, estimated_time
from circlepass.quantizer.ranges import CAUTIONS, Ranges
from circlepass.quantizer.search import Style, Tried
from circlepass.quantizer.widths import Typist
from circlepass.runtime.child import OutOfTime, RunFailure
from circlepass.runtime.given import Given
from circlepass.targets.target import Target

_PROBE_PRODUCTS, _MOST_PROBE_SAMPLES = 8e9, 16
"""A probe runs as many samples as make this many multiplications, and at least one."""


class Candidates:
    def __init__(
        self,
        model: Model,
        nodes: Sequence[Node],
        histograms: Mapping[Value, Histogram],
        target: Target,
        bench: Calibrator,
        expected: Outputs,
        metric: Metric | None,
        size_of: Callable[[Model], int],
    ) -> None:
        """`nodes` are the calibrated ones, and `expected` has the original's outputs."""
        self._model, self._target, self._bench = model, target, bench
        self._expected, self._metric, self._size_of = expected, metric, size_of
        self._typist = Typist(target, nodes)
        self._ranges = {each: Ranges(nodes, histograms, each) for each in CAUTIONS}
        self.failure: str | None = None
        """Why the last candidate that did not run, did not."""

    def built(self, plan: Plan, style: Style, emulates: bool = False) -> Model:
        widths = self._typist.widths(layer_types(plan), style.is_all_narrow)
        return converted(self._model, plan, widths, self._ranges[style.caution], emulates)

    def tried(self, plan: Plan, style: Style) -> Tried:
        model = self.built(plan, style)
        time, size = estimated_time(self._target, model.nodes()), self._size_of(model)
        if DType.INT16 in layer_types(plan).values():
            model = self.built(plan, style, emulates=True)
        outputs = self._outputs(model, self._bench.split.held_out)
        if outputs is None:
            return Tried(plan, style, time, size, RUINED, -float("inf"))
        score = score_of(self._metric, self._expected, outputs)
        return Tried(plan, style, time, size, worst_noise(self._expected, outputs), score)

    def probed(self, plan: Plan, style: Style) -> float:
        samples, expected = self._probes
        model = converted(self._model, plan, {}, self._ranges[style.caution], emulates=True)
        outputs = self._outputs(model, samples)
        return RUINED if outputs is None else worst_noise(expected, outputs)

    @cached_property
    def _probes(self) -> tuple[list[Given], Outputs]:
        work, split = sum(map(products, self._model.nodes())), self._bench.split
        count = min(max(round(_PROBE_PRODUCTS / max(work, 1)), 1), _MOST_PROBE_SAMPLES)
        samples = [*islice(split.calibration(), 0, None, max(split.calibration_count // count, 1))]
        samples = samples[:count]
        for sample in split.calibration() if len(self._model.entry_graphs) > 1 else ():
            if not sample.keys() <= {signature for each in samples for signature in each}:
                samples.append(sample)
        return samples, outputs_of(self._bench.child, self._model, samples, self._bench.kernels)

    def _outputs(self, model: Model, samples: Sequence[Given]) -> Outputs | None:
        try:
            return outputs_of(self._bench.child, model, samples, self._bench.kernels)
        except OutOfTime:
            raise
        except RunFailure as failure:
            self.failure = str(failure)
            return None


def layer_types(plan: Plan) -> dict[Node, DType | None]:
    """The type of the activations of each operator for which the plan settles it."""
    return {
        node: option.precision.activations
        for layer, option in plan.items()
        if layer.role is not Role.CONSTANT
        for node in layer.nodes
    }
