"""Linear layers in a row or side by side become one, and products take their cheapest order."""

from functools import reduce

import numpy as np
import pytest

from tests.passes.reparameterize.parts import (
    SAME,
    VALID,
    conv,
    fc,
    matmul,
    padded,
    pool,
    results_of,
)
from tests.support import (
    SILENT,
    assert_fires,
    assert_same_values,
    assert_stays,
    build,
    run,
    run_passes,
    weights,
)
from tests.support.layers import RELU, half, int8

PARALLEL, IN_A_ROW = "merge_parallel_layers", "merge_consecutive_layers"
ORDER = "order_matrix_products"
C = 16
IMAGE, ANY_IMAGE, ROWS = (1, 12, 12, C), (-1, -1, -1, C), (2, 32, 64)
CONV, DEPTHWISE, FC = {"CONV_2D": 1}, {"DEPTHWISE_CONV_2D": 1}, {"FULLY_CONNECTED": 1}
PADDED = CONV | {"PAD": 1}
DILATED = {"dilation_h_factor": 2, "dilation_w_factor": 2}


def summed(*branches):
    def body(op, x):
        *terms, last = (each(op, x) for each in branches)
        return op.ADD(reduce(op.ADD, terms), last, **RELU)

    return body


def layer(*taps, outputs=C, **options):
    return lambda op, x: conv(op, x, outputs, taps, **options)


def identity(_, x):
    return x


def batch_norm(op, x):
    return op.ADD(op.MUL(x, weights(C)), weights(1, 1, 1, C))


def padded_layer(op, x):
    return conv(op, padded(op, x), C, (3, 3), 2, padding=VALID)


def narrow_then_wide(op, x):
    return conv(op, conv(op, x, 4, bias=0), C, (3, 3))


BLOCKS = {
    "RepVGG": (summed(layer(3, 3), layer(1, 1), batch_norm), CONV),
    "identity": (summed(identity, layer(3, 3)), CONV),
    "asymmetric": (summed(layer(1, 3), layer(3, 1), layer(3, 3)), CONV),
    "even": (summed(layer(2, 2), layer(4, 3), layer(1, 1)), CONV),
    "dilated": (summed(layer(3, 3, **DILATED), layer(1, 1)), CONV),
    "depthwise": (summed(layer(3, 3, groups=C), layer(1, 1, groups=C), batch_norm), DEPTHWISE),
    "multiplier": (summed(*(layer(n, n, outputs=2 * C, groups=C) for n in (5, 3))), DEPTHWISE),
    "grouped": (summed(layer(3, 3, groups=2), layer(1, 1, groups=4), identity), CONV),
    "strided": (summed(layer(5, 5, stride=2), layer(3, 3, stride=2)), CONV),
    "padded": (summed(padded_layer, layer(1, 1, stride=2)), PADDED),
    "pool": (summed(layer(3, 3), lambda op, x: pool(op, padded(op, x), 3, 1)), CONV),
    "two layers": (summed(layer(3, 3), narrow_then_wide), CONV),
    "float16": (summed(layer(3, 3, store=half), layer(1, 1, store=half)), CONV),
}


@pytest.mark.parametrize("block", BLOCKS)
def test_branches_merge_for_images_of_every_size(block):
    body, leaves = BLOCKS[block]
    data = build(body, ANY_IMAGE)
    after = assert_fires(data, PARALLEL, leaves, inputs=[weights(2, 7, 8, C)])
    assert_same_values(data, after, [weights(1, 2, 1, C)])


@pytest.mark.parametrize("size", [(12, 12), (11, 12)])
def test_the_centre_of_a_strided_kernel_depends_on_the_size(size):
    body = summed(layer(3, 3, stride=2), layer(1, 1, stride=2))
    assert_fires(build(body, (1, *size, C)), PARALLEL, CONV)
    assert_stays(build(body, (1, *size, C)), None, "a caller can resize")


def test_branches_between_transposes_merge():
    def body(op, x):
        def in_nhwc(branch):
            return lambda op, x: op.TRANSPOSE(
                branch(op, op.TRANSPOSE(x, [0, 2, 3, 1])), [0, 3, 1, 2]
            )

        scaled = lambda op, x: op.MUL(x, weights(C, 1, 1))  # noqa: E731
        return summed(in_nhwc(layer(3, 3)), in_nhwc(layer(1, 1)), scaled)(op, x)

    assert_fires(build(body, (1, C, 12, 12)), None, CONV | {"TRANSPOSE": 2})


def test_tokens_merge_with_their_convolution_as_an_image():
    def body(op, x):
        return op.ADD(x, op.RESHAPE(conv(op, op.RESHAPE(x, IMAGE), C, (3, 3), groups=C), x.shape))

    assert_fires(build(body, (1, 144, C)), PARALLEL, DEPTHWISE | {"RESHAPE": 2})


def flat_adapter(op, x):
    return op.RESHAPE(fc(op, fc(op, op.RESHAPE(x, [-1, 64]), 4), 64), [-1, 32, 64])


@pytest.mark.parametrize(
    "adapter",
    [
        lambda op, x: op.MUL(fc(op, fc(op, x, 4, bias=0), 64, bias=0), 0.25),
        lambda op, x: matmul(op, op.DIV(matmul(op, x, 4), 3.0), 64),
        lambda op, x: fc(op, fc(op, op.MUL(x, weights(64)), 4, store=half), 64, store=half),
        flat_adapter,
    ],
)
def test_an_adapter_goes_into_the_weights(adapter):
    data = build(lambda op, x: op.SUB(fc(op, x, 64), adapter(op, x)), (-1, 32, 64))
    assert_fires(data, PARALLEL, FC)


def test_layers_that_flatten_a_dynamic_batch_merge():
    def body(op, x):
        base, down = (fc(op, x, n, keep_num_dims=False) for n in (64, 4))
        return op.ADD(base, fc(op, down, 64))

    assert_fires(build(body, (-1, 32, 64)), None, FC)


@pytest.mark.parametrize("first", ["ADD", "SUB"])
@pytest.mark.parametrize("second", ["ADD", "SUB"])
def test_other_terms_stay_in_the_sum(first, second):
    def body(op, x, y):
        inner = op.call(first, fc(op, x, 64), op.SUB(y, op.SIN(y)))
        return op.call(second, fc(op, fc(op, x, 4), 64), inner, **RELU)

    after = assert_fires(build(body, ROWS, (64,)), PARALLEL)
    assert len(results_of(after, "FULLY_CONNECTED")) == 1


def cancelling(op, x):
    large = 1e4 * weights(C, C)
    layers = (op.FULLY_CONNECTED(x, w, None, keep_num_dims=True) for w in (large, large + 1))
    return op.SUB(*layers)


def shared_weights(op, x):
    matrix = op.constant(weights(128, 128))
    base = op.FULLY_CONNECTED(x, matrix, None)
    return op.FULLY_CONNECTED(op.TANH(op.ADD(base, fc(op, fc(op, x, 4), 128))), matrix, None)


def crossed(op, x):
    return op.ADD(op.RESHAPE(fc(op, x, C), [4, 1, C]), op.RESHAPE(fc(op, x, C), [1, 4, C]))


def wide_float16(op, x):
    return op.ADD(fc(op, x, 256, store=half), fc(op, fc(op, x, 4), 256))


@pytest.mark.parametrize(
    ("body", "shape", "reason"),
    [
        (summed(layer(1, 3, groups=C), layer(3, 1, groups=C)), IMAGE, "taps that no layer has"),
        (summed(layer(3, 3, groups=C), layer(1, 1)), IMAGE, "taps that no layer has"),
        (summed(layer(3, 3), layer(3, 3, **DILATED)), IMAGE, "taps that no layer has"),
        (summed(layer(3, 3), lambda op, x: pool(op, x, 3, 1, SAME)), IMAGE, SILENT),
        (summed(layer(3, 3), layer(1, 1, **RELU)), IMAGE, SILENT),
        (summed(layer(3, 3), lambda op, x: op.MUL(x, weights(12, 1))), IMAGE, SILENT),
        (summed(layer(3, 3), layer(12, 12, padding=VALID)), IMAGE, SILENT),
        (summed(layer(3, 3, store=int8), layer(1, 1)), IMAGE, "quantized or sparse"),
        (summed(layer(3, 3), lambda op, x: op.MUL(op.SUB(x, 1e3), 3.0)), IMAGE, "lose digits"),
        (cancelling, IMAGE, "lose digits"),
        (shared_weights, (32, 128), "bytes to the file"),
        (wide_float16, (32, 256), "bytes to the file"),
        (crossed, (4, C), SILENT),
    ],
)
def test_branches_stay(body, shape, reason):
    assert_stays(build(body, shape), PARALLEL, reason)


def chained(*steps):
    return lambda op, x: reduce(lambda value, step: step(op, value), steps, x)


ROWS_OF_LAYERS = {
    "wide, then narrow": (chained(layer(1, 1, outputs=64), layer(1, 1, **RELU)), CONV),
    "3x3, then 1x1": (chained(layer(3, 3, stride=2), layer(1, 1, outputs=8)), CONV),
    "1x1, then 3x3": (chained(layer(1, 1, outputs=32), layer(3, 3, padding=VALID)), CONV),
    "no bias to pad": (chained(layer(1, 1, outputs=32, bias=0), layer(3, 3, stride=2)), CONV),
    "explicit pad": (chained(layer(1, 1, outputs=32, bias=0), padded_layer), PADDED),
    "1x3, then 3x1": (chained(layer(1, 3, outputs=64, bias=0), layer(3, 1)), CONV),
    "overlap": (chained(layer(2, 2, outputs=64), layer(2, 2, padding=VALID)), PADDED),
    "groups": (chained(layer(3, 3, groups=2), layer(1, 1, groups=4)), CONV),
    "depthwise": (chained(layer(3, 3, groups=C), layer(1, 1, groups=C)), DEPTHWISE),
}


@pytest.mark.parametrize("row", ROWS_OF_LAYERS)
def test_layers_in_a_row_merge_for_images_of_every_size(row):
    body, leaves = ROWS_OF_LAYERS[row]
    assert_fires(build(body, ANY_IMAGE), IN_A_ROW, leaves, inputs=[weights(2, 7, 8, C)])


def test_a_pool_merges_with_the_convolution_before_it():
    data = build(chained(layer(3, 3), lambda op, x: pool(op, x, 2, 2)), (1, 32, 32, C))
    assert_fires(data, IN_A_ROW, CONV)


def test_layers_merge_through_a_view():
    def body(op, x):
        patches = conv(op, x, 32, (2, 2), 2, padding=VALID)
        return matmul(op, fc(op, op.RESHAPE(patches, [1, 36, 32]), 32), 8)

    assert_fires(build(body, IMAGE), None, CONV | {"RESHAPE": 1})


def read_twice(op, x):
    y = conv(op, x, 64)
    return [y, conv(op, y, C)]


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (chained(layer(1, 1, outputs=2), layer(1, 1, outputs=128)), SILENT),
        (chained(layer(3, 3, groups=C), layer(1, 1, outputs=64)), SILENT),
        (chained(layer(1, 1, outputs=64, **RELU), layer(1, 1)), SILENT),
        (chained(layer(1, 1, outputs=64), layer(3, 3)), "bias would leak"),
        (chained(layer(3, 3, outputs=64, bias=0), layer(3, 3)), "pads what the first"),
        (chained(layer(1, 1, outputs=64, bias=1e3), layer(1, 1)), "lose digits"),
        (chained(layer(1, 1, outputs=64, store=int8), layer(1, 1)), "quantized or sparse"),
        (read_twice, SILENT),
    ],
)
def test_layers_in_a_row_stay(body, reason):
    assert_stays(build(body, (1, 32, 32, C)), IN_A_ROW, reason)


def test_an_infinity_reaches_no_new_result():
    x = weights(*IMAGE)
    x[0, 5, 5, 3] = 100
    body = summed(layer(3, 3, groups=4), layer(1, 1, groups=4), identity)
    data = build(lambda op, x: body(op, op.EXP(x)), IMAGE)
    after = assert_fires(data, PARALLEL, CONV | {"EXP": 1})
    assert (np.isfinite(run(after, [x])[0]) >= np.isfinite(run(data, [x])[0])).all()


def linear_attention(op, q, k, v):
    return op.BATCH_MATMUL(op.BATCH_MATMUL(q, k, adj_y=True), v)


def test_a_chain_takes_its_cheapest_order():
    after = assert_fires(build(linear_attention, *[(2, 3, 64, 8)] * 3), ORDER)
    assert results_of(after, "BATCH_MATMUL") == [6 * 8 * 8, 6 * 64 * 8]


def test_a_chain_with_a_transposed_product_and_a_layer():
    def body(op, a, b, c):
        flipped = op.BATCH_MATMUL(op.BATCH_MATMUL(a, b), c, adj_x=True)
        return fc(op, flipped, 2, **RELU)

    after = assert_fires(build(body, (64, 48), (48, 56), (64, 40)), ORDER)
    assert results_of(after, "FULLY_CONNECTED", "BATCH_MATMUL") == [64 * 2, 48 * 2, 56 * 2]


@pytest.mark.parametrize("shape", [(4, 64), (-1, 64), (-1, 2)])
def test_a_chain_stays_in_its_best_order_or_at_unknown_sizes(shape):
    assert_stays(build(linear_attention, *[shape] * 3), ORDER, SILENT)


@pytest.mark.parametrize(("inputs", "outputs", "stride"), [(2, 2, 1), (4, 1, 2)])
def test_a_pool_still_takes_an_input_that_is_narrower_than_its_window(inputs, outputs, stride):
    data = build(lambda op, x: pool(op, conv(op, x, outputs), 3, stride), (1, 8, -1, inputs))
    x = [weights(1, 8, 2, inputs)]
    [expected] = run(data, x)
    assert expected.size
    np.testing.assert_allclose(run(run_passes(data)[0], x)[0], expected, atol=1e-6)
