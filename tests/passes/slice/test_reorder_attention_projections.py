import pytest

from circlepass.ir import Activation
from tests.passes.slice.blocks import HEADS, work
from tests.support import SILENT, assert_fires, assert_stays, build, ops_of, weights
from tests.support.elsewhere import compare, loss
from tests.support.layers import half, int8, plain

NAME = "reorder_attention_projections"
TOKENS, WIDTH, DEPTH = 96, 64, 16


def projected(op, x, seed, store=plain, bias=True, **options):
    matrix = store(op, weights(HEADS * DEPTH, WIDTH, seed=seed) / 8)
    return op.FULLY_CONNECTED(x, matrix, weights(HEADS * DEPTH) if bias else None, **options)


def heads(op, x, seed, order=(0, 2, 1, 3), **layer):
    return op.TRANSPOSE(
        op.RESHAPE(projected(op, x, seed, **layer), [*x.shape[:2], HEADS, DEPTH]), order
    )


def attend(op, queries, x, **layer):
    scores = op.BATCH_MATMUL(queries, heads(op, x, 1, **layer), adj_y=True)
    shares = op.SOFTMAX(op.MUL(scores, 0.1), beta=1.0)
    return op.BATCH_MATMUL(shares, heads(op, x, 2, **layer))


def model(body=attend, batch=1, rows=1, tokens=TOKENS, **layer):
    shapes = (batch, HEADS, rows, DEPTH), (batch, tokens, WIDTH)
    return build(lambda op, queries, x: body(op, queries, x, **layer), *shapes)


@pytest.mark.parametrize(
    "form",
    [
        {},
        {"batch": 3, "rows": 2},
        {"tokens": -1},
        {"bias": False},
        {"keep_num_dims": True},
        {"store": half},
    ],
    ids=lambda options: ", ".join(options) or "plain",
)
def test_keys_and_values_are_never_computed(form):
    data = model(**form)
    after = assert_fires(data, NAME)
    assert "FULLY_CONNECTED" not in ops_of(after)
    assert work(after) < work(data) / 4
    assert len(after) < len(data) + weights(HEADS * DEPTH, WIDTH).nbytes / 2


def test_a_dynamic_batch():
    def body(op, x):
        first = op.SLICE(x, [0, 0, 0], [-1, 1, WIDTH])
        return attend(op, heads(op, first, 3), x)

    assert ops_of(assert_fires(build(body, (-1, TOKENS, WIDTH)), NAME))["FULLY_CONNECTED"] == 1


def test_transposed_operands_and_shares_that_do_not_sum_to_one():
    def body(op, queries, x):
        shares = op.LOGISTIC(op.BATCH_MATMUL(queries, heads(op, x, 1, (0, 2, 3, 1))))
        return op.BATCH_MATMUL(shares, heads(op, x, 2, (0, 2, 3, 1)), adj_y=True)

    assert "FULLY_CONNECTED" not in ops_of(assert_fires(model(body), NAME))


def test_heads_that_are_stacked_with_the_batch():
    def body(op, queries, x):
        keys = op.RESHAPE(heads(op, x, 1), [2 * HEADS, TOKENS, DEPTH])
        return op.BATCH_MATMUL(op.RESHAPE(queries, [2 * HEADS, 1, DEPTH]), keys, adj_y=True)

    assert "FULLY_CONNECTED" not in ops_of(assert_fires(model(body, batch=2), NAME))


def interleaved(op, queries, x):
    apart = op.RESHAPE(projected(op, x, 1), [1, TOKENS, DEPTH, HEADS])
    return op.BATCH_MATMUL(queries, op.TRANSPOSE(apart, [0, 3, 2, 1]))


def cached(op, queries, x):
    keys = heads(op, x, 1)
    return op.BATCH_MATMUL(queries, keys, adj_y=True), keys


@pytest.mark.parametrize(
    ("form", "because"),
    [
        ({"rows": 40}, SILENT),
        ({"body": interleaved}, SILENT),
        ({"body": cached}, SILENT),
        ({"fused_activation_function": Activation.RELU}, SILENT),
        ({"store": int8}, "quantized"),
    ],
)
def test_near_misses(form, because):
    assert_stays(model(**form), NAME, because)


def test_it_stays_whole_and_right_on_the_gpu():
    found = list(compare({"one": model(), "three": model(batch=3, store=half)}, runtimes=["gpu"]))
    assert [(loss(before, after), after.is_whole) for *_, before, after in found] == [
        (None, True)
    ] * 2
