"""From a float model to an Ethos-U55: optimize, quantize, optimize again, and compile.

pip install 'circlepass[ethos]' ai-edge-quantizer==0.10.0
python examples/float_to_vela.py MODEL.tflite FOLDER
"""

import subprocess
import sys
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter
from ai_edge_quantizer import quantizer, recipe

import circlepass

TARGET, ACCELERATOR = "ethos-u55", "ethos-u55-128"


def samples(data, count=16):
    """Random inputs, by signature. Put real ones here: they decide each tensor's range."""
    rng, interpreter = np.random.default_rng(0), Interpreter(model_content=data)

    def draw(shape, dtype):
        is_float = np.issubdtype(dtype, np.floating)
        return (rng.standard_normal(shape) if is_float else rng.integers(0, 2, shape)).astype(dtype)

    found = {}
    for key in interpreter.get_signature_list():
        details = interpreter.get_signature_runner(key).get_input_details().items()
        found[key] = [{n: draw(d["shape"], d["dtype"]) for n, d in details} for _ in range(count)]
    return found


def quantize(data):
    tool = quantizer.Quantizer(bytearray(data), recipe.static_wi8_ai8())
    ranges = tool.calibrate(samples(data), num_threads=1)
    return bytes(tool.quantize(ranges, enable_progress_report=False).quantized_model)


def main(source, folder):
    also = ["add_signature", "shrink_mask_fills"]
    prepared = circlepass.optimize(source, also=also, target=TARGET)
    result = circlepass.optimize(quantize(prepared.data), target=TARGET)
    print(prepared.report, result.report, sep="\n", flush=True)

    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{source.stem}_int8.tflite"
    result.save(path)
    vela = [sys.executable, "-m", "ethosu.vela", "--accelerator-config", ACCELERATOR]
    subprocess.run([*vela, "--output-dir", folder, path], check=True)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(*map(Path, sys.argv[1:]))
