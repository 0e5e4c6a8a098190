import pytest

from tests.passes.reparameterize.parts import VALID, conv
from tests.support import SILENT, assert_fires, assert_stays, build, ops_of
from tests.support.layers import RELU, half, int8

PASS = "convolve_before_upsampling"
SMALL = (-1, 5, 7, 96)


def upsampled(op, x, factors=(2, 2), **options):
    return op.RESIZE_NEAREST_NEIGHBOR(x, [5 * factors[0], 7 * factors[1]], **options)


@pytest.mark.parametrize("centres", [False, True])
@pytest.mark.parametrize(("taps", "factor"), [(2, 2), (3, 2), (3, 4)])
def test_the_products_are_done_on_the_small_image(taps, factor, centres):
    def body(op, x):
        large = upsampled(op, x, (factor, factor), half_pixel_centers=centres)
        return conv(op, large, 16, (taps, taps), **RELU)

    assert ops_of(assert_fires(build(body, SMALL), PASS))["DEPTH_TO_SPACE"] == 1


def test_a_decoder_splits_from_its_skip_connections():
    def body(op, x, skip):
        joint = op.CONCATENATION(skip, upsampled(op, x), op.SIN(skip), axis=-1)
        return conv(op, joint, 16, (3, 3), store=half, **RELU)

    after = ops_of(assert_fires(build(body, SMALL, (-1, 10, 14, 4)), PASS))
    assert (after["CONV_2D"], after["DEPTH_TO_SPACE"], after["ADD"]) == (2, 1, 1)


@pytest.mark.parametrize(
    ("resize", "layer", "reason"),
    [
        ({"align_corners": True}, {}, SILENT),
        ({"factors": (2, 4)}, {}, SILENT),
        ({"factors": (5, 5)}, {}, SILENT),
        ({}, {"padding": VALID}, SILENT),
        ({}, {"stride": 2}, SILENT),
        ({}, {"groups": 2}, SILENT),
        ({}, {"dilation_w_factor": 2}, SILENT),
        ({}, {"store": int8}, "quantized or sparse"),
    ],
)
def test_other_forms_stay(resize, layer, reason):
    data = build(lambda op, x: conv(op, upsampled(op, x, **resize), 16, (3, 3), **layer), SMALL)
    assert_stays(data, PASS, reason)


def test_it_stays_where_the_image_can_be_resized():
    data = build(lambda op, x: conv(op, upsampled(op, x), 16, (3, 3)), (1, 5, 7, 96))
    assert_stays(data, None, SILENT)
