"""Small models, written as Python functions."""

from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from circlepass.formats import load, pack
from circlepass.ir import DType, Graph, Quantization, Value
from circlepass.ir.copying import model_of
from circlepass.ops import Builder
from circlepass.rewrite.size_checks import is_size_check

SHARED = Path(__file__).parents[2].parent / "shared"

needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="the shared models are absent")


def shared_paths(pattern):
    """The samples that match. There may be none only where the samples are absent altogether."""
    paths = sorted(SHARED.glob(pattern))
    assert paths or not SHARED.is_dir(), f"no shared sample matches {pattern}"
    return paths


def shared_files(folder):
    """A mark that gives a test each model under `folder` as `path`. It skips the test only
    where the samples are absent altogether."""
    paths = sorted(p for p in (SHARED / folder).rglob("*") if p.suffix in (".tflite", ".circle"))
    assert paths or not SHARED.is_dir(), f"the shared samples hold no model under {folder}"
    return pytest.mark.parametrize("path", paths, ids=[path.name for path in paths])


def tensor(shape, dtype=DType.FLOAT32, scale=None, zero_point=0):
    quantization = None if scale is None else Quantization.of(scale, zero_point)
    return Value(dtype, tuple(shape), quantization=quantization)


def weights(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def graph_of(body, *inputs):
    """`body(op, *inputs)` returns one output or several. An input is a shape or a `tensor`."""
    values = [each.detached() if isinstance(each, Value) else tensor(each) for each in inputs]
    op = Builder()
    results = body(op, *values)
    graph = Graph(values, [results] if isinstance(results, Value) else results, op.nodes)
    for stem, group in (("x", graph.inputs), ("y", graph.outputs), ("t", graph.values)):
        for number, value in enumerate(group):
            value.name = value.name or f"{stem}{number}"
    return graph


def build(body, *inputs, format="tflite"):
    """The bytes of a model whose graph is `graph_of(body, *inputs)`."""
    return pack(model_of(graph_of(body, *inputs), format)).to_bytes()


def ops_of(data):
    """How often each operator occurs, in all subgraphs. Checks of the inputs' sizes aside."""
    return Counter(node.kind for node in load(data).nodes() if not is_size_check(node))
