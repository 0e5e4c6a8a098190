"""Runs ai-edge-quantizer as the example does. It pins LiteRT, and so has a Python of its own."""

import os
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.support.command import ROOT

_PROGRAM = """
import sys
from pathlib import Path
from examples.float_to_vela import quantize

for path in Path(sys.argv[1]).glob("*.tflite"):
    try:
        path.with_suffix(".int8").write_bytes(quantize(path.read_bytes()))
    except Exception as error:
        path.with_suffix(".error").write_text(repr(error))
"""


def quantizer_python(*arguments):
    """What it prints. Skips the test unless .ci/runtimes has set that Python up."""
    name = "CIRCLEPASS_TEST_QUANTIZER_PYTHON"
    command = [os.environ.get(name) or pytest.skip(f"{name} is not set"), *arguments]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def quantized(models):
    """For each the bytes of its int8 form, or as a string why there is none."""
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, f"{number}.tflite") for number in range(len(models))]
        for path, data in zip(paths, models, strict=True):
            path.write_bytes(data)
        quantizer_python("-c", _PROGRAM, folder)
        results = [(each.with_suffix(".int8"), each.with_suffix(".error")) for each in paths]
        return [made.read_bytes() if made.exists() else why.read_text() for made, why in results]
