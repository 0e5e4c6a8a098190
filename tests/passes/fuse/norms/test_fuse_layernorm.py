import json

import numpy as np
import pytest

from circlepass.formats import load
from circlepass.ir import Activation, DType
from tests.passes.fuse.norms.spellings import (
    BETA,
    GAMMA,
    RELU,
    SHAPE,
    TAILS,
    VARIANCES,
    layernorm,
    mean,
    rmsnorm,
    sites,
)
from tests.support import (
    SHARED,
    SILENT,
    assert_fires,
    assert_same_values,
    assert_stays,
    build,
    ops_of,
    run_passes,
    shared_files,
    tensor,
    weights,
)
from tests.support.resizing import with_fixed_sizes

BOTH = ["fuse_layernorm", "fuse_rmsnorm"]
CHAIN = {"MEAN": 2, "SUB": 1, "SQUARE": 1, "ADD": 2, "RSQRT": 1, "MUL": 2}
KERNEL = {"MEAN": 1, "SUB": 1, "RMS_NORM": 1, "ADD": 1}
RMS_CHAIN = {"SQUARE": 1, "MEAN": 1, "ADD": 1, "RSQRT": 1, "MUL": 2}
FORMS = pytest.mark.parametrize(("format", "leaves"), [("tflite", CHAIN), ("circle", KERNEL)])


@FORMS
@pytest.mark.parametrize("tail", TAILS)
@pytest.mark.parametrize("variance", VARIANCES)
def test_each_variance_with_each_tail(variance, tail, format, leaves):
    data = build(lambda op, x: layernorm(op, x, variance, tail), SHAPE, format=format)
    after = assert_fires(data, BOTH, leaves)
    assert sites(run_passes(data, BOTH)[1]) == [("layernorm", "rewritten")]
    assert sites(run_passes(after, BOTH)[1]) == [("layernorm", "already_best")]


@pytest.mark.parametrize("variance", ["moments", "one_pass"])
@pytest.mark.parametrize("scaled", [lambda op, s: op.DIV(s, 7), lambda op, s: op.MUL(1 / 7, s)])
def test_a_sum_and_a_division_are_a_mean(scaled, variance):
    def body(op, x):
        def average(value):
            return scaled(op, op.SUM(value, [2], keep_dims=True))

        return layernorm(op, x, variance, g=weights(7), b=weights(7), average=average)

    assert_fires(build(body, (2, 3, 7)), BOTH, CHAIN)


@pytest.mark.parametrize("format", ["tflite", "circle"])
@pytest.mark.parametrize(
    ("shape", "axes", "parameters"),
    [
        ((8,), [0], (8,)),
        ((4, 8), [1], (8,)),
        ((4, 8), [1], (1, 1, 8)),
        ((2, 4, 4), [1], (4,)),
        ((2, 4, 4), [1], (4, 1)),
        ((2, 3, 8), [1, 2], (1, 3, 8)),
        ((2, 3, 8), [1, 2], (8,)),
        ((2, 3, 8), [2], (3, 8)),
        ((2, 2, 3, 8), [2, 3], (3, 8)),
        ((-1, -1, 8), [2], (8,)),
        ((-1, 8), [1], (8,)),
        ((-1, -1), [1], ()),
    ],
)
def test_any_axes_and_shapes(shape, axes, parameters, format):
    g, b = weights(*parameters), weights(*parameters, seed=1)
    data = build(lambda op, x: layernorm(op, x, axes=axes, g=g, b=b), shape, format=format)
    assert ops_of(assert_fires(data, BOTH)).total() <= 9


@FORMS
@pytest.mark.parametrize("shape", [(1, 8, 8), (-1, 8, 8), (-1, -1, 8)])
def test_dropped_dimensions_are_followed(shape, format, leaves):
    def body(op, x):
        def average(value):
            if shape[1] > 0:
                return op.RESHAPE(
                    op.MEAN(value, [0, 2] if shape[0] == 1 else [2]), [shape[0], 8, 1]
                )
            kept = op.CONCATENATION(op.SLICE(op.SHAPE(x, out_type=2), [0], [2]), [1], axis=0)
            return op.RESHAPE(op.MEAN(value, [2]), kept)

        return layernorm(op, x, average=average)

    assert_fires(build(body, shape, format=format), BOTH, CHAIN if -1 in shape else leaves)


@FORMS
@pytest.mark.parametrize("batch", [1, 2, -1])
def test_the_batch_norm_detour_of_keras_2_goes(batch, format, leaves):
    def body(op, x):
        folded = op.TRANSPOSE(op.RESHAPE(x, [1, -1, 8, 1]), [0, 2, 3, 1])
        y = layernorm(
            op, folded, "squared_difference", g=1, b=0, average=lambda v: op.MEAN(v, [0, 1, 2])
        )
        y = op.RESHAPE(op.TRANSPOSE(y, [0, 3, 1, 2]), [batch, 3, 8])
        return op.ADD(op.MUL(y, GAMMA), BETA)

    assert_fires(build(body, (batch, 3, 8), format=format), BOTH, CHAIN if batch < 0 else leaves)


def test_a_norm_in_float64_is_explained():
    data = build(lambda op, x: layernorm(op, op.CAST(x, like=tensor(SHAPE, DType.FLOAT64))), SHAPE)
    assert_stays(data, BOTH, "not float32")


def test_float16_constants_stay_float16():
    def body(op, x):
        g, b, eps = (op.DEQUANTIZE(np.float16(each)) for each in (GAMMA, BETA, 1e-5))
        return layernorm(op, x, g=g, b=b, eps=eps)

    assert_fires(build(body, SHAPE), BOTH, CHAIN | {"DEQUANTIZE": 2})


def test_casts_from_float16_stay_around_it():
    def body(op, x):
        y = layernorm(op, op.CAST(x, like=tensor(SHAPE)))
        return op.CAST(op.CAST(y, like=tensor(SHAPE, DType.FLOAT16)), like=tensor(SHAPE))

    assert_fires(build(body, tensor(SHAPE, DType.FLOAT16)), BOTH, CHAIN | {"CAST": 3})


def test_a_detour_through_float64_which_no_kernel_runs_goes():
    def body(op, x):
        y = layernorm(op, op.CAST(x, like=tensor(SHAPE, DType.FLOAT64)))
        return op.CAST(y, like=tensor(SHAPE))

    after, _ = run_passes(build(body, SHAPE), BOTH)
    assert ops_of(after) == CHAIN
    assert_same_values(build(layernorm, SHAPE), after)


@FORMS
def test_scale_and_bias_may_be_inputs(format, leaves):
    data = build(lambda op, x, g, b: layernorm(op, x, g=g, b=b), SHAPE, (8,), (8,), format=format)
    assert_fires(data, BOTH, leaves)


def inner(op, kind, position=0):
    return [node.output for node in op.nodes if node.op == kind][position]


@pytest.mark.parametrize("format", ["tflite", "circle"])
@pytest.mark.parametrize(
    ("kind", "position", "in_circle"),
    [("MEAN", 0, 4), ("SUB", 0, 4), ("SUB", 1, 9), ("RSQRT", 0, 9)],
)
def test_a_statistic_that_is_an_output_comes_from_the_new_chain(kind, position, in_circle, format):
    data = build(lambda op, x: [layernorm(op, x), inner(op, kind, position)], SHAPE, format=format)
    target, count = (None, in_circle) if format == "circle" else ("litert", 9)
    assert ops_of(assert_fires(data, BOTH, target=target)).total() == count


def test_shape_may_read_the_centred_value_and_the_result():
    def body(op, x):
        y = layernorm(op, x)
        return [y, op.SHAPE(y, out_type=2), op.SHAPE(inner(op, "SUB"), out_type=2)]

    assert_fires(build(body, (-1, -1, 8)), BOTH, CHAIN | {"SHAPE": 2}, target="litert")


def test_an_inner_value_that_holds_on_to_the_old_chain_is_explained():
    data = build(lambda op, x: [layernorm(op, x), inner(op, "MUL", 1), inner(op, "SUB", 2)], SHAPE)
    assert_stays(data, BOTH, "also used elsewhere")
    assert sites(run_passes(data, BOTH)[1]) == [("layernorm", "left")]


def test_two_tails_share_one_set_of_statistics():
    def body(op, x):
        y, m, inverse = layernorm(op, x), inner(op, "MEAN"), inner(op, "RSQRT")
        return [y, op.SUB(op.MUL(x, inverse), op.MUL(m, inverse))]

    assert_fires(build(body, SHAPE), BOTH, CHAIN | {"MUL": 3})


@pytest.mark.parametrize("format", ["tflite", "circle"])
@pytest.mark.parametrize("activation", [Activation.RELU, Activation.RELU6, Activation.TANH])
def test_an_activation_stays_between_scale_and_bias(activation, format):
    def body(op, x):
        y = op.MUL(rmsnorm(op, x), GAMMA, fused_activation_function=activation)
        return op.ADD(y, BETA)

    assert_fires(build(body, SHAPE, format=format), BOTH)


@pytest.mark.parametrize("format", ["tflite", "circle"])
def test_a_scale_that_enlarges_the_result_stays_outside(format):
    data = build(lambda op, x: op.MUL(rmsnorm(op, x), weights(3, 1, 8)), (2, 8), format=format)
    assert load(assert_fires(data, BOTH)).main.outputs[0].shape == (3, 2, 8)


@pytest.mark.parametrize("shift", [12582912, 12582912 + 2 * np.arange(8)])
def test_shifts_that_round_on_purpose_are_not_summed(shift):
    def body(op, x):
        large = op.constant(shift, DType.FLOAT32)
        return op.SUB(op.ADD(layernorm(op, x, b=0), large), large)

    assert_fires(build(body, SHAPE), BOTH, CHAIN | {"SUB": 2})


def not_norms():
    def spelt(op, x, m=None, v=None, root=lambda op, v: op.SQRT(op.ADD(v, 1e-3))):
        d = op.SUB(x, m or mean(op, x))
        return op.DIV(d, root(op, v or mean(op, op.POW(d, 2))))

    return {
        "epsilon outside": lambda op, x: spelt(op, x, root=lambda op, v: op.ADD(op.SQRT(v), 0.1)),
        "cube root": lambda op, x: spelt(op, x, root=lambda op, v: op.POW(v, 0.33)),
        "uncentred variance": lambda op, x: spelt(op, x, v=mean(op, op.POW(x, 2))),
        "a multiple": lambda op, x: spelt(op, x, root=lambda op, v: op.SQRT(op.MUL(v, 1.4))),
        "unlike axes": lambda op, x: spelt(
            op, x, v=mean(op, op.SQUARED_DIFFERENCE(x, mean(op, x)), [1])
        ),
        "statistics across the rows": lambda op, x: layernorm(
            op, x, g=2, b=1, average=lambda value: op.MEAN(value, [2])
        ),
        "clamped square": lambda op, x: op.DIV(
            x, op.SQRT(op.ADD(mean(op, op.MUL(x, op.NEG(x), **RELU)), 1))
        ),
        "upside down": lambda op, x: op.DIV(op.SQRT(mean(op, op.POW(x, 2))), x),
        "a sum": lambda op, x: op.DIV(x, op.SQRT(op.SUM(op.POW(x, 2), [2], keep_dims=True))),
        "transposed": lambda op, x: op.DIV(
            op.TRANSPOSE(x, [1, 0, 2]), op.SQRT(mean(op, op.POW(x, 2)))
        ),
        "epsilons": lambda op, x: rmsnorm(op, x, eps=np.float32([[1], [2], [3], [4]])),
    }


@pytest.mark.parametrize("name", not_norms())
def test_lookalikes_stay_and_are_not_counted(name):
    data = build(not_norms()[name], (4, 4, 4), format="circle")
    assert_stays(data, BOTH, SILENT)
    assert not run_passes(data, BOTH)[1].sites


def test_an_instance_norm_is_shortened_but_not_counted():
    data = build(lambda op, x: layernorm(op, x, axes=[1, 2]), (2, 3, 3, 8))
    assert_fires(data, BOTH, CHAIN)
    assert not run_passes(data, BOTH)[1].sites


def test_a_shorter_form_that_would_touch_more_elements_is_not_taken():
    body = lambda op, x: layernorm(op, x, "squared_difference", axes=[1, 2])  # noqa: E731
    assert_stays(build(body, (1, 16, 16, 8)), BOTH, SILENT)


def test_each_pass_leaves_the_other_norm_alone():
    assert_stays(build(layernorm, SHAPE, format="circle"), "fuse_rmsnorm", SILENT)
    assert_stays(build(rmsnorm, SHAPE, format="circle"), "fuse_layernorm", SILENT)


@pytest.mark.parametrize(
    ("format", "target", "shape", "axes", "leaves"),
    [
        ("tflite", None, SHAPE, [2], RMS_CHAIN),
        ("circle", "litert", SHAPE, [2], RMS_CHAIN),
        ("circle", None, SHAPE, [1], RMS_CHAIN),
        ("circle", None, SHAPE, [2], {"RMS_NORM": 1}),
        ("circle", None, (2, 2, 3, 8), [3], {"RMS_NORM": 1}),
        ("circle", None, (3, 8), [1], {"RMS_NORM": 1, "RESHAPE": 2}),
    ],
)
def test_rmsnorm(format, target, shape, axes, leaves):
    data = build(lambda op, x: op.MUL(GAMMA, rmsnorm(op, x, axes)), shape, format=format)
    after = assert_fires(data, BOTH, leaves, target=target)
    assert sites(run_passes(after, BOTH, target)[1]) == [("rmsnorm", "already_best")]


def scaled_kernel(scale, gamma=(1.0,), is_shared=False, **options):
    def body(op, x):
        y = op.RMS_NORM(x, np.float32(gamma), epsilon=1e-3)
        return [op.MUL(scale, y, **options), *([y] if is_shared else [])]

    return build(body, (2, 8, 8), format="circle")


@pytest.mark.parametrize(
    ("data", "leaves"),
    [
        (scaled_kernel(GAMMA), {"RMS_NORM": 1}),
        (scaled_kernel(weights(1, 1, 8), BETA), {"RMS_NORM": 1}),
        (scaled_kernel(3, BETA), {"RMS_NORM": 1}),
        (scaled_kernel(GAMMA, **RELU), {"RMS_NORM": 1, "RELU": 1}),
    ],
    ids=["vector", "with gamma", "number", "activation"],
)
def test_a_scale_folds_into_gamma(data, leaves):
    assert_fires(data, "fuse_mul_with_rmsnorm", leaves)


def test_other_scales_do_not():
    assert_stays(scaled_kernel(weights(8, 1)), "fuse_mul_with_rmsnorm", "another axis")
    assert_stays(scaled_kernel(weights(1, 1, 1, 8)), "fuse_mul_with_rmsnorm", "shape would change")
    assert_stays(scaled_kernel(GAMMA, is_shared=True), "fuse_mul_with_rmsnorm", "graph output")


@shared_files("models/exporters")
def test_the_default_pipeline_counts_each_float_norm_of_the_exporters_once(path):
    entry = json.loads((SHARED / "models/exporters/manifest.json").read_text())[path.stem]
    data = path.read_bytes()
    if "composite" in path.stem:
        # Its norms are norms only for a batch of 1, and no size is proved through a composite.
        data = with_fixed_sizes(data)
    found = sites(run_passes(data)[1])
    for kind in ("layernorm", "rmsnorm"):
        states = [state for each, state in found if each == kind]
        assert len(states) == (0 if path.stem.endswith("int8") else entry[f"{kind}_sites"])
        assert "left" not in states


@pytest.mark.parametrize("format", ["tflite", "circle"])
@pytest.mark.parametrize("is_computed", [False, True])
def test_an_unbiased_variance_changes_only_gamma_and_epsilon(format, is_computed):
    def body(op, x, gamma):
        centred = op.SUB(x, mean(op, x))
        variance = op.DIV(op.SUM(op.POW(centred, 2), [2], keep_dims=True), 7)
        scaled = op.DIV(centred, op.SQRT(op.ADD(variance, 0.5)))
        return op.ADD(op.MUL(scaled, gamma if is_computed else weights(8)), weights(8, seed=1))

    after = assert_fires(build(body, (2, 3, 8), (8,), format=format), "fuse_layernorm")
    assert not {"DIV", "POW", "SUM"} & ops_of(after).keys()
    assert ops_of(after)["RMS_NORM"] == (format == "circle")
