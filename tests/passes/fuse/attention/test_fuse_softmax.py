import json

import numpy as np
import pytest

from circlepass.formats import load
from circlepass.ir import Activation, DType, Quantization
from tests.support import (
    SILENT,
    assert_fires,
    assert_stays,
    build,
    ops_of,
    run,
    run_passes,
    shared_files,
    tensor,
    weights,
)

PASS = "fuse_scaled_masked_softmax"
LOWEST = float(np.finfo(np.float32).min)
X, SCORES, PADDING = (1, 6, 8), (1, 2, 6, 6), (1, 1, 1, 6)
CAUSAL = np.tril(np.ones((1, 1, 6, 6), bool))
LEFT_PADDED = np.float32([0, 0, 1, 1, 1, 1]).reshape(PADDING)


def softmax(op, x):
    return op.SOFTMAX(x, beta=1.0)


def dense(op, x, seed, units=8, store=lambda op, numbers: numbers):
    kernel = store(op, weights(units, 8, seed=seed) / 4)
    return op.FULLY_CONNECTED(x, kernel, weights(units, seed=seed), keep_num_dims=True)


def heads(op, x):
    return op.TRANSPOSE(op.RESHAPE(x, [1, -1, 2, 4]), [0, 2, 1, 3])


def product(op, q, k):
    return op.BATCH_MATMUL(q, k, adj_y=True)


def scores(op, x, seed=0, **options):
    q, k = (heads(op, dense(op, x, seed + each, **options)) for each in (1, 2))
    return product(op, q, k)


def chain_of(data):
    """For each SOFTMAX, the operators between it and the product or input before it."""
    chains = []
    for node in load(data).nodes():
        if node.op == "SOFTMAX":
            chains.append([])
            while (node := node.inputs[0].producer) and node.op != "BATCH_MATMUL":
                chains[-1].insert(0, node.op)
    return chains


def sites_of(data, passes=None):
    return [s.state for s in run_passes(data, passes)[1].sites if s.kind == "masked_softmax"]


def as_float16(op, numbers):
    return op.DEQUANTIZE(numbers.astype(np.float16))


def as_int8(op, numbers):
    codes = np.round(numbers * 100).astype(np.int8)
    return op.constant(codes, quantization=Quantization.of(0.01, 0))


@pytest.mark.parametrize("format", ["tflite", "circle"])
@pytest.mark.parametrize("length", [6, -1])
@pytest.mark.parametrize(
    "spelling",
    [
        lambda op, s, m: op.ADD(op.MUL(s, 0.3), m),
        lambda op, s, m: op.ADD(m, op.MUL(0.3, s)),
        lambda op, s, m: op.ADD(op.DIV(s, 3.0), m),
        lambda op, s, m: op.ADD(op.ADD(op.MUL(op.MUL(s, 0.5), -0.7), m), 1e-9),
    ],
)
def test_the_scale_goes_into_the_weights(spelling, length, format):
    def body(op, x, mask):
        return softmax(op, spelling(op, scores(op, x), mask))

    data = build(body, (1, length, 8), (1, 1, 1, length), format=format)
    after = assert_fires(data, PASS)
    assert ops_of(after)["MUL"] == ops_of(after)["DIV"] == 0
    assert ops_of(after)["ADD"] == 1
    assert sites_of(data) == ["rewritten"]
    assert sites_of(after) == ["already_best"]


@pytest.mark.parametrize(
    ("store", "scale", "multiplications"),
    [(as_int8, 0.3, 0), (as_int8, -0.3, 0), (as_float16, 0.25, 0), (as_float16, 0.3, 1)],
)
def test_weights_keep_their_storage_or_else_the_queries_are_scaled(store, scale, multiplications):
    data = build(lambda op, x: softmax(op, op.MUL(scores(op, x, store=store), scale)), X)
    after = assert_fires(data, PASS)
    assert chain_of(after) == [[]]
    assert ops_of(after)["MUL"] == multiplications
    assert ops_of(after)["DEQUANTIZE"] == ops_of(data)["DEQUANTIZE"]


CUTS = {
    "split": lambda op, y: op.node("SPLIT", [-1, y], {"num_splits": 3}).outputs,
    "split_v": lambda op, y: op.node("SPLIT_V", [y, [8, 8, 8], 2], {"num_splits": 3}).outputs,
    "slice": lambda op, y: [op.SLICE(y, [0, 0, at], [1, 6, 8]) for at in (0, 8, 16)],
    "strided": lambda op, y: [
        op.STRIDED_SLICE(y, [0, 0, at - 24], [1, 6, at + 8], [1, 1, 1]) for at in (0, 8, 16)
    ],
}


@pytest.mark.parametrize("cut", CUTS)
@pytest.mark.parametrize("split_heads", [heads, lambda op, x: x])
def test_only_the_query_rows_of_a_joint_layer_are_scaled(cut, split_heads):
    def body(op, x):
        v, q, k = (split_heads(op, part) for part in CUTS[cut](op, dense(op, x, 0, 24)))
        return op.BATCH_MATMUL(softmax(op, op.MUL(product(op, q, k), 0.3)), v)

    after = assert_fires(build(body, X), PASS)
    assert (ops_of(after)["MUL"], ops_of(after)["FULLY_CONNECTED"]) == (0, 1)


def test_overlapping_slices_keep_their_layer():
    def body(op, x):
        both = dense(op, x, 0, 12)
        q, k = (op.SLICE(both, [0, 0, at], [1, 6, 8]) for at in (0, 4))
        return softmax(op, op.MUL(product(op, q, k), 0.3))

    assert_stays(build(body, X), PASS, SILENT)


def rotated(op, x):
    low, high = (op.SLICE(x, [0, 0, 0, at], [1, 2, 6, 2]) for at in (0, 2))
    turned = op.CONCATENATION(op.MUL(high, -1), low, axis=3)
    return op.ADD(op.MUL(x, np.cos(weights(6, 4))), op.MUL(turned, np.sin(weights(6, 4))))


def test_scales_on_both_operands_pass_a_rotary_embedding():
    def body(op, x):
        q, k = (rotated(op, heads(op, dense(op, x, seed))) for seed in (1, 2))
        return softmax(op, product(op, op.MUL(q, 0.6), op.MUL(k, 0.6))), k

    assert ops_of(assert_fires(build(body, X), PASS))["MUL"] == 6


def test_the_gain_of_a_query_norm_takes_the_scale():
    def body(op, q, k):
        return softmax(op, op.MUL(product(op, op.MUL(op.TANH(q), weights(8)), k), 0.3))

    assert ops_of(assert_fires(build(body, X, X), PASS))["MUL"] == 1


@pytest.mark.parametrize("obstacle", ["output", "activation", "both operands"])
def test_a_layer_that_cannot_be_scaled_keeps_the_scale_behind_it(obstacle):
    def body(op, x):
        fused = Activation.RELU6 if obstacle == "activation" else Activation.NONE
        q = op.FULLY_CONNECTED(
            x, weights(8, 8), None, keep_num_dims=True, fused_activation_function=fused
        )
        result = softmax(op, op.MUL(product(op, q, q if obstacle == "both operands" else x), 0.3))
        return [result, q] if obstacle == "output" else result

    assert_stays(build(body, X), PASS, SILENT)


def test_the_shape_of_the_queries_may_be_read():
    def body(op, x):
        q = op.ADD(dense(op, x, 1), weights(8))
        return softmax(op, op.MUL(product(op, q, x), 0.3)), op.SHAPE(q, out_type=DType.INT32)

    assert ops_of(assert_fires(build(body, (-1, -1, 8)), PASS))["MUL"] == 0


@pytest.mark.parametrize("fill", [-1e4, -1e9, LOWEST, -np.inf])
@pytest.mark.parametrize("keeps", [True, False])
def test_a_row_that_is_masked_throughout_gives_what_it_gave(fill, keeps):
    """Even shares, or NaN for -inf. Scores this large would show through an added -1e9."""
    strictly_lower = np.tril(np.ones((4, 4), bool), -1)

    def body(op, x):
        operands = (strictly_lower, x, fill) if keeps else (~strictly_lower, fill, x)
        return softmax(op, op.SELECT_V2(*operands))

    x = 500 * weights(2, 4, 4)
    x[0, 1, 3] = np.inf
    leaves = {"MINIMUM": 1, "SOFTMAX": 1} | ({"MAXIMUM": 1} if fill > LOWEST else {})
    after = assert_fires(build(body, x.shape), PASS, leaves, inputs=[x])
    np.testing.assert_array_equal(run(after, [x])[0][:, 0], np.nan if fill == -np.inf else 0.25)


@pytest.mark.parametrize("fill", [-1e4, -1e9, -1e30, LOWEST])
@pytest.mark.parametrize("before", ["nothing", "a mask", "a scale"])
def test_scores_below_the_fill_keep_their_values(fill, before):
    def body(op, x, m):
        scores = {"nothing": x, "a mask": op.ADD(x, m), "a scale": op.MUL(x, 1e9)}[before]
        masked = op.SELECT_V2(np.tril(CAUSAL, -1), scores, fill)
        return softmax(op, masked), op.ABS(masked)

    x = np.clip(weights(*SCORES), -1, 1) * np.float32(1e36) ** np.linspace(0, 1, 6, dtype="f")
    x = x[..., ::-1] / np.float32(1e9 if before == "a scale" else 1)
    inputs = [x, np.where(LEFT_PADDED, 0, -np.inf).astype(np.float32)]
    after = assert_fires(build(body, SCORES, PADDING), PASS, inputs=inputs, tolerance=0)
    assert not ops_of(after)["SELECT_V2"]


def test_layers_share_one_selected_mask():
    def body(op, x, keep):
        return [softmax(op, op.SELECT_V2(keep, scores(op, x, n), -1e9)) for n in range(3)]

    after = assert_fires(build(body, X, tensor(PADDING, DType.BOOL)), PASS)
    assert chain_of(after) == [["MAXIMUM", "MINIMUM"]] * 3
    assert ops_of(after)["SELECT_V2"] == 2


def test_the_default_pipeline_adds_no_operator_for_a_mask():
    def body(op, x, keep):
        return softmax(op, op.SELECT_V2(keep, x, -1e9))

    data = build(body, SCORES, tensor(PADDING, DType.BOOL))
    assert ops_of(run_passes(data)[0]) == ops_of(data)


def test_a_large_constant_condition_does_not_grow_the_file():
    causal = np.tril(np.ones((256, 256), bool))
    data = build(lambda op, x: softmax(op, op.SELECT_V2(causal, x, -1e9)), (2, 256, 256))
    assert len(assert_fires(data, PASS)) < len(data) + 1000


def test_two_selected_masks_become_one():
    def body(op, x, keep):
        return softmax(op, op.SELECT_V2(keep, op.SELECT_V2(CAUSAL, x, -1e9), -1e9))

    data = build(body, SCORES, tensor(PADDING, DType.BOOL))
    after = assert_fires(data, PASS, inputs=[weights(*SCORES), LEFT_PADDED > 0])
    assert chain_of(after) == [["MAXIMUM", "MINIMUM"]]


@pytest.mark.parametrize(
    "masked",
    [
        pytest.param(lambda op, x, m: op.SELECT_V2(CAUSAL, x, -20.0), id="a mild fill"),
        pytest.param(
            lambda op, x, m: op.SELECT(np.array([True]), x, np.full(SCORES, -1e9), like=x),
            id="a condition for each row",
        ),
        pytest.param(lambda op, x, m: op.MUL(op.ADD(x, m), 0.5), id="a scaled mask"),
        pytest.param(lambda op, x, m: op.ADD(x, -1e9), id="a shift that rounds the scores away"),
        pytest.param(lambda op, x, m: op.ADD(op.ADD(x, weights(6, 6)), m), id="a position bias"),
        pytest.param(
            lambda op, x, m: op.ADD(x, 1e-9, fused_activation_function=Activation.RELU),
            id="a fused activation",
        ),
    ],
)
def test_what_would_change_some_row_stays(masked):
    assert_stays(
        build(lambda op, x, m: softmax(op, masked(op, x, m)), SCORES, PADDING), PASS, SILENT
    )


@pytest.mark.parametrize("is_computed", [False, True])
def test_gpt2s_masks_merge_and_left_padding_still_sees_what_it_saw(is_computed):
    def body(op, x, y, keep, causal):
        gate = op.CAST(causal, like=tensor(CAUSAL.shape)) if is_computed else np.float32(CAUSAL)
        future = op.MUL(op.SUB(1, gate), 1e4) if is_computed else (1 - gate) * 1e4
        padding = op.MUL(op.SUB(1, keep), -1e4)
        return [softmax(op, op.ADD(op.SUB(op.MUL(s, gate), future), padding)) for s in (x, y)]

    data = build(body, SCORES, SCORES, PADDING, tensor(CAUSAL.shape, DType.BOOL))
    inputs = [weights(*SCORES), weights(*SCORES, seed=1), LEFT_PADDED, CAUSAL]
    after = assert_fires(data, PASS, inputs=inputs, tolerance=0)
    assert chain_of(after) == [["MUL", "ADD"]] * 2
    assert ops_of(after).total() == ops_of(data).total() - 1


@pytest.mark.parametrize("low", [-1e4, LOWEST, -np.inf])
@pytest.mark.parametrize("keep", [LEFT_PADDED, 0 * LEFT_PADDED])
def test_an_added_causal_mask_joins_the_padding_mask(low, keep):
    def body(op, x, keep):
        padding = op.MUL(op.SUB(1, keep), max(low, LOWEST))
        return softmax(op, op.ADD(op.ADD(x, np.where(CAUSAL, 0, low)), padding))

    data = build(body, SCORES, PADDING)
    assert chain_of(assert_fires(data, PASS, inputs=[weights(*SCORES), keep])) == [["ADD"]]


def test_a_mask_is_not_broadcast_ahead_of_its_use():
    def body(op, x, keep):
        wide = op.LOGICAL_AND(np.ones((1, 1, 6, 1), bool), keep)
        return softmax(op, op.ADD(x, op.SELECT_V2(wide, 0.0, LOWEST)))

    data = build(body, SCORES, tensor(PADDING, DType.BOOL))
    assert_fires(data, PASS, {"SELECT_V2": 1, "ADD": 1, "SOFTMAX": 1})


@pytest.mark.parametrize(("fill", "products"), [(-1e9, 1), (-np.inf, 0)])
def test_zeroing_the_probabilities_is_a_product_unless_it_hides_nan(fill, products):
    def body(op, x, keep):
        return op.SELECT_V2(keep, softmax(op, op.SELECT_V2(keep, x, fill)), 0.0)

    data = build(body, SCORES, tensor(CAUSAL.shape, DType.BOOL))
    after = assert_fires(
        data, PASS, inputs=[weights(*SCORES), np.tril(CAUSAL, -1)], target="litert"
    )
    assert ops_of(after)["MUL"] == products
    assert_stays(after, PASS, SILENT if products else "hide a NaN", target="litert")


def test_a_classifier_is_no_site_and_a_quantized_softmax_is_left_alone():
    assert not sites_of(build(lambda op, x: softmax(op, op.ADD(op.TANH(x), weights(8))), X))

    def quantized(op, x, mask):
        total = op.ADD(x, mask, like=x)
        return op.SOFTMAX(total, beta=1.0, like=tensor(SCORES, DType.INT8, 1 / 256, -128))

    data = build(quantized, tensor(SCORES, DType.INT8, 0.1), tensor(PADDING, DType.INT8, 0.1))
    assert_stays(data, PASS, SILENT)
    assert not sites_of(data)


def test_masked_scores_that_are_also_an_output_keep_their_values():
    def body(op, x, keep):
        masked = op.SELECT_V2(CAUSAL, op.MUL(scores(op, x), 0.3), -1e9)
        return softmax(op, op.ADD(masked, keep)), masked

    data = build(body, X, PADDING)
    after = assert_fires(data, PASS)
    old, new = (run(each, [weights(*X), LEFT_PADDED])[1] for each in (data, after))
    np.testing.assert_allclose(new, old, rtol=1e-5, atol=1e-5)


@shared_files("models/exporters")
@pytest.mark.sweep
def test_each_float_site_of_the_exporters_is_reported_once(path):
    facts = json.loads((path.parent / "manifest.json").read_text())[path.stem]
    for target in (None, "litert"):
        outcome = run_passes(path.read_bytes(), target=target)[1]
        left = [s.reason for s in outcome.sites if (s.kind, s.state) == ("masked_softmax", "left")]
        count = sum(site.kind == "masked_softmax" for site in outcome.sites)
        assert count == (0 if "int8" in path.stem else facts["masked_softmax_sites"])
        if not left:
            break
        assert target is None and all("GPU" in reason for reason in left)
