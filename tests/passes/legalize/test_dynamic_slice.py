import numpy as np

from circlepass.ir import DType
from tests.support import assert_fires, assert_stays, build, ops_of, run_passes, tensor
from tests.support.elsewhere import standings
from tests.support.parity import SILENT, random_inputs

PASS = "decompose_dynamic_slice"


def sliced(shape, size=(-1, 1, -1)):
    return build(lambda op, x: op.SLICE(op.TANH(x), [0, 2, 1], np.int32(size)), shape)


def test_it_becomes_a_strided_slice():
    after = assert_fires(sliced((-1, 6, 4)), PASS, target="gpu")
    assert ops_of(after) == {"TANH": 1, "STRIDED_SLICE": 1}


def test_only_then_the_gpu_runs_the_model():
    data = sliced((-1, 6, 4))
    inputs = random_inputs(data, dynamic_size=1)
    before, after = standings("gpu", [(data, inputs), (run_passes(data, None, "gpu")[0], inputs)])
    assert not before.is_right
    assert after.is_right and after.is_whole


def test_near_misses_stay():
    assert_stays(sliced((2, 6, 4)), PASS, SILENT, target="gpu")
    assert_stays(sliced((-1, 6, 4), (-1, 0, 2)), PASS, "the result is empty", target="gpu")
    computed = build(
        lambda op, x, begin: op.SLICE(x, begin, [-1, 1], like=tensor((-1, 1))),
        (-1, 6),
        tensor([2], DType.INT32),
    )
    assert_stays(computed, PASS, "the bounds are computed", target="gpu")
