"""Holds the estimate of time that chooses among rewrites against XNNPACK's real times.

Each operator of each float model runs alone. Then each model runs in turns with its result of the
default pipeline. The exit status is 1 if a result is slower where the estimate said that it is not.
"""

import sys
from collections import defaultdict
from pathlib import Path

import click
import numpy as np

import circlepass
from circlepass.runtime.child import Child
from circlepass.runtime.inputs import entries, generated
from circlepass.runtime.profile import operator_seconds
from circlepass.runtime.reference import runnable
from circlepass.runtime.timing import benchmark
from circlepass.targets.litert.cpu import TARGET

NEVER_SLOWER = 0.97
"""Up to 3% is noise."""
SHORTEST = 2e-6
"""Seconds. A shorter time is mostly that of the call."""


def estimate(model):
    return TARGET.cost.total(model.main.nodes)


def timed_operators(model):
    """The kind, the seconds and the estimate of each."""
    with Child() as child:
        found = operator_seconds(child, model, next(generated(entries(model)[0])))
    return [(node.kind, t, TARGET.cost.time(node)) for node, t in found.items() if t >= SHORTEST]


def print_operators(timed):
    unit = np.median([seconds / guess for _, seconds, guess in timed if guess])
    ratios, spent = defaultdict(list), defaultdict(float)
    for kind, seconds, guess in timed:
        ratios[kind].append(seconds / (unit * max(guess, 1)))
        spent[kind] += seconds
    print("\n| Operator | Count | Share of the time | Real over estimated (quartiles) |")
    print("|---|---|---|---|")
    for kind in sorted(spent, key=spent.get, reverse=True):
        low, middle, high = np.quantile(ratios[kind], [0.25, 0.5, 0.75])
        share = spent[kind] / sum(spent.values())
        spread = f"{middle:.2f} ({low:.2f} to {high:.2f})"
        print(f"| {kind} | {len(ratios[kind])} | {share:.0%} | {spread} |")
    near = np.mean([0.5 <= ratio <= 2 for each in ratios.values() for ratio in each])
    print(f"\n{near:.0%} of {len(timed):,} operators are within a factor of 2 of their estimate.")


@click.command(help=__doc__)
@click.argument("paths", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
@click.option("--seconds", default=2.0, show_default=True, help="Of timing for each model.")
def main(paths, seconds):
    timed, errors, is_misled = [], [], False
    print("| Model | Estimated speed-up | Real speed-up |\n|---|---|---|")
    for file in [file for path in paths for file in sorted(path.glob("*.tflite")) or [path]]:
        result = circlepass.optimize(file, verify=False)
        models = [
            runnable(circlepass.load(each), erf=lambda op, node: op.TANH(node.inputs[0]))
            for each in (file, result.data)
        ]
        if any(value.is_quantized for value in models[0].main.values):
            continue
        guess = estimate(models[0]) / estimate(models[1])
        real = benchmark(models, seconds=seconds, profiles=False).cpu_speedup
        print(f"| {file.stem} | {guess:.2f} | {real:.2f} |", flush=True)
        timed += [each for model in models for each in timed_operators(model)]
        errors.append(abs(np.log(guess / real)))
        is_misled |= real < NEVER_SLOWER <= guess
    print(f"\nThe median estimate of a speed-up is off by {np.expm1(np.median(errors)):.0%}.")
    print_operators(timed)
    sys.exit(is_misled)


if __name__ == "__main__":
    main()
