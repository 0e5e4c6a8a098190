"""Counts the operators that LiteRT's GPU accelerator leaves to the CPU, before and after
`--target gpu`, and holds the outputs against those of the original on the CPU.

`source .ci/runtimes` sets up the accelerator.
"""

import re
import sys
from collections import Counter
from pathlib import Path

import click

sys.path.insert(0, str(Path(__file__).parents[1]))

import circlepass
from circlepass.formats import load, pack
from circlepass.ir import DYNAMIC
from circlepass.runtime.reference import runnable
from tests.support.elsewhere import standing
from tests.support.parity import random_inputs
from tests.support.runtimes import Refused, run_all

_FILES_AT_ONCE = 6
_TOLERANCE = {"gpu": 1e-3, "gpu float16": 0.03}


def is_float_and_static(model):
    is_quantized = any(v.quantization and not v.dtype.is_float for v in model.main.values)
    return not is_quantized and all(DYNAMIC not in value.shape for value in model.main.inputs)


def left_to_cpu(data, found):
    """None if it does not run."""
    if isinstance(found, Refused):
        return None
    if "No operations will run on the GPU" in found.log:
        return len(load(data).main)
    counted = re.search(r"the remaining (\d+) operations will run on the CPU", found.log)
    return int(counted[1]) if counted else 0


def measure(files, runtime):
    """For each file and for before and after: the number left to the CPU, and the Standing."""
    references, jobs = [], []
    for file in files:
        data = file.read_bytes()
        inputs = random_inputs(data)
        after = circlepass.optimize(data, target="gpu", verify=False).data
        references.append((pack(runnable(load(data))).to_bytes(), inputs))
        jobs += [(data, inputs), (after, inputs)]
    runs = iter(zip(jobs, run_all(runtime, jobs), strict=True))
    for file, expected in zip(files, run_all("litert", references), strict=True):
        pair = next(runs), next(runs)
        yield file, [(left_to_cpu(job[0], run), standing(expected, run)) for job, run in pair]


@click.command(help=__doc__)
@click.argument("paths", nargs=-1, type=click.Path(exists=True, path_type=Path))
@click.option("--float16", is_flag=True, help="Compute as phones do.")
def main(paths, float16):
    runtime, totals = "gpu float16" if float16 else "gpu", Counter()
    files = [file for path in paths for file in sorted(path.rglob("*.tflite")) or [path]]
    files = [file for file in files if is_float_and_static(load(file))]
    for start in range(0, len(files), _FILES_AT_ONCE):
        for file, results in measure(files[start : start + _FILES_AT_ONCE], runtime):
            cells = []
            for when, (left, found) in zip(("before", "after"), results, strict=True):
                is_right = found.error <= _TOLERANCE[runtime]
                only_casts = all(re.match("CAST: .*INT64", each) for each in found.refusals)
                totals[f"do not run {when}"] += left is None
                totals[f"operators on the CPU {when}"] += left or 0
                totals[f"right, and whole but for 64-bit CASTs, {when}"] += is_right and only_casts
                cells.append("fails" if left is None else f"{left}{'' if is_right else ' (wrong)'}")
            causes = sorted({each.partition(":")[0] for each in results[1][1].refusals})
            print(f"{file.name:48} {cells[0]:>12} -> {cells[1]:12}", *causes, flush=True)
    print(f"{len(files)} models", *(f"{n:,} {what}" for what, n in totals.items()), sep="\n")


if __name__ == "__main__":
    main()
