"""One quantization from end to end: prepare, calibrate, search, finish, measure, report."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

from circlepass.analysis.dynamic_range import WEIGHTED
from circlepass.analysis.edges import is_edge
from circlepass.errors import BudgetError, ModelError, UsageError
from circlepass.formats import Bundle, ModelSource, Packed, load, load_any, pack
from circlepass.ir import Model, Value
from circlepass.pipeline import Job, run_job, target_of
from circlepass.pipeline.arena_limit import ArenaTooSmall
from circlepass.pipeline.limits import LEAST
from circlepass.pipeline.size_limit import TooLarge, least_size
from circlepass.quantizer.calibration import Calibrator
from circlepass.quantizer.candidates import Candidates
from circlepass.quantizer.comparison import Measured, comparison
from circlepass.quantizer.interface import interface_ranges
from circlepass.quantizer.layers import find_layers, is_float
from circlepass.quantizer.measuring import (
    Metric,
    Outputs,
    decibels,
    noises,
    outputs_of,
    score_of,
    target_outputs,
)
from circlepass.quantizer.offers import Offers
from circlepass.quantizer.precisions import FLOAT32, estimated_time, needs_integers
from circlepass.quantizer.preparation import (
    Prepared,
    calibrated_nodes,
    observed,
    prepared,
    quantizable_graphs,
    require_float,
)
from circlepass.quantizer.samples import Split
from circlepass.quantizer.search import Search, Tried
from circlepass.report import Report
from circlepass.report.quantization import Candidate, LayerPrecision, Quantized
from circlepass.rewrite.registry import select
from circlepass.runtime.child import Child, RunFailure
from circlepass.runtime.footprint import Figures
from circlepass.runtime.samples import InputSource
from circlepass.targets.target import Target
from circlepass.verify.verdict import require_proof, together
from circlepass.wording import counted

DEFAULT_SNR = 30.0

_MOST_FINISHES = 4
"""The written file may fall short of its candidate. The search then aims higher, so many times."""
_NOTABLE = 1024
"""Float weights that are left are worth a note from this many on."""


@dataclass(frozen=True)
class Budget:
    min_snr: float | None = None
    """Or the least score, with a `metric`."""
    max_size: int | None = None
    metric: Metric | None = None

    def __post_init__(self) -> None:
        for name, number in (("min_snr", self.min_snr), ("max_size", self.max_size)):
            is_number = isinstance(number, int | float) and not isinstance(number, bool)
            if number is not None and not (is_number and math.isfinite(number)):
                raise UsageError(f"{name} has to be a finite number, not {number!r}")
        if self.max_size is not None and self.max_size < 1:
            raise UsageError(f"max_size has to be 1 byte or more, not {self.max_size}")
        if self.metric is not None and not callable(self.metric):
            raise UsageError("the metric has to be a function of expected and actual outputs")
        if self.metric is not None and self.is_unstated:
            raise UsageError("a metric needs min_snr, the least score that will do, or max_size")

    @property
    def is_unstated(self) -> bool:
        return self.min_snr is None and self.max_size is None

    def worded(self, score: float) -> str:
        return f"{score:.1f} dB" if self.metric is None else f"a score of {score:.4g}"


@dataclass(frozen=True)
class _Finished:
    """A candidate after the pipeline, as measured in the target's runtime."""

    candidate: Tried
    packed: Packed
    model: Model
    report: Report
    runtime: str
    outputs: Outputs
    snr: dict[str, float]
    score: float


def quantize_job(
    source: ModelSource | Model, samples: InputSource, budget: Budget, job: Job
) -> tuple[Packed, Report]:
    job.progress("Reading")
    original = load_any(source)
    if isinstance(original, Bundle):
        raise UsageError(
            "this is a bundle, and samples are for one model: quantize each of its models "
            "before they are bundled"
        )
    require_float(original)
    target = target_of(job, original)
    select(None, target, job.skip)  # A wrong name is told before the long work.
    job.conversion()
    split = Split(samples, original)
    with Child() as child:
        try:
            return _Quantizer(original, target, budget, job, child, split).result()
        except RunFailure as failure:
            raise ModelError(f"the model does not run on these samples: {failure}") from None


class _Quantizer:
    def __init__(
        self, original: Model, target: Target, budget: Budget, job: Job, child: Child, split: Split
    ) -> None:
        self._target, self._budget, self._job, self._split = target, budget, job, split
        self._needs_integers = needs_integers(target)
        job.progress("Running the float model")
        try:
            kernels, self._expected = (
                "xnnpack",
                outputs_of(child, original, split.held_out, "xnnpack"),
            )
        except RunFailure:
            kernels, self._expected = "plain", outputs_of(child, original, split.held_out, "plain")
        self._bench = Calibrator(child, kernels, split, job.progress)
        self._original = original
        if job.conversion():
            self._job = replace(job, float_ranges=interface_ranges(child, original, split, kernels))
        self._prepared: Prepared = prepared(
            original, job, target, self._bench, self._expected, budget.max_size
        )
        model = self._prepared.model
        layers, nodes = find_layers(quantizable_graphs(model)), calibrated_nodes(model)
        calibration = self._bench.ranges(model, observed(model, target, layers), layers)
        offers = Offers(target, model.format, set(nodes), offers_int4=budget.max_size is not None)
        menu = offers.menu(layers, calibration, job.progress)
        if not self._needs_integers and not any(len(each) > 1 for each in menu.values()):
            raise ModelError(f"the model has no weights that can be quantized for {target.name}")
        size_of = least_size if budget.max_size else lambda each: pack(each).size
        measures = self._bench, self._expected, budget.metric, size_of
        self._candidates = Candidates(model, nodes, calibration.histograms, target, *measures)
        self._search = Search(
            menu, self._candidates, self._needs_integers, budget.metric is None, job.progress
        )

    def result(self) -> tuple[Packed, Report]:
        try:
            return self._searched()
        except ArenaTooSmall:  # Activations of 16 bits take twice the room.
            if not self._search.keep_to_8_bits():
                raise
            return self._searched()

    def _searched(self) -> tuple[Packed, Report]:
        budget = self._budget
        least = DEFAULT_SNR if budget.is_unstated else budget.min_snr
        limit = budget.max_size or math.inf
        aim, room, finished = least, limit, list[_Finished]()
        for _ in range(_MOST_FINISHES):
            found = None if aim is None else self._search.fastest(aim, room)
            found = found or self._search.most_faithful(room)
            found = found or min(self._search.seen, key=lambda each: each.size)
            if any(found is each.candidate for each in finished):
                break
            finished.append(last := self._finished(found))
            if last.packed.size <= limit and (least is None or last.score >= least):
                return self._reported(last)
            if last.packed.size > limit:
                room = found.size - (last.packed.size - limit)
            if aim is not None and least is not None and last.score < least:
                aim = max(aim, math.nextafter(found.score + least - last.score, math.inf))
        fitting = [each for each in finished if each.packed.size <= limit]
        if not fitting:
            best = min(finished, key=lambda each: each.packed.size)
            raise BudgetError(
                f"no file fits into {limit:,.0f} bytes: the smallest has {best.packed.size:,}, "
                f"and reaches {budget.worded(best.score)}"
            )
        best = max(fitting, key=lambda each: each.score)
        if budget.is_unstated and self._needs_integers:
            return self._reported(best)
        within = "" if limit == math.inf else f" within {limit:,.0f} bytes"
        if isinstance(self._job.max_arena, int):
            within += f" in an arena of {self._job.max_arena:,} bytes"
        raise BudgetError(
            f"no file for {self._target.name} reaches {budget.worded(least or 0)}{within}: the "
            f"most faithful reaches {budget.worded(best.score)}, with {best.packed.size:,} bytes"
        )

    def _finished(self, candidate: Tried) -> _Finished:
        if candidate.score == -math.inf and self._candidates.failure:
            raise ModelError(f"the quantized model does not run: {self._candidates.failure}")
        quantized = pack(self._candidates.built(candidate.plan, candidate.style)).to_bytes()
        also = ["remove_float_islands"] * self._needs_integers
        job = replace(self._job, also=also, inputs=self._split.first, input_shapes={})
        limit = self._budget.max_size and int(self._budget.max_size)
        try:
            packed, report = run_job(quantized, replace(job, max_size=limit))
        except TooLarge:  # The search has to know by how much.
            packed, report = run_job(quantized, replace(job, max_size=LEAST))
        model = load(packed.to_bytes())
        runtime, outputs = self._measured(model, report)
        snr = {name: decibels(each) for name, each in noises(self._expected, outputs).items()}
        score = score_of(self._budget.metric, self._expected, outputs)
        return _Finished(candidate, packed, model, report, runtime, outputs, snr, score)

    def _measured(self, model: Model, report: Report) -> tuple[str, Outputs]:
        target, bench = self._target, self._bench
        self._job.progress(f"Measuring the file for {target.name}")
        try:
            return target_outputs(
                bench.child, model, self._split.held_out, target, bench.kernels, report.notes
            )
        except RunFailure as failure:
            cause = " ".join(report.obstacles) or failure
            runtime = (target.fallback or target).backend.runtime or "litert"
            raise ModelError(f"the result does not run in {runtime}: {cause}") from None

    def _reported(self, finished: _Finished) -> tuple[Packed, Report]:
        reports, chosen = [*self._prepared.reports, finished.report], finished.candidate
        first, *lossy, last = reports
        steps = ("before", "equalizing", "after")
        checks = first.verification, self._prepared.equalizing, last.verification
        verification = together([*zip(steps, checks, strict=True)])
        if self._job.strict:
            require_proof(verification)
        has_metric = self._budget.metric is not None
        float_time = max(estimated_time(self._target, self._prepared.model.nodes()), 1)
        quantized = Quantized(
            finished.snr,
            finished.score if has_metric else None,
            finished.runtime,
            self._split.calibration_count,
            len(self._split.held_out),
            self._prepared.equalized,
            [
                LayerPrecision(
                    layer.node.output.name or "",
                    layer.node.kind,
                    option.precision.name,
                    layer.weights.size or 0,
                    None if option.noise is None else decibels(option.noise),
                )
                for layer, option in chosen.plan.items()
            ],
            [
                Candidate(
                    each.time / float_time,
                    each.size,
                    decibels(each.noise),
                    each.score if has_metric and math.isfinite(each.score) else None,
                    each is chosen,
                )
                for each in self._search.seen
            ],
        )
        report = replace(
            last,
            before=first.before,
            rewrites=[each for report in reports for each in report.rewrites],
            _examples=[each for report in reports for each in report._examples],
            sites=first.sites,
            estimated_speedups=[float_time / max(chosen.time, 1)] * (not self._needs_integers),
            input_shapes=first.input_shapes,
            notes=[
                *(f"{r.pass_name} is lossy: {r.lossy}." for each in lossy for r in each.rewrites),
                *self._notes(finished),
                *last.notes,
            ],
            verification=verification,
            footprint=last.footprint and replace(last.footprint, before=Figures()),
            quantization=quantized,
            comparison=comparison(
                self._bench.child,
                (self._original, finished.model),
                (first.before.bytes, finished.packed.size),
                Measured(self._expected, finished.outputs, finished.runtime, self._split.held_out),
                self._target,
                self._job.progress,
                self._prepared.model,
            ),
        )
        return finished.packed, report

    def _notes(self, finished: _Finished) -> Iterator[str]:
        plan, model = finished.candidate.plan, finished.model
        if self._needs_integers:
            left = Counter(
                node.kind
                for node in model.nodes()
                if any(map(is_float, (*node.inputs, *node.outputs)))
                if not is_edge(node) and node.op not in ("DEQUANTIZE", "QUANTIZE")
            )
            if left:
                kinds = ", ".join(f"{count} {kind}" for kind, count in left.items())
                yield f"These operators have no integer form here, and stay in float: {kinds}."
            if self._budget.is_unstated and finished.score < DEFAULT_SNR:
                yield f"No integer model reaches {DEFAULT_SNR:.0f} dB. This is the most faithful."
            return
        if all(each.precision is FLOAT32 for each in plan.values()):
            yield "No weights were quantized: the float model suits this budget best."
        offered = {each.weights.buffer for each in plan}
        kept = Counter(
            node.kind
            for node in self._prepared.model.nodes()
            if node.op in WEIGHTED or node.op == "DENSIFY" or node.is_custom
            if any(_is_notable(each) and each.buffer not in offered for each in node.inputs)
        )
        for kind, count in kept.items():
            operators = counted(count, f"{kind} operator")
            yield f"The weights of {operators} cannot be quantized, and stay in float."


def _is_notable(value: Value) -> bool:
    is_stored = is_float(value) and value.buffer is not None
    return is_stored and (value.rank or 0) > 1 and (value.size or 0) >= _NOTABLE
