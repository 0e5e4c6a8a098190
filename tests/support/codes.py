"""Quantized models as a converter writes them: each tensor spans what its operator gave."""

import numpy as np

from circlepass.ir import DType, Value
from circlepass.ops import compute
from circlepass.ops.integer_kernels import fixed_params
from circlepass.ops.quantization import QuantParams, quant_params
from tests.support.models import build, tensor


def codes(low=-5.0, high=6.0, dtype=DType.INT8, shape=(4, 64)):
    coding = QuantParams.spanning(low, high, dtype)
    return tensor(shape, dtype, coding.scale, coding.zero)


def all_codes(value, dynamic_size=2):
    """An input that goes through the codes, as far as it has elements."""
    shape = [dynamic_size if size < 0 else size for size in value.shape]
    spread = np.linspace(*quant_params(value).limits, int(np.prod(shape)))
    return spread.round().astype(value.dtype.numpy).reshape(shape)


class Calibrating:
    """Like a Builder, for elementwise operators on codes. Numbers become quantized constants."""

    def __init__(self, op, x):
        self.op, self._dtype = op, x.dtype
        self._numbers = {x: quant_params(x).numbers(quant_params(x).all_values())}

    def __getattr__(self, name):
        def call(*operands, **options):
            values = [v if isinstance(v, Value) else self._constant(v) for v in operands]
            numbers = compute(name, options, *(self._numbers[each] for each in values))
            coding = fixed_params(name, self._dtype) or self._span(numbers)
            like = tensor(values[0].shape or values[1].shape, *coding)
            result = self.op.call(name, *values, like=like, **options)
            self._numbers[result] = numbers
            return result

        return call

    def _span(self, numbers):
        return QuantParams.spanning(np.min(numbers), np.max(numbers), self._dtype)

    def _constant(self, number):
        coding = self._span(number)
        value = self.op.constant(coding.nearest(number), self._dtype, coding.quantization)
        self._numbers[value] = np.asarray(number)
        return value


def chain(body, x):
    """The model of `body(op, x)`, in integer operators throughout."""
    return build(lambda op, x: body(Calibrating(op, x), x), x)


def island(body, result, *inputs):
    """The model of `body(op, *inputs)` in floats, between DEQUANTIZEs and a QUANTIZE."""

    def whole(op, *values):
        floats = body(op, *(op.DEQUANTIZE(v) if v.is_quantized else v for v in values))
        return op.QUANTIZE(
            floats, like=Value(result.dtype, floats.shape, None, result.quantization)
        )

    return build(whole, *inputs)
