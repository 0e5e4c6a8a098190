"""Flex operators that slide a window over an image or a volume."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from circlepass.ir import DYNAMIC, DType, Padding, Shape, Value
from circlepass.passes.convert.flex.sizes import reshaped, shape_of, sizes_of
from circlepass.rewrite import Patch, require

_MAX_TAPS = 256


@dataclass(frozen=True)
class _Layout:
    """Where an operator has its channels. Builtins have them last."""

    rank: int
    data_format: bytes = b""

    def __post_init__(self) -> None:
        space = b"DHW"[5 - self.rank :]
        is_known = self.data_format in (b"", b"N%bC" % space, b"NC%b" % space)
        require(is_known, f"no builtin has the data format {self.data_format.decode('latin1')}")

    @property
    def order(self) -> list[int]:
        is_first = self.data_format.startswith(b"NC")
        return [0, *range(2, self.rank), 1] if is_first else [*range(self.rank)]

    def enter(self, op: Patch, x: Value) -> Value:
        return op.TRANSPOSE(x, self.order) if self.order[-1] == 1 else x

    def leave(self, op: Patch, x: Value) -> Value:
        return op.TRANSPOSE(x, np.argsort(self.order).tolist()) if self.order[-1] == 1 else x

    def spatial(self, numbers: Shape, what: str) -> Shape:
        is_sound = len(numbers) == self.rank and all(0 < each < 2**31 for each in numbers)
        require(is_sound, f"the {what} are malformed")
        batch, *inner, channels = (numbers[axis] for axis in self.order)
        require(batch == channels == 1, f"no builtin has {what} along the batch or the channels")
        return tuple(inner)

    def options(self, name: str, numbers: Shape, what: str) -> dict[str, Any]:
        axes = "dhw"[5 - self.rank :]
        return dict(zip(map(name.format, axes), self.spatial(numbers, what), strict=True))

    def steps(self, strides: Shape, dilations: Shape) -> dict[str, Any]:
        factors = self.options("dilation_{}_factor", dilations or (1,) * self.rank, "dilations")
        return self.options("stride_{}", strides, "strides") | factors

    def padded(
        self, op: Patch, x: Value, padding: bytes, widths: Shape, filler: float = 0
    ) -> tuple[Value, Padding]:
        """`x` with its channels last and with any explicit padding, and the padding to come."""
        x = self.enter(op, x)
        if padding != b"EXPLICIT":
            return x, _padding(padding)
        is_sound = len(widths) == 2 * self.rank and all(0 <= each < 2**31 for each in widths)
        require(is_sound, "the explicit padding is malformed")
        pairs = [widths[2 * axis : 2 * axis + 2] for axis in self.order]
        return op.PADV2(x, pairs, filler) if filler else op.PAD(x, pairs), Padding.VALID


def _padding(padding: bytes) -> Padding:
    require(padding in (b"SAME", b"VALID"), "the padding is neither SAME nor VALID")
    return Padding[padding.decode()]


def _filter_shape(weights: Value, rank: int) -> Shape:
    shape = shape_of(weights)
    require(len(shape) == rank and min(shape) > 0, "the filter's shape is not fixed", weights)
    return shape


def convolution(
    op: Patch,
    x: Value,
    weights: Value,
    *,
    strides: Shape = (),
    dilations: Shape = (),
    padding: bytes = b"",
    explicit_paddings: Shape = (),
    data_format: bytes = b"",
) -> Value:
    is_depthwise, layout = "Depthwise" in op.root.kind, _Layout(4, data_format)
    height, width, depth, count = _filter_shape(weights, 4)
    x, mode = layout.padded(op, x, padding, explicit_paddings)
    options = layout.steps(strides, dilations) | {"padding": mode}
    if is_depthwise:
        weights, bias = op.RESHAPE(weights, [1, height, width, -1]), np.zeros(depth * count)
        result = op.DEPTHWISE_CONV_2D(x, weights, bias, depth_multiplier=count, **options)
    else:
        result = op.CONV_2D(x, op.TRANSPOSE(weights, [3, 0, 1, 2]), np.zeros(count), **options)
    return layout.leave(op, result)


def convolution_3d(
    op: Patch,
    x: Value,
    weights: Value,
    *,
    strides: Shape = (),
    dilations: Shape = (),
    padding: bytes = b"",
    data_format: bytes = b"",
) -> Value:
    layout = _Layout(5, data_format)
    x, options = layout.enter(op, x), layout.steps(strides, dilations)
    depth = (op.root.inputs[0].declared_shape or (DYNAMIC,) * 5)[layout.order[-1]]
    require(depth in (DYNAMIC, _filter_shape(weights, 5)[3]), "CONV_3D has no groups")
    return layout.leave(op, op.CONV_3D(x, weights, None, padding=_padding(padding), **options))


def transposed_convolution(
    op: Patch,
    sizes: Value,
    weights: Value,
    x: Value,
    *,
    strides: Shape = (),
    dilations: Shape = (),
    padding: bytes = b"",
    explicit_paddings: Shape = (),
    data_format: bytes = b"",
) -> Value:
    layout = _Layout(5 if "3D" in op.root.kind else 4, data_format)
    require(set(dilations) <= {1}, "a transposed convolution has no dilation")
    require(sizes.size == layout.rank, "not every size of the result is given", sizes)
    channels = _filter_shape(weights, layout.rank)[-2]
    declared = (op.root.output.declared_shape or ())[layout.order[-1] :][:1]
    require(declared in ((), (DYNAMIC,), (channels,)), "a transposed convolution has no groups")
    options = layout.options("stride_{}", strides, "strides") | {"padding": _padding(padding)}
    x = layout.enter(op, x)
    sizes = op.GATHER(sizes, layout.order) if layout.order[-1] == 1 else sizes
    if layout.rank == 5:
        return layout.leave(op, op.CONV_3D_TRANSPOSE(sizes, weights, x, **options))
    weights = op.TRANSPOSE(weights, [2, 0, 1, 3])
    return layout.leave(op, op.TRANSPOSE_CONV(sizes, weights, x, **options))


def pool(builtin: str, rank: int) -> Callable[..., Value]:
    def pooled(
        op: Patch,
        x: Value,
        window: Value | None = None,
        steps: Value | None = None,
        *,
        ksize: Shape = (),
        strides: Shape = (),
        padding: bytes = b"",
        explicit_paddings: Shape = (),
        data_format: bytes = b"",
    ) -> Value:
        if window and steps:
            require(window.ints and steps.ints, "the window or the strides are not constant")
            ksize, strides = window.ints or (), steps.ints or ()
        layout = _Layout(rank, data_format)
        ksize, strides = layout.spatial(ksize, "windows"), layout.spatial(strides, "strides")
        require(padding != b"EXPLICIT" or builtin == "MAX_POOL_2D", "padding would be averaged")
        x, mode = layout.padded(op, x, padding, explicit_paddings, float(np.finfo("f4").min))

        def over(image: Value, extent: Shape, stride: Shape) -> Value:
            names = "filter_height", "filter_width", "stride_h", "stride_w"
            options: dict[str, Any] = dict(zip(names, extent + stride, strict=True))
            return op.call(builtin, image, padding=mode, **options)

        if rank == 4:
            return layout.leave(op, over(x, ksize, strides))
        # Each plane, and then across planes. A mean of means is right too: padding cuts a box.
        batch, depth, height, width, channels = sizes_of(op, x)
        x = reshaped(op, x, [batch, depth], [height], [width], [channels])
        x = over(x, ksize[1:], strides[1:])
        _, height, width, _ = sizes_of(op, x)
        x = reshaped(op, x, [batch], [depth], [height, width], [channels])
        x = over(x, (ksize[0], 1), (strides[0], 1))
        depth = sizes_of(op, x)[1]
        return layout.leave(op, reshaped(op, x, [batch], [depth], [height], [width], [channels]))

    return pooled


def depth_blocks(builtin: str) -> Callable[..., Value]:
    def moved(op: Patch, x: Value, *, block_size: int = 0, data_format: bytes = b"") -> Value:
        layout = _Layout(4, data_format)
        return layout.leave(op, op.call(builtin, layout.enter(op, x), block_size=block_size))

    return moved


def patches(
    op: Patch,
    x: Value,
    *,
    ksizes: Shape = (),
    strides: Shape = (),
    rates: Shape = (),
    padding: bytes = b"",
) -> Value:
    """Extract by slices, which suit any size. A one-hot filter would spread an infinity."""
    layout, mode = _Layout(5 if "Volume" in op.root.kind else 4), _padding(padding)
    taps, strides = layout.spatial(ksizes, "windows"), layout.spatial(strides, "strides")
    rates = layout.spatial(rates or (1,) * layout.rank, "rates")
    declared = (x.declared_shape or (DYNAMIC,) * 4)[1:-1]
    is_tiling = taps == strides == (taps[0],) * 2 and rates == (1, 1) and taps[0] > 1
    if is_tiling and all(size > 0 and size % taps[0] == 0 for size in declared):
        return op.SPACE_TO_DEPTH(x, block_size=taps[0])
    require(max(taps) <= _MAX_TAPS, "the window is too large")
    spans = tuple((count - 1) * rate for count, rate in zip(taps, rates, strict=True))
    require(max(spans) < 2**31, "the window is too large")
    if mode is Padding.SAME and any(spans):
        x = op.PAD(x, _same_widths(op, x, (0, *spans, 0), (1, *strides, 1)))
    for axis in reversed(range(len(taps))):
        starts = range(0, spans[axis] + 1, rates[axis])
        parts = [_cut(op, x, axis + 1, at, at - spans[axis], strides[axis]) for at in starts]
        x = op.CONCATENATION(*parts, axis=layout.rank - 1) if parts[1:] else parts[0]
    return x


def _same_widths(op: Patch, x: Value, spans: Shape, strides: Shape) -> Value:
    sizes = shape_of(x)
    require(len(sizes) == len(spans), "the rank does not fit the window", x)
    if all(size != DYNAMIC or stride == 1 for size, stride in zip(sizes, strides, strict=True)):
        totals = np.maximum(np.subtract(spans, np.subtract(sizes, 1) % strides), 0)
        return op.constant(np.stack([totals // 2, totals - totals // 2], 1), DType.INT32)
    rest = op.FLOOR_MOD(op.SUB(op.SHAPE(x, out_type=DType.INT32), 1), strides)
    total = op.MAXIMUM(op.SUB(spans, rest), 0)
    before = op.FLOOR_DIV(total, 2)
    return op.PACK(before, op.SUB(total, before), values_count=2, axis=1)


def _cut(op: Patch, x: Value, axis: int, start: int, end: int, step: int) -> Value:
    """`end` counts back from the end of the axis."""
    places = range(len(shape_of(x)))
    begin, stop, steps = (
        [number if place == axis else other for place in places]
        for number, other in ((start, 0), (end, 0), (step, 1))
    )
    whole = sum(1 << place for place in places if not stop[place])
    return op.STRIDED_SLICE(x, begin, stop, steps, end_mask=whole)
