"""Times models before and after the default pipeline, and judges them by the project's targets.

The export_* tools write the pretrained models. Both versions of a model run in turns, in LiteRT
with XNNPACK on one thread, and the ratio is that of CPU times, so it holds on a busy machine.
LiteRT cannot run Erf: the input is timed with a TANH in each Erf's place. The table goes to
standard output as Markdown. The exit status is 1 if a target is missed.
"""

import sys
from importlib.metadata import version
from pathlib import Path
from statistics import geometric_mean

import click

import circlepass
from circlepass.runtime.timing import benchmark

_BY_HAND = {
    "classifier-reads-one-token": 1.15,
    "logits-of-the-last-token": 4,
    "projection-after-upsampling": 5,
    "three-branches": 1.2,
    "unmerged-adapters": 1.3,
}
"""What an expert's edit gains on the samples that compute more than their outputs need."""
TARGETS = {name: 0.95 * gain for name, gain in _BY_HAND.items()} | {
    "lt_whisper_encoder_int8": 2,
    "tf213_minilm": 1.5,
    "tf222_minilm": 1.05,
    "torch_distilbert_sst2": 1.15,
    "torch_reranker": 1.15,
    "torch_vit": 1.07,
}
NEVER_SLOWER = 0.97
"""Up to 3% is noise."""
COLUMNS = "Model", "Operators", "CPU ms", "Speed-up (quartiles)", "Target", "Partitions", "Missed"


def change(values, spec=""):
    return " → ".join("-" if each is None else format(each, spec) for each in values)


def measure(path, seconds, also):
    """For each signature: its row of the table, its speed-up, and the targets that it misses."""
    # A .circle is timed in LiteRT too, so it is optimized for that.
    target = "litert" if path.suffix == ".circle" else None
    result = circlepass.optimize(path, target=target, also=also)
    models = circlepass.load(path), circlepass.load(result.data)
    main, least = benchmark(models, seconds=seconds, profiles=False), TARGETS.get(path.stem)
    status, least = result.report.verification.status, least or NEVER_SLOWER
    for timed in (main, *main.other_signatures):
        missed = [status] * (status not in ("verified", "unchanged"))
        missed += [f"does not run: {timed.models[1].error}"] * bool(timed.models[1].error)
        missed += ["speed-up"] * ((timed.cpu_speedup or least) < least)
        spread = timed.cpu_speedup_spread
        cells = [
            f"{path.stem}, {timed.signature}" if main.other_signatures else path.stem,
            change(sum(map(len, model.graphs)) for model in models),
            change((each.cpu_milliseconds for each in timed.models), ".3g"),
            "{:.2f} ({:.2f} to {:.2f})".format(timed.cpu_speedup, *spread) if spread else "-",
            f"{least:.2f}",
            change(each.partitions for each in timed.models),
        ]
        yield cells, timed.cpu_speedup, missed


def print_row(cells):
    print(f"| {' | '.join(cells)} |", flush=True)


@click.command(help=__doc__)
@click.argument("paths", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
@click.option("--seconds", default=10.0, show_default=True, help="Of timing for each model.")
@click.option("--without", multiple=True, metavar="WORD", help="Skip files whose name has it.")
@click.option("--also", multiple=True, metavar="PASS", help="Add it to the default pipeline.")
def main(paths, seconds, without, also):
    files = [file for path in paths for file in sorted(path.glob("*")) or [path]]
    files = [file for file in files if file.suffix in (".tflite", ".circle")]
    print(f"LiteRT {version('ai-edge-litert')} with XNNPACK, one thread, medians.\n")
    print_row(COLUMNS)
    print_row(["---"] * len(COLUMNS))
    speedups, is_missed = [], False
    for file in (each for each in files if not any(word in each.name for word in without)):
        try:
            rows = list(measure(file, seconds, also))
        except circlepass.CirclepassError as error:
            rows = [([file.stem, *["-"] * (len(COLUMNS) - 2)], None, [str(error)])]
        for cells, speedup, missed in rows:
            print_row([*cells, "; ".join(missed).replace("\n", " ")])
            speedups += [speedup] * bool(speedup)
            is_missed |= bool(missed)
    if speedups:
        print(f"\nGeometric mean of {len(speedups)} speed-ups: {geometric_mean(speedups):.2f}")
    sys.exit(is_missed)


if __name__ == "__main__":
    main()
