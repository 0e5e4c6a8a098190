"""Our integer arithmetic against LiteRT's kernels, on every code."""

import numpy as np
import pytest

from circlepass.formats import load
from circlepass.ir import DType
from circlepass.ops.evaluation import Undefined
from circlepass.ops.integer_kernels import fixed_params, is_bit_exact, run_kernel
from circlepass.ops.quantization import QuantParams, quant_params
from circlepass.targets import named_target
from tests.support import build, run, tensor

TYPES = DType.INT8, DType.UINT8, DType.INT16
ORDERS = ["EQUAL", "NOT_EQUAL", "GREATER", "GREATER_EQUAL", "LESS", "LESS_EQUAL"]
BINARY = ["ADD", "SUB", "MUL", "MAXIMUM", "MINIMUM", *ORDERS]
UNARY = """QUANTIZE RELU RELU6 RELU_0_TO_1 RELU_N1_TO_1 ABS LEAKY_RELU HARD_SWISH ELU EXP GELU LOG
LOGISTIC TANH RSQRT""".split()  # noqa: SIM905


def drawn(rng, dtype):
    scale = float(np.float32(2 ** rng.uniform(-7, -4)))
    if dtype is DType.INT16:
        return QuantParams(dtype, scale / 128)
    return QuantParams(dtype, scale, int(rng.integers(256)) - 128 * (dtype is DType.INT8))


def case(op, dtype, number):
    """A model of one operator, and its inputs. Odd numbers broadcast."""
    rng = np.random.default_rng([number, dtype, *op.encode()])
    a, b, result = drawn(rng, dtype), drawn(rng, dtype), drawn(rng, dtype)
    if op == "QUANTIZE":
        result = drawn(
            rng, TYPES[number % 3] if dtype is not DType.INT16 else TYPES[number % 2 * 2]
        )
    if op in ("MAXIMUM", "MINIMUM"):
        b = result = a
    x = a.all_values()[a.all_values() >= a.zero] if op == "RSQRT" else a.all_values()
    inputs = [x, rng.permutation(x)[: 1 if number % 2 else None]][: 1 + (op in BINARY)]
    like = tensor(x.shape, *([DType.BOOL] if op in ORDERS else fixed_params(op, dtype) or result))
    options = {"fused_activation_function": number % 4} if op in BINARY[:3] else {}
    options |= {
        "LEAKY_RELU": {"alpha": rng.uniform(-1, 2)},
        "GELU": {"approximate": number % 2},
    }.get(op, {})
    values = [tensor(each.shape, *coding) for each, coding in zip(inputs, (a, b), strict=False)]
    return build(lambda b, *v: b.call(op, *v, like=like, **options), *values), inputs


@pytest.mark.parametrize("op", BINARY + UNARY)
def test_it_gives_what_litert_gives(op):
    ran = 0
    for dtype in TYPES:
        for number in range(2 if dtype is DType.INT16 else 6):
            data, inputs = case(op, dtype, number)
            [node] = load(data).main.nodes
            if named_target("litert").unsupported(node) or (op in ORDERS and dtype is DType.INT16):
                continue
            [expected] = run(data, [each.astype(dtype.numpy) for each in inputs], xnnpack=False)
            low, high = (run_kernel(node, inputs, nudge) for nudge in (-2.5e-7, 2.5e-7))
            if is_bit_exact(node):
                is_certain = low == high
                assert is_certain.mean() > 0.98
                np.testing.assert_array_equal(low[is_certain], expected[is_certain])
            else:
                errors = low.astype(float) - expected
                first, last = quant_params(node.output).limits
                assert np.sqrt((errors**2).mean()) <= max(1, 1e-3 * (last - first))
            ran += 1
    assert ran >= 6


@pytest.mark.parametrize(
    ("op", "x", "result"),
    [
        ("ADD", (DType.INT8, 1.0), (DType.INT8, 1e-7)),  # The kernel aborts.
        ("ADD", (DType.INT16, 2**-10), (DType.INT16, 2**-9)),
        ("MUL", (DType.INT16, 1.0), (DType.INT16, 0.01)),  # It overflows.
        ("MAXIMUM", (DType.INT8, 0.1), (DType.INT8, 0.2)),
        ("TANH", (DType.INT8, 0.1), (DType.INT8, 0.01)),
        ("RSQRT", (DType.INT8, 0.1), (DType.INT8, 0.01)),
        ("EXP", (DType.INT8, 1.0), (DType.INT8, 0.01)),
    ],
)
def test_it_is_undefined_where_a_kernel_fails_or_takes_another_way(op, x, result):
    count, codes = 1 + (op in BINARY), QuantParams(*x).all_values()
    like = tensor(codes.shape, *result)
    data = build(lambda b, v: b.call(op, *[v] * count, like=like), tensor(codes.shape, *x))
    with pytest.raises(Undefined):
        run_kernel(load(data).main.nodes[0], [codes] * count)
