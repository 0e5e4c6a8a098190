"""The conversion, and the passes that change the interface to go with it."""

import numpy as np
import pytest

from circlepass.errors import ModelError
from circlepass.formats import load, pack
from circlepass.ir import DType, Signature
from circlepass.rewrite.registry import builtin_passes
from tests.passes.layout.test_cancel import MIDDLES, NCHW, NHWC
from tests.support import (
    SILENT,
    assert_fires,
    assert_stays,
    build,
    ops_of,
    run,
    run_passes,
    tensor,
    weights,
)

PASS = "convert_nchw_to_nhwc"
FLAGS = ["nchw_to_nhwc_input_shape", "nchw_to_nhwc_output_shape"]


@pytest.mark.parametrize("body", MIDDLES)
def test_operators_are_wrapped(body):
    data = build(body, (1, 4, 4, 4))
    assert ops_of(assert_fires(data, PASS))["TRANSPOSE"] == 1 + len(load(data).main.outputs)


@pytest.mark.parametrize("body", MIDDLES)
def test_no_transpose_is_left_with_a_converted_interface(body):
    data, x = build(body, (1, 4, 4, 4)), weights(1, 4, 4, 4)
    after, _ = run_passes(data, [PASS, *FLAGS, "remove_redundant_transpose"])
    assert ops_of(after) == ops_of(data)
    for old, new in zip(run(data, [x]), run(after, [x.transpose(NHWC)]), strict=True):
        np.testing.assert_allclose(new.transpose(NCHW), old, atol=1e-6)


@pytest.mark.parametrize(("axes", "transposes"), [([2, 3], 1), ([1], 1), ([-1], 2), ([2, 2], 2)])
def test_reductions_that_drop_axes(axes, transposes):
    data = build(lambda op, x: op.MEAN(x, axes), (-1, 3, 4, 5))
    assert_fires(data, PASS, {"MEAN": 1, "TRANSPOSE": transposes})


def test_quantized_tensors_keep_their_scales():
    def body(op, x):
        return op.LOGISTIC(x, like=tensor(x.shape, DType.INT8, 1 / 256, -128))

    data = build(body, tensor((1, 2, 3, 4), DType.INT8, 0.1))
    assert_fires(data, PASS, {"LOGISTIC": 1, "TRANSPOSE": 2})


def test_computed_operands_of_lower_rank_stay():
    assert_stays(build(lambda op, x, y: op.MAXIMUM(x, y), (1, 4, 4, 4), (4, 4)), PASS, SILENT)


def test_what_already_works_channels_last_stays():
    def body(op, x):
        window = {"filter_height": 2, "filter_width": 2, "stride_h": 1, "stride_w": 1}
        return op.TANH(op.MAX_POOL_2D(op.NEG(x), **window))

    assert_stays(build(body, (1, 4, 4, 4)), PASS, SILENT)


def test_it_ends_among_all_passes():
    data, x = build(MIDDLES[0], (1, 4, 4, 4)), weights(1, 4, 4, 4)
    after, _ = run_passes(data, list(builtin_passes()))
    new = run(after, [x.transpose(NHWC)])[0]
    np.testing.assert_allclose(new.transpose(NCHW), run(data, [x])[0], atol=1e-6)


@pytest.mark.parametrize("names", [FLAGS[:1], FLAGS[1:], FLAGS])
def test_names_and_signatures_follow(names):
    model = load(build(lambda op, x, y: (z := op.ADD(x, y), op.NEG(z)), (-1, 2, 3, 4), (4,)))
    graph = model.main
    model.signatures = [
        Signature("run", graph, [("x", graph.inputs[0])], [("z", graph.outputs[0])])
    ]
    after = load(run_passes(pack(model).to_bytes(), names)[0])
    x, y, z, _ = values = (*after.main.inputs, *after.main.outputs)
    assert [value.name for value in values] == ["x0", "x1", "y0", "y1"]
    assert [v.shape == (-1, 3, 4, 2) for v in (x, z)] == [flag in names for flag in FLAGS]
    assert y.shape == (4,)
    assert (after.signatures[0].inputs, after.signatures[0].outputs) == ([("x", x)], [("z", z)])


def test_single_batch():
    data = build(lambda op, x, y: (op.NEG(x), op.ABS(y)), (-1, 2, -1, 4), (3, -1))
    after, _ = run_passes(data, "dynamic_batch_to_single_batch")
    assert [value.shape for value in load(after).main.outputs] == [(1, 2, -1, 4), (3, -1)]
    assert_stays(after, "dynamic_batch_to_single_batch", SILENT)


def test_single_batch_says_where_it_cannot_be():
    with pytest.raises(ModelError, match="batch of 1"):
        run_passes(
            build(lambda op, x: op.RESHAPE(x, [2, 3]), (-1, 3)), "dynamic_batch_to_single_batch"
        )
