"""The default pipeline's result for each sample model and target: its operators and its time."""

from collections import Counter
from functools import cache
from pathlib import Path
from typing import NamedTuple

import circlepass
from circlepass.formats import load
from circlepass.targets import find_target
from tests.support.models import SHARED

RECORD = Path(__file__).parents[1] / "passes/results.txt"
_TARGETS = {
    "exporters": ("default", "gpu", "micro", "onert"),
    "phone": ("default", "gpu", "litert", "micro"),
    "pitfalls": ("default", "litert"),
    "public": ("default",),
    "quantized": ("default", "ethos-u55", "micro"),
    "reports": ("default", "gpu", "micro"),
    "waste": ("default",),
}


class Case(NamedTuple):
    path: str
    target: str


def cases():
    models = SHARED / "models"
    for folder, targets in _TARGETS.items():
        for path in sorted((models / folder).rglob("*")):
            if path.suffix in (".tflite", ".circle"):
                yield from (Case(path.relative_to(models).as_posix(), each) for each in targets)


class Result(NamedTuple):
    operators: Counter
    time: float
    """The target's estimate, in its own unit."""


def optimized(case):
    target = None if case.target == "default" else case.target
    return circlepass.optimize(SHARED / "models" / case.path, target=target, verify=False)


def result_of(case, outcome=None):
    outcome = outcome or optimized(case)
    model = load(outcome.data)
    target = find_target(None if case.target == "default" else case.target, model.format)
    time = target.for_model(model).cost.total(model.nodes())
    return Result(Counter(outcome.report.after.operators), float(f"{time:.4g}"))


@cache
def recorded():
    rows = (line.split("\t") for line in RECORD.read_text().splitlines())
    return {
        Case(path, target): Result(
            Counter({c.rpartition(":")[0]: int(c.rpartition(":")[2]) for c in counts}), float(time)
        )
        for path, target, time, *counts in rows
    }


def record(results):
    rows = (
        [*case, f"{time:.4g}", *(f"{op}:{n}" for op, n in sorted(operators.items()))]
        for case, (operators, time) in sorted(results.items())
    )
    RECORD.write_text("".join("\t".join(row) + "\n" for row in rows))
