"""What a model takes on a small device, as Vela reports it or as tflite-micro would allocate it."""

from __future__ import annotations

import importlib.util
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from circlepass.formats import load
from circlepass.ir import Model, Node
from circlepass.ir.copying import as_tflite
from circlepass.runtime.child import Child, RunFailure
from circlepass.targets.micro.arena import arena_of
from circlepass.targets.target import Target

_LABELS = {
    "cpu_operators": "operators on the CPU (Vela)",
    "cycles": "NPU cycles (Vela)",
    "sram_bytes": "SRAM in bytes (Vela)",
    "arena_bytes": "arena in bytes (tflite-micro)",
}
_NOTABLE_SRAM = 16 << 10
"""Below this, a second compilation for the least SRAM is not worth its time."""


@dataclass(frozen=True)
class Live:
    operator: str
    bytes: int


@dataclass(frozen=True)
class Figures:
    cpu_operators: int | None = None
    cycles: int | None = None
    arena_bytes: int | None = None
    error: str | None = None
    """Why the tool gave none."""
    live: list[Live] = field(default_factory=list)
    """The tensors and scratch buffers in the arena, at each operator of the main graph."""
    sram_bytes: int | None = None


@dataclass(frozen=True)
class Footprint:
    tool: str
    configuration: str | None
    before: Figures
    after: Figures
    for_size: Figures | None = None
    """Those of the result with Vela's `--optimise Size`."""

    def rows(self) -> Iterator[tuple[str, int | None, int | None]]:
        for key, label in _LABELS.items():
            old, new = getattr(self.before, key), getattr(self.after, key)
            if (old, new) != (None, None):
                yield label, old, new

    def remarks(self) -> Iterator[str]:
        old, new = self.before, self.after
        if self.configuration is None:
            yield from [f"The arena is not known: {new.error}."] if new.error else []
            return
        errors = {old.error: "the original", new.error: "the result"}
        for error, which in errors.items():
            if error:
                subject = which if len(errors) > 1 else "the original and the result"
                yield f"{self.tool} fails on {subject}: {error.rstrip('.')}."
        was_slower = (old.cpu_operators or 0) > (new.cpu_operators or 0)
        if was_slower and (new.cycles or 0) > (old.cycles or 0):
            yield "Vela counts no cycles for the CPU, so work that moves to the NPU adds to them."
        small = self.for_size
        if small and small.sram_bytes and new.sram_bytes and small.sram_bytes < new.sram_bytes:
            more = (small.cycles or 0) / max(new.cycles or 0, 1) - 1
            yield (
                f"With `--optimise Size`, Vela takes {small.sram_bytes:,} bytes of SRAM, which "
                f"saves {new.sram_bytes - small.sram_bytes:,}. Its cycles change by {more:+.1%}."
            )


def measure(
    versions: Sequence[Model],
    target: Target,
    progress: Callable[[str], None],
    may_compile: bool = True,
) -> Footprint | None:
    """Of the first and the last of `versions`. For an NPU it is None without Vela."""
    configuration = target.for_model(versions[0]).backend.accelerator
    if configuration and may_compile and importlib.util.find_spec("ethosu"):
        progress("Asking Vela")
        with Child("vela") as child:
            found = [_by_vela(child, each, configuration) for each in versions]
            is_large = (found[-1].sram_bytes or 0) >= _NOTABLE_SRAM
            small = _by_vela(child, versions[-1], configuration, "Size") if is_large else None
        return Footprint("Vela", configuration, found[0], found[-1], small)
    if target.backend.runtime != "micro":
        return None
    found = [*map(_in_micro, versions)]
    return Footprint("tflite-micro", None, found[0], found[-1])


def _in_micro(model: Model) -> Figures:
    arena = arena_of(model)
    if arena.unknown:
        kinds = ", ".join(arena.unknown)
        return Figures(error=f"it takes {arena.enough:,} bytes, plus what is needed for {kinds}")
    live = [Live(node.kind, size) for node, size in zip(arena.spans, arena.live, strict=True)]
    return Figures(arena_bytes=arena.enough, live=live)


def _by_vela(
    child: Child, model: Model, configuration: str, optimise: str = "Performance"
) -> Figures:
    try:
        left, cycles, sram = compiled(child, model, configuration, optimise)
    except RunFailure as failure:
        return Figures(error=str(failure))
    return Figures(len(left), cycles, sram_bytes=sram)


def compiled(
    child: Child, model: Model, configuration: str, optimise: str = "Performance"
) -> tuple[list[Node], int, int]:
    """The operators that Vela leaves to the CPU, the cycles and the SRAM. Raises RunFailure."""
    with tempfile.TemporaryDirectory(prefix="circlepass-") as folder:  # It outlives a crash.
        data, cycles, sram = child.request(
            "compile",
            [child.program(as_tflite(model))],
            configuration=configuration,
            optimise=optimise,
            folder=Path(folder),
        )
    return [node for node in load(data).nodes() if node.op != "CUSTOM:ethos-u"], cycles, sram
