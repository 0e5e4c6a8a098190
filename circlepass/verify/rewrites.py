"""Verifies a run: each rewrite in its own region as it happens, and then the whole model."""

from __future__ import annotations

from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial

from circlepass.errors import MismatchError
from circlepass.ir import Model
from circlepass.ir.change import Change
from circlepass.runtime.child import Child, RunFailure
from circlepass.runtime.samples import Picked
from circlepass.verify.blame import RewriteRecord, blame, described, traced
from circlepass.verify.metrics.closeness import Movement
from circlepass.verify.metrics.noise import past_magnified_rounding
from circlepass.verify.model.detectors import DETECTOR_NOTE, before_detection, is_detector
from circlepass.verify.model.differences import Differences
from circlepass.verify.model.interfaces import compare_interfaces, narrowed
from circlepass.verify.model.whole import Pair, WholeRun
from circlepass.verify.quantized.requantized import judge_by_reference, rounded_places
from circlepass.verify.regions.finding import Finding
from circlepass.verify.regions.judge import Judge
from circlepass.verify.verdict import Verification, count_regions, rest_on_regions


class Verifier:
    """Checks a run's rewrites. Its methods raise MismatchError, naming the first wrong one."""

    def __init__(
        self,
        child: Child,
        judge: Judge,
        before: Model,
        replay: Callable[[int], Model],
        progress: Callable[[str], None],
    ) -> None:
        """`replay` gives the model after the given number of rewrites."""
        self._child, self._before, self._replay, self._progress = child, before, replay, progress
        self._judge = judge
        self._steps: list[RewriteRecord] = []
        self._findings: list[Finding] = []
        self._first_rounded: int | None = None
        self._movement: Movement | None = None
        self._notes: list[str] = []
        self._lossy: dict[int, RewriteRecord] = {}
        self._model_passes: dict[int, RewriteRecord] = {}
        """The steps of model passes, which have no region."""
        self._inconclusive: dict[int, str] = {}
        """Why a rewrite does not count as checked, by its number."""

    def check(self, step: RewriteRecord, change: Change | None) -> None:
        self._child.start()  # It takes a while, and can do so beside the rewriting.
        self._steps.append(step)
        if change is not None and change.requantizes and self._first_rounded is None:
            self._first_rounded = step.number
        if step.lossy:
            self._lossy[step.number], self._inconclusive[step.number] = step, "it is lossy"
            if change is not None and any(node.is_stateful for node in change.old_nodes):
                self._check_first_run(step, change)
        elif change is None:
            self._model_passes[step.number] = step
            self._inconclusive[step.number] = "it cannot run alone"
        elif (finding := self._judge(change)).fault:
            raise blame(step, f"run alone, {described(step)} is wrong: its result {finding.fault}")
        elif finding.inconclusive:
            self._inconclusive[step.number] = finding.inconclusive
        else:
            self._findings.append(finding)

    def _check_first_run(self, step: RewriteRecord, change: Change) -> None:
        """A rewrite that loses the state between runs still has to get the first run right."""
        finding = self._judge.on_first_run(change)
        if finding.fault:
            raise blame(step, f"run alone, {described(step)} is wrong: its result {finding.fault}")
        if finding.is_right:
            self._inconclusive[step.number] = "it is lossy, and agrees only from a fresh state"

    def conclude(self, after: Model, given: Picked, may_narrow: bool) -> Verification:
        self._progress("Running the whole models")
        try:
            losses = compare_interfaces(self._before, after).losses
        except MismatchError as error:
            if not self._lossy:
                raise
            return self._finished(f"The whole models cannot be compared: {error}.")
        if losses and not (self._lossy or may_narrow):
            raise MismatchError(f"the interface became narrower: {losses[0]}")
        try:
            result, vouched = self._compare(after, given, self._first_rounded is not None)
        except MismatchError as error:
            raise traced(error, self._steps, partial(self._is_wrong_after, given)) from None
        self._inconclusive = {n: why for n, why in self._inconclusive.items() if n not in vouched}
        verification = self._finished(result)
        verification.note_movement(self._movement)
        return verification

    def _compare(
        self, after: Model, given: Picked, requantizes: bool
    ) -> tuple[Verification | str, Collection[int]]:
        """Return the verdict on the whole models, or why there is none, and the rewrites that it
        vouches for among those that could not be judged alone."""
        pair = Pair(*narrowed(self._before, after), self._child.runtime)
        requantizes = requantizes and bool(rounded_places(pair))
        if requantizes and all(map(is_detector, pair.models)):
            first, second = map(before_detection, pair.stored)
            pair = Pair(first, second, self._child.runtime)
            self._notes = [DETECTOR_NOTE]
        try:
            whole = WholeRun(self._child, pair, given)
        except RunFailure as failure:
            if requantizes and not self._lossy:
                with suppress(RunFailure):
                    return judge_by_reference(self._child, pair, given, None, self._findings), ()
            return f"The whole model does not run: {failure}", ()
        if whole.failure:
            raise MismatchError(whole.failure)
        self._movement = whole.movement
        if requantizes and not self._lossy:
            return self._compare_rounded(pair, whole), ()
        lossy = ", ".join(sorted({step.pass_name for step in self._lossy.values()}))
        if lossy and whole.apart:
            moved = f"With the lossy {lossy}, the outputs move by up to {whole.distance:.2g}."
            return f"{moved} Whether that is acceptable is not checked.", ()
        if not lossy and (whole.apart or self._inconclusive.keys() - self._model_passes.keys()):
            evidence = Differences(pair, whole, self._judge).explained()
            is_complete = not evidence.inconclusive and not evidence.warnings
            return whole.summary(evidence.findings), set(self._inconclusive) if is_complete else ()
        result = whole.summary(())
        if lossy:
            note = f"The lossy {lossy} kept the outputs on these inputs; on others it may not."
            result.notes.append(note)
        return result, {*self._lossy, *(self._model_passes if whole.shows_every_operator else ())}

    def _compare_rounded(self, pair: Pair, whole: WholeRun) -> Verification | str:
        whole.leave_out(rounded_places(pair))
        if far := whole.apart and past_magnified_rounding(whole.comparison, whole.apart):
            raise MismatchError(whole.describe(far[0]))
        try:
            result = whole.summary(self._findings)
            return judge_by_reference(self._child, pair, whole.given, result, self._findings)
        except RunFailure as failure:
            return f"The whole model cannot be judged: {failure}"

    def _is_wrong_after(self, given: Picked, step: RewriteRecord) -> bool:
        self._progress(f"Looking for the cause at rewrite {step.number:,}")
        try:
            requantizes = self._first_rounded is not None and self._first_rounded <= step.number
            self._compare(self._replay(step.number), given, requantizes)
        except MismatchError:
            return True
        return False

    def _check_model_pass(self, step: RewriteRecord) -> None:
        """Check a model pass by the regions in which it changed the graphs. Most leave none."""
        models = self._replay(step.number - 1), self._replay(step.number)
        try:
            pair = Pair(*models, self._child.runtime)
            inconclusive = Differences(pair, None, self._judge).explained().inconclusive
        except MismatchError as error:
            raise blame(step, f"{described(step)} is wrong: {error}") from None
        if inconclusive:
            self._inconclusive[step.number] = inconclusive[0]
        else:
            del self._inconclusive[step.number]

    def _finished(self, result: Verification | str) -> Verification:
        for number in sorted(self._model_passes.keys() & self._inconclusive.keys()):
            self._check_model_pass(self._model_passes[number])
        reasons = {self._steps[n - 1].pass_name: why for n, why in self._inconclusive.items()}
        gaps = [f"{name} is not verified: {why}" for name, why in reasons.items()]
        if isinstance(result, str):
            if not self._findings:
                return Verification("not_verified", notes=[result, *gaps])
            total, checked = len(self._steps), len(self._steps) - len(self._inconclusive)
            notes = [result, f"{checked} of {total} rewrites were checked alone."]
            result = Verification("verified", runtime=self._child.runtime, notes=notes)
            rest_on_regions(result, self._findings)
        count_regions(result, self._findings)
        result.notes += self._notes + gaps
        if gaps:
            result.status = "partly_verified"
        return result
