"""What a model takes on a small device, by that device's own tool. No rewrite depends on it."""

from __future__ import annotations

import importlib.util
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from circlepass.formats import load
from circlepass.ir import Model, Node
from circlepass.runtime.child import Child, Program, RunFailure
from circlepass.targets.target import Target

_LABELS = {
    "cpu_operators": "operators on the CPU (Vela)",
    "cycles": "NPU cycles (Vela)",
    "arena_bytes": "arena in bytes (tflite-micro)",
}


@dataclass(frozen=True)
class Figures:
    cpu_operators: int | None = None
    cycles: int | None = None
    arena_bytes: int | None = None
    error: str | None = None
    """Why the tool gave none."""


@dataclass(frozen=True)
class Footprint:
    tool: str
    configuration: str | None
    before: Figures
    after: Figures

    def rows(self) -> Iterator[tuple[str, int | None, int | None]]:
        for key, label in _LABELS.items():
            old, new = getattr(self.before, key), getattr(self.after, key)
            if (old, new) != (None, None):
                yield label, old, new

    def remarks(self) -> Iterator[str]:
        old, new = self.before, self.after
        errors = {old.error: "the original", new.error: "the result"}
        for error, which in errors.items():
            if error:
                subject = which if len(errors) > 1 else "the original and the result"
                yield f"{self.tool} fails on {subject}: {error.rstrip('.')}."
        was_slower = (old.cpu_operators or 0) > (new.cpu_operators or 0)
        if was_slower and (new.cycles or 0) > (old.cycles or 0):
            yield "Vela counts no cycles for the CPU, so work that moves to the NPU adds to them."


def measure(
    versions: Sequence[Model], target: Target, progress: Callable[[str], None]
) -> Footprint | None:
    """Of the first and the last of `versions`. None unless the target's tool is installed."""
    configuration = target.for_model(versions[0]).backend.accelerator
    if configuration and importlib.util.find_spec("ethosu"):
        tool, runtime = "Vela", "vela"
    elif target.backend.runtime == "micro" and importlib.util.find_spec("tflite_micro"):
        tool, runtime = "tflite-micro", "micro"
    else:
        return None
    progress(f"Asking {tool}")
    with Child(runtime) as child:
        found = [figures(child, each, configuration) for each in versions]
    return Footprint(tool, configuration, found[0], found[-1])


def figures(child: Child, model: Model, configuration: str | None) -> Figures:
    """Vela's for that accelerator, or without one tflite-micro's."""
    try:
        if configuration is None:
            return Figures(arena_bytes=child.request("arena", [_program(child, model)]))
        left, cycles = compiled(child, model, configuration)
    except RunFailure as failure:
        return Figures(error=str(failure))
    return Figures(len(left), cycles)


def compiled(child: Child, model: Model, configuration: str) -> tuple[list[Node], int]:
    """The operators that Vela leaves to the CPU, and the cycles. Raises RunFailure."""
    with tempfile.TemporaryDirectory(prefix="circlepass-") as folder:  # It outlives a crash.
        data, cycles = child.request(
            "compile", [_program(child, model)], configuration=configuration, folder=Path(folder)
        )
    return [node for node in load(data).nodes() if node.op != "CUSTOM:ethos-u"], cycles


def _program(child: Child, model: Model) -> Program:
    if model.format == "circle":
        model = replace(model, format="tflite", spare=[], metadata=[])
    return child.program(model)
