import pytest

from circlepass.ir import Activation, DType
from tests.support import assert_fires, assert_stays, build, ops_of, run_passes, tensor

GUARD = "remove_gather_guard"


def guarded(shift, axis=0, count=5, indices=(2, 3), dtype=DType.INT32):
    def body(op, table, i):
        return op.GATHER(table, op.FLOOR_MOD(shift(op, i), count), axis=axis)

    return build(body, (5, 7), tensor(indices, dtype))


@pytest.mark.parametrize(
    "data",
    [
        guarded(lambda op, i: op.ADD(i, 5)),
        guarded(lambda op, i: op.ADD([7], i), axis=-1, count=7, dtype=DType.INT64),
    ],
    ids=["plain", "last axis"],
)
def test_the_guard_goes_only_on_request(data):
    assert_fires(data, GUARD, {"GATHER": 1})
    assert "FLOOR_MOD" in ops_of(run_passes(data)[0])


@pytest.mark.parametrize(
    ("data", "because"),
    [
        (guarded(lambda op, i: op.ADD(i, 4)), "do not wrap"),
        (guarded(lambda op, i: op.ADD(i, 5), axis=1), "do not wrap"),
        (guarded(lambda op, i: op.ADD(i, [5]), indices=()), "broadcasts"),
        (
            guarded(lambda op, i: op.ADD(i, 5, fused_activation_function=Activation.RELU6)),
            "fused RELU6",
        ),
    ],
    ids=["other offset", "other axis", "broadcast", "clamped"],
)
def test_other_arithmetic_stays(data, because):
    assert_stays(data, GUARD, because)
