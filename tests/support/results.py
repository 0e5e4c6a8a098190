"""The operators that the default pipeline leaves in each sample model, for each target."""

from collections import Counter
from functools import cache
from pathlib import Path
from typing import NamedTuple

import circlepass
from tests.support.models import SHARED

RECORD = Path(__file__).parents[1] / "passes/results.txt"
_TARGETS = {
    "exporters": ("default", "micro", "onert"),
    "phone": ("default", "litert", "micro"),
    "pitfalls": ("default", "litert"),
    "public": ("default",),
    "quantized": ("default", "micro"),
    "reports": ("default", "micro"),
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


def result_of(case):
    target = None if case.target == "default" else case.target
    report = circlepass.optimize(SHARED / "models" / case.path, target=target, verify=False).report
    return Counter(report.after.operators)


@cache
def recorded():
    rows = (line.split("\t") for line in RECORD.read_text().splitlines())
    return {
        Case(path, target): Counter(
            {c.rpartition(":")[0]: int(c.rpartition(":")[2]) for c in counts}
        )
        for path, target, *counts in rows
    }


def record(results):
    rows = (
        [*case, *(f"{op}:{n}" for op, n in sorted(ops.items()))] for case, ops in results.items()
    )
    RECORD.write_text("".join("\t".join(row) + "\n" for row in rows))
