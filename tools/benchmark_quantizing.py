"""Takes float models to an Ethos-U with ai-edge-quantizer alone, and with circlepass before and
after it, as examples/float_to_vela.py does. `source .ci/runtimes` sets up the quantizer.

The signal-to-noise ratio is that of the int8 model against the float one, in LiteRT, on other
random inputs than those of the calibration. The signal is how the outputs vary with the inputs.
"""

import sys
from pathlib import Path

import click
import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1]))

import circlepass
from circlepass.formats import load
from circlepass.runtime.child import RunFailure
from tests.support.npu import in_vela
from tests.support.parity import run
from tests.support.quantizer import quantized

_TRIALS = 8


def outputs(data):
    """In one row of real numbers for each trial."""
    graph, rng, rows = load(data).main, np.random.default_rng(1), []
    for _ in range(_TRIALS):
        arrays = run(data, [drawn(rng, value) for value in graph.inputs], xnnpack=False)
        rows.append(np.concatenate([*map(real, arrays, graph.outputs)]))
    return np.array(rows)


def drawn(rng, value):
    shape, dtype = [abs(size) for size in value.shape], value.dtype.numpy
    if not (value.is_quantized or value.dtype.is_float):
        return rng.integers(0, 2, shape).astype(dtype)
    numbers = rng.standard_normal(shape)
    if value.is_quantized:
        codes = np.round(numbers / value.quantization.scale) + value.quantization.zero_point
        numbers = np.clip(codes, np.iinfo(dtype).min, np.iinfo(dtype).max)
    return numbers.astype(dtype)


def real(array, value):
    numbers, scheme = array.ravel().astype(float), value.quantization
    return (numbers - scheme.zero_point) * scheme.scale if value.is_quantized else numbers


def figures(data, expected, target):
    if isinstance(data, str):
        return f"the quantizer fails: {data[:100]}"
    try:
        left, cycles = in_vela(data, target)
        noise = np.mean((outputs(data) - expected) ** 2)
    except (RunFailure, RuntimeError) as error:
        return f"it does not run: {str(error).splitlines()[0][:100]}"
    decibels = 10 * np.log10(expected.var(axis=0).mean() / noise)
    kinds = " ".join(sorted(set(left)))
    return f"{len(left):3} on the CPU {cycles:11,} cycles {decibels:5.1f} dB  {kinds}"


@click.command(help=__doc__)
@click.argument("files", nargs=-1, type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--target", default="ethos-u55", show_default=True)
def main(files, target):
    also, floats = ["add_signature", "shrink_mask_fills"], []
    for file in files:
        floats.append(circlepass.optimize(file, ["add_signature"], verify=False).data)
        floats.append(circlepass.optimize(file, also=also, target=target, verify=False).data)
    integers = quantized(floats)
    for file, alone, between in zip(files, integers[::2], integers[1::2], strict=True):
        expected = outputs(file.read_bytes())
        if not isinstance(between, str):
            between = circlepass.optimize(between, target=target, verify=False).data
        for route, data in (("quantizer alone", alone), ("with circlepass", between)):
            print(f"{file.stem:28} {route}: {figures(data, expected, target)}", flush=True)


if __name__ == "__main__":
    main()
