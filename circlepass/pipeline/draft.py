"""The result on its way through the steps of a job. Each step checks what it has changed."""

from __future__ import annotations

from circlepass.formats import pack, pack_untouched
from circlepass.ir import Model
from circlepass.ir.copying import copy_model
from circlepass.passes.convert.interface.types import ConvertInterface
from circlepass.pipeline.arena_limit import within_arena
from circlepass.pipeline.history import History
from circlepass.pipeline.limits import Limit
from circlepass.pipeline.size_limit import within_size
from circlepass.report.placement import fallback_runtime
from circlepass.rewrite.outcome import Rewrite
from circlepass.runtime.child import DESTINATIONS, Child, reference_runtime
from circlepass.runtime.samples import Picked
from circlepass.verify.device.fitting import check_fit
from circlepass.verify.device.shipping import Origin, check_shipped
from circlepass.verify.model.conversion import check_conversion, converted_samples
from circlepass.verify.models import verify_models
from circlepass.verify.regions.judge import Judge
from circlepass.verify.rewrites import Verifier
from circlepass.verify.verdict import Verification


class Draft:
    """It starts by rewriting `model` in place. The other steps follow in their order here."""

    def __init__(
        self, history: History, model: Model, given: Picked, child: Child, judge: Judge
    ) -> None:
        self._history, self._job, self._given, self._child = history, history.job, given, child
        job = history.job
        self._verifier = Verifier(child, judge, history.original, history.model_after, job.progress)
        self.model, self.stripped = model, dict[str, int]()
        self.outcome = history.play(model, self._verifier if job.verify else None)
        job.progress("Laying out the file")
        self._is_changed = bool(self.outcome.rewrites or history.resized)
        self.packed = pack(model) if self._is_changed else pack_untouched(model)
        self.verification = Verification("skipped" if self._is_changed else "unchanged")

    def verify_rewrites(self) -> None:
        if self._job.verify and self._is_changed:
            self._child.remember(self.model, self.packed)
            may_narrow = bool(self._history.resized)
            self.verification = self._verifier.conclude(self.model, self._given, may_narrow)
        if self._job.verify:
            self._check_shipped(Origin(self.outcome.rewrites, self._history.model_after))

    def convert_interface(self, conversion: ConvertInterface) -> None:
        """That comes late, so that the checks before it need no conversion."""
        before, model, result = self.model, copy_model(self.model), self.verification
        is_changed = conversion.apply(model)
        self.outcome.notes += conversion.notes
        if not is_changed:
            return
        self._record("convert_interface", conversion.title, lossy=conversion.lossy)
        self._given = converted_samples(self._given, before, model)
        if not self._take(model):
            return
        self._job.progress("Checking the new interface")
        self._child.remember(model, self.packed)
        check_conversion(result, self._child, before, model, self._given, bool(conversion.lossy))
        if runtime := self._destination():
            result.notes = [each for each in result.notes if not each.startswith(f"In {runtime}")]
            self._check_shipped()
            result.notes, result.warnings = map(_distinct, (result.notes, result.warnings))

    def fit_arena(self, most: int | None) -> None:
        """`most` is the input's arena, where the result has to stay within it."""
        change = within_arena(self._history, self.model, most)
        if change is None:
            return
        for name, rule, tensor in change.steps:
            self._record(name, rule, tensor)
        self.outcome.notes += change.notes
        if self._take(change.model):
            self._job.progress("Checking the memory plan")
            check_fit(self.verification, self._child, change.compared, change.joined, self._given)

    def fit_size(self, limit: Limit) -> None:
        """That comes last, since the checks before it go by the tensors' names."""
        before, job = self.model, self._job
        self.model, self.packed, self.stripped = within_size(before, self.packed, limit)
        is_first_change = self.verification.status == "unchanged"
        if self.stripped and job.verify:
            runtime = (is_first_change and self._destination()) or reference_runtime(job.runtime)
            check = verify_models(before, self.model, runtime, progress=job.progress)
            self.verification = check if is_first_change else self.verification
        elif self.stripped:
            self.verification.status = "skipped"

    def _record(
        self, name: str, rule: str, tensor: str | None = None, lossy: str | None = None
    ) -> None:
        number = len(self.outcome.rewrites) + 1
        self.outcome.rewrites.append(Rewrite(number, name, rule, tensor=tensor, lossy=lossy))

    def _take(self, model: Model) -> bool:
        """Go on with `model`. Tell whether it is to be checked."""
        self.model, self.packed = model, pack(model)
        if not self._job.verify:
            self.verification.status = "skipped"
        return self._job.verify

    def _check_shipped(self, origin: Origin | None = None) -> None:
        if runtime := self._destination():
            job, subject = self._job, (self._child, self.model, runtime, self._given)
            is_asked_for = job.runtime is not None
            check_shipped(self.verification, *subject, job.progress, is_asked_for, origin)

    def _destination(self) -> str | None:
        job, target = self._job, self._history.settings.target
        if job.runtime is not None:
            return job.runtime if job.runtime in DESTINATIONS else None
        if job.target is None:
            return None
        return target.backend.runtime or fallback_runtime(self.model, target)


def _distinct(sentences: list[str]) -> list[str]:
    return list(dict.fromkeys(sentences))
