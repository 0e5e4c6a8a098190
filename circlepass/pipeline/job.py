"""What the user asks of one run."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from circlepass.errors import UsageError
from circlepass.ir import Model
from circlepass.passes.convert.interface.types import ConvertInterface, Ranges
from circlepass.pipeline.limits import Limit
from circlepass.rewrite import Pass
from circlepass.rewrite.registry import PassLike
from circlepass.runtime.samples import InputSource
from circlepass.targets import find_target
from circlepass.targets.litert.releases import back_to
from circlepass.targets.own import avoided_operators
from circlepass.targets.target import Target


@dataclass(frozen=True)
class Job:
    passes: Sequence[PassLike] | None = None
    also: Sequence[PassLike] = ()
    skip: Sequence[PassLike] = ()
    plugins: Sequence[Pass] = ()
    target: str | Target | None = None
    oldest_runtime: str | None = None
    avoid: Sequence[str] = ()
    max_arena: Limit | None = None
    max_size: Limit | None = None
    verify: bool = True
    strict: bool = False
    inputs: InputSource | None = None
    input_shapes: Mapping[str, Sequence[int]] = field(default_factory=dict)
    declares_shapes: bool = False
    """Write the inferred shapes over those that the file declares."""
    input_type: str | None = None
    output_type: str | None = None
    float_ranges: Ranges | None = None
    """With these, the two types also apply to floats that the model does not quantize."""
    runtime: str | None = None
    explain: bool = False
    suggests: bool = False
    """Try further options on what the target still does not support, for the report."""
    stop_after: int | None = None
    progress: Callable[[str], None] = field(default=lambda _: None)

    def __post_init__(self) -> None:
        if self.max_arena is not None and self.target is None:
            object.__setattr__(self, "target", "micro")

    def conversion(self) -> ConvertInterface | None:
        if self.input_type is None and self.output_type is None:
            return None
        return ConvertInterface(self.input_type, self.output_type, self.float_ranges)


def target_of(job: Job, original: Model) -> Target:
    """The target, narrowed by all that the job asks for."""
    target = job.target
    if not isinstance(target, Target):
        target = find_target(target, original.format)
    has_arena = target.backend.runtime == "micro" or target.backend.accelerator
    if job.max_arena is not None and not has_arena:
        raise UsageError(f"a limit on the arena is for micro or an Ethos-U, not for {target.name}")
    if job.oldest_runtime is not None:
        target = back_to(job.oldest_runtime, target, original.format)
    if job.avoid:
        present = {node.op for node in original.nodes()}
        target = target.avoiding(avoided_operators(job.avoid, present))
    return target.adapted(original)
