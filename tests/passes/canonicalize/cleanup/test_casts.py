import pytest

from circlepass.ir import DType
from tests.support import SILENT, assert_fires, assert_stays, build, tensor

CAST = "remove_unnecessary_cast"


def casts(*names):
    first, *others = (DType[name.upper()] for name in names)

    def body(op, x):
        for dtype in others:
            x = op.CAST(x, out_data_type=dtype)
        return op.CONCATENATION(x, x)

    return build(body, tensor((2, 3), first))


@pytest.mark.parametrize(
    "types", ["float32 float32", "int32 int64 int32", "bool float32 bool", "int8 float32 int8"]
)
def test_casts_that_change_nothing_go(types):
    assert_fires(casts(*types.split()), CAST, {"CONCATENATION": 1})


@pytest.mark.parametrize(
    ("types", "because"),
    [
        ("float32 int32 float32", "cannot hold"),
        ("float32 float16 float32", "cannot hold"),
        ("int32 float32 int32", "cannot hold"),
        ("int64 float64 int64", "cannot hold"),
        ("int64 int32 int64", "cannot hold"),
        ("int32 bool int32", "cannot hold"),
        ("float32 int64 int32", SILENT),
    ],
)
def test_casts_that_may_round_stay(types, because):
    assert_stays(casts(*types.split()), CAST, because)


def test_a_cast_that_relabels_codes_stays():
    def body(op, x):
        return op.DEQUANTIZE(op.CAST(x, like=tensor((4,), DType.INT8, 2)))

    assert_stays(build(body, tensor((4,), DType.INT8, 0.5)), CAST, "quantization would change")
