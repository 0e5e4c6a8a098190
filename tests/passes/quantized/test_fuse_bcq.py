"""No kernel is published, so each BCQ operator is checked as the float product it stands for."""

import numpy as np
import pytest

from circlepass.formats import load, pack
from circlepass.ir import DType
from circlepass.ops.lowering import lower
from tests.support import (
    SILENT,
    assert_same_values,
    assert_stays,
    build,
    ops_of,
    run_passes,
    tensor,
    weights,
)

W, BIAS = weights(6, 32), weights(6)
INDICES = tensor((2, 3), DType.INT32)


def bundled(body, source, matrix=W, keeps_order=True, header=(1, 1, 7), format="circle"):
    def with_bundle(op, x):
        codes = np.zeros((14, 1), np.int32)
        bundle = [np.array([keeps_order]), weights(14), codes, [2], [4, 2], [2, 3], matrix]
        first = op.constant([-1999999973, *header, 1999999973])
        return [first, body(op, x), *map(op.constant, bundle)]

    return build(with_bundle, source, format=format)


def as_float(data):
    def product(op, node):
        activation = {"fused_activation_function": node.activation}
        rows = op.FULLY_CONNECTED(
            op.TRANSPOSE(node.inputs[0], [1, 0]), W, node.inputs[3], **activation
        )
        return op.TRANSPOSE(rows, [1, 0])

    def gather(op, node):
        return op.GATHER(W, node.inputs[2], axis=node.option("axis"))

    model = load(data)
    lower(model, {"BCQ_FULLY_CONNECTED": product, "BCQ_GATHER": gather})
    return pack(model).to_bytes()


@pytest.mark.parametrize(
    ("body", "source", "settings"),
    [
        (lambda op, x: op.FULLY_CONNECTED(x, W, BIAS, fused_activation_function=1), (3, 32), {}),
        (lambda op, x: op.FULLY_CONNECTED(x, W, None, keep_num_dims=True), (-1, 3, 32), {}),
        (
            lambda op, x: op.FULLY_CONNECTED(x, W, None),
            (3, 64),
            {"matrix": W.T, "keeps_order": False},
        ),
        (lambda op, x: op.FULLY_CONNECTED(W, x, weights(3)), (3, 32), {}),
        (lambda op, x: op.FULLY_CONNECTED(W, x, None), (3, 32), {}),
        (lambda op, i: op.GATHER(W, i), INDICES, {}),
        (lambda op, i: op.GATHER(W.T, i), INDICES, {"keeps_order": False}),
        (lambda op, i: op.GATHER(W.T, i, axis=-1), INDICES, {"keeps_order": False}),
    ],
)
def test_the_layer_takes_the_codes_and_the_bundle_outputs_go(body, source, settings):
    after, _ = run_passes(bundled(body, source, **settings), "fuse_bcq")
    (node,) = (node for node in load(after).nodes() if node.op.startswith("BCQ"))
    assert node.inputs[-1].array.tolist() == [[2, 4], [3, 2]]
    assert 32 in (node.option("weights_hidden_size"), node.option("input_hidden_size"))
    assert all(value.size != W.size for value in load(after).main.values if value.buffer)
    assert_same_values(build(body, source), as_float(after))
    assert_stays(after, "fuse_bcq", SILENT)


def test_other_weights_stay():
    data = bundled(lambda op, x: op.FULLY_CONNECTED(x, weights(6, 32, seed=1), None), (3, 32))
    assert ops_of(run_passes(data, "fuse_bcq")[0]) == {"FULLY_CONNECTED": 1}


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"format": "tflite"}, "only in Circle"),
        ({"header": (2, 1, 7)}, "version 2"),
        ({"header": (1, 3, 7)}, "does not fit"),
        ({"matrix": W.reshape(2, 3, 32)}, "malformed"),
    ],
)
def test_what_cannot_be_fused_keeps_its_outputs_and_says_why(settings, reason):
    data = bundled(lambda op, x: op.FULLY_CONNECTED(x, W, None), (3, 32), **settings)
    _, outcome = run_passes(data, "fuse_bcq")
    assert not outcome.rewrites
    assert reason in outcome.notes[0]
