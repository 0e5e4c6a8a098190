"""Random convolutional networks that tflite-micro runs, with branches, strides and odd sizes."""

import random

import numpy as np

from circlepass.ir import DYNAMIC, DType, Padding, Quantization, Value
from tests.support.models import build, tensor

_TYPES = (DType.INT8, DType.INT8, DType.INT8, DType.FLOAT32, DType.INT16)


class Net:
    """Layers whose results keep about the spread of their inputs, so that no fault is hidden."""

    def __init__(self, op, dtype=DType.INT8, seed=0):
        self.op, self.dtype = op, dtype
        self.random, self._numbers = random.Random(seed), np.random.default_rng(seed)

    def tensor(self, shape=None):
        if self.dtype.is_float:
            return Value(self.dtype, shape)
        is_wide = self.dtype is DType.INT16
        scale, zero = self.random.uniform(0.03, 0.05), self.random.randint(-20, 20)
        return Value(
            self.dtype,
            shape,
            None,
            Quantization.of(*((scale / 256, 0) if is_wide else (scale, zero))),
        )

    def _layer(self, x, shape, axis):
        """Weights and a bias."""
        count = shape[axis]
        numbers = self._numbers.standard_normal(shape) / np.sqrt(np.prod(shape) / count)
        if self.dtype.is_float:
            return numbers, self._numbers.standard_normal(count) / 4
        others = tuple(n for n in range(len(shape)) if n != axis)
        scales = np.abs(numbers).max(others, keepdims=True) / 127
        zeros, flat = np.zeros(count, np.int64), scales.reshape(-1).astype(np.float32)
        kernel = self.op.constant(
            (numbers / scales).round(), DType.INT8, Quantization(flat, zeros, axis)
        )
        steps = Quantization(flat * x.quantization.scale, zeros, 0)
        wide = DType.INT64 if self.dtype is DType.INT16 else DType.INT32
        return kernel, self.op.constant(self._numbers.integers(-900, 900, count), wide, steps)

    def conv(self, x, depth, taps=(3, 3), stride=(1, 1), dilation=(1, 1), padding=Padding.SAME):
        """A depthwise one if `depth` is None."""
        options = {
            **dict(zip(("stride_h", "stride_w"), stride, strict=True)),
            **dict(zip(("dilation_h_factor", "dilation_w_factor"), dilation, strict=True)),
            "padding": padding,
            "like": self.tensor(),
        }
        if depth is None:
            kernel = self._layer(x, (1, *taps, x.dims[3]), 3)
            return self.op.DEPTHWISE_CONV_2D(x, *kernel, depth_multiplier=1, **options)
        return self.op.CONV_2D(x, *self._layer(x, (depth, *taps, x.dims[3]), 0), **options)

    def block(self, x, expansion, depth, stride=1):
        """MobileNetV2's."""
        wide = self.conv(self.conv(x, expansion, (1, 1)), None, stride=(stride, stride))
        y = self.conv(wide, depth, (1, 1))
        return self.op.ADD(x, y, like=self.tensor()) if y.shape == x.shape else y

    def any_layer(self, x):
        kinds = [self._any_conv] * 6 + [self._pool, self._pad, self._residual, self._residual]
        kinds += [self._branches, self._gate, self._halves, self._crop, self._table, self._turned]
        kinds += [self._upsampled] * (2 * (x.dims[1] * x.dims[2] < 200 and x.dims[0] == 1))
        return self.random.choice(kinds)(x)

    def _window(self, x):
        pick, sizes = self.random.choice, x.dims[1:3]
        taps = [pick([1, 2, 3, 3, 3, 4, 5]) if size > 9 else pick([1, 3]) for size in sizes]
        stride = [pick([1, 1, 1, 2, 2, 3]) if size > 9 else 1 for size in sizes]
        return taps, stride, pick([*Padding]) if min(sizes) > 9 else Padding.SAME

    def _any_conv(self, x):
        taps, stride, padding = self._window(x)
        dilation = [self.random.choice([1, 1, 2]) for _ in taps]
        depth = self.random.choice([None, None, 3, 4, 8, 16, 24])
        return self.conv(x, depth, taps, stride, dilation, padding)

    def _pool(self, x):
        (height, width), (down, across), padding = self._window(x)
        options = {
            "filter_height": height,
            "filter_width": width,
            "stride_h": down,
            "stride_w": across,
        }
        kind = self.random.choice(["MAX_POOL_2D", "AVERAGE_POOL_2D"])
        return self.op.call(kind, x, padding=padding, like=_like(x), **options)

    def _pad(self, x):
        sides = [[self.random.randint(0, 3) for _ in "ab"] for _ in "hw"]
        return self.op.PAD(x, [[0, 0], *sides, [0, 0]])

    def _residual(self, x):
        return self.block(x, self.random.choice([8, 16, 32]), x.dims[3])

    def _branches(self, x):
        parts = [self.conv(x, 4, taps) for taps in ((1, 1), (3, 3), (5, 1))]
        for each in parts:
            each.quantization = parts[0].quantization
        return self.op.CONCATENATION(*parts, axis=3)

    def _gate(self, x):
        steps = {DType.INT8: (1 / 256, -128), DType.INT16: (1 / 32768, 0)}.get(self.dtype, ())
        like = Value(x.dtype, None, None, Quantization.of(*steps) if steps else None)
        return self.op.MUL(x, self.op.LOGISTIC(x, like=like), like=_like(x))

    def _halves(self, x):
        if x.dims[3] % 2:
            return x
        first, second = self.op.node("SPLIT", [3, x], {"num_splits": 2}).outputs
        return self.op.ADD(first, self.conv(second, None), like=self.tensor())

    def _crop(self, x):
        if min(x.dims[1:]) < 6:
            return x
        begin, step = self.random.randint(0, 2), self.random.choice([1, 1, 2])
        return self.op.STRIDED_SLICE(
            x, [0, begin, 1, 2], [0, -1, 0, 0], [1, step, 1, 1], end_mask=13
        )

    def _table(self, x):
        numbers = self._numbers.integers(-40, 40, (1, *x.dims[1:]))
        table = self.op.constant(
            numbers / (40 if self.dtype.is_float else 1), x.dtype, x.quantization
        )
        return self.op.ADD(x, table, like=self.tensor())

    def _turned(self, x):
        return self.op.TRANSPOSE(x, [0, 2, 1, 3])

    def _upsampled(self, x):
        _, height, width, _ = x.dims
        kind, factor = self.random.randrange(3), self.random.choice([2, 2, 3, 4])
        sizes = [height * factor, width * factor]
        if kind == 0:
            taps = factor + self.random.randint(0, 3)
            kernel, bias = self._layer(x, (4, taps, taps, x.dims[3]), 0)
            options = {"stride_h": factor, "stride_w": factor, "padding": Padding.SAME}
            return self.op.TRANSPOSE_CONV(
                [1, *sizes, 4], kernel, x, bias, like=self.tensor(), **options
            )
        is_bilinear = kind == 1 and self.dtype is not DType.INT16
        name = "RESIZE_BILINEAR" if is_bilinear else "RESIZE_NEAREST_NEIGHBOR"
        return self.op.call(
            name, x, sizes, half_pixel_centers=self.random.random() < 0.5, like=_like(x)
        )


def _like(x):
    return Value(x.dtype, None, None, x.quantization)


def network(body, shape, dtype=DType.INT8, seed=0):
    """The bytes of the model `body(net, x)`."""
    x = tensor(shape) if dtype.is_float else Net(None, dtype, seed).tensor(tuple(shape))
    return build(lambda op, x: body(Net(op, dtype, seed), x), x)


def random_network(seed):
    pick = random.Random(seed)
    batch = pick.choice([1, 1, 1, DYNAMIC, 2])
    shape = batch, pick.randint(17, 48), pick.choice([16, 16, 21, 32]), pick.choice([1, 3, 4])

    def body(net, x):
        layers = [net.conv(x, pick.choice([8, 16]))]
        for _ in range(pick.randint(2, 7)):
            layers.append(net.any_layer(layers[-1]))
        # As in a detector, an inner layer may have a head of its own.
        heads = [net.conv(pick.choice(layers), 2, (1, 1), (2, 2))] * (pick.random() < 0.3)
        return [net.conv(layers[-1], 2, (3, 3), (2, 2)), *heads]

    return network(body, shape, pick.choice(_TYPES), seed)
