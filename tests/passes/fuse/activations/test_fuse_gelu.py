from math import pi, sqrt

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from circlepass.formats import load
from circlepass.ir import Activation, DType, Quantization
from tests.support import (
    SILENT,
    assert_fires,
    assert_same_values,
    assert_stays,
    build,
    ops_of,
    raw,
    run,
    run_passes,
    tensor,
    weights,
)
from tests.support.models import graph_of

R, K, C = sqrt(0.5), sqrt(2 / pi), 0.044715
SHAPE = (2, 3, 8)


def gate(op, z, erf="Erf"):
    return op.ADD(op.call(f"CUSTOM:{erf}", z), 1)


def erf_chain(op, x, r=R, half=0.5, erf="Erf"):
    return op.MUL(op.MUL(x, gate(op, op.MUL(x, r), erf)), half)


def tanh_chain(op, x, c=C, power=3):
    inner = op.MUL(op.ADD(x, op.MUL(op.POW(x, power), c)), K)
    return op.MUL(op.MUL(x, 0.5), op.ADD(op.TANH(inner), 1))


def gelu_of(data):
    (node,) = (node for node in load(data).nodes() if node.op == "GELU")
    return node


@pytest.mark.parametrize("format", ["tflite", "circle"])
@pytest.mark.parametrize("erf", ["Erf", "FlexErf"])
@pytest.mark.parametrize("half_first", [False, True])
def test_both_of_lucis_patterns_fuse_and_leave_nothing_dead(format, erf, half_first):
    def body(op, x):
        if half_first:
            return op.MUL(op.MUL(x, 0.5), gate(op, op.MUL(x, R), erf))
        return erf_chain(op, x, erf=erf)

    after = assert_fires(build(body, SHAPE, format=format), "fuse_gelu", {"GELU": 1})
    model = raw.unpack(after)
    assert [tensor.name for tensor in model.subgraphs[0].tensors] == [b"x0", b"y0"]
    assert [(code.builtinCode, code.version) for code in model.operatorCodes] == [(150, 1)]
    assert len(model.buffers) == 1
    assert not gelu_of(after).option("approximate")


@pytest.mark.parametrize("shape", [SHAPE, (-1, -1, 8)])
def test_the_tanh_form_is_approximate(shape):
    after = assert_fires(build(tanh_chain, shape), "fuse_gelu", {"GELU": 1})
    assert gelu_of(after).option("approximate")


@pytest.mark.parametrize("r", [0.7071, 1 / 1.41421, np.full((1, 1, 1), R), np.full(8, R)])
def test_constants_as_people_write_them(r):
    assert_fires(build(lambda op, x: erf_chain(op, x, r), SHAPE), "fuse_gelu", {"GELU": 1})


def test_float16_constants():
    def body(op, x):
        return erf_chain(op, x, op.DEQUANTIZE(np.float16(R)), op.DEQUANTIZE(np.float16(0.5)))

    assert_fires(build(body, SHAPE), "fuse_gelu", {"GELU": 1}, tolerance=2e-5)


def test_the_argument_may_be_arithmetic_itself():
    data = build(lambda op, a, b: erf_chain(op, op.MUL(op.ADD(a, b), 3)), SHAPE, SHAPE)
    assert_fires(data, "fuse_gelu", {"ADD": 1, "MUL": 1, "GELU": 1})


def test_inside_both_branches_of_an_if():
    def body(op, x, condition):
        branches = [graph_of(chain, SHAPE) for chain in (erf_chain, tanh_chain)]
        return op.IF(condition, x, then_subgraph=branches[0], else_subgraph=branches[1], like=x)

    data = build(body, SHAPE, tensor([1], DType.BOOL))
    for condition in (True, False):
        inputs = [weights(*SHAPE), np.array([condition])]
        assert_fires(data, "fuse_gelu", {"IF": 1, "GELU": 2}, inputs=inputs)


def test_a_reshape_inside_the_chain():
    def body(op, x):
        return op.MUL(op.MUL(op.RESHAPE(x, [1, 6, 8]), 0.5), gate(op, op.MUL(x, R)))

    assert_fires(build(body, (6, 8)), "fuse_gelu", {"GELU": 1, "RESHAPE": 1})


def test_a_reshape_that_makes_an_outer_product_stays():
    def body(op, x):
        return op.MUL(op.MUL(op.RESHAPE(x, [8, 1]), 0.5), gate(op, op.MUL(x, R)))

    assert_stays(build(body, (1, 8)), "fuse_gelu", SILENT)


def layer(op, u, factor=1.0, storage="float32", bias_factor=None):
    w, b = weights(8, 8) * factor, weights(8) * (bias_factor or factor)
    if storage == "float16":
        w, b = (op.DEQUANTIZE(each.astype(np.float16)) for each in (w, b))
    elif storage == "int8":
        scale = np.abs(w).max(axis=1) / 127
        codes = np.round(w / scale[:, None]).astype(np.int8)
        w = op.constant(codes, quantization=Quantization.of(scale))
    return op.FULLY_CONNECTED(u, w, b, keep_num_dims=True)


@pytest.mark.parametrize("storage", ["float32", "int8", "float16"])
@pytest.mark.parametrize("plain_one_is_gone", [False, True])
def test_scalars_folded_into_twin_layers(storage, plain_one_is_gone):
    def body(op, u):
        half = (
            layer(op, u, 0.5, storage)
            if plain_one_is_gone
            else op.MUL(layer(op, u, 1, storage), 0.5)
        )
        return op.MUL(half, gate(op, layer(op, u, R, storage)))

    # Float16 twins were rounded apart, so the input itself is GELU only to float16's precision.
    tolerance = 2**-11 if storage == "float16" else 1e-5
    ops = ops_of(assert_fires(build(body, SHAPE), "fuse_gelu", tolerance=tolerance))
    assert ops["FULLY_CONNECTED"] == ops["GELU"] == 1
    assert not ops["Erf"]


def test_twins_whose_biases_disagree_stay():
    def body(op, u):
        return op.MUL(layer(op, u, 0.5), gate(op, layer(op, u, R, bias_factor=0.7)))

    assert_stays(build(body, SHAPE), "fuse_gelu", SILENT)


@pytest.mark.parametrize("name", ["fuse_gelu", "replace_with_fc_gelu_fc"])
@pytest.mark.parametrize("storage", ["float32", "int8", "float16"])
def test_the_half_folded_into_the_next_layer(name, storage):
    def body(op, u):
        return layer(op, op.MUL(layer(op, u), gate(op, layer(op, u, R))), 0.5, storage)

    ops = ops_of(assert_fires(build(body, SHAPE), name))
    del ops["DEQUANTIZE"]
    assert ops == {"FULLY_CONNECTED": 2, "GELU": 1}


def polynomial_erf_chain(op, x, terms):
    """Abramowitz and Stegun's formulas 7.1.25 and 7.1.26."""
    slope, *coefficients = terms
    z = op.MUL(x, R)
    t = op.DIV(1, op.ADD(op.MUL(op.ABS(z), slope), 1))
    total = op.MUL(t, coefficients.pop())
    while coefficients:
        total = op.MUL(op.ADD(total, coefficients.pop()), t)
    erf = op.MUL(op.SIGN(z), op.SUB(1, op.MUL(total, op.EXP(op.NEG(op.SQUARE(z))))))
    return op.MUL(op.MUL(x, 0.5), op.ADD(erf, 1))


def test_an_approximate_erf_is_judged_by_what_it_computes():
    good = (0.3275911, 0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429)
    poor = (0.47047, 0.3480242, -0.0958798, 0.7578556)
    data = build(lambda op, x: polynomial_erf_chain(op, x, good), SHAPE)
    assert_fires(data, "fuse_gelu", {"GELU": 1})
    assert_stays(
        build(lambda op, x: polynomial_erf_chain(op, x, poor), SHAPE), "fuse_gelu", "GELU needs"
    )


def test_the_quadratic_variant_becomes_a_logistic_and_no_gelu():
    data = build(lambda op, x: tanh_chain(op, x, power=2), SHAPE)
    assert_fires(data, "fuse_gelu", {"MUL": 4, "ADD": 1, "LOGISTIC": 1})


def test_the_quadratic_variant_keeps_its_logistic_from_huge_arguments():
    """With AVX-512 they give NaN, so the argument itself is checked on other processors too."""
    x = np.array([-3e38, -1e20, -1e14, 30, 1e14, 1e20, 3e38], np.float32)
    after = assert_fires(build(lambda op, x: tanh_chain(op, x, power=2), x.shape), "fuse_gelu")
    np.testing.assert_array_equal(run(after, [x])[0], x)
    [gate] = (node for node in load(after).nodes() if node.op == "LOGISTIC")
    model = raw.unpack(after)
    graph = model.subgraphs[0]
    graph.outputs = graph.operators[gate.position].inputs
    assert run(raw.repack(model), [x])[0].tolist() == [32] * len(x)


def with_inner_output(op, x):
    inner = gate(op, op.MUL(x, R))
    return op.MUL(op.MUL(x, inner), 0.5), inner


def with_activation(op, x):
    clipped = op.MUL(x, R, fused_activation_function=Activation.RELU)
    return op.MUL(op.MUL(x, gate(op, clipped)), 0.5)


def with_spike(op, x):
    spike = op.RELU(op.SUB(1, op.MUL(op.ABS(op.SUB(x, 3.30123)), 1e4)))
    return op.MUL(op.MUL(x, 0.5), op.ADD(gate(op, op.MUL(x, R)), spike))


NEAR_MISSES = {
    "the constant is 0.70, GELU needs 0.7071": lambda op, x: erf_chain(op, x, r=0.7),
    "the constant is 0.51, GELU needs 0.5": lambda op, x: erf_chain(op, x, half=0.51),
    "the constant is 0.05, GELU needs 0.0447": lambda op, x: tanh_chain(op, x, c=0.05),
    "differs from it": lambda op, x: op.MUL(x, op.LOGISTIC(op.MUL(x, 1.702))),
    "differs between channels": lambda op, x: erf_chain(op, x, r=[R] * 7 + [0.6]),
    "has a fused RELU": with_activation,
    "this value is also a graph output": with_inner_output,
    "from [1, 2, 3, 8]": lambda op, x: erf_chain(op, x, half=np.full((1, 1, 1, 1), 0.5)),
    "from [4, 2, 3, 8]": lambda op, x: erf_chain(op, x, r=np.full((4, 1, 1, 1), R)),
    SILENT: with_spike,
}


@pytest.mark.parametrize("reason", NEAR_MISSES)
def test_near_misses_stay_and_say_why(reason):
    assert_stays(build(NEAR_MISSES[reason], SHAPE), "fuse_gelu", reason)


@pytest.mark.parametrize("offset", [2.0**12, 2.0**23])
def test_a_chain_that_rounds_on_purpose_stays(offset):
    def body(op, x):
        rounded = op.SUB(op.ADD(gate(op, op.MUL(x, R)), offset), offset)
        return op.MUL(op.MUL(x, 0.5), rounded)

    assert_stays(build(body, SHAPE), "fuse_gelu", SILENT)


def test_another_tensor_in_the_half_is_no_gelu():
    def body(op, x, z):
        return op.MUL(op.MUL(z, 0.5), gate(op, op.MUL(x, R)))

    assert_stays(build(body, SHAPE, SHAPE), "fuse_gelu", SILENT)


class Speller:
    """Spells sums of products in a random order, grouping and distribution."""

    def __init__(self, op, random):
        self.op, self.random = op, random

    def constant(self, number):
        return np.full(self.random.choice([(), (1,), (1, 1, 1), (8,)]), number)

    def joined(self, kind, values):
        values = list(values)
        while len(values) > 1:
            self.random.shuffle(values)
            values.append(self.op.call(kind, values.pop(), values.pop()))
        return values[0]

    def scaled(self, value, number):
        if number == 1:
            return value
        if self.random.random() < 0.3:
            return self.op.DIV(value, self.constant(1 / number))
        return self.joined("MUL", [value, self.op.constant(self.constant(number))])

    def product(self, number, *factors):
        factors = list(factors)
        self.random.shuffle(factors)
        early = self.random.randint(1, len(factors))
        head = self.joined("MUL", factors[:early])
        return self.joined("MUL", [self.scaled(head, number), *factors[early:]])

    def cube(self, x):
        op = self.op
        return self.random.choice(
            [lambda: [op.POW(x, 3)], lambda: [op.SQUARE(x), x], lambda: [x] * 3]
        )()

    def cubic(self, x, k, c):
        match self.random.randrange(3):
            case 0:
                return self.scaled(self.joined("ADD", [x, self.product(c, *self.cube(x))]), k)
            case 1:
                return self.joined("ADD", [self.scaled(x, k), self.product(k * c, *self.cube(x))])
        return self.product(k, x, self.op.ADD(self.product(c, x, x), 1))

    def gated(self, x, wave, half):
        match self.random.randrange(3):
            case 0:
                return self.product(half, x, self.joined("ADD", [wave, self.op.constant(1.0)]))
            case 1:
                return self.joined("MUL", [x, self.op.ADD(self.scaled(wave, half), half)])
        return self.joined("ADD", [self.scaled(x, half), self.product(half, x, wave)])

    def gelu(self, x, form, r=R, k=K, c=C, half=0.5):
        op = self.op
        match form:
            case "erf":
                return self.gated(x, op.call("CUSTOM:Erf", self.scaled(x, r)), half)
            case "erfc":
                return self.product(half, x, op.call("CUSTOM:Erfc", self.scaled(x, -r)))
            case "2 - erfc":
                return self.product(half, x, op.SUB(2, op.call("CUSTOM:Erfc", self.scaled(x, r))))
            case "tanh":
                return self.gated(x, op.TANH(self.cubic(x, k, c)), half)
        return self.product(2 * half, x, op.LOGISTIC(self.cubic(x, 2 * k, c)))


FORMS = st.sampled_from(["erf", "erfc", "2 - erfc", "tanh", "sigmoid"])


@settings(max_examples=250)
@given(FORMS, st.randoms(use_true_random=True))
def test_every_spelling_fuses(form, random):
    data = build(lambda op, x: Speller(op, random).gelu(x, form), SHAPE)
    after, _ = run_passes(data, "fuse_gelu")
    assert ops_of(after) == {"GELU": 1}
    assert gelu_of(after).option("approximate") == (form in ("tanh", "sigmoid"))
    assert_same_values(data, after)


@settings(max_examples=100)
@given(FORMS, st.randoms(use_true_random=True), st.floats(0.002, 0.2), st.booleans())
def test_every_near_miss_keeps_its_values(form, random, error, in_half):
    wrong = 1 + error
    constants = {"half": 0.5 * wrong} if in_half else {"r": R * wrong, "k": K * wrong}
    data = build(lambda op, x: Speller(op, random).gelu(x, form, **constants), SHAPE)
    assert_same_values(data, run_passes(data, "fuse_gelu")[0])


def test_a_chain_that_is_typed_float16():
    def chain(bend):
        def body(op, x):
            cubic = op.ADD(x, op.MUL(op.MUL(op.MUL(x, x), x), bend))
            return op.MUL(op.MUL(x, 0.5), op.ADD(op.TANH(op.MUL(cubic, K)), 1))

        return build(body, tensor(SHAPE, DType.FLOAT16))

    data = chain(C)
    assert_stays(data, None, "float16, not float32")
    after = assert_fires(data, "fuse_gelu", {"GELU": 1}, tolerance=2**-10)
    assert_stays(chain(0.05), "fuse_gelu", "needs 0.0447")
    # The chain reaches 0, and the kernel may not.
    far = [np.full(SHAPE, -1000, np.float16)]
    assert not run(data, far)[0].any() and np.abs(run(after, far)[0]).max() < 0.6
    assert "float16" in run_passes(data, "fuse_gelu")[1].rewrites[0].lossy
