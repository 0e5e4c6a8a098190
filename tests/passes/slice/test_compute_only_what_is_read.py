import numpy as np
import pytest

import circlepass
from circlepass.formats import pack
from circlepass.ir import Activation, Buffer, DType, Padding, Quantization, Value
from circlepass.ir.copying import model_of
from tests.passes.slice.blocks import (
    NAME,
    SHAPE,
    TOKENS,
    WIDTH,
    block,
    dense,
    last,
    norm,
    shapes_of,
    token,
    work,
)
from tests.support import (
    SILENT,
    assert_fires,
    assert_same_values,
    assert_stays,
    build,
    ops_of,
    run_passes,
    tensor,
    weights,
)
from tests.support.models import graph_of
from tests.support.resizing import outcomes_when_resized

CAUSAL = np.triu(np.full((TOKENS, TOKENS), -1e4, np.float32), 1)[None, None]
WINDOW = {"padding": Padding.SAME, "stride_h": 1, "stride_w": 1}


@pytest.mark.parametrize("flattens", [False, True])
@pytest.mark.parametrize("batch", [1, 3, -1])
@pytest.mark.parametrize("place", [0, 7])
def test_a_block_computes_one_token_but_for_keys_and_values(flattens, batch, place):
    data = build(
        lambda op, x: token(op, block(op, x, CAUSAL, flattens), place), (batch, TOKENS, WIDTH)
    )
    after = assert_fires(data, NAME)
    assert shapes_of(after, "SOFTMAX") == [(batch, 4, 1, TOKENS)]
    assert work(after) < 0.3 * work(data)


READERS = {
    "shrunk": (last, 1),
    "strided": (lambda op, x: op.STRIDED_SLICE(x, [0, 1], [1, 24], [1, 8]), 3),
    "backwards": (lambda op, x: op.STRIDED_SLICE(x, [0, 5], [1, 2], [1, -1]), 3),
    "gathered": (lambda op, x: op.GATHER(x, [[9, 2], [2, 5]], axis=-2), 3),
    "gathered by rows": (lambda op, x: op.GATHER_ND(x, [[0, 23]]), 1),
    "a piece": (lambda op, x: op.node("SPLIT", [1, x], {"num_splits": 4}).outputs[2], 6),
    "uneven": (lambda op, x: op.node("SPLIT_V", [x, [2, -1], 1], {"num_splits": 2}).outputs[0], 2),
    "unpacked": (lambda op, x: op.node("UNPACK", [x], {"num": 24, "axis": 1}).outputs[3:5], 2),
    "two apart": (lambda op, x: [token(op, x), token(op, x, 22, 2)], 3),
    "overlapping": (lambda op, x: [token(op, x, 1, 3), token(op, x, 2, 3)], 4),
    "two ways": (lambda op, x: [token(op, op.TANH(x)), token(op, dense(op, x), 5)], 2),
    "two axes": (lambda op, x: op.SLICE(x, [0, 3, 8], [1, 2, 4]), 2),
}


@pytest.mark.parametrize(("read", "rows"), READERS.values(), ids=READERS)
def test_it_takes_what_the_readers_need_together(read, rows):
    after = assert_fires(build(lambda op, x: read(op, block(op, x)), SHAPE), NAME)
    assert shapes_of(after, "SOFTMAX") == [(1, 4, rows, TOKENS)]


def test_slices_apart_need_no_operator_that_xnnpack_lacks():
    after = assert_fires(
        build(lambda op, x: READERS["two apart"][0](op, dense(op, x)), SHAPE), NAME
    )
    assert ops_of(after) == {"SLICE": 4, "CONCATENATION": 1, "FULLY_CONNECTED": 1}


def joined(op, x):
    return op.CONCATENATION(dense(op, x, 16, 1), dense(op, x, 16, 2), axis=-1)


@pytest.mark.parametrize(
    ("start", "count", "kept"),
    [(2, 4, [(4, 32)]), (16, 16, [(16, 32)]), (14, 3, [(1, 32), (2, 32)])],
)
def test_channels_go_through_a_concatenation_into_the_weights(start, count, kept):
    data = build(
        lambda op, x: op.SLICE(op.TANH(joined(op, x)), [0, 0, start], [1, 24, count]), SHAPE
    )
    after = assert_fires(data, NAME)
    assert sorted(shapes_of(after, "FULLY_CONNECTED", 1)) == kept
    assert "SLICE" not in ops_of(after)


def test_the_same_channels_of_each_head_go_into_the_weights():
    def body(op, x):
        return op.SLICE(op.RESHAPE(dense(op, x, 40), [24, 2, 20]), [0, 0, 12], [24, 2, 8])

    after = assert_fires(build(body, SHAPE), NAME, {"FULLY_CONNECTED": 1, "RESHAPE": 1})
    assert shapes_of(after, "FULLY_CONNECTED", 1) == [(16, 32)]


def three_in_one(op, x, count):
    queries, keys, values = op.node("SPLIT", [2, dense(op, x, 96)], {"num_splits": 3}).outputs
    scores = op.BATCH_MATMUL(queries, keys, adj_y=True)
    return token(op, op.BATCH_MATMUL(op.TANH(scores), values), 0, count)


def test_one_layer_for_queries_keys_and_values_is_split_if_fewer_queries_are_read():
    after = assert_fires(build(lambda op, x: three_in_one(op, x, 1), (1, 200, 32)), NAME)
    assert sorted(shapes_of(after, "FULLY_CONNECTED")) == [(1, 1, 32), *[(1, 200, 32)] * 2]
    assert_stays(build(lambda op, x: three_in_one(op, x, 200), (1, 200, 32)), NAME, SILENT)


def stored(op, form, *shape, axis=0):
    numbers = weights(*shape)
    if form == "float16":
        return op.DEQUANTIZE(numbers.astype(np.float16))
    scales = Quantization.of(
        np.linspace(0.1, 0.2, 1 if form == "one scale" else shape[axis]), 0, axis
    )
    codes = np.clip(3 * numbers, -7, 7).astype(np.int8)
    if form == "int4":
        pairs = codes.reshape(-1, 2).view(np.uint8)
        return Value(
            DType.INT4, shape, None, scales, Buffer.of(pairs[:, 0] & 15 | pairs[:, 1] << 4)
        )
    value = op.constant(codes, quantization=scales)
    return op.DEQUANTIZE(value) if form == "dequantized" else value


@pytest.mark.parametrize("form", ["float16", "one scale", "by channel", "int4", "dequantized"])
def test_weights_stay_in_their_form(form):
    def body(op, x):
        y = op.FULLY_CONNECTED(x, stored(op, form, 48, 32), weights(48), keep_num_dims=True)
        return op.GATHER(y, [3, 4, 9, 40], axis=2)

    data = build(body, SHAPE)
    after = assert_fires(data, NAME)
    assert ops_of(after).keys() == ops_of(data).keys() - {"GATHER"}
    assert len(after) < len(data) - 600


def test_channels_go_through_convolutions():
    def body(op, x):
        options = WINDOW | {"fused_activation_function": Activation.RELU6}
        y = op.CONV_2D(x, stored(op, "by channel", 16, 3, 3, 4), weights(16), **options)
        y = op.DEPTHWISE_CONV_2D(y, weights(1, 3, 3, 16), weights(16), depth_multiplier=1, **WINDOW)
        return op.SLICE(op.MEAN(y, [1, 2]), [0, 4], [1, 4])

    after = assert_fires(build(body, (1, 8, 8, 4)), NAME)
    assert shapes_of(after, "CONV_2D", 1) == [(4, 3, 3, 4)]


def test_a_dynamic_range_convolution_keeps_the_input_by_whose_range_it_rounds():
    def body(op, x):
        kernel = stored(op, "by channel", 1, 3, 3, 16, axis=3)
        y = op.DEPTHWISE_CONV_2D(x, kernel, weights(16), depth_multiplier=1, **WINDOW)
        return op.SLICE(y, [0, 0, 0, 4], [1, 8, 8, 4])

    assert_stays(build(body, (1, 8, 8, 16)), NAME, SILENT)


@pytest.mark.parametrize("lookup", ["GATHER", "EMBEDDING_LOOKUP"])
def test_only_the_tokens_that_are_read_are_looked_up(lookup):
    def body(op, ids):
        operands = [weights(5, 64), ids][:: 1 if lookup == "GATHER" else -1]
        return op.SLICE(dense(op, op.call(lookup, *operands)), [1, 0], [2, 32])

    after = assert_fires(build(body, tensor([40], DType.INT32)), NAME)
    assert shapes_of(after, lookup) == [(2, 64)]


def tied(op, x, count):
    table = op.constant(weights(1024, 32))
    logits = op.FULLY_CONNECTED(x, table, None, keep_num_dims=True)
    return op.SLICE(logits, [0, 0, 0], [1, 24, count]), op.GATHER(
        table, op.ARG_MAX(x, 2, output_type=DType.INT32)
    )


def test_shared_weights_are_copied_only_in_a_small_part():
    assert_fires(build(lambda op, x: tied(op, x, 8), SHAPE), NAME)
    assert_stays(build(lambda op, x: tied(op, x, 512), SHAPE), NAME, "bytes to the file")


def test_weights_that_another_graph_holds_count_as_shared():
    matrix = Value.constant(weights(1024, 32))

    def layer(op, x):
        return op.FULLY_CONNECTED(x, matrix.detached(), None)

    model = model_of(graph_of(lambda op, x: op.SLICE(layer(op, x), [0, 0], [24, 512]), SHAPE))
    model.graphs.append(graph_of(layer, SHAPE))
    assert_stays(pack(model).to_bytes(), NAME, "shared weights")


def test_integers_stay_the_same():
    def like(scale):
        return Value(DType.INT8, None, None, Quantization.of(scale, 3))

    def body(op, x):
        kernel = stored(op, "by channel", 32, 32)
        bias = op.constant(
            np.arange(32), DType.INT32, Quantization.of(kernel.quantization.scale / 8)
        )
        y = op.FULLY_CONNECTED(x, kernel, bias, keep_num_dims=True, like=like(1.0))
        y = op.SUB(y, op.MEAN(y, [2], keep_dims=True, like=like(0.3)), like=like(0.9))
        return op.SLICE(op.ADD(y, x, like=like(1.1)), [0, 5, 0], [1, 1, 32])

    after = assert_fires(build(body, tensor(SHAPE, DType.INT8, 1 / 8)), NAME)
    assert shapes_of(after, "FULLY_CONNECTED") == [(1, 1, 32)]


def test_a_kernel_that_rounds_by_place_keeps_its_places():
    def body(op, x):
        return token(op, op.QUANTIZE(x, like=Value(DType.INT8, None, None, Quantization.of(0.1))))

    assert_fires(build(body, (1, 99, 32)), NAME)
    assert_stays(build(body, (1, 99, 30)), NAME, SILENT)


def mixing(op, x, y):
    return dense(op, op.GELU(dense(op, op.ADD(x, y), 64)))


@pytest.mark.parametrize("read", [token, last])
@pytest.mark.parametrize("lengths", [(5, 5), (5, 1), (1, 5)])
def test_the_ends_of_a_dynamic_sequence_are_right_also_where_it_is_broadcast(read, lengths):
    data = build(lambda op, x, y: read(op, mixing(op, x, y)), (-1, -1, 32), (-1, -1, 32))
    inputs = [weights(2, length, 32, seed=n) for n, length in enumerate(lengths)]
    assert shapes_of(assert_fires(data, NAME, inputs=inputs), "ADD") == [(-1, 1, 32)]


def test_another_token_is_taken_after_what_may_be_a_broadcast():
    data = build(lambda op, x, y: token(op, mixing(op, x, y), 2), (1, -1, 32), (1, -1, 32))
    after = assert_fires(data, NAME, inputs=[weights(1, 5, 32), weights(1, 1, 32)])
    assert shapes_of(after, "ADD") + shapes_of(after, "GELU") == [(1, -1, 32), (1, 1, 64)]


def test_sizes_that_only_served_a_reshape_do_not_hold_it_up():
    def body(op, x):
        y = dense(op, x)
        rows = dense(op, y, keep_num_dims=False)
        return last(op, op.ADD(y, op.RESHAPE(rows, op.SHAPE(y, out_type=DType.INT32), like=y)))

    after = assert_fires(build(body, (-1, -1, 32)), NAME)
    assert "SHAPE" not in ops_of(after)
    assert shapes_of(after, "FULLY_CONNECTED", 0) == [(-1, 1, 32)] * 2


@pytest.mark.parametrize("shrinks", [False, True])
def test_the_last_token_stays_the_last_when_the_input_is_resized(shrinks):
    data = build(lambda op, x: last(op, mixing(op, x, x), shrinks), (2, 24, 32))
    after = assert_fires(data, None)
    assert work(after) < work(data) / 10
    assert outcomes_when_resized(data, after).keys() == {"right"}


def test_a_first_token_leaves_the_batch_free_to_be_resized():
    def body(op, x):
        return op.GATHER(mixing(op, x, x), 0, axis=1)

    data = build(body, (2, 24, 32))
    after = assert_fires(data, None)
    assert work(after) < work(data) / 10
    assert outcomes_when_resized(data, after).keys() == {"right"}


LOOKUPS = {
    "a scalar": ((), lambda op, x, place: op.GATHER(x, place, axis=1)),
    "a batch of one": ((1,), lambda op, x, place: op.GATHER(x, place, axis=1, batch_dims=1)),
    "a row": ((1, 1), lambda op, x, n: op.GATHER_ND(x, op.PAD(n, [[0, 0], [1, 0]]))),
}


@pytest.mark.parametrize(("shape", "read"), LOOKUPS.values(), ids=LOOKUPS)
def test_a_computed_place(shape, read):
    data = build(
        lambda op, x, place: read(op, block(op, x, CAUSAL), place),
        SHAPE,
        tensor(shape, DType.INT32),
    )
    after = assert_fires(data, NAME, inputs=[weights(*SHAPE), np.full(shape, 17, np.int32)])
    assert shapes_of(after, "SOFTMAX") == [(1, 4, 1, TOKENS)]


def also_read(op, x, read):
    y = dense(op, x)
    return token(op, y), read(y)


NEAR_MISSES = {
    "an output": lambda op, x: also_read(op, x, lambda y: y),
    "another reader": lambda op, x: also_read(op, x, op.TANH),
    "all pieces": lambda op, x: also_read(op, x, lambda y: token(op, y, 1, 23)),
    "another axis": lambda op, x: also_read(op, x, lambda y: op.SLICE(y, [0] * 3, [1, 24, 1])),
    "a softmax's axis": lambda op, x: op.SLICE(op.SOFTMAX(x, beta=1.0), [0] * 3, [1, 24, 1]),
    "a norm's axis": lambda op, x: op.SLICE(norm(op, x), [0] * 3, [1, 24, 1]),
    "a running sum": lambda op, x: token(op, op.CUMSUM(x, 1), 5),
    "rows that a view mixes": lambda op, x: token(op, op.RESHAPE(dense(op, x), [1, 16, 48])),
    "a computed place in a batch": lambda op, x: op.GATHER(
        dense(op, op.RESHAPE(x, [2, 12, 32])),
        op.ARG_MAX(op.RESHAPE(x, [2, 96, 4]), 2, output_type=DType.INT32),
        axis=1,
        batch_dims=1,
    ),
}


@pytest.mark.parametrize("body", NEAR_MISSES.values(), ids=NEAR_MISSES)
def test_what_needs_everything_stays(body):
    assert_stays(build(body, SHAPE), NAME, SILENT)


def test_a_slice_that_lets_an_empty_sequence_pass_stays():
    assert_stays(build(lambda op, x: last(op, dense(op, x), False), (1, -1, 32)), NAME, SILENT)


def test_it_stays_where_the_slices_would_cost_more():
    assert_stays(
        build(lambda op, x, y: token(op, op.ADD(x, y)), (1, 4, 8), (1, 4, 8)), NAME, SILENT
    )


def test_a_chain_longer_than_one_plan_is_done_in_several():
    def body(op, x):
        for _ in range(300):
            x = op.SIN(x)
        return token(op, x)

    assert set(shapes_of(assert_fires(build(body, SHAPE), NAME), "SIN")) == {(1, 1, 32)}


def test_slices_in_a_row_move_up_as_one():
    def body(op, x):
        for _ in range(20):
            x = token(op, dense(op, x), 1, x.shape[1] - 1)
        return x

    data = build(body, SHAPE)
    assert shapes_of(assert_fires(data, NAME), "SLICE") == [(1, 4, 32)]
    assert len(run_passes(data, NAME)[1].rewrites) == 1


def test_by_default_it_is_verified_and_leaves_whole_norms():
    data = build(lambda op, x: token(op, norm(op, block(op, block(op, x), CAUSAL)), 23), SHAPE)
    result = circlepass.optimize(data, strict=True)
    circlepass.assert_parity(data, result.data, strict=True)
    assert_same_values(data, result.data)
    assert shapes_of(result.data, "GELU") == [(1, 24, 64), (1, 1, 64)]
    sites = run_passes(result.data)[1].sites
    assert [each.state for each in sites if "norm" in each.kind.lower()] == ["already_best"] * 5
