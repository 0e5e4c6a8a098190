import pytest

from tests.support import SILENT, assert_fires, assert_stays, build, ops_of, weights
from tests.support.layers import RELU, STRIDES

PASS = "merge_into_gate"
IMAGE, GATE = (2, 4, 4, 6), (2, 1, 1, 6)


def test_a_response_normalization_takes_one_pass_before_its_layer():
    def body(op, x):
        size = op.ABS(op.TRANSPOSE(x, [0, 3, 1, 2]))
        norms = op.RESHAPE(op.SQRT(op.SUM(op.MUL(size, size), [2, 3])), [-1, 1, 1, 6])
        gate = op.DIV(norms, op.ADD(op.MEAN(norms, [3], keep_dims=True), 1e-6))
        y = op.ADD(x, op.ADD(op.MUL(op.MUL(x, gate), weights(6)), weights(6, seed=1)))
        return op.CONV_2D(y, weights(3, 1, 1, 6), weights(3), **STRIDES)

    left = ops_of(assert_fires(build(body, (-1, 4, 4, 6)), None))
    assert (left["ADD"], left["MUL"], left["ABS"], left["TRANSPOSE"]) == (2, 2, 0, 0)


@pytest.mark.parametrize(
    "body",
    [
        lambda op, x, gate: op.ADD(op.MUL(gate, x), x, **RELU),
        lambda op, x, gate: op.MUL(op.MUL(x, gate), weights(6), **RELU),
        lambda op, x, gate: op.MUL(gate, op.MUL(x, 0.3)),
    ],
)
def test_a_small_gate_takes_the_work(body):
    assert_fires(build(body, IMAGE, GATE), PASS)
    assert_stays(build(body, IMAGE, IMAGE), PASS, SILENT)


def test_what_must_stay():
    def scaled(factor, then=lambda op, y: y, **options):
        return build(
            lambda op, x, gate: then(op, op.MUL(op.MUL(x, gate, **options), factor)), IMAGE, GATE
        )

    assert_stays(scaled(1e20), PASS, SILENT)
    assert_stays(scaled(weights(4, 4, 1)), PASS, SILENT)
    assert_stays(scaled(0.3, **RELU), PASS, "fused RELU")
    assert_stays(scaled(0.3, lambda op, y: op.FLOOR(y)), PASS, "last bits")


def test_a_square_needs_no_abs():
    name = "remove_unnecessary_abs"
    assert_fires(build(lambda op, x: op.POW(op.ABS(x), 2), IMAGE), name, {"SQUARE": 1})
    assert_stays(build(lambda op, x: op.MUL(op.ABS(x), x), IMAGE), name, SILENT)
