"""Runs a file as it is in litert, onert or micro. In a child process, since kernels abort."""

import importlib.util
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

_MODULES = {"litert": "ai_edge_litert", "onert": "onert", "micro": "tflite_micro"}
_CHILD = Path(__file__).with_name("runtime_child.py")


class Refused(Exception):
    """The runtime could not load or run the model."""


def run_all(runtime, jobs):
    """For each (data, inputs) its outputs, or a Refused. Skips the test without the runtime."""
    if importlib.util.find_spec(_MODULES[runtime]) is None:
        pytest.skip(f"{runtime} is not installed")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "jobs").write_bytes(pickle.dumps(list(jobs)))
        command = [sys.executable, _CHILD, runtime, folder]
        subprocess.run(command, check=True, timeout=600)
        results = pickle.loads(Path(folder, "results").read_bytes())
    return [Refused(each) if isinstance(each, str) else each for each in results]


def run_in(runtime, data, inputs):
    """The main graph's outputs."""
    [result] = run_all(runtime, [(data, inputs)])
    if isinstance(result, Refused):
        raise result
    return result
