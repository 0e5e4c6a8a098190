import numpy as np
import pytest

from tests.support import SILENT, assert_fires, assert_stays, build
from tests.support.layers import IMAGE, RELU, conv, half

MAX, RELUS = "transform_min_max_to_relu6", "transform_min_relu_to_relu6"
INPUTS = [np.linspace(-9, 9, 12, dtype=np.float32).reshape(3, 4)]


@pytest.mark.parametrize(
    ("name", "body"),
    [
        (MAX, lambda op, x: op.MAXIMUM(op.MINIMUM(x, 6), 0)),
        (MAX, lambda op, x: op.MINIMUM(np.full(4, 6), op.MAXIMUM([0], x))),
        (RELUS, lambda op, x: op.RELU(op.MINIMUM(x, half(op, np.array(6))))),
        (RELUS, lambda op, x: op.MINIMUM(op.RELU(x), 6)),
    ],
)
def test_each_spelling_belongs_to_one_pass(name, body):
    data = build(body, (-1, 4))
    assert_fires(data, name, {"RELU6": 1}, inputs=INPUTS)
    assert_stays(data, MAX if name == RELUS else RELUS, SILENT)


def test_a_minimum_after_a_fused_relu_ends_as_a_fused_relu6():
    data = build(lambda op, x: op.MINIMUM(conv(op, x, **RELU), 6), IMAGE)
    assert_fires(data, [RELUS, "fuse_activation_function"], {"CONV_2D": 1})


@pytest.mark.parametrize(
    ("body", "because"),
    [
        (lambda op, x: op.MAXIMUM(op.MINIMUM(x, 5), 0), SILENT),
        (lambda op, x: op.MAXIMUM(op.MINIMUM(x, 0), 6), SILENT),
        (lambda op, x: op.MINIMUM(op.MINIMUM(x, 6), 6), SILENT),
        (lambda op, x: op.RELU(op.MINIMUM(x, [6, 6, 6, 1])), SILENT),
        (lambda op, x: op.RELU(op.MINIMUM(x, np.full((2, 1, 1), 6))), "shape would change"),
        (lambda op, x: op.MINIMUM(op.ADD(x, x), 6), SILENT),
        (lambda op, x: (y := op.MINIMUM(x, 6), op.RELU(y)), "a graph output"),
    ],
)
def test_what_must_stay(body, because):
    assert_stays(build(body, (3, 4)), [MAX, RELUS], because)
