"""Several of LiteRT's kernels crash on a size of 0, RESIZE_BILINEAR among them."""

import numpy as np
import pytest

from circlepass import UsageError, optimize
from tests.support import build, samples
from tests.support.command import refusal


def resized(op, x):
    return samples.gelu_chain(op, op.RESIZE_BILINEAR(x, [4, 4]))


@pytest.fixture
def model(save):
    return save(build(resized, (1, -1, -1, 3)))


def test_a_size_of_0_is_refused_before_anything_runs(model, out, tmp_path):
    np.savez(inputs := tmp_path / "inputs.npz", x0=np.zeros((1, 0, 2, 3)))
    for words in (("run", model, "-o", out), ("verify", model, model), ("bench", model)):
        assert "inputs are empty ('x0')" in refusal(*words, "--inputs", inputs)
    assert "each from 1" in refusal("run", model, "-o", out, "--input-shape", "x0=1,0,2,3")
    with pytest.raises(UsageError, match="each from 1"):
        optimize(model, input_shapes={"x0": (1, 0, 2, 3)})
    assert not out.exists()


def test_an_empty_cache_beside_other_inputs_is_taken():
    def body(op, cache, x):
        return samples.gelu_chain(op, op.CONCATENATION(cache, x, axis=0))

    inputs = {"x0": np.zeros((0, 8)), "x1": np.ones((1, 8))}
    result = optimize(build(body, (-1, 8), (1, 8)), ["fuse_gelu"], inputs=inputs)
    assert result.report.verification.status == "verified"
