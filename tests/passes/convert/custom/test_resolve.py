"""The interpreter cannot run the custom operators, so numpy says what they compute."""

import itertools

import numpy as np
import pytest
from flatbuffers import flexbuffers

from circlepass.formats import load
from circlepass.ir import DType, Value
from tests.support import assert_stays, build, ops_of, run, run_passes, tensor, weights

POOL = "resolve_customop_max_pool_with_argmax"
both_spellings = pytest.mark.parametrize("prefix", ["", "Flex"])


def field(number, payload):
    return bytes([number << 3 | 2, len(payload)]) + payload


def attr_value(item):
    if isinstance(item, bool):
        return bytes([5 << 3, item])
    return field(2, item.encode()) if isinstance(item, str) else field(1, field(3, bytes(item)))


def custom(op, name, inputs, results, **attributes):
    """`results` are shapes or tensors. The name's spelling decides how attributes are stored."""
    like = [each if isinstance(each, Value) else tensor(each) for each in results]
    node = op.node(f"CUSTOM:{name}", inputs, like=like)
    entries = [field(1, k.encode()) + field(2, attr_value(v)) for k, v in attributes.items()]
    node_def = field(1, b"name") + b"".join(field(5, entry) for entry in entries)
    stored = [name[4:], node_def.decode()] if name.startswith("Flex") else attributes
    node.custom_options = bytes(flexbuffers.Dumps(stored))
    return node.outputs


def assert_resolves(data, name, inputs, expected, leaves=None):
    """Named, and by default."""
    for passes in (name, None):
        after, outcome = run_passes(data, passes)
        assert not any(n.is_custom for n in load(after).nodes()), [m.miss for m in outcome.misses]
        assert passes is None or leaves in (None, ops_of(after))
        assert run_passes(after, passes)[0] == after
        for xnnpack in (False, True):
            for found, wanted in zip(run(after, inputs, xnnpack), expected, strict=True):
                assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype)
                tolerance = 1e-5 if wanted.dtype.kind == "f" else 0
                np.testing.assert_allclose(found, wanted, rtol=0, atol=tolerance)


@both_spellings
@pytest.mark.parametrize("dtype", [DType.FLOAT32, DType.INT32, DType.INT16])
def test_add(prefix, dtype):
    result = tensor([-1, 3], dtype)
    data = build(
        lambda op, *x: custom(op, f"{prefix}AddV2", x, [result]), result, tensor([3], dtype)
    )
    a, b = ((9 * weights(*shape)).astype(dtype.numpy) for shape in [(2, 3), (3,)])
    assert_resolves(data, "resolve_customop_add", [a, b], [a + b], {"ADD": 1})


def test_a_quantized_add_keeps_its_scales():
    x, y = tensor([3], DType.INT8, 0.5), tensor([3], DType.INT8, 1.0, 4)
    data = build(lambda op, *x: custom(op, "AddV2", x, [y]), x, x)
    codes = np.int8([-6, 0, 20])
    assert_resolves(data, "resolve_customop_add", [codes, codes], [codes + 4])


@pytest.mark.parametrize("dtype", [DType.INT64, DType.INT8, DType.FLOAT64])
def test_adds_that_stay(dtype):
    x = tensor([3], dtype)
    data = build(lambda op, *xs: custom(op, "AddV2", xs, [x]), x, x)
    assert_stays(data, "resolve_customop_add", "works on plain")


@pytest.mark.parametrize(
    ("other", "is_output", "broadcasts"), [((2, 3), False, 0), ((3,), False, 1), ((2, 3), True, 1)]
)
def test_a_broadcast_goes_only_where_the_add_does_its_work(other, is_output, broadcasts):
    def body(op, x, y):
        wide = op.BROADCAST_TO(x, [2, 3])
        return custom(op, "AddV2", [wide, y], [(2, 3)]) + [wide] * is_output

    x, y = weights(1, 3), weights(*other)
    wide = np.broadcast_to(x, (2, 3))
    leaves = {"ADD": 1} | dict.fromkeys(["BROADCAST_TO"] * broadcasts, 1)
    expected = [wide + y] + [wide] * is_output
    assert_resolves(build(body, (1, 3), other), "resolve_customop_add", [x, y], expected, leaves)


@both_spellings
@pytest.mark.parametrize(("left", "right"), [*itertools.product([False, True], repeat=2)])
@pytest.mark.parametrize(
    ("name", "flags", "a", "b"),
    [
        ("BatchMatMulV2", ("adj_x", "adj_y"), (2, 1, 3, 4), (5, 4, 6)),
        ("MatMul", ("transpose_a", "transpose_b"), (3, 4), (4, 6)),
        ("MatMul", ("transpose_a", "transpose_b"), (2, 3, 4), (4, 6)),
    ],
)
def test_products(prefix, left, right, name, flags, a, b):
    product = weights(*a) @ weights(*b)
    given = [weights(*s).swapaxes(-1, -2) if t else weights(*s) for s, t in [(a, left), (b, right)]]
    attributes = dict(zip(flags, (left, right), strict=True))
    data = build(
        lambda op, *x: custom(op, prefix + name, x, [product.shape], **attributes),
        *(each.shape for each in given),
    )
    assert_resolves(data, f"resolve_customop_{name.lower().removesuffix('v2')}", given, [product])


@both_spellings
@pytest.mark.parametrize("index", [np.int32, np.int64])
def test_split_keeps_its_order_past_an_unused_result(prefix, index):
    def body(op, x):
        operands = [x, index([1, -1, 3]), index(-1)]
        return custom(op, f"{prefix}SplitV", operands, [(2, 1), (2, 2), (2, 3)])[::-2]

    x = weights(2, 6)
    assert_resolves(build(body, x.shape), "resolve_customop_splitv", [x], [x[:, 3:], x[:, :1]])


@both_spellings
def test_broadcast(prefix):
    data = build(
        lambda op, x: custom(op, f"{prefix}BroadcastTo", [x, np.int64([2, 3])], [(2, 3)]), (3,)
    )
    expected = [np.broadcast_to(weights(3), (2, 3))]
    assert_resolves(data, "resolve_former_customop", [weights(3)], expected, {"BROADCAST_TO": 1})


def pooled(x, window, strides, padding, with_batch):
    starts = []
    for size, k, s in zip(x.shape[1:3], window, strides, strict=True):
        count = -(-(size if padding == "SAME" else size - k + 1) // s)
        starts.append(np.arange(count) * s - max((count - 1) * s + k - size, 0) // 2)
    flat = np.arange(x.size).reshape(x.shape)
    best = np.zeros((len(x), *map(len, starts), x.shape[3]), np.int64)
    for n, i, j, c in np.ndindex(best.shape):
        top, left = starts[0][i], starts[1][j]
        inside = flat[n, max(top, 0) : top + window[0], max(left, 0) : left + window[1], c].ravel()
        best[n, i, j, c] = inside[x.ravel()[inside].argmax()]
    return x.ravel()[best], best if with_batch else best % x[0].size


def pool_model(x, shape, window, strides, padding, with_batch=False, index=DType.INT32, prefix=""):
    attributes = {"ksize": [1, *window, 1], "strides": [1, *strides, 1], "padding": padding}
    attributes["include_batch_in_index"] = with_batch
    results = [shape, tensor(shape, index)]
    return build(
        lambda op, x: custom(op, f"{prefix}MaxPoolWithArgmax", [x], results, **attributes), x
    )


@pytest.mark.parametrize(
    ("shape", "window", "strides", "padding", "with_batch", "index", "prefix"),
    [
        ((1, 9, 9, 1), (4, 4), (2, 2), "SAME", False, DType.INT32, ""),
        ((1, 7, 10, 3), (5, 2), (1, 3), "SAME", False, DType.INT64, "Flex"),
        ((2, 7, 6, 2), (3, 1), (2, 1), "VALID", True, DType.INT32, "Flex"),
        ((2, 8, 45, 2), (3, 41), (3, 2), "VALID", False, DType.INT64, ""),
    ],
)
@pytest.mark.parametrize("ties", [False, True])
def test_max_pool_with_argmax(shape, window, strides, padding, with_batch, index, prefix, ties):
    x = weights(*shape).round() - 3 if ties else weights(*shape)
    values, indices = pooled(x, window, strides, padding, with_batch)
    data = pool_model(shape, values.shape, window, strides, padding, with_batch, index, prefix)
    assert_resolves(data, POOL, [x], [values, indices.astype(index.numpy)])


def test_infinities_do_not_spoil_a_window_and_padding_never_wins():
    x = np.full((1, 4, 4, 1), -np.inf, np.float32)
    x[0, 3, 3], x[0, 3, 2], x[0, 3, 0] = np.inf, np.finfo(np.float32).max, np.finfo(np.float32).min
    arguments = (3, 3), (1, 1), "SAME", False
    after, _ = run_passes(pool_model(x.shape, x.shape, *arguments), POOL)
    np.testing.assert_array_equal(run(after, [x])[1], pooled(x, *arguments)[1])


@pytest.mark.parametrize(
    ("shape", "window", "padding", "because"),
    [
        ((1, -1, 4, 1), (2, 2), "SAME", "not fixed"),
        ((1, 4, 4, 1), (2, 2), "EXPLICIT", "padding"),
        ((1, 4, 4, 1), (0, 2), "SAME", "[1, h, w, 1]"),
        ((1, 4, 2**23, 1), (3, 3), "SAME", "too large"),
    ],
)
def test_pools_that_stay(shape, window, padding, because):
    assert_stays(pool_model(shape, shape, window, (1, 1), padding), POOL, because)


@both_spellings
def test_damaged_attributes_never_crash_a_pass(prefix):
    def damaged(position, byte):
        def body(op, a, b):
            [result] = custom(op, f"{prefix}MatMul", [a, b], [(2, 2)], transpose_a=True)
            options = bytearray(result.producer.custom_options)
            options[position % len(options)] = byte
            result.producer.custom_options = bytes(options)
            return result

        return run_passes(build(body, (2, 2), (2, 2)), "resolve_customop_matmul")[1]

    outcomes = [damaged(position, byte) for position in range(40) for byte in (0, 0x7F, 0xFF)]
    assert any("cannot be read" in each.miss.reason for found in outcomes for each in found.misses)
    assert all(found.rewrites or found.misses for found in outcomes)


def test_an_operator_that_nothing_reads_does_not_keep_the_model_from_running():
    def body(op, x):
        custom(op, "BroadcastTo", [x, [2, 4]], [(2, 4)])
        return op.NEG(x)

    assert ops_of(run_passes(build(body, (1, 4)))[0]) == {"NEG": 1}
