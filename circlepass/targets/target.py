"""The runtimes that a model can be meant for, and what each can run."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import cached_property

from circlepass.errors import UsageError
from circlepass.ir import CUSTOM
from circlepass.ir.dtypes import DType
from circlepass.ir.model import Format
from circlepass.ir.node import Node
from circlepass.ir.wiring import Wiring
from circlepass.ops import CIRCLE_ONLY, data, names, rows
from circlepass.targets import gpu, kernels, old_runtime
from circlepass.targets.faults import Faults

_AS_IT_IS = Wiring()


def _dtypes(text: str) -> frozenset[DType]:
    return frozenset(DType[name.upper()] for name in text.split())


@dataclass(frozen=True, repr=False, eq=False)
class Target:
    name: str
    types: str
    """A table, as in `kernels`."""
    limits: Faults
    missing: frozenset[str] | None = None
    """The builtins that it lacks. None where it has only those in `types`."""
    overwrites_read_outputs: bool = False
    """It reuses the memory of a graph output once the last operator has read it."""
    hazards: Faults = field(default_factory=Faults)
    """What it accepts, and then computes wrongly or crashes on."""
    takes_one_partition: bool = False
    """It runs only the largest stretch of operators that it accepts, and leaves the rest."""
    bystanders: tuple[Target, ...] = ()
    """Other runtimes that the file may meet, and in which it must not get worse."""

    def __repr__(self) -> str:
        return f"<target {self.name}>"

    @cached_property
    def _refused_types(self) -> dict[str, frozenset[DType]]:
        tabled = _dtypes(kernels.TABLED_TYPES)
        return {
            op: frozenset() if taken == "*" else tabled - _dtypes(taken)
            for ops, taken in rows(self.types)
            for op in ops
        }

    def has(self, op: str) -> bool:
        """Whether it has a kernel for `op` at all."""
        if self.missing is None or op.startswith(CUSTOM):
            return op in self._refused_types
        return op not in self.missing

    def refusal(self, node: Node) -> str | None:
        """Why it cannot run `node`, if it cannot. Nodes with one fault draw the same words."""
        if not self.has(node.op):
            return f"{self.name} has no {node.kind}"
        dtype = data(node).dtype
        if dtype in self._refused_types.get(node.op, ()):
            return f"{self.name} cannot run {node.kind} on {dtype.name.lower()}"
        for what in self.limits.of(node, _AS_IT_IS):
            return f"{self.name} cannot run {node.kind} {what}"
        return None


class _AnyTarget(Target):
    """Holds to LiteRT's limits only where no accelerator is likely to know better."""

    def has(self, op: str) -> bool:
        return True

    def refusal(self, node: Node) -> str | None:
        refusal = None if data(node).quantization else super().refusal(node)
        return refusal and refusal.replace("any cannot", "no kernel can", 1)


TARGETS = {
    "litert": Target(
        "litert",
        kernels.LITERT_TYPES,
        Faults(kernels.LITERT_LIMITS),
        CIRCLE_ONLY | names(kernels.LITERT_MISSING),
    ),
    "onert": Target(
        "onert", kernels.ONERT_TYPES, Faults(kernels.ONERT_LIMITS), overwrites_read_outputs=True
    ),
    "micro": Target("micro", kernels.MICRO_TYPES, Faults(kernels.MICRO_LIMITS)),
}

ANY_TARGET: Target = _AnyTarget("any", kernels.LITERT_TYPES, Faults(kernels.LITERT_LIMITS))
"""Every operator that the file format can hold, as luci assumes."""

GPU = Target(
    "LiteRT's GPU accelerator",
    gpu.TYPES,
    gpu.LIMITS,
    hazards=gpu.HAZARDS,
    takes_one_partition=True,
)
GPU_FLOAT16 = Target("a GPU in float16", "", Faults(), frozenset(), hazards=gpu.FLOAT16_HAZARDS)
OLD_RUNTIME = Target(
    "tflite-runtime 2.14",
    old_runtime.TYPES,
    old_runtime.LIMITS,
    TARGETS["litert"].missing,
    hazards=old_runtime.HAZARDS,
)
_ANY_LITERT = replace(TARGETS["litert"], bystanders=(GPU, GPU_FLOAT16, OLD_RUNTIME))


def find_target(name: str | None, format: Format) -> Target:
    if name is None:
        return TARGETS["onert"] if format == "circle" else _ANY_LITERT
    if name not in TARGETS:
        raise UsageError(f"unknown target {name!r}: choose from {', '.join(TARGETS)}")
    return TARGETS[name]
