import numpy as np
import pytest

from circlepass.formats import load
from tests.passes.fuse.norms.spellings import RELU
from tests.support import SILENT, assert_fires, assert_stays, build, ops_of, run_passes, weights
from tests.support.resizing import outcomes_when_resized, with_fixed_sizes

PASS, SHAPE, ROW, ROWS = "fuse_rope", (2, 2, 4, 8), (1, 1, 1, 8), (1, 1, 4, 8)
CHAIN = {"SPLIT": 1, "CONCATENATION": 1, "MUL": 2, "ADD": 1}


def strided(op, x, begin, end, stride=1):
    bounds = [0, 0, 0, begin], [0, 0, 0, end], [1, 1, 1, stride]
    return op.STRIDED_SLICE(x, *bounds, begin_mask=7, end_mask=7)


HALVES = {
    "strided": lambda op, x: (strided(op, x, 0, 4), strided(op, x, -4, 99)),
    "slice": lambda op, x: [op.SLICE(x, [0, 0, 0, n], [-1, -1, -1, 4]) for n in (0, 4)],
    "split": lambda op, x: op.node("SPLIT", [3, x], {"num_splits": 2}).outputs,
    "ellipsis": lambda op, x: [
        op.STRIDED_SLICE(x, [0, n], [0, n + 4], [1, 1], ellipsis_mask=1) for n in (0, 4)
    ],
}


def rope(op, x, table=ROW, halves=HALVES["strided"], tables=None, **options):
    cos, sin = tables or (weights(*table), weights(*table, seed=1))
    lower, upper = halves(op, x)
    turned = op.CONCATENATION(op.MUL(upper, -1), lower, axis=-1)
    return op.ADD(op.MUL(sin, turned), op.MUL(cos, x), **options)


@pytest.mark.parametrize("halves", HALVES)
@pytest.mark.parametrize("shape", [SHAPE, (-1, 2, 4, 8)])
@pytest.mark.parametrize(
    ("format", "table", "leaves"),
    [
        ("circle", ROW, {"ROPE": 1}),
        ("circle", (8,), {"ROPE": 1}),
        ("circle", ROWS, CHAIN),
        ("tflite", ROW, CHAIN),
    ],
)
def test_only_one_row_at_fixed_sizes_becomes_the_operator(format, table, leaves, shape, halves):
    data = build(lambda op, x: rope(op, x, table, HALVES[halves]), shape, format=format)
    target = "litert" if format == "tflite" else None
    assert_fires(data, PASS, CHAIN if -1 in shape else leaves, target=target)


@pytest.mark.parametrize(("table", "leaves"), [(ROW, {"ROPE": 1}), (ROWS, CHAIN | {"NEG": 1})])
def test_computed_tables(table, leaves):
    data = build(lambda op, x, *t: rope(op, x, tables=t), SHAPE, table, table, format="circle")
    assert_fires(data, PASS, leaves)


def rotated_apart(cos, sin):
    def body(op, x):
        c, s, (lower, upper) = op.constant(cos), op.constant(sin), HALVES["slice"](op, x)
        first = op.SUB(op.MUL(lower, c), op.MUL(upper, s))
        return op.CONCATENATION(first, op.ADD(op.MUL(upper, c), op.MUL(lower, s)), axis=3)

    return build(body, SHAPE, format="circle")


@pytest.mark.parametrize(("rows", "leaves"), [(1, {"ROPE": 1}), (4, CHAIN)])
def test_halves_that_are_rotated_apart(rows, leaves):
    assert_fires(rotated_apart(weights(rows, 4), weights(rows, 4, seed=1)), PASS, leaves)


def test_halves_with_unlike_tables_stay():
    assert_stays(rotated_apart(weights(1, 4), weights(4, 4)), PASS, "differ in shape")


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_layers_go_on_sharing_one_table_of_the_same_type(dtype):
    def body(op, x):
        tables = [op.constant(weights(9000, 8, seed=seed).astype(dtype)) for seed in (0, 1)]
        tables = [op.DEQUANTIZE(each) for each in tables] if dtype is np.float16 else tables
        return rope(op, rope(op, x, tables=tables), tables=tables)

    after = assert_fires(build(body, (1, 1, 9000, 8)), PASS, target="litert")
    tables = [v for v in load(after).main.values if v.buffer is not None and v.size > 8]
    assert [each.array.dtype for each in tables] == [dtype] * 2
    assert ops_of(after)["MUL"] == 4


@pytest.mark.parametrize("format", ["tflite", "circle"])
def test_the_last_activation_is_kept(format):
    assert_fires(build(lambda op, x: rope(op, x, **RELU), SHAPE, format=format), PASS)


@pytest.mark.parametrize(
    ("halves", "because"),
    [
        (lambda op, x: HALVES["slice"](op, x)[::-1], SILENT),
        (lambda op, x: HALVES["slice"](op, op.ABS(x)), SILENT),
        (lambda op, x: (strided(op, x, 0, 4), strided(op, op.ABS(x), 4, 8)), SILENT),
        (lambda op, x: (strided(op, x, 0, 8, 2), strided(op, x, 1, 8, 2)), SILENT),
        (lambda op, x: (strided(op, x, 0, 4), strided(op, x, 3, 7)), "not its half"),
        (lambda op, x: (strided(op, x, 0, 3), strided(op, x, 3, 8)), SILENT),
        (lambda op, x: (op.MUL(strided(op, x, 0, 4), -1, **RELU), strided(op, x, 4, 8)), "RELU"),
    ],
)
def test_other_slices_stay(halves, because):
    data = build(lambda op, x: rope(op, x, halves=halves), SHAPE, format="circle")
    assert_stays(data, PASS, because)


def test_tables_that_enlarge_the_result_stay():
    data = build(lambda op, x: rope(op, x, ROWS), (1, 2, 1, 8), format="circle")
    assert_stays(data, PASS, "larger shape")


def pairs(op, x):
    return op.RESHAPE(x, [*x.shape[:3], 4, 2])


ALTERNATES = {
    "strided": lambda op, x: [strided(op, x, n, 99, 2) for n in (0, 1)],
    "unpacked": lambda op, x: op.node("UNPACK", [pairs(op, x)], {"num": 2, "axis": 4}).outputs,
    "split": lambda op, x: op.node("SPLIT", [4, pairs(op, x)], {"num_splits": 2}).outputs,
}


def interleaved(op, x, parts, is_apart=False):
    even, odd = parts(op, x)

    def joined(first, second):
        if first.rank == 5:
            return op.RESHAPE(op.CONCATENATION(first, second, axis=4), x.shape)
        return op.RESHAPE(op.PACK(first, second, axis=-1, values_count=2), x.shape)

    if not is_apart:
        turned = joined(op.NEG(odd), even)
        return op.ADD(op.MUL(x, weights(*ROWS)), op.MUL(turned, weights(*ROWS, seed=1)))
    cos, sin = (op.constant(weights(*even.shape[2:], seed=n)) for n in (0, 1))
    first = op.SUB(op.MUL(even, cos), op.MUL(odd, sin))
    return joined(first, op.ADD(op.MUL(even, sin), op.MUL(odd, cos)))


@pytest.mark.parametrize("is_apart", [False, True])
@pytest.mark.parametrize("parts", ALTERNATES)
def test_interleaved_pairs_are_swapped_at_once(parts, is_apart):
    def body(op, x):
        return interleaved(op, x, ALTERNATES[parts], is_apart)

    left = {"ADD": 1, "MUL": 2, "RESHAPE": 2, "REVERSE_V2": 1}
    assert_fires(with_fixed_sizes(build(body, SHAPE)), None, left)
    assert_fires(build(body, (-1, *SHAPE[1:])), PASS)


@pytest.mark.parametrize(
    "parts",
    [
        lambda op, x: ALTERNATES["strided"](op, x)[::-1],
        lambda op, x: [strided(op, x, 0, 8, 2), strided(op, op.SIN(x), 1, 8, 2)],
        HALVES["slice"],
    ],
)
def test_other_parts_are_not_interleaved(parts):
    assert_stays(build(lambda op, x: interleaved(op, x, parts), SHAPE), PASS, SILENT)


def test_the_halves_follow_an_input_that_is_resized():
    data = with_fixed_sizes(build(rope, SHAPE), [3])
    after, outcome = run_passes(data)
    assert PASS in {each.pass_name for each in outcome.rewrites}
    assert outcomes_when_resized(data, after).keys() == {"right"}
