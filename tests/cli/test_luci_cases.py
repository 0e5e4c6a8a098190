"""luci's own test suite, through the real command."""

import json

import numpy as np
import pytest

from circlepass.formats import load
from tests.support import SHARED, needs_shared, ops_of, raw, run
from tests.support.command import invoke
from tests.support.parity import random_inputs

FOLDER = SHARED / "luci" / "cases"
CASES = json.loads((FOLDER / "cases.json").read_text()) if SHARED.is_dir() else []

pytestmark = needs_shared


def observed(expectation, data):
    """What the file has, and what the case wants."""
    if "op" in expectation:
        return ops_of(data)[expectation["op"]], expectation["count"]
    model = load(data)
    if "constant" in expectation:
        names = [value.name for value in model.main.values if value.buffer is not None]
        return names.count(expectation["constant"]), expectation["count"]
    if "version_of" in expectation:
        versions = [node.version for node in model.nodes() if node.op == expectation["version_of"]]
        return max(versions), expectation["version"]
    tensors = raw.unpack(data).subgraphs[0].tensors
    (tensor,) = (each for each in tensors if each.name.decode() == expectation["tensor"])
    shape = tensor.shape if tensor.shapeSignature is None else tensor.shapeSignature
    return list(shape), expectation["shape"]


@pytest.mark.parametrize("case", CASES, ids=[case["name"] for case in CASES])
def test_case(case, tmp_path):
    source, output = FOLDER / case["circle"], tmp_path / "out.circle"
    invoke("circle2circle", *(f"--{name}" for name in case["switches"]), source, output)
    before, after = source.read_bytes(), output.read_bytes()
    assert after[4:8] == b"CIR0"
    for expectation in case["expect"]:
        found, wanted = observed(expectation, after)
        assert found == wanted, expectation
    if case["values"]:
        rng = np.random.default_rng(0)
        inputs = [
            rng.random(each.shape).astype(each.dtype) if each.dtype.kind == "f" else each
            for each in random_inputs(before)
        ]
        for old, new in zip(run(before, inputs, False), run(after, inputs, False), strict=True):
            np.testing.assert_allclose(new, old, rtol=1e-5, atol=1e-5)
