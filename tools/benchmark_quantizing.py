"""Measures `circlepass quantize` beside the stock recipes of ai-edge-quantizer.

`source .ci/runtimes` sets that up. Every SNR is taken on samples that neither tool was given.
"""

import json
import pickle
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import click
import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1]))

import circlepass
from circlepass.analysis.edges import is_edge
from circlepass.formats import load
from circlepass.quantizer.measuring import decibels, deployed_outputs, outputs_of, worst_noise
from circlepass.runtime.child import Child, RunFailure
from circlepass.runtime.footprint import compiled
from circlepass.runtime.given import given_inputs
from circlepass.runtime.inputs import entries, generated
from circlepass.runtime.timing import benchmark
from tests.support.quantizer import quantizer_python

_STOCK = """
import pickle, sys
from pathlib import Path
from ai_edge_quantizer import quantizer, recipe

data, name, samples = pickle.loads(Path(sys.argv[1]).read_bytes())
tool = quantizer.Quantizer(bytearray(data), getattr(recipe, name)())
ranges = tool.calibrate(samples, num_threads=1) if tool.need_calibration else None
Path(sys.argv[1]).write_bytes(tool.quantize(ranges, enable_progress_report=False).quantized_model)
"""

_OURS = """
import json, os, resource, sys
import circlepass

model, inputs, output, request = sys.argv[1:]
result = circlepass.quantize(model, inputs=inputs, **json.loads(request))
result.save(output)
peak = sum(resource.getrusage(each).ru_maxrss for each in (0, -1)) / 1e6
print(json.dumps([sum(os.times()[:4]), peak, result.report.to_dict()["quantization"]]))
"""

DYNAMIC, INT4, STATIC = "dynamic_wi8_afp32", "dynamic_wi4b32_afp32", "static_wi8_ai8"


class Row(NamedTuple):
    model: str
    request: dict
    recipe: str
    snr: float
    megabytes: float | None = None
    speed: float | None = None
    """Against the stock dynamic int8 file."""


ROWS = [
    Row("minilm", {"min_snr": 30}, DYNAMIC, 29, 24.5, 0.85),
    Row("resnet18", {"min_snr": 27}, DYNAMIC, 25, 12.5, 0.85),
    Row("whisper_encoder", {"min_snr": 32}, DYNAMIC, 31, 11.5, 0.75),
    Row("minilm", {"max_size": 13_300_000}, INT4, 15, 13.3, 0.5),
    Row("whisper_encoder", {"max_size": 7_000_000}, INT4, 18, 7, 0.5),
    Row("resnet18", {"target": "ethos-u55"}, STATIC, 15),
]


def stock(data, recipe, samples):
    """`samples` go by the names of the signature, or of the tensors."""
    data = circlepass.optimize(data, ["add_signature"], verify=False).data
    signature = load(data).signatures[0]
    named = [{n: each.get(n, each.get(v.name)) for n, v in signature.inputs} for each in samples]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "job")
        path.write_bytes(pickle.dumps((data, recipe, {signature.key: named})))
        quantizer_python("-c", _STOCK, path)
        return path.read_bytes()


def unstacked(path):
    stacks = dict(np.load(path))
    return [dict(zip(stacks, each, strict=True)) for each in zip(*stacks.values(), strict=True)]


class Test:
    """Samples, and what the float model makes of them."""

    def __init__(self, child, data, samples):
        self._child, model = child, load(data)
        self._samples = [given_inputs(each, model) for each in samples]
        self._expected = outputs_of(child, model, self._samples, "xnnpack")

    def snr(self, data, device=None):
        if device is None:
            outputs = outputs_of(self._child, load(data), self._samples, "xnnpack")
        else:
            outputs = deployed_outputs(device, load(data), self._samples)
        return decibels(worst_noise(self._expected, outputs))


def on_the_cpu(data):
    """The operators that Vela leaves there, but for the model's edges."""
    with Child("vela") as vela:
        left, cycles, _ = compiled(vela, load(data), "ethos-u55-128")
    edges = Counter(node.kind for node in load(data).nodes() if is_edge(node))
    inner = Counter(node.kind for node in left) - edges
    return f"{inner.total()} inner operators on the CPU, {cycles:,} cycles", inner


@click.group(help=__doc__)
def main():
    pass


@main.command()
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--row", "numbers", type=click.IntRange(1, len(ROWS)), multiple=True)
def pretrained(folder, numbers):
    """FOLDER has NAME.tflite, NAME.calib.npz and NAME.test.npz. Exits with 1 below a floor."""
    missed = [not measured(folder, ROWS[n - 1]) for n in numbers or range(1, len(ROWS) + 1)]
    sys.exit(any(missed))


def measured(folder, row):
    path, inputs, tests = (folder / f"{row.model}.{e}" for e in ("tflite", "calib.npz", "test.npz"))
    with tempfile.TemporaryDirectory() as scratch:
        output = Path(scratch, "out.tflite")
        words = [sys.executable, "-c", _OURS, path, inputs, output, json.dumps(row.request)]
        seconds, peak, report = json.loads(subprocess.check_output(words))
        ours = output.read_bytes()
    source, samples = path.read_bytes(), unstacked(tests)
    theirs = stock(source, row.recipe, unstacked(inputs))
    with Child() as child:
        test = Test(child, source, samples)
        snr, stock_snr = test.snr(ours), test.snr(theirs)
    is_met = snr >= row.snr and len(ours) <= 1e6 * (row.megabytes or np.inf)
    if row.speed is None:
        speed, inner = on_the_cpu(ours)
        speed, is_met = f"{speed} (stock {on_the_cpu(theirs)[0]})", is_met and not inner
    else:
        dynamic = theirs if row.recipe == DYNAMIC else stock(source, DYNAMIC, [])
        timings = benchmark([*map(load, (dynamic, ours, source))], samples[0], 1, 1, False).models
        base, own, floats = (each.cpu_milliseconds for each in timings)
        speed = f"{base / own:.2f} of stock dynamic int8's speed, {floats / own:.2f} of float's"
        is_met = is_met and base / own >= row.speed
    precisions = [each["precision"] for each in report["layers"]]
    print(
        f"{row.model} {row.request}: {'met' if is_met else 'MISSED'}",
        f"{snr:.1f} dB (stock {stock_snr:.1f}; held out {min(report['snr'].values()):.1f})",
        f"{len(ours) / 1e6:.2f} MB (stock {len(theirs) / 1e6:.2f})",
        speed,
        ", ".join(f"{precisions.count(each)} {each}" for each in sorted(set(precisions))),
        f"{seconds:.0f} s of CPU, at most {peak:.2f} GB",
        sep="\n  ",
        flush=True,
    )
    return is_met


def drawn(model, count, seed):
    """Normal numbers, ids within their table, and masks of several lengths."""
    rng, entry = np.random.default_rng(seed), entries(model)[0]
    usual = next(generated(entry))

    def like(array):
        if array.ndim and set(np.unique(array)) <= {0, 1}:
            length = rng.integers(array.shape[-1] // 2, array.shape[-1]) + 1
            return np.broadcast_to(np.arange(array.shape[-1]) < length, array.shape)
        if array.dtype.kind == "f":
            return rng.standard_normal(array.shape)
        return rng.integers(array.min(), array.max() + 1, array.shape)

    return [
        {v.name: like(usual[n]).astype(usual[n].dtype) for n, v in entry.inputs.items()}
        for _ in range(count)
    ]


@main.command()
@click.argument("files", nargs=-1, type=click.Path(exists=True, dir_okay=False, path_type=Path))
def embedded(files):
    """Takes small float models to tflite-micro and an Ethos-U55, on random samples."""
    for file in files:
        source = file.read_bytes()
        samples, figures = drawn(load(source), 32, 0), []
        with Child() as child, Child("micro") as micro:
            test = Test(child, source, drawn(load(source), 16, 1))
            for target, device in (("micro", micro), ("ethos-u55", None), (None, None)):
                try:
                    if target is None:
                        data = stock(source, STATIC, samples)
                    else:
                        data = circlepass.quantize(source, inputs=samples, target=target).data
                    figure = f"{test.snr(data, device):.1f} dB"
                    figure += "" if device else f", {on_the_cpu(data)[0]}"
                except (circlepass.CirclepassError, RunFailure, AssertionError) as error:
                    figure = f"fails: {str(error).strip().splitlines()[-1][:100]}"
                figures.append(f"{target or 'stock'}: {figure}")
        print(file.name, *figures, sep="\n  ", flush=True)


if __name__ == "__main__":
    main()
