import pytest

from tests.support import SILENT, assert_fires, assert_stays, build, weights
from tests.support.layers import IMAGE, RELU, C, fc, half, int8

PASS = "fuse_horizontal_fc_layers"


@pytest.mark.parametrize("join", ["ADD", "SUB"])
@pytest.mark.parametrize("biases", [(True, True), (False, True), (False, False)])
@pytest.mark.parametrize("keep", [False, True])
def test_two_layers_become_one(join, biases, keep):
    def body(op, x):
        pair = [fc(op, x, seed=n, bias=bias, keep_num_dims=keep) for n, bias in enumerate(biases)]
        return op.call(join, *pair, **RELU)

    assert_fires(build(body, (-1, 3, C)), PASS, {"FULLY_CONNECTED": 1})


def test_small_float16_weights():
    data = build(lambda op, x: op.ADD(fc(op, x, half), fc(op, x, half, 1)), IMAGE, format="circle")
    assert_fires(data, PASS, {"FULLY_CONNECTED": 1})


@pytest.mark.parametrize(
    ("body", "because"),
    [
        (lambda op, x: op.ADD(fc(op, x), fc(op, op.TANH(x), seed=1)), SILENT),
        (lambda op, x: op.ADD(fc(op, x), fc(op, x, seed=1, **RELU)), "fused RELU"),
        (lambda op, x: op.ADD(fc(op, x), fc(op, x, int8, seed=1)), "not plain float"),
        (
            lambda op, x: op.ADD(fc(op, x), fc(op, x, seed=1, keep_num_dims=False)),
            "differ in shape",
        ),
        (
            lambda op, x: op.ADD(fc(op, x), op.FULLY_CONNECTED(x, weights(1, C), None)),
            "differ in shape",
        ),
        (lambda op, x: op.ADD(fc(op, x), fc(op, x, seed=1, weights_format=127)), "not plain float"),
        (lambda op, x: (op.ADD(y := fc(op, x), fc(op, x, seed=1)), y), "a graph output"),
    ],
)
def test_what_must_stay(body, because):
    assert_stays(build(body, (3, 1, C), format="circle"), PASS, because)
