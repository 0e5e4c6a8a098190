"""Judges one change alone, where nothing magnifies rounding and nothing damps a fault."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, islice

from circlepass.ir import Array, DType, Format, Graph, Model, Node
from circlepass.ir.change import Change
from circlepass.ir.constants import is_stored
from circlepass.ir.copying import model_of
from circlepass.ops import MEASURES, MOVEMENT
from circlepass.runtime.child import Child, OutOfTime, RunFailure
from circlepass.runtime.inputs import USUAL, Entry, Kind, entries, generated
from circlepass.runtime.trials import Runner, Trial
from circlepass.verify.metrics.closeness import FLOAT16_TOLERANCE, TOLERANCE, largest, varies
from circlepass.verify.metrics.comparable import as_stored, on_floats
from circlepass.verify.metrics.comparison import Comparison, Reading, work_of
from circlepass.verify.metrics.noise import agrees_exactly, past_own_rounding
from circlepass.verify.quantized.exhaustive import exhaustive_trials
from circlepass.verify.quantized.float_reference import integer_values
from circlepass.verify.quantized.requantized import near_reference
from circlepass.verify.regions.context import context_of, ties_of
from circlepass.verify.regions.finding import HIDDEN_BY_ROUNDING, UNREACHED, Finding
from circlepass.verify.regions.identity import content, fingerprint, scheme
from circlepass.verify.regions.probes import Probes

_KINDS = Kind.NORMAL, Kind.HUGE, Kind.SMALL, Kind.POSITIVE, Kind.LARGE, Kind.WHOLE
_FAR_KINDS = (Kind.NORMAL, Kind.VAST) * 8
_INEXACT = "is off by a step, although the same operators round it"
_HEAVY = 1 << 19
_FEW_ELEMENTS = 64
_EXCUSED_SHARE = 0.01
"""A trial still counts if rounding accounts for this share of its elements, as at a threshold."""


class Judge:
    def __init__(self, child: Child, format: Format, progress: Callable[[str], None]) -> None:
        self._child, self._format, self._progress = child, format, progress
        self._known: dict[Hashable, Finding] = {}
        self._timeout: Finding | None = None

    def __call__(self, change: Change) -> Finding:
        if not change.requantizes:
            return self._by_tolerance(change)
        finding = self._by_reference(change)
        if finding is None or finding.inconclusive:  # The integers may yet be the same.
            strict = self._by_tolerance(change)
            return strict if finding is None or strict.is_right else finding
        return finding

    def _by_reference(self, change: Change) -> Finding | None:
        """Judge against the float reference. Return None if there are no integers to round."""
        old, new = _sides(change)
        if self._timeout is not None or not integer_values(old).issuperset(old.outputs):
            return self._timeout
        measured = partial(near_reference, self._child, self._comparable(old, new))
        key = fingerprint(old), fingerprint(new), "twin"
        try:
            if key not in self._known:
                self._progress(f"Verifying region {len(self._known) + 1:,}")
                self._known[key] = measured(exhaustive=exhaustive_trials(old, new))
            bare = self._known[key]
            if bare.is_right or not (context := context_of(change)):
                return bare
            # What lies above only supplies the values: its own rounding would hide a fault.
            above = _sides(Change(context, change.inputs(), context, change.inputs()))[0]
            finding = measured(source=self._comparable(above)[0])
        except OutOfTime as failure:
            return self._out_of_time(failure)
        return bare if finding.inconclusive else finding

    def _out_of_time(self, failure: OutOfTime) -> Finding:
        self._timeout = Finding(inconclusive=f"a region did not run: {failure}")
        return self._timeout

    def _by_tolerance(self, change: Change) -> Finding:
        """Try arbitrary inputs first. A change that fails on those may rely on their producers."""
        bare = None if _reads_sizes(change) else self._drawn(*_sides(change))
        if bare is not None and bare.is_right:
            return bare
        sides = _sides(change, context_of(change))
        finding = self._drawn(*sides)
        if finding.inconclusive and bare is not None and bare.fault and (ties := ties_of(change)):
            # All that is above it may not run, where what relates its inputs does.
            tied = self._drawn(*_sides(change, ties))
            finding = tied if tied.is_right else finding
        if bare is not None and bare.fault == _INEXACT and finding.error.absolute:
            return bare
        if finding.fault and _has_related_sizes(*sides):
            return Finding(inconclusive="it relies on sizes that are related outside its region")
        if finding.inconclusive and bare is not None and bare.fault:
            return Finding(
                inconclusive=f"on other values than it got in the model, its result {bare.fault}"
            )
        return finding

    def on_values(self, change: Change, inputs: Sequence[Array]) -> Finding:
        return self._on_trials(*_sides(change), [inputs])

    def on_first_run(self, change: Change) -> Finding:
        """Judge one trial, since the state carries over to any other."""
        old, new = _sides(change)
        if (inputs := self._first_draw(old)) is None:
            return Finding(inconclusive="its region does not run")
        return self._on_trials(old, new, [inputs])

    def _drawn(self, old: Graph, new: Graph) -> Finding:
        key = fingerprint(old), fingerprint(new)
        if key not in self._known:
            self._progress(f"Verifying region {len(self._known) + 1:,}")
            self._known[key] = self._on_all_draws(old, new)
        return self._known[key]

    def _on_all_draws(self, old: Graph, new: Graph) -> Finding:
        kinds: Sequence[Kind] = _KINDS
        has_loop = any(node.op == "WHILE" for node in old.nodes)
        if has_loop:
            kinds = USUAL  # On extreme values a loop may never end.
        elif min(value.size or 0 for value in old.outputs) < _FEW_ELEMENTS:
            kinds = _KINDS * 3
        plain, xnnpack = len(kinds), min(len(kinds), len(_KINDS))
        if is_heavy := work_of(model_of(old)) > _HEAVY:
            plain, xnnpack = 1, 3
        if any(is_stored(value) for value in (*old.outputs, *new.outputs)):
            plain, xnnpack = plain if old.inputs else 1, 0  # XNNPACK cannot give one as an output.
        first = self._first_draw(old) if old.inputs else None
        probes = Probes(old, new, first) if first else None
        aimed = probes.trials() if probes else []
        plain += 0 if is_heavy and xnnpack else len(aimed)
        counts = plain, xnnpack + len(aimed) if xnnpack else 0
        finding = self._judged(old, new, partial(_draws, kinds, aimed), counts)
        if finding.inconclusive == UNREACHED and not has_loop:
            finding = self._judged(old, new, partial(_draws, _FAR_KINDS, aimed), counts)
        for trials in probes.separate_trials() if probes and not finding.fault else ():
            further = self._on_trials(old, new, trials, bool(xnnpack))
            if further.fault:
                return further
        # A result that no input value changes is unreached, and yet proved.
        may_prove = finding.is_right or finding.inconclusive == UNREACHED
        if may_prove and (trials := exhaustive_trials(old, new)):
            proof = self._on_trials(old, new, trials, bool(xnnpack), needs_all=True)
            finding = finding if proof.inconclusive else replace(proof, is_proof=proof.is_right)
        return finding

    def _first_draw(self, graph: Graph) -> Sequence[Array] | None:
        """Draw ordinary inputs, of sizes that the graph takes."""
        (entry,) = entries(model_of(graph))
        try:
            if not entry.is_dynamic:
                return next(_draws(USUAL, [], entry))
            (model,) = self._comparable(graph)
            trials = (Trial(0, each) for each in _draws([Kind.NORMAL] * len(USUAL), [], entry))
            runner = Runner(self._child, model, entries(model))
            results = runner.search(self._child.kernels[0], [trials], 1)[0]
        except OutOfTime as failure:
            self._out_of_time(failure)
            return None
        except RunFailure:
            return None
        return next(iter(results)).inputs

    def _on_trials(
        self,
        old: Graph,
        new: Graph,
        trials: Sequence[Sequence[Array]],
        with_xnnpack: bool = True,
        needs_all: bool = False,
    ) -> Finding:
        counts = len(trials), len(trials) if with_xnnpack else 0
        return self._judged(old, new, lambda _: trials, counts, False, needs_all)

    def _judged(
        self,
        old: Graph,
        new: Graph,
        draws: Callable[[Entry], Iterable[Sequence[Array]]],
        counts: tuple[int, int],
        needs_reach: bool = True,
        needs_all: bool = False,
    ) -> Finding:
        if self._timeout is not None:
            return self._timeout
        comparison = None
        try:
            before, after = self._comparable(old, new)
            tolerances = dict(zip(before.main.outputs, _tolerances(old, new), strict=True))
            comparison = Comparison(
                self._child, before, entries(before), draws, counts, tolerances, skips_nan=True
            )
            runner = Runner(self._child, after, entries(after))
            readings = comparison.against(runner)
        except OutOfTime as failure:
            return self._out_of_time(failure)
        except RunFailure as failure:
            if comparison is None:
                return Finding(inconclusive=f"its region does not run: {failure}")
            return Finding(fault=f"cannot be computed ({failure})")
        if needs_all and len(comparison.trials) < counts[0]:
            return Finding(inconclusive="some inputs do not run")
        finding = _weighed(comparison, runner, readings, needs_reach)
        inexact = {each.kernels for each in readings if each.gap.error.absolute}
        is_always_inexact = len(inexact) == len(comparison.expected)
        if finding.fault is None and is_always_inexact and _round_alike(old, new):
            return Finding(fault=_INEXACT)
        return finding

    def _comparable(self, *graphs: Graph) -> list[Model]:
        runtime = self._child.runtime
        return on_floats([as_stored(model_of(g, self._format), runtime) for g in graphs], runtime)


def _sides(change: Change, context: Collection[Node] = ()) -> tuple[Graph, Graph]:
    """Return both graphs with numbered tensors, since onert needs a name for each."""
    sides = change.sides(context)
    for graph in sides:
        for number, value in enumerate(graph.values):
            value.name = f"region_{number}"
    return sides


def _draws(
    kinds: Sequence[Kind], aimed: Sequence[Sequence[Array]], entry: Entry
) -> Iterator[Sequence[Array]]:
    """An ordinary trial comes first, since a heavy region gets only one with the plain kernels."""
    drawn = (list(inputs.values()) for inputs in generated(entry, kinds))
    return chain(islice(drawn, 1), aimed, drawn)


def _weighed(
    comparison: Comparison, runner: Runner, readings: list[Reading], needs_reach: bool
) -> Finding:
    graph = comparison.reference.main
    if wrong := past_own_rounding(comparison, [each for each in readings if not each.is_close]):
        return Finding(fault=comparison.describe(wrong))
    to_reach = _dependent_outputs(graph) if needs_reach else []
    for output in to_reach:
        own = [each for each in readings if each.output == output]
        clear = dict.fromkeys(each.trial for each in own if each.gap.share <= _EXCUSED_SHARE)
        noisy = [*dict.fromkeys(each.trial for each in own if each.trial not in clear)]
        # Where rounding hides the result, the two sides can still be compared without it.
        exact = (trial for trial in noisy if agrees_exactly(comparison, runner.entry_points, trial))
        while not varies([comparison.trials[trial][output] for trial in clear]):
            if (trial := next(exact, None)) is None:
                return Finding(inconclusive=HIDDEN_BY_ROUNDING if noisy else UNREACHED)
            clear[trial] = None
    return Finding(
        error=largest(each.gap.error for each in readings if each.is_close),
        tolerance=max(map(comparison.tolerance, graph.outputs)),
        kernels=tuple(comparison.expected),
    )


def _round_alike(old: Graph, new: Graph) -> bool:
    """Whether both do the same integer arithmetic, at the same scales. Then no step is rounding."""
    ours, theirs = (
        Counter(
            (node.op, *map(scheme, (*node.inputs, *node.outputs)))
            for node in graph.nodes
            if node.op not in MOVEMENT
        )
        for graph in (old, new)
    )
    has_floats = any(v.dtype.is_float for v in old.values) or any(n.subgraphs for n in old.nodes)
    return ours == theirs and not has_floats


def _dependent_outputs(graph: Graph) -> list[int]:
    """Return the outputs that depend on an input's elements. One run settles the others."""
    dependent = set(graph.inputs)
    for node in graph.nodes:
        if node.op not in MEASURES and not dependent.isdisjoint(node.inputs):
            dependent.update(node.outputs)
    return [n for n, v in enumerate(graph.outputs) if v in dependent and v.size != 0]


def _tolerances(old: Graph, new: Graph) -> list[float]:
    """The tolerance is looser only for an output that depends on a rewritten float16 constant."""
    kept = {content(value) for value in new.values if value.dtype is DType.FLOAT16}
    coarse = {
        v
        for v in old.values
        if v.dtype is DType.FLOAT16 and (not v.buffer or content(v) not in kept)
    }
    for node in old.nodes:
        if not coarse.isdisjoint(node.inputs):
            coarse.update(node.outputs)
    return [
        FLOAT16_TOLERANCE if v in coarse and v.dtype.is_float else TOLERANCE for v in old.outputs
    ]


def _reads_sizes(change: Change) -> bool:
    """Whether it reads a few computed integers, for which random values would fit no shape."""
    return any(
        value.producer and value.dtype in (DType.INT32, DType.INT64) and (value.size or 9) <= 8
        for value in change.inputs()
    )


def _has_related_sizes(old: Graph, new: Graph) -> bool:
    """Whether it computes with dynamic sizes of inner tensors, which drawn ones do not match."""
    nodes = [*old.nodes, *new.nodes]
    sizes = [node.inputs[0] for node in nodes if node.op in ("FILL", "SHAPE")]
    sizes += [node.input(1) for node in nodes if node.op in ("BROADCAST_TO", "RESHAPE", "TILE")]
    return (
        len(old.inputs) > 1
        and any(value.static_shape is None for value in old.inputs)
        and any(value and value.buffer is None for value in sizes)
    )
