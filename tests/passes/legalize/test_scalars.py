"""Computed scalars on the GPU."""

import numpy as np
import pytest

from circlepass.formats import load
from circlepass.ir import DType
from circlepass.passes.common.low_rank import cast
from tests.support import SILENT, assert_fires, assert_stays, build, tensor
from tests.support.elsewhere import standings
from tests.support.parity import random_inputs

PASS = "decompose_scalars"
COUNT = tensor((), DType.INT32)


def pick(op, x, *at):
    ends, ones = [n + 1 for n in at], [1] * len(at)
    return op.STRIDED_SLICE(x, at, ends, ones, shrink_axis_mask=(1 << len(at)) - 1)


def unpacked(op, v, x):
    a, b, c = op.node("UNPACK", [v], {"num": 3, "axis": 0}).outputs
    return op.ADD(op.MUL(x, op.DIV(a, op.EXP(b), fused_activation_function=1)), c)


def masked(kind):
    def body(op, count, x):
        return op.MUL(
            x, cast(op, op.call(kind, np.arange(-2, 4, dtype=np.int32), count), DType.FLOAT32)
        )

    return body, COUNT, (1, 6)


def both(op, v, x):
    return [op.TANH(first := pick(op, v, 1)), op.SUB(x, first)]


FORMS = {
    "scale": (lambda op, v, x: op.MUL(x, pick(op, v, 2)), (5,), (1, 2, 6)),
    "matrix": (lambda op, v, x: op.SUB(op.ABS(pick(op, v, 1, 2)), x), (2, 3), (2, 6)),
    "unpacked": (unpacked, (3,), (1, 6)),
    "view": (lambda op, v, x: op.MAXIMUM(x, op.RESHAPE(v, [])), (1, 1), (1, 6)),
    "squeezed": (lambda op, v, x: op.ADD(x, op.NEG(op.SQUEEZE(v))), (1, 1), (3, 6)),
    "gathered": (lambda op, v, x: op.MUL(x, op.GATHER(v, 3)), (5,), (1, 6)),
    "index": (lambda op, i, x: op.GATHER(x, pick(op, i, 1)), tensor((2,), DType.INT32), (2, 6)),
    "packed": (lambda op, v: op.PACK(pick(op, v, 3), 2.0, pick(op, v, 0), values_count=3), (5,)),
    "condition": (
        lambda op, v, x: op.SELECT_V2(op.GREATER(pick(op, v, 0), 0), x, op.NEG(x)),
        (2,),
        (1, 6),
    ),
    "output": (both, (3,), (1, 6)),
    "flag as an output": (lambda op, v: op.GREATER(pick(op, v, 0), pick(op, v, 1)), (3,)),
    "count as an output": (lambda op, i: op.ADD(pick(op, i, 1), 3), tensor((2,), DType.INT32)),
    **{kind: masked(kind) for kind in ("LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL")},
}


def test_each_form_is_whole_and_right_in_the_accelerator():
    models = [build(*each) for each in FORMS.values()]
    jobs = [(assert_fires(each, None, target="gpu"), random_inputs(each)) for each in models]
    found = dict(zip(FORMS, standings("gpu", jobs), strict=True))
    assert {name: e for name, e in found.items() if e.error > 1e-5 or e.refusals} == {}


def test_no_scalar_is_left_between_the_operators():
    after = assert_fires(build(*FORMS["matrix"]), PASS, target="gpu")
    assert all(each.shape for node in load(after).nodes() for each in node.outputs)


@pytest.mark.parametrize("name", ["scale", "LESS"])
def test_a_target_that_takes_them_keeps_them(name):
    assert_stays(build(*FORMS[name]), [PASS, "mirror_comparisons"], SILENT)
