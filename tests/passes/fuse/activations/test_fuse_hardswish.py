import pytest

from circlepass.ir import Activation
from tests.support import SILENT, assert_fires, assert_stays, build

RELU6 = {"fused_activation_function": Activation.RELU6}


@pytest.mark.parametrize(
    "body",
    [
        lambda op, x: op.DIV(op.MUL(x, op.RELU6(op.ADD(x, 3))), 6),
        lambda op, x: op.MUL(op.MUL(op.ADD(3, x, **RELU6), 1 / 6), x),
        lambda op, x: op.MUL(op.MUL(x, 0.16666667), op.ADD(x, 3, **RELU6)),
        lambda op, x: op.MUL(x, op.MAXIMUM(op.MINIMUM(op.ADD(op.DIV(x, 6), 0.5), 1), 0)),
        lambda op, x: op.MUL(x, op.RELU_0_TO_1(op.ADD(op.MUL(x, 1 / 6), 0.5))),
    ],
)
@pytest.mark.parametrize("passes", ["fuse_hardswish", None])
def test_each_spelling_fuses(body, passes):
    assert_fires(build(body, (-1, 16)), passes, {"HARD_SWISH": 1})


@pytest.mark.parametrize(
    ("body", "because"),
    [
        (lambda op, x: op.MUL(x, op.RELU_0_TO_1(op.ADD(op.MUL(x, 0.2), 0.5))), "needs 0.1667"),
        (lambda op, x: op.DIV(op.MUL(x, op.RELU(op.ADD(x, 3))), 6), SILENT),
        (lambda op, x: op.DIV(op.ADD(x, 3, **RELU6), 6), SILENT),
        (
            lambda op, x: (gate := op.ADD(x, 3, **RELU6), op.DIV(op.MUL(x, gate), 6)),
            "a graph output",
        ),
        (lambda op, x: op.HARD_SWISH(x), SILENT),
    ],
)
def test_what_must_stay(body, because):
    assert_stays(build(body, (2, 16)), "fuse_hardswish", because)
