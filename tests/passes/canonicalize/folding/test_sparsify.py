import numpy as np
import pytest

from circlepass.errors import UsageError
from circlepass.formats import load
from circlepass.ir import DType, Quantization, Value
from circlepass.passes.canonicalize.folding.sparsify import Sparsify
from circlepass.rewrite import Pass
from tests.support import SILENT, assert_fires, assert_stays, build, run, run_passes, weights
from tests.support.runtimes import run_in


def holey(*shape):
    numbers = weights(*shape)
    return np.where(numbers > 0.8, numbers, 0)


def model_with(array, quantization=None):
    def body(op, x):
        stored = Value.constant(array, "w", quantization)
        return op.ADD(x, stored if array.dtype == np.float32 else op.DEQUANTIZE(stored))

    return build(body, (1,))


def sparsify(order=(0, 1), formats="ds", block_size=(), block_map=(), name="w"):
    return [Pass("sparsify", "", Sparsify(name, order, tuple(formats), block_size, block_map))]


def stored(data):
    return next(value for value in load(data).main.values if value.name == "w")


@pytest.mark.parametrize(
    ("array", "settings"),
    [
        (holey(8, 12), {}),
        (holey(8, 12), {"order": (1, 0), "formats": "ss"}),
        (holey(8, 12), {"order": (0, 1, 2), "block_size": (4,), "block_map": (1,)}),
        (holey(8, 12), {"order": (0, 1, 2, 3), "block_size": (2, 3), "block_map": (0, 1)}),
        (holey(8, 12), {"order": (1, 0, 3, 2), "block_size": (2, 3), "block_map": (0, 1)}),
        (holey(4, 3, 2), {"order": (0, 1, 2), "formats": "sds"}),
        (holey(2, 70_000), {}),
        (np.zeros((4, 4), np.float32), {}),
    ],
)
def test_litert_and_fold_densify_both_read_back_what_was_stored(array, settings):
    sparse = assert_fires(model_with(array), sparsify(**settings), {"DENSIFY": 1, "ADD": 1})
    assert stored(sparse).sparsity
    assert_stays(sparse, "fold_constants", SILENT)
    dense = assert_fires(sparse, "fold_densify", {"ADD": 1})
    np.testing.assert_array_equal(load(dense).main.nodes[0].inputs[1].array, array)


@pytest.mark.parametrize(("dtype", "scheme"), [(np.float16, None), (np.int8, Quantization.of(0.5))])
def test_narrow_types_stay_narrow_until_they_are_dequantized(dtype, scheme):
    array = (9 * holey(8, 12)).astype(dtype)
    sparse = assert_fires(model_with(array, scheme), sparsify())
    assert len(stored(sparse).buffer) == np.count_nonzero(array) * array.itemsize
    assert_fires(sparse, "fold_densify", {"DEQUANTIZE": 1, "ADD": 1}, target="litert")
    assert_fires(sparse, ["fold_densify", "fold_dequantize"], {"ADD": 1}, target="litert")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"formats": "dx"}, "d or s"),
        ({"formats": "dsd"}, "2 dimensions"),
        ({"order": (0, 0)}, "traversal order"),
        ({"order": (0, 1, 2), "block_size": (5,), "block_map": (1,)}, "do not divide"),
        ({"order": (0, 1, 2), "block_size": (0,), "block_map": (1,)}, "do not divide"),
        ({"order": (0, 1, 2), "block_size": (2,), "block_map": (2,)}, "block map"),
        ({"order": (0, 1, 2), "block_size": (2, 2), "block_map": (1,)}, "differ in length"),
    ],
)
def test_settings_that_do_not_fit_are_refused(settings, message):
    with pytest.raises(UsageError, match=message):
        run_passes(model_with(holey(8, 12)), sparsify(**settings))


def test_a_type_that_no_runtime_densifies_is_refused():
    data = build(lambda op: op.NEG(Value.constant(np.eye(4, dtype=DType.INT32.numpy), "w")))
    with pytest.raises(UsageError, match="int32"):
        run_passes(data, sparsify())


def test_an_unknown_name_changes_nothing_and_says_so():
    _, outcome = run_passes(model_with(holey(8, 12)), sparsify(name="other"))
    assert not outcome.rewrites
    assert "'other'" in outcome.notes[0]


def test_sparse_data_is_never_read_as_dense():
    model = load(run_passes(model_with(holey(8, 12)), sparsify())[0])
    densify, _ = model.main.nodes
    sparse = densify.inputs[0].detached()
    for body in (lambda op: op.RESHAPE(sparse, [96]), lambda op: op.MUL(sparse, 2)):
        assert_stays(build(body), ["fold_constants", "fold_dequantize"], "sparse")


def test_damaged_indices_are_not_folded():
    model = load(run_passes(model_with(holey(8, 12)), sparsify())[0])
    sparse = model.main.nodes[0].inputs[0].detached()
    _, indices = sparse.sparsity["dim_metadata"][1]["array_indices"]
    indices["values"] = indices["values"] + 12
    assert_stays(build(lambda op: op.NEG(op.DENSIFY(sparse))), "fold_densify", "only the runtime")


def layer(format, rows=3):
    def body(op, x):
        return op.FULLY_CONNECTED(x, Value.constant(holey(32, 8), "w"), weights(32))

    return build(body, (rows, 8), format=format)


@pytest.mark.parametrize(
    ("settings", "densifies"),
    [
        ({}, False),
        ({"order": (0, 1, 2), "block_size": (4,), "block_map": (1,)}, False),
        ({"order": (0, 1, 2, 3), "block_size": (16, 1), "block_map": (0, 1)}, True),
        ({"order": (1, 0)}, True),
    ],
)
def test_a_layer_reads_sparse_weights_itself_where_litert_has_a_kernel(settings, densifies):
    after = assert_fires(layer("tflite"), sparsify(**settings))
    nodes = [(node.op, node.version) for node in load(after).nodes()]
    assert nodes[0] == (("DENSIFY", 1) if densifies else ("FULLY_CONNECTED", 8))


def test_onert_gets_its_own_blocks_for_the_one_row_that_it_computes_right():
    blocks, row = sparsify((0, 1, 2, 3), "ds", (16, 1), (0, 1)), [weights(1, 8)]
    after, _ = run_passes(layer("circle", rows=1), blocks)
    expected = run(layer("circle", rows=1), row)
    np.testing.assert_allclose(run_in("onert", after, row), expected, atol=1e-5)
    assert_fires(layer("circle"), blocks, {"DENSIFY": 1, "FULLY_CONNECTED": 1})


def test_fold_densify_in_the_same_run_does_not_undo_it():
    after, _ = run_passes(model_with(holey(8, 12)), [*sparsify(), "fold_densify"])
    assert stored(after).sparsity
