"""The oldest TensorFlow Lite that can run a model's builtin operators."""

from __future__ import annotations

from dataclasses import dataclass

from circlepass.ir import Model
from circlepass.ops import oldest_runtime


@dataclass(frozen=True)
class OldestRuntime:
    version: str
    operators: list[str]
    """Those that need it."""

    @staticmethod
    def of(model: Model) -> OldestRuntime | None:
        if model.format != "tflite":
            return None
        needs = {(oldest_runtime(node), node.kind) for node in model.nodes()}
        release = max((each for each, _ in needs), default=())
        operators = sorted(kind for each, kind in needs if each == release)
        return OldestRuntime(".".join(map(str, release)), operators) if release else None

    @property
    def release(self) -> list[int]:
        return [*map(int, self.version.split("."))]

    def __str__(self) -> str:
        return f"TensorFlow Lite {self.version}, for {', '.join(self.operators)}"


@dataclass(frozen=True)
class RuntimeChange:
    before: OldestRuntime | None
    after: OldestRuntime | None
    rose: bool

    @staticmethod
    def of(before: OldestRuntime | None, after: OldestRuntime | None) -> RuntimeChange:
        old, new = (each.release if each else [] for each in (before, after))
        return RuntimeChange(before, after, new > old)
