"""Counts the operators that LiteRT's GPU accelerator leaves to the CPU, before and after
`--target gpu`, and holds the outputs against those of the original on the CPU.

`source .ci/runtimes` sets up the accelerator. An .npz beside a model gives its inputs.
"""

import re
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import click
import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1]))

import circlepass
from circlepass.formats import load, pack
from circlepass.ir import DYNAMIC
from circlepass.runtime.reference import runnable
from circlepass.runtime.samples import picked_samples
from tests.support.elsewhere import standing
from tests.support.parity import random_inputs
from tests.support.runtimes import Refused, run_all

_SECONDS = 1200
"""A software device is slow."""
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


def inputs_for(data, file):
    """In the order of the main graph's inputs."""
    stored = file.with_suffix(".npz")
    if not stored.exists():
        return random_inputs(data)
    return [*next(iter(picked_samples(stored, load(data)).values()))[0].values()]


def by_onnx2tf(command, file):
    """None if it fails. It refuses its GPU option for a .tflite file, and so gets the source."""
    source = file.with_suffix(".onnx")
    with tempfile.TemporaryDirectory() as folder, np.load(file.with_suffix(".npz")) as inputs:
        options = ["--optimization_for_gpu_delegate", "-kat", *inputs]
        subprocess.run(
            [command, "-i", source.resolve(), "-o", ".", *options], cwd=folder, capture_output=True
        )
        result = Path(folder, f"{source.stem}_float32.tflite")
        return result.read_bytes() if result.exists() else None


def measure(file, runtime, onnx2tf):
    """For each form of the model: the number left to the CPU, and the Standing."""
    data = file.read_bytes()
    forms = {
        "as exported": data,
        "circlepass": circlepass.optimize(data, target="gpu", verify=False).data,
    }
    if onnx2tf and file.with_suffix(".onnx").exists():
        forms["onnx2tf"] = by_onnx2tf(onnx2tf, file)
    reference = pack(runnable(load(data))).to_bytes()
    [expected] = run_all("litert", [(reference, inputs_for(data, file))], _SECONDS)
    runs = iter(run_all(runtime, [(f, inputs_for(f, file)) for f in forms.values() if f], _SECONDS))
    for name, form in forms.items():
        run = next(runs) if form else Refused("it was not converted")
        yield name, left_to_cpu(form, run), standing(expected, run)


@click.command(help=__doc__)
@click.argument("paths", nargs=-1, type=click.Path(exists=True, path_type=Path))
@click.option("--float16", is_flag=True, help="Compute as phones do.")
@click.option(
    "--onnx2tf",
    type=click.Path(exists=True, dir_okay=False, resolve_path=True),
    help="Also run this onnx2tf, for each model with an .onnx and an .npz beside it.",
)
def main(paths, float16, onnx2tf):
    runtime, totals = "gpu float16" if float16 else "gpu", Counter()
    files = [file for path in paths for file in sorted(path.rglob("*.tflite")) or [path]]
    files = [file for file in files if is_float_and_static(load(file))]
    for file in files:
        for form, left, found in measure(file, runtime, onnx2tf):
            is_right = found.error <= _TOLERANCE[runtime]
            only_casts = all(re.match("CAST: .*INT64", each) for each in found.refusals)
            totals[form, "models"] += 1
            totals[form, "do not run"] += left is None
            totals[form, "operators on the CPU"] += left or 0
            totals[form, "right, and whole but for 64-bit CASTs"] += is_right and only_casts
            causes = sorted({each.partition(":")[0] for each in found.refusals})
            verdict = (
                f"{left:4} on the CPU, {'right' if is_right else 'WRONG'} ({found.error:.1g})"
                if left is not None
                else "does not run"
            )
            print(f"{file.name:44} {form:12} {verdict}", *causes * (left is not None), flush=True)
    for (form, what), count in totals.items():
        print(f"{form}: {count:,} {what}")


if __name__ == "__main__":
    main()
