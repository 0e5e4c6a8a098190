"""The report on one run. Its JSON form is described by schema/report.schema.json."""

from __future__ import annotations

import json
import math
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from circlepass import __version__
from circlepass.formats import dropped_metadata, write_file
from circlepass.ir import Graph, Model
from circlepass.report.comparison import Comparison
from circlepass.report.interface import Port
from circlepass.report.oldest_runtime import OldestRuntime, RuntimeChange
from circlepass.report.placement import Fault, Placement, Stretch
from circlepass.report.quantization import Quantized
from circlepass.report.quantizing import advice
from circlepass.report.suggestion import Suggestion
from circlepass.rewrite import Pass
from circlepass.rewrite.engine import Settings
from circlepass.rewrite.outcome import Outcome, Rewrite, Site
from circlepass.runtime.footprint import Footprint
from circlepass.verify.verdict import Verification

FORMAT_VERSION = 1
NOTICEABLE_GROWTH = 1.05


@dataclass(frozen=True)
class Summary:
    bytes: int
    operators: dict[str, int]
    oldest_runtime: OldestRuntime | None
    runs: str
    """How well the target runs the model, as a key of `RUNS`."""
    faults: list[Fault]

    @staticmethod
    def of(model: Model, size: int, placement: Placement) -> Summary:
        counts = dict(sorted(Counter(node.kind for node in model.nodes()).items()))
        return Summary(size, counts, OldestRuntime.of(model), placement.runs, placement.faults)


@dataclass(frozen=True)
class Place:
    number: int
    subgraph: int
    tensor: str | None


@dataclass
class Rewrites:
    """All that one rule of one pass did."""

    pass_name: str
    rule: str
    lossy: str | None
    places: list[Place] = field(default_factory=list)


@dataclass(frozen=True)
class Explanation:
    pass_name: str
    subgraph: int
    tensor: str | None
    reason: str


@dataclass(repr=False)
class Report:
    """The attributes are the fields of the JSON report."""

    format: str
    target: str
    passes: list[str]
    before: Summary
    after: Summary
    rewrites: list[Rewrites]
    sites: list[Site]
    near_misses: list[Explanation]
    notes: list[str]
    verification: Verification
    input_shapes: dict[str, list[int]]
    _examples: list[tuple[Graph, Graph] | None] = field(default_factory=list, compare=False)
    models: list[tuple[str, Report]] = field(default_factory=list)
    """Of a bundle, whose other fields sum these up."""
    obstacles: list[str] = field(default_factory=list)
    """Those of the notes that say what keeps the result from its target."""
    _stretches: list[Stretch] = field(default_factory=list, compare=False)
    footprint: Footprint | None = None
    """What the target's own tool says of the model, before and after."""
    advice: list[str] = field(default_factory=list)
    estimated_speedups: list[float] = field(default_factory=list)
    """One for each signature. Empty where the time before or after is unknown."""
    interface: list[Port] = field(default_factory=list)
    """The result's inputs and outputs, if a type was requested for them."""
    _runtime: str | None = None
    """Where the user said that the result must run."""
    quantization: Quantized | None = None
    comparison: Comparison | None = None
    stripped: dict[str, int] = field(default_factory=dict)
    """What a limit on the size took out of the file, and the bytes of each part."""
    suggestions: list[Suggestion] = field(default_factory=list)

    @property
    def changed(self) -> bool:
        return bool(self.rewrites or self.input_shapes or self.quantization or self.stripped)

    @property
    def rewrites_by_pass(self) -> dict[str, int]:
        counts: Counter[str] = Counter()
        for each in self.rewrites:
            counts[each.pass_name] += len(each.places)
        return dict(counts)

    @property
    def new_operators(self) -> list[str]:
        """The kinds of operator that the result has, and the input had not."""
        if self.models:
            return sorted({kind for _, each in self.models for kind in each.new_operators})
        return sorted(self.after.operators.keys() - self.before.operators.keys())

    @property
    def placement(self) -> dict[str, Any]:
        sides = {"before": self.before, "after": self.after}.items()
        return {k: {"runs": v.runs, "faults": [*map(asdict, v.faults)]} for k, v in sides}

    @property
    def oldest_runtime(self) -> RuntimeChange:
        return RuntimeChange.of(self.before.oldest_runtime, self.after.oldest_runtime)

    def to_dict(self) -> dict[str, Any]:
        checks = asdict(self.verification).items()
        return {
            "format_version": FORMAT_VERSION,
            "circlepass": __version__,
            "format": self.format,
            "target": self.target,
            "passes": list(self.passes),
            "before": {"bytes": self.before.bytes, "operators": dict(self.before.operators)},
            "after": {"bytes": self.after.bytes, "operators": dict(self.after.operators)},
            "placement": self.placement,
            "estimated_speedups": list(self.estimated_speedups),
            "new_operators": self.new_operators,
            "oldest_runtime": asdict(self.oldest_runtime),
            "input_shapes": dict(self.input_shapes),
            "interface": [asdict(each) for each in self.interface],
            "rewrites_by_pass": self.rewrites_by_pass,
            "rewrites": [asdict(each) for each in self.rewrites],
            "sites": [asdict(each) for each in self.sites],
            "near_misses": [asdict(each) for each in self.near_misses],
            "stripped": dict(self.stripped),
            "notes": list(self.notes),
            "obstacles": list(self.obstacles),
            "suggestions": [asdict(each) for each in self.suggestions],
            "advice": list(self.advice),
            "footprint": self.footprint and asdict(self.footprint),
            "quantization": self.quantization and asdict(self.quantization),
            "comparison": self.comparison and self.comparison.to_dict(),
            "verification": {key: None if item == math.inf else item for key, item in checks},
            "models": [{"name": name} | each.to_dict() for name, each in self.models],
        }

    def save(self, path: str | os.PathLike[str]) -> None:
        """As a page if `path` ends in .html, and else as JSON."""
        if Path(path).suffix.lower() in (".html", ".htm"):
            from circlepass.report.html import page  # Jinja is slow to import.

            text = page(self, self._examples, self._stretches)
        else:
            text = json.dumps(self.to_dict(), indent=2) + "\n"
        write_file(Path(path), [text.encode()])

    def __repr__(self) -> str:
        from circlepass.report.text import plain, report_text  # So is Rich.

        return plain(report_text(self))


def _growth(rewrites: Sequence[Rewrite], before: Summary, after: Summary) -> list[str]:
    """What it cost to store weights in a way that the target takes."""
    causes = dict.fromkeys(each.pass_name for each in rewrites if each.widens_weights)
    growth, factor = after.bytes - before.bytes, after.bytes / before.bytes
    if not causes or factor < NOTICEABLE_GROWTH:
        return []
    amount = f"by {growth:,} bytes, to {factor:.1f} times its size"
    return [f"With {' and '.join(causes)}, the file grew {amount}."]


def make_report(
    model: Model,
    placement: Placement,
    settings: Settings,
    passes: Sequence[Pass],
    summaries: tuple[Summary, Summary],
    outcome: Outcome,
    verification: Verification,
    input_shapes: dict[str, list[int]],
) -> Report:
    kinds: dict[tuple[str, str], Rewrites] = {}
    target, examples = settings.target, []
    for step in outcome.rewrites:
        for place, key in enumerate([(step.pass_name, step.rule), *step.later_steps]):
            if key not in kinds:
                kinds[key] = Rewrites(*key, None if place else step.lossy)
                examples.append(step.graphs)
            kinds[key].places.append(Place(step.number, step.subgraph, step.tensor))
    misses = [Explanation(m.pass_name, m.subgraph, m.tensor, m.reason) for m in outcome.misses]
    named = {each.name for each in passes if each.is_requested}
    notes = outcome.notes + [
        f"{each.pass_name} did not apply: {each.miss.reason}."
        for each in outcome.misses
        if each.pass_name in named and each.miss.is_unsupported
    ]
    shown = [m for m in outcome.misses if settings.explain or m.pass_name in named]
    if any(each.miss.by_secondary for each in shown) and target.default_for:
        notes.append(f"--target {target.name} allows what only other runtimes rule out.")
    notes += [f"{each.pass_name} is lossy: {each.lossy}." for each in kinds.values() if each.lossy]
    notes += [
        f"Metadata {name} no longer fits, and was dropped." for name in dropped_metadata(model)
    ]
    notes += _growth(outcome.rewrites, *summaries)
    notes += advice(model, target)
    left = placement.obstacles(outcome.misses) if passes else []
    oldest = "".join(f" back to {each.name}" for each in (target.older or ())[:1])
    return Report(
        model.format,
        target.name,
        [each.name for each in passes],
        *summaries,
        list(kinds.values()),
        outcome.sites,
        misses if settings.explain else [],
        list(dict.fromkeys(notes + left)),
        verification,
        input_shapes,
        examples,
        obstacles=left,
        _stretches=placement.stretches(),
        advice=[*placement.advice(passes, outcome.misses, settings.explain)] if passes else [],
        _runtime=None if target.default_for else target.name + oldest,
    )
