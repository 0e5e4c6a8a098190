"""The least arena and the least file for tflite-micro, measured in its wheel. It needs [micro].

    python -m tools.benchmark_memory FILE_OR_FOLDER...

Models that are not integer, or that the wheel does not run, are passed over. It exits with 1 if a
result gives other integers than the original. Where tflite-micro miscomputes the original, the
default result stands in for it.
"""

import argparse
import re
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

import circlepass
from circlepass.formats import load
from circlepass.memory.costs import multiply_adds
from circlepass.runtime.child import Child, RunFailure
from circlepass.runtime.destination import deploy
from circlepass.runtime.inputs import entries
from circlepass.verify.device.shipping import shipped_trials
from tools.benchmark_npu import integer_models

PRINT_ARENA = """
import sys
from tflite_micro.python.tflite_micro.runtime import Interpreter
Interpreter.from_bytes(sys.stdin.buffer.read(), arena_size=1 << 28).print_allocations()
"""


def arena_in_wheel(data):
    run = subprocess.run([sys.executable, "-c", PRINT_ARENA], input=data, capture_output=True)
    return int(re.findall(rb"Arena allocation total (\d+) bytes", run.stdout + run.stderr)[0])


def products(data):
    return sum(map(multiply_adds, load(data).nodes()))


def optimized(path, **limits):
    return circlepass.optimize(path, target="micro", verify=False, **limits)


def row(micro, path):
    """Whether the integers are the same, and the cells. Raises RunFailure."""
    original, model = path.read_bytes(), load(path)
    trials = shipped_trials(entries(model)[0], {})
    wanted, default = deploy(micro, model, trials).results, optimized(path)
    plain, start = default.data, time.process_time()
    fitted = optimized(path, max_arena="least").data
    seconds, small = time.process_time() - start, optimized(path, max_size="least").data
    if default.report.before.runs == "wrongly":
        wanted = deploy(micro, load(plain), trials).results
    found = (deploy(micro, load(each), trials).results for each in (plain, fitted, small))
    is_same = all(
        np.array_equal(old, new)
        for results in found
        for olds, news in zip(wanted, results, strict=True)
        for old, new in zip(olds, news, strict=True)
    )
    sizes = [*map(arena_in_wheel, (original, plain, fitted)), len(original), len(small)]
    more = (products(fitted) - products(plain)) / max(products(plain), 1)
    return is_same, [*(f"{size:,}" for size in sizes), f"{more:.1%}", f"{seconds:.1f}"]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("paths", nargs="+", type=Path)
    headers = ["Model", "Arena", "Default", "Least", "File", "Least", "More multiply-adds"]
    print("|", " | ".join([*headers, "CPU s", "Same integers"]), "|")
    print("|---" + "|--:" * (len(headers) + 1) + "|")
    verdicts = []
    with Child("micro") as micro:
        for path in integer_models(parser.parse_args().paths):
            try:
                is_same, cells = row(micro, path)
            except RunFailure:
                continue
            verdicts.append(is_same)
            print("|", " | ".join([path.stem, *cells, "yes" if is_same else "NO"]), "|", flush=True)
    return not all(verdicts)


if __name__ == "__main__":
    sys.exit(main())
