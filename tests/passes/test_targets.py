"""Each target's default output runs in its real runtime, with the input's values in LiteRT."""

import numpy as np
import pytest

from circlepass.formats import load
from circlepass.ir import DType
from circlepass.rewrite.registry import builtin_passes
from circlepass.targets import named_target
from tests.support import SHARED, build, needs_shared, run, run_passes, tensor, weights
from tests.support.models import shared_paths
from tests.support.parity import random_inputs
from tests.support.runtimes import Refused, run_all

WINDOW = {"padding": 1, "stride_h": 1, "stride_w": 1}


def dense(op, x, size, seed=0):
    product = op.FULLY_CONNECTED(
        x, weights(size, x.shape[-1], seed=seed) / 4, None, keep_num_dims=True
    )
    return op.ADD(product, weights(size, seed=seed))


def erf_gelu(op, x):
    h = dense(op, x, 16)
    gate = op.ADD(op.call("CUSTOM:FlexErf", op.MUL(h, 0.5**0.5)), 1)
    return dense(op, op.MUL(h, op.MUL(gate, 0.5)), 8)


def tanh_gelu(op, x):
    inner = op.MUL(op.ADD(x, op.MUL(op.POW(x, 3), 0.044715)), 0.7978846)
    return op.MUL(op.MUL(x, 0.5), op.ADD(op.TANH(inner), 1))


def layer_norm(op, x):
    centred = op.SUB(x, op.MEAN(x, [-1], keep_dims=True))
    variance = op.MEAN(op.POW(centred, 2), [-1], keep_dims=True)
    normal = op.DIV(centred, op.SQRT(op.ADD(variance, 1e-5)))
    return op.ADD(op.MUL(normal, weights(8)), weights(8, seed=1))


def rms_norm(op, x):
    power = op.MEAN(op.MUL(x, x), [-1], keep_dims=True)
    return op.MUL(op.MUL(x, op.RSQRT(op.ADD(power, 1e-6))), weights(8))


def attention(op, x):
    q, k, v = (
        op.TRANSPOSE(op.RESHAPE(dense(op, x, 8, seed), [1, 6, 2, 4]), [0, 2, 1, 3])
        for seed in range(3)
    )
    scores = op.DIV(op.BATCH_MATMUL(q, op.TRANSPOSE(k, [0, 1, 3, 2])), 2)
    masked = op.SELECT_V2(np.tri(6, dtype=bool), scores, -1e9)
    return op.BATCH_MATMUL(op.SOFTMAX(masked, beta=1.0), v)


def convolution(op, x):
    padded = op.PAD(x, [[0, 0], [1, 1], [1, 1], [0, 0]])
    y = op.CONV_2D(padded, weights(4, 3, 3, 3), weights(4), **WINDOW)
    y = op.MINIMUM(op.RELU(op.ADD(op.MUL(y, weights(4, seed=1)), weights(4, seed=2))), 6)
    return op.MEAN(op.MEAN(op.HARD_SWISH(y), [1], keep_dims=True), [2], keep_dims=True)


def spelt_activations(op, x):
    swish = op.MUL(op.MUL(x, op.RELU6(op.ADD(x, 3))), 1 / 6)
    prelu = op.ADD(op.RELU(x), op.MUL(op.MUL(op.SUB(x, op.ABS(x)), weights(8)), 0.5))
    return swish, prelu, op.MAXIMUM(op.MINIMUM(x, 1), -1), op.MAXIMUM(op.MINIMUM(x, 1), 0)


SEQUENCE = (1, 6, 8)
MODELS = {
    "erf gelu": (erf_gelu, SEQUENCE),
    "tanh gelu": (tanh_gelu, SEQUENCE),
    "gelu": (lambda op, x: op.GELU(x), SEQUENCE),
    "erfc": (lambda op, x: op.call("CUSTOM:Erfc", x), SEQUENCE),
    "layer norm": (layer_norm, SEQUENCE),
    "layer norm at rank 2": (layer_norm, (6, 8)),
    "rms norm": (rms_norm, SEQUENCE),
    "rms norm at rank 2": (rms_norm, (6, 8)),
    "attention": (attention, SEQUENCE),
    "convolution": (convolution, (1, 5, 5, 3)),
    "activations": (spelt_activations, SEQUENCE),
    "embedding": (
        lambda op, ids: op.EMBEDDING_LOOKUP(ids, weights(5, 8), like=tensor([6, 8])),
        tensor([6], DType.INT32),
    ),
}

EXPORTED = [
    "literttorch_bert_sdpa",
    "literttorch_llama_sdpa",
    "tf213_bert_legacygelu-flex",
    "tf222_geluzoo_custom",
    "tf222_while_flex",
]


def assert_all_run(target, models):
    jobs = [(run_passes(data, None, target)[0], random_inputs(data)) for data in models.values()]
    for name, (after, inputs), found in zip(models, jobs, run_all(target, jobs), strict=True):
        assert not any(map(named_target(target).unsupported, load(after).nodes())), name
        assert not isinstance(found, Refused), f"{name}: {found}"
        assert run_passes(after, None, target)[0] == after, name
        for old, new in zip(run(models[name], inputs), found, strict=True):
            tolerance = 1e-5 * np.abs(old).max()
            np.testing.assert_allclose(new, old, rtol=0, atol=tolerance, err_msg=name)


@pytest.mark.parametrize(
    ("target", "format"),
    [("litert", "tflite"), ("micro", "tflite"), ("onert", "tflite"), ("onert", "circle")],
)
def test_small_models(target, format):
    assert_all_run(target, {name: build(*model, format=format) for name, model in MODELS.items()})


@needs_shared
@pytest.mark.parametrize("target", ["litert", "micro", "onert"])
def test_exported_models(target):
    folder = SHARED / "models/exporters"
    paths = [folder / f"{name}.tflite" for name in EXPORTED]
    paths += shared_paths("models/exporters/*.circle") if target == "onert" else []
    assert_all_run(target, {path.name: path.read_bytes() for path in paths})


@pytest.mark.parametrize("model", MODELS)
def test_lowering_and_its_opposites_named_together_end(model):
    wanted = [p for p in builtin_passes().values() if not p.changes_interface and not p.losses]
    data = build(*MODELS[model])
    after, _ = run_passes(data, [each.name for each in wanted if "nchw" not in each.name])
    inputs = random_inputs(data)
    for old, new in zip(run(data, inputs), run(after, inputs), strict=True):
        np.testing.assert_allclose(new, old, rtol=0, atol=1e-5 * np.abs(old).max())
