"""With no target, a model gets no worse on the GPU or in tflite-runtime 2.14."""

import numpy as np
import pytest

import circlepass
from circlepass.formats import load
from circlepass.ir import DType
from tests.support import assert_fires, assert_stays, build, ops_of, run_passes, tensor, weights
from tests.support.command import invoke
from tests.support.elsewhere import loss, standings
from tests.support.models import SHARED, needs_shared
from tests.support.parity import random_inputs

RUNTIMES = ("gpu", "2.14", "2.14 plain")


def leaky_relu(slope):
    return lambda op, x: op.ADD(op.RELU(x), op.MUL(op.MINIMUM(x, 0), slope))


def rotary_embedding(op, x):
    x = op.RESHAPE(x, [1, 4, 12, 8])
    lower, upper = (op.SLICE(x, [0, 0, 0, start], [1, 4, 12, 4]) for start in (0, 4))
    turned = op.CONCATENATION(op.NEG(upper), lower, axis=3)
    return op.ADD(op.MUL(x, weights(1, 1, 12, 8)), op.MUL(turned, weights(1, 1, 12, 8, seed=1)))


def computed_weights(op, x, w):
    return op.FULLY_CONNECTED(x, w, None, keep_num_dims=True)


def positions_between_transposes(op, x):
    return op.TRANSPOSE(op.ADD(op.TRANSPOSE(x, [1, 0, 2]), weights(1, 6, 8)), [1, 0, 2])


def cropped_upsampling(op, x):
    options = {"padding": 1, "stride_h": 2, "stride_w": 2, "like": tensor((1, 9, 9, 4))}
    y = op.TRANSPOSE_CONV([1, 9, 9, 4], weights(4, 3, 3, 2), x, **options)
    return op.SLICE(y, [0, 1, 1, 0], [1, 7, 7, 4])


def padding_behind_a_refusal(op, x):
    """The GPU would get the PAD wrong, but takes the longer stretch after the EXPAND_DIMS."""
    x = op.RESHAPE(x, [2, 3, 4])
    x = op.PAD(op.BATCH_MATMUL(x, op.ABS(x), adj_y=True), [[0, 0], [1, 1], [0, 0]])
    return op.TANH(op.SIN(op.TANH(op.SIN(op.TANH(op.EXPAND_DIMS(x, 1))))))


def gated_by_the_first_piece(op, x):
    """Two readers keep the gate's steps out of the SPLIT's kernel. One HARD_SWISH would not."""
    gate, value = op.node("SPLIT", [3, op.TANH(x)], {"num_splits": 2}).outputs
    return op.MUL(op.SIN(op.MUL(gate, op.MUL(op.RELU6(op.ADD(gate, 3)), 1 / 6))), value)


PITFALLS = {
    "a gate on the first piece": (
        build(gated_by_the_first_piece, (1, 4, 4, 8)),
        {"TANH": 1, "SPLIT": 1, "ADD": 1, "MUL": 3, "SIN": 1},
    ),
    "a gentle slope": (
        build(leaky_relu(0.2), (1, 4, 6, 8)),
        {"LEAKY_RELU": 1},
    ),
    "a steep slope": (
        build(lambda op, x: leaky_relu(1.5)(op, op.RESHAPE(x, [1, 4, 6, 8])), (1, 192)),
        {"RESHAPE": 1, "PRELU": 1},
    ),
    "a rotary embedding": (
        build(rotary_embedding, (1, 384)),
        {"RESHAPE": 1, "SLICE": 2, "CONCATENATION": 1, "MUL": 2, "ADD": 1},
    ),
    "computed weights": (
        build(computed_weights, (2, 8, 4), (6, 4)),
        {"FULLY_CONNECTED": 1},
    ),
    "positions between transposes": (
        build(positions_between_transposes, (6, 1, 8)),
        {"TRANSPOSE": 2, "ADD": 1},
    ),
    "a folded operand": (
        build(lambda op, x: op.ADD(x, op.NEG(op.ABS(weights(3, 4)))), (3, 4)),
        {"NEG": 1, "ADD": 1},
    ),
    "a cropped transposed convolution": (
        build(cropped_upsampling, (1, 4, 4, 2)),
        {"TRANSPOSE_CONV": 1, "SLICE": 1},
    ),
    "a scalar": (
        build(lambda op, x: op.SQUEEZE(op.TANH(op.RESHAPE(x, [1])), squeeze_dims=(0,)), (1, 1)),
        {"RESHAPE": 1, "TANH": 1, "SQUEEZE": 1},
    ),
    "padding behind a refusal": (
        build(padding_behind_a_refusal, (1, 24)),
        {
            "RESHAPE": 1,
            "ABS": 1,
            "BATCH_MATMUL": 1,
            "PAD": 1,
            "EXPAND_DIMS": 1,
            "TANH": 3,
            "SIN": 2,
        },
    ),
}


def judged(runtime, *models, inputs=None):
    inputs = inputs or random_inputs(models[0])
    return standings(runtime, [(data, inputs) for data in models])


@pytest.mark.parametrize("name", PITFALLS)
def test_the_form_that_is_chosen(name):
    data, leaves = PITFALLS[name]
    assert ops_of(run_passes(data)[0]) == leaves


@pytest.mark.parametrize("runtime", RUNTIMES)
@pytest.mark.parametrize("name", PITFALLS)
def test_it_stays_right_and_whole(name, runtime):
    data, _ = PITFALLS[name]
    before, after = judged(runtime, data, run_passes(data)[0])
    assert max(before.error, after.error) < 1e-3
    assert loss(before, after) is None


@pytest.mark.parametrize("name", [name for name in PITFALLS if "slope" not in name])
def test_the_form_for_the_cpu_alone_is_worse_on_the_gpu(name):
    data, _ = PITFALLS[name]
    assert loss(*judged("gpu", data, run_passes(data, target="litert")[0]))


def test_a_token_of_a_dynamic_batch_is_still_picked_on_the_gpu():
    data = build(lambda op, x: op.GATHER(op.TANH(op.SIN(x)), np.int32(2), axis=1), (-1, 6, 4))
    after = assert_fires(data, None)
    inputs = random_inputs(data, dynamic_size=1)
    assert all(each.is_right for each in judged("gpu", data, after, inputs=inputs))


def skipping(op, x):
    return op.CONV_2D(x, weights(4, 1, 3, 4), weights(4), stride_h=2, stride_w=2)


def test_a_fault_that_computed_sizes_hide_in_the_old_runtime_is_mended():
    def flattened(op, x):
        y = skipping(op, x)
        batch = op.STRIDED_SLICE(
            op.SHAPE(y, out_type=DType.INT32), [0], [1], [1], shrink_axis_mask=1
        )
        sizes = op.PACK(batch, np.int32(8), values_count=2, axis=0)
        return op.RESHAPE(y, sizes, like=tensor((3, 8)))

    data = build(flattened, (3, 2, 3, 4))
    mended, exposed = (run_passes(data, target=each)[0] for each in (None, "litert"))
    assert ops_of(mended) == {"STRIDED_SLICE": 1, "CONV_2D": 1, "RESHAPE": 1}
    assert [each.is_right for each in judged("2.14", data, mended, exposed)] == [True, True, False]
    assert not run_passes(build(skipping, (3, 2, 3, 4)))[1].rewrites


def test_a_stride_past_several_taps_gets_margins():
    def body(op, x):
        return op.CONV_2D(x, weights(4, 2, 3, 4), weights(4), stride_h=4, stride_w=2)

    data = build(body, (1, 8, 5, 4))
    after = circlepass.optimize(data, ["avoid_older_faults"], oldest_runtime="2.14").data
    assert ops_of(after) == {"PAD": 1, "CONV_2D": 1}
    assert [each.is_right for each in judged("2.14", data, after)] == [False, True]
    unasked = circlepass.optimize(data, oldest_runtime="2.14").data
    kinds = [node.op for node in circlepass.load(unasked).nodes()]
    assert kinds == ["SPLIT_V", "SPLIT_V", "PAD", "CONV_2D"]  # It refuses other heights and widths.
    assert judged("2.14", data, unasked)[1].is_right


def large_factors(op, x):
    return op.MUL(op.MUL(op.MUL(op.MUL(x, 1e-3), op.TANH(x)), 1e3), 1e3)


def test_factors_merge_only_within_the_range_of_float16():
    data = build(large_factors, (1, 4, 8))
    merged = build(lambda op, x: op.MUL(op.MUL(op.MUL(x, 1e-3), op.TANH(x)), 1e6), (1, 4, 8))
    before, after, in_one = judged("gpu float16", data, run_passes(data)[0], merged)
    assert max(before.error, after.error) < 0.01 < in_one.error


def test_a_norm_keeps_the_scale_that_saves_it_from_overflow_in_float16():
    def norm(op, x):
        small = op.MUL(x, 1 / 64)
        mean = op.MEAN(small, [2], keep_dims=True)
        variance = op.MEAN(op.SQUARED_DIFFERENCE(small, mean), [2], keep_dims=True)
        return op.DIV(op.SUB(small, mean), op.SQRT(op.ADD(variance, 1e-6)))

    after = assert_fires(build(norm, (1, 4, 256)), None)
    [standing] = judged("gpu float16", after, inputs=[300 * weights(1, 4, 256)])
    assert standing.error < 0.01


def test_a_gelu_table_stays_right_on_the_gpu():
    x, y = (tensor([1, 128], DType.INT8, *scheme) for scheme in [(0.037, -9), (0.019, -109)])
    data = build(lambda op, x: op.GELU(x, like=y), x)
    after, _ = run_passes(data, "decompose_gelu")
    assert "GELU" not in ops_of(after)
    assert judged("gpu", after)[0].error < 1e-4


@pytest.mark.parametrize(
    ("shape", "leaves"), [((1, 4), {"MUL": 1}), ((3, 4), {"NEG": 1, "MUL": 1})]
)
def test_constants_fold_until_the_gpu_would_misplace_one(shape, leaves):
    data = build(lambda op, x: op.MUL(x, op.NEG(op.ADD(weights(*shape), weights(*shape)))), shape)
    assert ops_of(run_passes(data)[0]) == leaves


def test_the_reason_names_the_runtime_and_a_note_the_way_out(tmp_path):
    data, _ = PITFALLS["computed weights"]
    assert_stays(data, None, "GPU accelerator cannot run BATCH_MATMUL")
    (path := tmp_path / "in").write_bytes(data)
    *reasons, way_out, _ = invoke("run", path, "--check", "--explain").stdout.splitlines()
    assert way_out.startswith("--target litert allows")
    assert max(map(len, reasons)) <= 100
    assert not circlepass.optimize(data).report.notes
    assert_fires(data, None, {"BATCH_MATMUL": 1}, target="litert")


def test_a_named_pass_may_bring_a_refusal_but_no_wrong_value():
    data, _ = PITFALLS["computed weights"]
    assert_fires(data, "replace_non_const_fc_with_batch_matmul", {"BATCH_MATMUL": 1})
    data = build(lambda op, x: op.ADD(x, op.NEG(weights(3, 4))), (3, 4))
    assert_stays(data, "fold_constants", "miscomputes ADD")
    assert "--target litert allows" in circlepass.optimize(data, "fold_constants").report.notes[-1]


def test_the_report_names_litert():
    result = circlepass.optimize(PITFALLS["a gentle slope"][0], verify=False)
    assert result.report.target == "litert"


@needs_shared
@pytest.mark.parametrize("name", ["literttorch_llama_sdpa", "onnx2tf_llama_op17"])
def test_an_exported_llama_stays_right_on_the_gpu(name):
    data = (SHARED / "models/exporters" / f"{name}.tflite").read_bytes()
    rng = np.random.default_rng(0)
    ids, *rest = random_inputs(data)
    inputs = [rng.integers(0, 32, ids.shape).astype(ids.dtype), *map(np.ones_like, rest)]
    before, after = judged("gpu", data, run_passes(data)[0], inputs=inputs)
    assert after.error < 1e-3
    assert loss(before, after) is None


@needs_shared
@pytest.mark.parametrize("runtime", RUNTIMES)
@pytest.mark.parametrize(
    "name", ["leaky-relu", "rotary-embedding", "computed-weights", "positions-between-transposes"]
)
def test_a_sample_keeps_its_values_on_its_own_inputs(name, runtime):
    path = SHARED / "models/pitfalls" / f"{name}.tflite"
    data, stored = path.read_bytes(), np.load(path.with_suffix(".npz"))
    inputs = [stored[f"in/{value.name}"] for value in load(data).main.inputs]
    before, after = judged(runtime, data, run_passes(data)[0], inputs=inputs)
    assert after.error < 1e-3
    assert loss(before, after) is None
