"""Time models before and after the default pipeline, and judge them against the project's targets.

    python tools/benchmark_inference.py FOLDER_OR_MODEL...

export_pretrained.py writes the models that have a target of their own. Both versions of a model
run in turns, in LiteRT with XNNPACK on one thread, so the ratio holds where absolute times drift.
LiteRT cannot run Erf: the input is timed with a TANH in each Erf's place. The table goes to
standard output as Markdown. The exit status is 1 if a target is missed.
"""

import argparse
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

import circlepass
from circlepass.ir import Model
from circlepass.runtime.timing import Benchmark, Timing, benchmark

SPEEDUP_TARGETS = {"tf213_minilm": 1.5, "tf222_minilm": 1.05}
NEVER_SLOWER = 0.97
"""Up to 3% is noise."""
COLUMNS = (
    "Model",
    "Operators",
    "Milliseconds",
    "Speed-up (quartiles)",
    "Target",
    "Partitions",
    "Left outside XNNPACK",
    "Missed",
)


def model_files(places: list[Path]) -> list[Path]:
    found = [
        path
        for place in places
        for path in (sorted(place.iterdir()) if place.is_dir() else [place])
    ]
    return [path for path in found if path.suffix in (".tflite", ".circle")]


def needs_one_partition(model: Model) -> bool:
    """Whether it computes in float, at fixed shapes, without calling a subgraph."""
    nodes = model.main.nodes
    results = [value for node in nodes for value in node.outputs]
    is_float = all(value.dtype.is_float or value.quantization is None for value in results)
    is_fixed = all(value.static_shape is not None for value in model.main.inputs)
    return is_float and is_fixed and not any(node.subgraphs for node in nodes)


def missed_targets(timed: Benchmark, optimized: Model, least_speedup: float) -> list[str]:
    after = timed.models[1]
    if after.error is not None:
        return [f"does not run: {after.error}"]
    missed = []
    if any(node.kind.startswith("Flex") for node in optimized.nodes()):
        missed.append("needs Flex")
    if timed.speedup is not None and timed.speedup < least_speedup:
        missed.append("speed-up")
    if needs_one_partition(optimized) and (after.partitions or 0) > 1:
        missed.append("one partition")
    return missed


def change(before: object, after: object, spec: str = "") -> str:
    return " → ".join("-" if each is None else format(each, spec) for each in (before, after))


def speedup_text(timed: Benchmark) -> str:
    if timed.speedup is None or timed.speedup_spread is None:
        return "-"
    low, high = timed.speedup_spread
    return f"{timed.speedup:.2f} ({low:.2f} to {high:.2f})"


def outside_text(timing: Timing) -> str:
    return ", ".join(f"{count} {kind}" for kind, count in timing.outside.items())


def measure(path: Path, scratch: Path, seconds: float) -> tuple[list[str], list[str]]:
    """The model's row of the table, and the targets that it misses."""
    # A .circle is timed in LiteRT too, so it is optimized for that.
    circlepass.optimize(path, target="litert").save(scratch)
    original, optimized = circlepass.load(path), circlepass.load(scratch)
    timed = benchmark([original, optimized], seconds=seconds, profiles=False)
    before, after = timed.models
    least_speedup = SPEEDUP_TARGETS.get(path.stem, NEVER_SLOWER)
    cells = [
        path.stem,
        change(*(sum(map(len, model.graphs)) for model in (original, optimized))),
        change(before.milliseconds, after.milliseconds, ".4g"),
        speedup_text(timed),
        f"{least_speedup:.2f}",
        change(before.partitions, after.partitions),
        outside_text(after),
    ]
    return cells, missed_targets(timed, optimized, least_speedup)


def print_row(cells: list[str] | tuple[str, ...]) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("places", type=Path, nargs="+", metavar="FOLDER_OR_MODEL")
    parser.add_argument("--seconds", type=float, default=10, help="of timing for each model")
    arguments = parser.parse_args()
    paths = model_files(arguments.places)
    if not paths:
        parser.error("no .tflite or .circle file is there")
    print(f"LiteRT {version('ai-edge-litert')} with XNNPACK, one thread, medians.\n")
    print_row(COLUMNS)
    print_row(["---"] * len(COLUMNS))
    status = 0
    with tempfile.TemporaryDirectory() as folder:
        for path in paths:
            try:
                cells, missed = measure(path, Path(folder, "optimized"), arguments.seconds)
            except circlepass.CirclepassError as error:
                cells, missed = [path.stem, *["-"] * (len(COLUMNS) - 2)], [str(error)]
            print_row([*cells, "; ".join(missed).replace("\n", " ")])
            status |= bool(missed)
    return status


if __name__ == "__main__":
    sys.exit(main())
