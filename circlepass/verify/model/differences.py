"""Accounts for every difference between two models, in their graphs and in their outputs."""

from __future__ import annotations

from collections.abc import Hashable
from contextlib import suppress

from circlepass.errors import MismatchError
from circlepass.formats import tensor_numbers
from circlepass.ir import Array, Graph, Model, Value
from circlepass.ir.change import Change
from circlepass.ir.copying import Copier
from circlepass.ops import ShapeError, settle_shapes
from circlepass.runtime.inputs import Entry
from circlepass.runtime.trials import Trial
from circlepass.verify.metrics.noise import past_magnified_rounding
from circlepass.verify.model.alignment import Alignment, Evidence, Parted
from circlepass.verify.model.observation import SAMPLED_ELEMENTS, Observation
from circlepass.verify.model.whole import Pair, WholeRun
from circlepass.verify.quantized.requantized import rounded_places
from circlepass.verify.regions.identity import operation
from circlepass.verify.regions.judge import Judge


class Differences:
    """Without a `whole` run, only the graphs are compared."""

    def __init__(
        self, pair: Pair, whole: WholeRun | None, judge: Judge, may_requantize: bool = False
    ) -> None:
        """Where the evidence says that integers are requantized, the caller judges them."""
        self._may_requantize = may_requantize
        self._pair, self._whole, self._judge = pair, whole, judge
        self._apart = whole.apart if whole else []
        self._numbers: dict[Value, int] = {}
        self._graphs = [[self._copy(entry) for entry in side] for side in pair.entry_points]
        self._results = [
            [[v for node in graph.nodes for v in node.outputs] for graph in graphs]
            for graphs in self._graphs
        ]
        trials = [
            *(each.trial for each in self._apart),
            *(whole.comparison.trials if whole else ()),
        ]
        self._trials = {trial.entry_id: trial for trial in reversed(trials)}
        """Each entry point has the trial in which its outputs are furthest apart."""
        self._observation = self._observe()

    def explained(self) -> Evidence:
        """Raises MismatchError unless the regions that differ agree: then the rest is rounding."""
        whole = self._whole
        if not self._may_requantize:
            self._require_magnified()
        symptom = f"{whole.describe(self._apart[0])}; " if whole and self._apart else ""
        evidence, variables = Evidence(), _variables(*self._pair.models)
        try:
            for entry_id, (old, new) in enumerate(zip(*self._graphs, strict=True)):
                signature = self._pair.entry_points[0][entry_id].signature
                is_given = bool(whole and signature in whole.given)
                alignment = Alignment(
                    self._judge, variables, self._observation, is_given, self._may_requantize
                )
                evidence.add(alignment.join(old, new))
                if any(each.trial.entry_id == entry_id for each in self._apart):
                    trial = self._trials[entry_id]
                    evidence.inconclusive += self._on_own_values(trial, alignment.changes)
        except Parted as parted:
            raise MismatchError(f"{symptom}{parted}") from None
        if self._apart and (open_points := evidence.inconclusive + evidence.warnings):
            raise MismatchError(f"{symptom}that cannot be shown to be rounding: {open_points[0]}")
        if self._may_requantize:
            if whole and evidence.requantizes:
                whole.leave_out(rounded_places(self._pair))
            self._require_magnified()
        return evidence

    def _require_magnified(self) -> None:
        whole = self._whole
        if whole is None or not whole.apart:
            return
        if far := past_magnified_rounding(whole.comparison, whole.apart):
            raise MismatchError(whole.describe(far[0]) + self._parting(far[0].trial.entry_id))

    def _copy(self, entry: Entry) -> Graph:
        copier = Copier()
        graph = copier.part(entry.inputs.values(), entry.outputs.values(), entry.graph.nodes)
        numbers = tensor_numbers(entry.graph)
        self._numbers |= {clone: numbers[v] for v, clone in copier.values.items() if v in numbers}
        with suppress(ShapeError):
            settle_shapes(graph)
        return graph

    def _observe(self) -> Observation:
        samples: dict[Value, Array] = {}
        runners = (self._whole.comparison.runner, self._whole.runner) if self._whole else ()
        for runner, graphs in zip(runners, self._graphs, strict=False):
            wanted = {
                trial: {self._numbers[v]: v for node in graphs[n].nodes for v in node.outputs if v}
                for n, trial in self._trials.items()
            }
            seen = runner.observe(wanted, SAMPLED_ELEMENTS)
            for values, arrays in zip(wanted.values(), seen, strict=True):
                samples |= {values[number]: array for number, array in arrays.items()}
        return Observation(samples)

    def _parting(self, entry_id: int) -> str:
        old, new = (results[entry_id] for results in self._results)
        named = {value.name: value for value in new if value.name}
        gaps = ((v, self._observation.gap(v, named[v.name])) for v in old if v.name in named)
        first = next((value for value, gap in gaps if gap and gap.share), None)
        return "" if first is None else f"; they first differ at {first.name!r}"

    def _on_own_values(self, trial: Trial, changes: list[Change]) -> list[str]:
        """Judge the regions on their real inputs, which may cancel. Return what is inconclusive."""
        assert self._whole is not None
        numbers = {self._numbers[value] for change in changes for value in change.inputs()}
        (arrays,) = self._whole.comparison.runner.observe({trial: numbers})
        inconclusive = []
        for change in changes:
            inputs = [arrays[n] for v in change.inputs() if (n := self._numbers[v]) in arrays]
            if len(inputs) == len(change.inputs()):
                finding, name = self._judge.on_values(change, inputs), change.old_outputs[0].name
                if finding.fault:
                    raise Parted(
                        f"tensor {name!r} {finding.fault} on the values that it gets there"
                    )
                if finding.inconclusive:
                    inconclusive.append(finding.inconclusive)
        return inconclusive


def _variables(*models: Model) -> dict[Hashable, int]:
    """Variables correspond by the order of their names, which also holds if those have a prefix."""
    numbers: dict[Hashable, int] = {}
    for model in models:
        found = {operation(node) for node in model.nodes() if node.op == "VAR_HANDLE"}
        for number, each in enumerate(sorted(found, key=repr)):
            numbers.setdefault(each, number)
    return numbers
