"""The oldest TensorFlow Lite that can run a model's builtin operators."""

from __future__ import annotations

from dataclasses import dataclass

from circlepass.graph import Model
from circlepass.graph.versions import oldest_runtime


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

    def is_newer_than(self, other: OldestRuntime | None) -> bool:
        ours, theirs = ([*map(int, each.version.split("."))] for each in (self, other or self))
        return other is None or ours > theirs

    def __str__(self) -> str:
        return f"TensorFlow Lite {self.version}, for {', '.join(self.operators)}"
