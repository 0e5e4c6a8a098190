import numpy as np
import pytest

import circlepass
from circlepass.formats import load
from circlepass.ir import Activation, DType, Padding
from circlepass.targets import define_target
from tests.support import SILENT, assert_fires, assert_stays, build, ops_of, tensor

PASS = "substitute_padv2_to_pad"
AROUND = [[0, 0], [1, 1], [1, 1], [0, 0]]
EMPTY_WINDOW = "nothing but padding"
INT8 = tensor((1, 3, 3, 2), DType.INT8, 0.1, -5)


def pooled(pads=AROUND, filler=-9.0, padding=Padding.VALID, first=None, axes=None, stride=1):
    def body(op, x):
        y = op.PADV2(first(op, x) if first else op.RELU(x), pads, filler)
        y = op.TRANSPOSE(y, axes) if axes else y
        window = {"filter_height": 3, "filter_width": 3, "stride_h": stride, "stride_w": stride}
        return op.MAX_POOL_2D(y, padding=padding, **window)

    return build(body, (1, 4, 4, 4))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"filler": -np.inf, "stride": 2},
        {"padding": Padding.SAME},
        {"first": lambda op, x: op.ADD(x, x, fused_activation_function=Activation.RELU6)},
        {"pads": [[0, 0], [0, 0], [2, 2], [2, 2]], "axes": [0, 2, 3, 1]},
        {"filler": 0.0, "first": lambda op, x: x},
    ],
)
def test_becomes_pad(options):
    assert "PADV2" not in ops_of(assert_fires(pooled(**options), PASS))


@pytest.mark.parametrize(
    ("options", "because"),
    [
        ({"filler": 1.0}, SILENT),
        ({"filler": np.nan}, SILENT),
        ({"first": lambda op, x: x}, "may be negative"),
        ({"pads": [[0, 0], [3, 0], [0, 0], [0, 0]]}, EMPTY_WINDOW),
        ({"pads": [[0, 0], [0, 0], [0, 0], [0, 1]]}, EMPTY_WINDOW),
        ({"pads": [[1, 0], [0, 0], [0, 0], [0, 0]]}, EMPTY_WINDOW),
        ({"pads": [[0, 0], [0, 2], [0, 0], [0, 0]], "padding": Padding.SAME}, EMPTY_WINDOW),
        ({"axes": [0, 2, 3, 1]}, EMPTY_WINDOW),
    ],
)
def test_padding_that_shows_stays(options, because):
    assert_stays(pooled(**options), PASS, because)


def test_by_default_only_where_the_target_gains_by_it():
    for target in (None, "micro"):
        assert_stays(pooled(), None, SILENT, target=target)
    slow = define_target("own", "MAX_POOL_2D PAD PADV2 RELU: float32", slow="PADV2: float32 -> 9")
    assert "PADV2" not in ops_of(circlepass.optimize(pooled(), target=slow, strict=True).data)


def test_quantized_zero_is_the_zero_point():
    def padded(code):
        def body(op, x):
            return op.PADV2(x, AROUND, op.constant(code, DType.INT8, x.quantization))

        return build(body, INT8)

    assert_fires(padded(-5), PASS, {"PAD": 1})
    assert_stays(padded(0), PASS, SILENT)


def test_paddings_are_narrowed():
    data = build(lambda op, x: op.PAD(x, np.array(AROUND, np.int64)), INT8)
    (pad,) = load(assert_fires(data, "narrow_paddings")).nodes()
    assert pad.inputs[1].dtype is DType.INT32


def test_paddings_beyond_int32_stay():
    data = build(lambda op, x: op.PAD(x, np.array([[0, 2**32]], np.int64)), (-1,))
    assert_stays(data, "narrow_paddings", "beyond int32")
