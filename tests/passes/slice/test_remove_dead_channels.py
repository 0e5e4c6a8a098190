import numpy as np
import pytest

from circlepass import optimize
from circlepass.analysis.constant_channels import FILTERING
from circlepass.formats import load
from circlepass.ir import Activation, DType, Padding, Quantization, Value
from circlepass.ops.integer_kernels import fixed_params
from tests.support import (
    SHARED,
    SILENT,
    assert_fires,
    assert_same_values,
    assert_stays,
    build,
    needs_shared,
    run,
    run_passes,
    tensor,
)
from tests.support.layers import half, int8
from tests.support.parity import random_inputs
from tests.support.runtimes import run_all

NAME = "remove_dead_channels"
FLOAT, INT8, UINT8, INT16 = DType.FLOAT32, DType.INT8, DType.UINT8, DType.INT16
RELU = {"fused_activation_function": Activation.RELU}
LINEAR = {"fused_activation_function": Activation.NONE}
DEAD = {1: 0.0, 2: 0.5, 5: -1.0}
"""Filters of zeros, and their biases."""


class Net:
    """Builds the same layers in any type. Numbers stay within about 4."""

    def __init__(self, op, dtype, seed=0, store=None):
        self.op, self.dtype, self.store = op, dtype, store
        self.rng = np.random.default_rng(seed)

    def like(self, shape=None):
        if self.dtype is FLOAT:
            return Value(FLOAT, shape)
        if self.dtype is INT16:
            return Value(INT16, shape, None, Quantization.of(self.rng.uniform(1, 2) / 5000))
        zero = int(self.rng.integers(-40, 40)) + 128 * (self.dtype is UINT8)
        return Value(self.dtype, shape, None, Quantization.of(self.rng.uniform(0.02, 0.05), zero))

    def call(self, kind, *inputs, **options):
        like = self.like()
        if self.dtype is not FLOAT and (fixed := fixed_params(kind, self.dtype)):
            like.quantization = fixed.quantization
        if self.dtype is INT16 and kind in ("ADD", "SUB"):
            options["pot_scale_int16"] = False
        return self.op.call(kind, *inputs, like=like, **options)

    def move(self, kind, x, *inputs, **options):
        like = Value(x.dtype, None, None, x.quantization)
        return self.op.call(kind, x, *inputs, like=like, **options)

    def constant(self, numbers):
        if self.dtype is FLOAT:
            return self.op.constant(numbers)
        scheme = self.like().quantization
        steps = np.rint(np.clip(numbers, -1.5, 1.5) / scheme.scale) + scheme.zero_point
        return self.op.constant(steps, self.dtype, scheme)

    def operands(self, x, shape, dead=(), unread=(), axis=0, bias=True):
        kernel = self.rng.normal(size=shape) / np.sqrt(np.prod(shape) / shape[axis])
        offsets = self.rng.normal(size=shape[axis]) / 2
        for channel in dead:
            np.moveaxis(kernel, axis, 0)[channel], offsets[channel] = 0, dead[channel]
        kernel[..., list(unread)] = 0
        if self.dtype is FLOAT:
            stored = self.store(self.op, np.float32(kernel)) if self.store else kernel
            return stored, offsets if bias else None
        scales = np.abs(kernel).max(initial=0.1) / 127 * self.rng.uniform(1, 2, shape[axis])
        zero = 125 * (self.dtype is UINT8)
        scales = scales[:1] * 1.1 if zero else scales
        steps = np.moveaxis(np.rint(np.moveaxis(kernel, axis, -1) / scales), -1, axis) + zero
        stored = self.op.constant(
            steps, UINT8 if zero else INT8, Quantization.of(scales, zero, axis)
        )
        unit = Quantization.of(stored.quantization.scale * x.quantization.scale)
        wide = DType.INT64 if self.dtype is INT16 else DType.INT32
        return stored, self.op.constant(np.rint(offsets / unit.scale), wide, unit) if bias else None

    def conv(self, x, count=8, taps=1, dead=(), unread=(), like=None, **options):
        operands = self.operands(x, (count, taps, taps, x.shape[-1]), dead, unread)
        options |= {"stride_h": 1, "stride_w": 1}
        return self.op.CONV_2D(x, *operands, like=like or self.like(), **options)

    def depthwise(self, x, multiplier=1, dead=(), **options):
        operands = self.operands(x, (1, 3, 3, x.shape[-1] * multiplier), dead, axis=3)
        options = RELU | options | {"stride_h": 1, "stride_w": 1, "depth_multiplier": multiplier}
        return self.call("DEPTHWISE_CONV_2D", x, *operands, **options)

    def dense(self, x, count=8, dead=(), unread=(), bias=True, **options):
        shape = count, int(np.prod(x.shape[1:]))
        operands = self.operands(x, shape, dead, unread, bias=bias)
        return self.call("FULLY_CONNECTED", x, *operands, **options)

    def transposed(self, x, count=8, dead=(), unread=()):
        kernel, bias = self.operands(x, (count, 3, 3, x.shape[-1]), dead, unread)
        sizes = [x.shape[0], 2 * x.shape[1], 2 * x.shape[2], count]
        return self.call("TRANSPOSE_CONV", sizes, kernel, x, bias, stride_h=2, stride_w=2)

    def pool(self, x, kind="AVERAGE_POOL_2D"):
        return self.move(kind, x, filter_height=3, filter_width=3, stride_h=1, stride_w=1)

    def join(self, x, other, **options):
        second = self.conv(other, like=Value(x.dtype, None, None, x.quantization), **options)
        return self.move("CONCATENATION", x, second, axis=3)


def model(body, dtype=FLOAT, shape=(1, 6, 6, 4), **options):
    x = Net(None, dtype).like(shape)
    return build(lambda op, x: body(Net(op, dtype, **options), x), x)


def widths(data):
    return [node.output.shape[-1] for node in load(data).nodes() if node.op in FILTERING]


def residual(n, x):
    x = n.conv(x, dead=DEAD)
    x = n.call("ADD", x, n.conv(n.conv(x, 6, **RELU), dead={1: 0, 2: -0.5, 3: 0}))
    return n.conv(n.call("ADD", x, n.conv(x, dead={1: 0, 2: 0.25})), 3)


def gated(n, x):
    x = n.conv(x, dead={1: 0, 2: 0, 3: 0})
    gate = n.conv(n.conv(n.move("MEAN", x, [1, 2], keep_dims=True), 4))
    return n.conv(n.call("MUL", x, n.call("LOGISTIC", gate)), 3)


def padded_channels(n, x):
    x = n.move("PAD", n.conv(x, 6, dead={1: 0}), [[0, 0], [0, 0], [0, 0], [1, 1]])
    return n.conv(x, 3)


def flattened(n, x, order=(0, 1, 2, 3)):
    x = n.move("TRANSPOSE", n.conv(x, dead=DEAD), order)
    return n.dense(n.move("RESHAPE", x, [1, -1]), 3)


SPATIAL = [[0, 0], [1, 1], [1, 1], [0, 0]]
FIRING = {
    "constants": (lambda n, x: n.conv(n.conv(x, dead=DEAD), 3), [5, 3]),
    "valid": (lambda n, x: n.conv(n.conv(x, dead=DEAD), 3, 3, padding=Padding.VALID), [5, 3]),
    "same": (lambda n, x: n.conv(n.conv(x, dead=DEAD), 3, 3), [7, 3]),
    "same after relu": (lambda n, x: n.conv(n.conv(x, dead=DEAD, **RELU), 3, 3), [6, 3]),
    "unread": (lambda n, x: n.conv(n.depthwise(n.conv(x)), 3, 3, unread=[0, 7]), [6, 6, 3]),
    "depthwise same": (lambda n, x: n.conv(n.depthwise(n.conv(x, dead=DEAD)), 3), [7, 7, 3]),
    "depthwise dead": (lambda n, x: n.conv(n.depthwise(n.conv(x), dead=DEAD), 3), [5, 5, 3]),
    "multiplier": (lambda n, x: n.conv(n.depthwise(n.conv(x), 2), 3, unread=[0, 1, 2]), [7, 14, 3]),
    "one channel": (lambda n, x: n.conv(n.depthwise(n.conv(x, 1), 8, DEAD), 3), [1, 5, 3]),
    "average": (lambda n, x: n.conv(n.pool(n.conv(x, dead=DEAD)), 3), [5, 3]),
    "max": (lambda n, x: n.conv(n.pool(n.conv(x, dead=DEAD), "MAX_POOL_2D"), 3), [5, 3]),
    "mean": (lambda n, x: n.dense(n.move("MEAN", n.conv(x, dead=DEAD), [1, 2]), 3), [5, 3]),
    "pad": (lambda n, x: n.conv(n.move("PAD", n.conv(x, dead=DEAD), SPATIAL), 3), [7, 3]),
    "pad of channels": (padded_channels, [5, 3]),
    "flatten": (flattened, [5, 3]),
    "flatten channels first": (lambda n, x: flattened(n, x, (0, 3, 1, 2)), [5, 3]),
    "implicit flatten": (lambda n, x: n.dense(n.conv(x, dead=DEAD), 3), [5, 3]),
    "no bias": (lambda n, x: n.dense(n.dense(x, 7, DEAD), 3, bias=False), [4, 3]),
    "transposed": (lambda n, x: n.transposed(n.transposed(x, 7, dead=DEAD), 3), [6, 3]),
    "joined": (lambda n, x: n.conv(n.join(n.conv(x, dead=DEAD), x, dead={0: 0}), 3), [5, 7, 3]),
    "joined to an input": (lambda n, x: n.conv(n.join(x, x, dead=DEAD), 3), [5, 3]),
    "all dead": (lambda n, x: n.conv(n.conv(x, dead=dict.fromkeys(range(8), 0)), 3), [2, 3]),
    "residual": (residual, [6, 6, 6, 6, 3]),
    "gated": (gated, [5, 4, 5, 3]),
}


@pytest.mark.parametrize("dtype", [FLOAT, INT8, UINT8], ids=lambda each: each.name)
@pytest.mark.parametrize("name", FIRING)
def test_dead_channels_go(name, dtype):
    body, left = FIRING[name]
    assert widths(assert_fires(model(body, dtype), NAME)) == left


def test_int16_constants_go_only_where_all_kernels_round_alike():
    data = model(lambda n, x: n.conv(n.conv(x, dead={1: 0, 2: 0.01, 5: 3}), 3), INT16)
    assert widths(assert_fires(data, NAME)) == [6, 3]


def test_float16_weights_stay_float16():
    after = assert_fires(model(FIRING["constants"][0], store=half), NAME)
    assert widths(after) == [5, 3]
    assert all(n.inputs[1].producer for n in load(after).nodes() if n.op == "CONV_2D")


def test_a_dynamic_batch_stays_dynamic():
    data = model(lambda n, x: n.dense(n.pool(n.conv(x, dead=DEAD)), 3), shape=(-1, 6, 6, 4))
    assert widths(assert_fires(data, NAME)) == [5, 3]


def two_layers(first, scales, biases, second_bias=0):
    """Two int8 layers, of which the first has these weights, and a step of 1 everywhere else."""

    def body(op, x):
        like = tensor((1, len(first)), INT8, 1.0)
        kernel = op.constant(first, INT8, Quantization.of(scales))
        x = op.FULLY_CONNECTED(x, kernel, op.constant(biases, None, kernel.quantization), like=like)
        unit = Quantization.of(2.0**-7)
        kernel, bias = op.constant([[100] * len(first)], INT8, unit), [second_bias]
        return op.FULLY_CONNECTED(x, kernel, op.constant(bias, None, unit), like=like)

    return build(body, tensor((1, 2), INT8, 1.0))


LIVE, SCALES = [[9, 2], [3, -8]], [0.01, 0.02]


def test_a_filter_too_small_to_move_its_result_goes():
    data = two_layers([*LIVE, [127, -90]], [*SCALES, 1e-6], [0, 0, 7_000_000])
    after = assert_fires(data, NAME)
    assert load(after).main.nodes[1].inputs[2].array.tolist() == [700]
    assert_stays(two_layers([*LIVE, [127, -90]], [*SCALES, 1e-4], [0, 0, 70_000]), NAME, SILENT)


@pytest.mark.parametrize(("scale", "bias"), [(2.0**-8, 640), (0.2499, 10)], ids=["tie", "twice"])
def test_a_constant_that_kernels_round_apart_stays(scale, bias):
    data = two_layers([*LIVE, [0, 0]], [*SCALES, scale], [0, 0, bias])
    assert_stays(data, NAME, SILENT)


def test_a_constant_that_would_overflow_the_bias_stays():
    data = two_layers([*LIVE, [0, 0]], [*SCALES, 0.01], [0, 0, 10_000], 2**31 - 5000)
    assert_stays(data, NAME, "overflow the next bias")


def test_kept_filters_keep_two_scales():
    data = two_layers([*LIVE, [0, 0], [0, 0]], [0.01, 0.01, 0.01, 0.02], [0] * 4)
    assert widths(assert_fires(data, NAME)) == [3, 1]


@pytest.mark.parametrize("dtype", [INT8, FLOAT], ids=lambda each: each.name)
def test_a_quantized_mean_keeps_channels_in_its_vector_loop(dtype):
    def body(n, x):
        x = n.call("MEAN", n.conv(x, 36), [1, 2], keep_dims=True)
        return n.conv(x, 3, unread=[*range(20), 35])

    assert widths(assert_fires(model(body, dtype), NAME)) == [15 if dtype is FLOAT else 19, 3]


def test_a_signed_depthwise_result_keeps_channels_in_its_vector_loop():
    def body(n, x):
        return n.conv(n.depthwise(n.conv(x, 20), **LINEAR), 3, unread=[*range(10), 19])

    assert widths(assert_fires(model(body, INT8), NAME)) == [11, 11, 3]


@pytest.mark.parametrize(("count", "left"), [(5, 48), (8, 8)])
def test_a_slice_keeps_them_there_too(count, left):
    def body(n, x):
        x = n.depthwise(n.conv(x, 48), **LINEAR)
        return n.call("TANH", n.move("SLICE", x, [0, 0, 0, 0], [1, 32, 32, count]))

    data = model(body, INT8, (1, 32, 32, 4))
    after = run_passes(data, "compute_only_what_is_read")[0]
    assert widths(after) == [left, left]
    assert_same_values(data, after)


def test_a_first_layer_refuses_the_sizes_at_which_its_filters_would_form_other_groups():
    data = model(lambda n, x: n.conv(n.conv(x, 48, dead=dict.fromkeys(range(4), 0), **RELU), 3))
    assert widths(assert_fires(data, None, target="micro")) == [44, 3]
    after = assert_fires(data, None, {"CONV_2D": 2})
    assert widths(after) == [47, 3]
    doubled = [np.ones((1, 6, 6, 8), np.float32)]
    run(data, doubled, xnnpack=False)
    with pytest.raises(RuntimeError, match="groups"):
        run(after, doubled, xnnpack=False)


def test_a_grouped_convolution_keeps_its_filters():
    def body(n, x):
        kernel, bias = n.operands(x, (8, 1, 1, 2), DEAD)
        return n.conv(n.op.CONV_2D(x, kernel, bias, stride_h=1, stride_w=1))

    assert_stays(model(body), NAME, SILENT)
    assert not run_passes(model(body))[1].rewrites


def hybrid(n, x):
    x = n.conv(x, dead=DEAD)
    return n.op.FULLY_CONNECTED(x, int8(n.op, n.rng.normal(size=(3, 8))), None)


STAYING = {
    "a graph output": lambda n, x: [(x := n.conv(x, dead=DEAD)), n.conv(x)],
    "SOFTMAX needs": lambda n, x: n.conv(n.op.SOFTMAX(n.conv(x, dead=DEAD), beta=1.0)),
    "MEAN needs": lambda n, x: n.op.MEAN(n.conv(x, dead=DEAD), [3]),
    "ADD needs": lambda n, x: n.conv(n.op.ADD(x, n.conv(x, 4, dead={1: 0})), unread=[1]),
    "RESHAPE needs": lambda n, x: n.conv(n.op.RESHAPE(n.conv(x, dead=DEAD), [1, 6, 12, 4])),
    "dynamic-range FULLY_CONNECTED needs": hybrid,
    "takes differences": lambda n, x: n.op.FULLY_CONNECTED(
        n.dense(x, 4), np.float32([[0.3, -0.3, 0, 0]]), None
    ),
    "through padding": lambda n, x: n.conv(n.conv(x, dead={1: 0.5}), taps=3),
    "overflow the next bias": lambda n, x: n.conv(n.conv(x, dead=dict.fromkeys(range(6), 3e38))),
}


@pytest.mark.parametrize("reason", STAYING)
def test_needed_channels_stay(reason):
    assert_stays(model(STAYING[reason]), NAME, reason)


def test_an_infinite_bias_is_no_constant():
    assert_stays(model(lambda n, x: n.conv(n.conv(x, dead={1: np.inf}))), NAME, SILENT)


def test_a_target_keeps_the_dead_channels_that_fill_its_vectors(tmp_path):
    path = tmp_path / "wide.py"
    path.write_text(
        "from circlepass.targets.cost_model import CostModel, cpu_time\n"
        "from circlepass.targets.target import Target\n"
        "time = lambda node: cpu_time(node) * (9 if node.output.shape[-1] % 8 else 1)\n"
        "TARGET = Target('wide', missing=(), cost=CostModel(time))\n"
    )
    data = model(lambda n, x: n.conv(n.conv(x, 24), unread=range(11)))
    assert widths(assert_fires(data, NAME, target=str(path))) == [16, 8]


def random_body(n, x):
    rng = n.rng

    def sparse(count):
        chosen = np.flatnonzero(rng.random(count) < 0.6)
        return {each: rng.choice([0, rng.normal()]) for each in chosen}

    def layer(x, count, **options):
        options |= {"padding": Padding.SAME, "fused_activation_function": rng.choice([0, 1, 3])}
        unread = np.flatnonzero(rng.random(x.shape[-1]) < 0.2)
        return n.conv(x, count, rng.choice([1, 1, 3]), sparse(count), unread, **options)

    functions = ["LOGISTIC", "TANH", "RELU"] + ["HARD_SWISH", "QUANTIZE"] * (n.dtype is not INT16)
    functions = [each for each in functions if each != "QUANTIZE" or n.dtype is not FLOAT]
    steps = [
        lambda x: layer(x, rng.integers(3, 40)),
        lambda x: n.depthwise(x, padding=int(min(x.shape[1:3]) > 3)),
        lambda x: n.depthwise(x, dead=sparse(x.shape[-1]), **LINEAR),
        lambda x: n.transposed(x, (count := rng.integers(3, 30)), sparse(count)),
        lambda x: n.call(str(rng.choice(functions)), x),
        lambda x: n.call("LEAKY_RELU", x, alpha=0.3),
        lambda x: n.call(str(rng.choice(["ADD", "SUB", "MUL"])), x, layer(x, x.shape[-1])),
        lambda x: n.call(
            str(rng.choice(["ADD", "MUL"])), x, n.constant(rng.normal(size=x.shape[-1]))
        ),
        lambda x: n.call("MEAN", x, [1, 2], keep_dims=True),
        lambda x: n.pool(x, str(rng.choice(["AVERAGE_POOL_2D", "MAX_POOL_2D"]))),
        lambda x: n.move("PAD", x, SPATIAL),
        lambda x: n.join(x, x, dead=sparse(8)),
    ]
    x = layer(x, rng.integers(3, 40))
    for index in rng.integers(len(steps), size=3):
        x = steps[index](x)
    return n.dense(n.call("MEAN", x, [1, 2]) if rng.random() < 0.4 else x, 16)


def test_random_graphs_keep_their_integers_in_each_runtime():
    seeds, pairs = range(36), []
    for seed in seeds:
        dtype = (INT8, INT8, INT8, UINT8, INT16, FLOAT)[seed % 6]
        data = model(random_body, dtype, (3, 5, 5, 4), seed=seed)
        after, outcome = run_passes(data, NAME)
        if outcome.rewrites:
            assert_same_values(data, after)
            pairs += [(data, after)] * (dtype in (INT8, INT16))
    jobs = [(each, random_inputs(each)) for pair in pairs for each in pair]
    results = run_all("micro", jobs)
    assert len(pairs) > len(seeds) / 3
    for old, new in zip(results[::2], results[1::2], strict=True):
        np.testing.assert_array_equal(new[0], old[0])


@needs_shared
@pytest.mark.sweep
def test_visual_wake_words_loses_four_fifths_of_its_file():
    path = SHARED / "models/public/mlcommons__tiny/vww_96_int8.tflite"
    data, after = path.read_bytes(), optimize(path, verify=False).data
    assert len(after) < len(data) / 5
    inputs = random_inputs(data)
    np.testing.assert_array_equal(run(after, inputs)[0], run(data, inputs)[0])
