"""Runs a file as it is in a real runtime. In a child process, since kernels abort.

"gpu" and "gpu float16" are LiteRT's GPU accelerator. "android" is Android's GPU delegate, and
"android tasks" the runner that MediaPipe's tasks use, which takes a model whole or not at all.
"mediapipe" is MediaPipe on the CPU, with its own kernels for its custom operators.
"2.14" is tflite-runtime 2.14, "2.14 plain" the same without XNNPACK, and "2.7" tflite-runtime 2.7.
Each is found through a variable that .ci/runtimes sets. Tests skip if the variable is unset, and
fail if it is wrong.
"""

import importlib.util
import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

_MODULES = {"litert": "ai_edge_litert", "onert": "onert", "micro": "tflite_micro"}
_DRIVERS = {"gpu": "CIRCLEPASS_TEST_VULKAN", "gpu float16": "CIRCLEPASS_TEST_VULKAN16"}
_PYTHONS = {
    "2.7": "CIRCLEPASS_TEST_OLDER_PYTHON",
    "2.14": "CIRCLEPASS_TEST_OLD_PYTHON",
    "android": "CIRCLEPASS_TEST_MEDIAPIPE_PYTHON",
    "mediapipe": "CIRCLEPASS_TEST_MEDIAPIPE_PYTHON",
}
_CHILD = Path(__file__).with_name("runtime_child.py")


class Refused(Exception):
    """The runtime could not load or run the model."""


class Outputs(list):
    """The main graph's outputs, and in `log` what the runtime printed."""

    def __init__(self, arrays=(), log=""):
        super().__init__(arrays)
        self.log = log


def _setting(name):
    return os.environ.get(name) or pytest.skip(f"{name} is not set")


def run_all(runtime, jobs, seconds_each=60):
    """For each (data, inputs) its Outputs, or a Refused. Skips the test without the runtime."""
    python, environment = sys.executable, dict(os.environ)
    if runtime in _DRIVERS:
        environment["VK_ICD_FILENAMES"] = _setting(_DRIVERS[runtime])
    elif runtime not in _MODULES:
        python = _setting(_PYTHONS[runtime.split()[0]])
    elif importlib.util.find_spec(_MODULES[runtime]) is None:
        pytest.skip(f"{runtime} is not installed")
    with tempfile.TemporaryDirectory() as folder:
        # NumPy 1 cannot read NumPy 2's arrays in protocol 5.
        Path(folder, "jobs").write_bytes(pickle.dumps(list(jobs), protocol=4))
        command = [python, _CHILD, runtime, folder, str(seconds_each)]
        subprocess.run(command, check=True, timeout=10 * seconds_each, env=environment)
        results = pickle.loads(Path(folder, "results").read_bytes())
    return [
        Refused(log or "it crashed") if arrays is None else Outputs(arrays, log)
        for arrays, log in results
    ]


def run_in(runtime, data, inputs):
    """The main graph's outputs."""
    [result] = run_all(runtime, [(data, inputs)])
    if isinstance(result, Refused):
        raise result
    return result
