"""A runtime that models are shipped to, which may refuse or miscompute what LiteRT's CPU runs."""

from __future__ import annotations

import importlib.util
import os
import re
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from circlepass.formats import tensor_numbers
from circlepass.ir import Array, DType, Graph, Model, Shape, Value
from circlepass.ir.copying import model_of
from circlepass.ops import Builder, ShapeError, settle_shapes
from circlepass.runtime.child import Child, RunFailure
from circlepass.runtime.inputs import entries
from circlepass.runtime.trials import Runner, Trial

_MODULES = {"micro": "tflite_micro", "onert": "onert"}
_SOFTWARE_DRIVERS = (
    ("/usr/lib/chromium", "vk_swiftshader_icd.json"),
    ("/opt/google/chrome", "vk_swiftshader_icd.json"),
    (os.environ.get("CONDA_PREFIX", sys.prefix), "share/vulkan/icd.d/lvp_icd.*.json"),
)


class Unavailable(Exception):
    """The runtime is not on this machine. The message says how to get it."""


@dataclass(frozen=True)
class Deployment:
    results: list[list[Array]]
    """The main graph's outputs, for each trial."""
    printed: str = ""

    @property
    def device(self) -> str | None:
        found = re.search(r"Selected adapter: (.*?), arch=", self.printed)
        return found and found[1]

    @property
    def left_to_cpu(self) -> int | None:
        """How many operators a GPU did not take. None if it took none at all."""
        found = re.search(r"the remaining (\d+) operations will run on the CPU", self.printed)
        # Each subgraph has its own say, and that which sets up variables never runs on a GPU.
        has_started = found or re.search(r"Initializing \w+-based API", self.printed)
        if "No operations will run on the GPU" in self.printed and not has_started:
            return None
        return int(found[1]) if found else 0


def deploy(child: Child, model: Model, trials: Sequence[Sequence[Array]]) -> Deployment:
    """Raises RunFailure. State carries over from one trial to the next."""
    if child.runtime == "onert":
        runner = Runner(child, model, entries(model))
        return Deployment([*runner.run("onert", [Trial(0, each) for each in trials]).values()])
    main, numbers = model.main, tensor_numbers(model.main)
    signature = next((n for n, each in enumerate(model.signatures) if each.graph is main), 0)
    order = signature, [numbers[v] for v in main.inputs], [numbers[v] for v in main.outputs]
    return Deployment(*child.request("deploy", [child.program(model)], trials=trials, order=order))


def fix_sizes(graph: Graph, shapes: Iterable[Shape]) -> None:
    """Write down each tensor's shape for these inputs, since these runtimes cannot resize."""
    for value, shape in zip(graph.inputs, shapes, strict=True):
        value.resize(shape)
    with suppress(ShapeError):
        settle_shapes(graph)
    for value in graph.values:
        if value.static_shape is not None:
            value.resize(value.shape)
    graph.changed = True


@contextmanager
def destination(runtime: str) -> Iterator[tuple[Child, str | None]]:
    """A child that runs models there, and the name of its device. Raises Unavailable."""
    if runtime in _MODULES:
        if importlib.util.find_spec(_MODULES[runtime]) is None:
            raise Unavailable(f"{runtime} is not installed: it comes with the extra [{runtime}]")
        with Child(runtime) as child:
            yield child, None
        return
    # The machine's own GPU comes first.
    drivers = [each for folder, name in _SOFTWARE_DRIVERS for each in Path(folder).glob(name)]
    folder = {"XDG_RUNTIME_DIR": os.environ.get("XDG_RUNTIME_DIR") or tempfile.gettempdir()}
    for driver in ({}, *({"VK_ICD_FILENAMES": str(each)} for each in drivers)):
        with Child(runtime, folder | driver) as child:
            if device := _probed(child):
                yield child, device
                return
    needed = "computes in float16; conda-forge's mesa-lavapipe" * (runtime != "gpu")
    raise Unavailable(
        f"no GPU was found that {needed or 'LiteRT can use; Chromium, with libvulkan1,'} "
        "has a software one, whose JSON file VK_ICD_FILENAMES may name"
    )


def _probed(child: Child) -> str | None:
    """The device, if it adds in the precision that is asked for."""
    op, x = Builder(), Value(DType.FLOAT32, (1, 4), "x")
    y = op.ADD(x, 1.0)
    y.name = "y"
    try:
        run = deploy(child, model_of(Graph([x], [y], op.nodes)), [[np.full((1, 4), 2**-13, "f")]])
    except RunFailure:
        return None
    is_half = bool((run.results[0][0] == 1).all())
    return run.device or "the GPU" if is_half == (child.runtime != "gpu") else None
