"""Decides whether a rewritten model computes what the original did."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol

from circlepass.errors import MismatchError
from circlepass.graph import DYNAMIC, Graph, Model, Value
from circlepass.graph.copying import model_of
from circlepass.runtime.child import Child, RunFailure, check_runtime
from circlepass.runtime.comparison import Comparison, Difference
from circlepass.runtime.given import Given, InputSource, given_inputs
from circlepass.runtime.inputs import entries

Status = Literal["verified", "partly_verified", "not_verified", "unchanged", "skipped"]


@dataclass
class Verification:
    """Only checks that really ran are told here."""

    status: Status
    method: Literal["whole_model", "regions"] | None = None
    runtime: str | None = None
    kernels: list[str] = field(default_factory=list)
    signatures: list[str] = field(default_factory=list)
    trials: int = 0
    regions_checked: int = 0
    max_abs_error: float | None = None
    max_rel_error: float | None = None
    tolerance: float | None = None
    notes: list[str] = field(default_factory=list)


class Step(Protocol):
    number: int
    pass_name: str
    subgraph: int
    tensor: str | None
    lossy: str | None
    is_in_entry_graph: bool


class History(Protocol):
    """The rewrites that led from one model to the other, played again on demand."""

    @property
    def steps(self) -> Sequence[Step]: ...

    def model_after(self, count: int) -> Model: ...

    def regions(self, wanted: Callable[[Step], bool]) -> Iterator[tuple[Step, Graph, Graph]]: ...


def verify_models(
    first: Model, second: Model, runtime: str, inputs: InputSource | None
) -> Verification:
    """Raise MismatchError, with the first tensor at which the two part, if they differ."""
    check_runtime(runtime)
    given = given_inputs(inputs, _narrower(first, second))
    if problem := interface_change(first, second):
        raise MismatchError(f"the interfaces differ: {problem}")
    with Child(runtime) as child:
        try:
            comparison = Comparison(child, first, given, shapes_from=_narrower(first, second))
            difference = comparison.against(second)
            if difference.failure is not None:
                raise MismatchError(f"only the first model runs: {difference.failure}")
            if comparison.unexplained(difference):
                names = [v.name or "" for node in first.nodes() for v in node.outputs]
                probed = Comparison(child, first, given, names, _narrower(first, second))
                parted = probed.unexplained(probed.against(second))
                where = f"; they first part at {probed.name_of(parted[0][0])!r}" if parted else ""
                raise MismatchError(_described(comparison, difference) + where)
        except RunFailure as failure:
            return Verification("not_verified", notes=[f"The model does not run: {failure}"])
        return _summary(child, comparison, difference, first)


def verify_rewrites(
    before: Model, after: Model, history: History, runtime: str, given: Given
) -> Verification:
    """Raise MismatchError, with the first rewrite that causes it, if the results differ."""
    with Child(runtime) as child:
        child.start()
        return _Verifier(child, before, after, history).verify(given)


class _Verifier:
    def __init__(self, child: Child, before: Model, after: Model, history: History) -> None:
        self._child, self._before, self._after, self._history = child, before, after, history
        self._lossy = sorted({step.pass_name for step in history.steps if step.lossy})

    def verify(self, given: Given) -> Verification:
        if problem := interface_change(self._before, self._after):
            if not self._lossy:
                raise MismatchError(f"the interface changed: {problem}")
            return self._by_regions(f"The whole models cannot be compared: {problem}.")
        # A replaced tensor keeps its name, so each rewrite is also seen where it happens.
        probes = [] if self._lossy else [step.tensor or "" for step in self._history.steps]
        try:
            comparison = Comparison(self._child, self._before, given, probes, self._after)
            difference = comparison.against(self._after)
            is_wrong = difference.failure is not None or comparison.unexplained(difference)
            if is_wrong and self._lossy and difference.failure is None:
                return self._by_regions(
                    f"With the lossy {', '.join(self._lossy)}, the outputs move by up to "
                    f"{difference.largest.absolute:.2g}. Whether that is acceptable is not checked."
                )
            if is_wrong:
                raise self._blame(comparison, difference)
        except RunFailure as failure:
            return self._by_regions(f"The whole model does not run: {failure}")
        result = _summary(self._child, comparison, difference, self._before)
        if self._lossy:
            result.notes.append(
                f"The lossy {', '.join(self._lossy)} kept the outputs on these inputs; "
                "on others it may not."
            )
        # Noise can hide a fault, and a branch or a signature may not have run at all.
        everywhere = bool(difference.beyond) or result.status == "partly_verified"
        self._check_regions(result, lambda step: everywhere or not step.is_in_entry_graph)
        return result

    def _blame(self, comparison: Comparison, difference: Difference) -> MismatchError:
        def is_wrong(step: Step) -> bool:
            found = comparison.against(self._history.model_after(step.number))
            by_values = not self._lossy and bool(comparison.unexplained(found))
            return found.failure is not None or by_values

        steps = self._history.steps
        first = bisect_left(steps, True, key=is_wrong)
        cause = f"; the first cause is {_named(steps[first])}" if first < len(steps) else ""
        return MismatchError(_described(comparison, difference) + cause)

    def _by_regions(self, why: str) -> Verification:
        result = Verification("not_verified", notes=[why])
        failures = self._check_regions(result, lambda _: True)
        total = len(self._history.steps)
        if result.regions_checked:
            result.status = "verified" if result.regions_checked == total else "partly_verified"
            result.method, result.runtime = "regions", self._child.runtime
            result.notes.append(f"{result.regions_checked} of {total} rewrites were checked alone.")
        result.notes += [f"{name} is not verified: {reason}" for name, reason in failures.items()]
        return result

    def _check_regions(
        self, result: Verification, wanted: Callable[[Step], bool]
    ) -> dict[str, str]:
        """Return why rewrites could not be checked, by pass."""
        steps = [step for step in self._history.steps if wanted(step)]
        unchecked = {
            step.number: "it is lossy" if step.lossy else "it has no region that can run alone"
            for step in steps
        }
        numbers = {step.number for step in steps if not step.lossy}
        verdicts: dict[object, str | None] = {}
        for step, old, new in (
            self._history.regions(lambda s: s.number in numbers) if numbers else ()
        ):
            key = _fingerprint(old), _fingerprint(new)
            if key not in verdicts:
                verdicts[key] = self._check_region(result, step, old, new)
            if (failure := verdicts[key]) is None:
                del unchecked[step.number]
                result.regions_checked += 1
            else:
                unchecked[step.number] = f"its region does not run: {failure}"
        return {s.pass_name: unchecked[s.number] for s in steps if s.number in unchecked}

    def _check_region(self, result: Verification, step: Step, old: Graph, new: Graph) -> str | None:
        try:
            comparison = Comparison(self._child, model_of(old, self._before.format))
            difference = comparison.against(model_of(new, self._before.format))
        except RunFailure as failure:
            return str(failure)
        if difference.failure is not None or comparison.unexplained(difference):
            raise MismatchError(
                f"run alone, {_named(step)} is wrong: {_described(comparison, difference)}"
            )
        if result.method != "whole_model":
            result.kernels = sorted({*result.kernels, *comparison.trials})
            result.max_abs_error = max(result.max_abs_error or 0, difference.largest.absolute)
            result.max_rel_error = max(result.max_rel_error or 0, difference.largest.relative)
            result.tolerance = max(result.tolerance or 0, comparison.tolerance)
        return None


def _summary(
    child: Child, comparison: Comparison, difference: Difference, model: Model
) -> Verification:
    notes = [f"Not run with {what}: {why}" for what, why in comparison.skipped.items()]
    if difference.largest.relative > comparison.tolerance:
        notes.append(
            "The model magnifies rounding. The error is past the tolerance, but within what "
            "the original shows when its own numbers are rounded differently."
        )
    ran = comparison.signatures
    keys = [
        s.key or "" for s in model.signatures if (None if s.graph is model.main else s.key) in ran
    ]
    return Verification(
        "verified" if len(ran) == len(entries(model)) else "partly_verified",
        "whole_model",
        child.runtime,
        list(comparison.trials),
        keys,
        sum(map(len, comparison.trials.values())),
        0,
        difference.largest.absolute,
        difference.largest.relative,
        comparison.tolerance,
        notes,
    )


def _named(step: Step) -> str:
    where = "" if step.tensor is None else f" at tensor {step.tensor!r}"
    return f"rewrite {step.number}, by {step.pass_name}{where}"


def _described(comparison: Comparison, difference: Difference) -> str:
    if difference.failure is not None:
        return f"the result does not run ({difference.failure})"
    place, error = max(comparison.unexplained(difference), key=lambda each: each[0].is_output)
    return (
        f"{'output' if place.is_output else 'tensor'} {comparison.name_of(place)!r} differs by "
        f"{error.absolute:.3g} (relative {error.relative:.2g}, tolerance {comparison.tolerance:g})"
    )


def _fingerprint(graph: Graph) -> object:
    """Equal for regions that compute the same, as most of a model's do."""
    numbers = {value: number for number, value in enumerate(graph.values)}

    def data(value: Value) -> object:
        small = value.buffer is not None and len(value.buffer) <= 256
        return value.buffer.raw.tobytes() if small and value.buffer else value.buffer

    return (
        tuple((v.dtype, v.shape, v.quantization, data(v)) for v in numbers),
        tuple(
            (n.op, repr(n.options), n.custom_options, *map(numbers.get, (*n.inputs, *n.outputs)))
            for n in graph.nodes
        ),
        tuple(map(numbers.get, graph.outputs)),
    )


def interface_change(first: Model, second: Model) -> str | None:
    """What keeps the two from being run on the same inputs and compared."""
    ours, theirs = ({each.signature: each for each in entries(model)} for model in (first, second))
    if ours.keys() != theirs.keys():
        return "the signatures are not the same"
    for signature, entry in ours.items():
        other = theirs[signature]
        for role, old, new in (
            ("input", entry.inputs, other.inputs),
            ("output", entry.outputs, other.outputs),
        ):
            if old.keys() != new.keys():
                return f"the {role}s are not the same: {len(old)} against {len(new)}"
            for key, value in old.items():
                if not _compatible(value, new[key], role == "input"):
                    return f"{role} {value!r} became {new[key]!r}"
    return None


def _compatible(old: Value, new: Value, is_input: bool) -> bool:
    if old.dtype is not new.dtype or (
        old.quantization != new.quantization and not old.dtype.is_float
    ):
        return False
    if not is_input or old.shape is None or new.shape is None:
        return True  # The shapes of outputs are compared as they come out.
    sizes = zip(old.shape, new.shape, strict=False)
    return old.rank == new.rank and all(a == b or DYNAMIC in (a, b) for a, b in sizes)


def _narrower(first: Model, second: Model) -> Model:
    def open_dimensions(model: Model) -> int:
        return sum((v.shape or ()).count(DYNAMIC) for g in model.entry_graphs for v in g.inputs)

    return min(first, second, key=open_dimensions)
