from circlepass.ir import Padding
from tests.support import SILENT, assert_fires, assert_stays, build
from tests.support.layers import conv, pool


def model(channels=(0, 0), reader=lambda op, x: conv(op, x, padding=Padding.VALID)):
    def body(op, x):
        return reader(op, op.TRANSPOSE(op.PAD(x, [(0, 0), channels, (1, 1), (1, 1)]), [0, 2, 3, 1]))

    return build(body, (2, 4 - sum(channels), 5, 6))


def test_the_convolution_takes_the_padding():
    assert_fires(model(), None, {"CONV_2D": 1, "TRANSPOSE": 1})


def test_other_paddings_and_readers_stay():
    assert_stays(model(channels=(0, 1)), "forward_pad_to_conv", SILENT)
    assert_stays(model(reader=pool), "forward_pad_to_conv", SILENT)
