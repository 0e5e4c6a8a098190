"""What the rules for a convolution's padding and dilation share."""

from __future__ import annotations

from collections.abc import Sequence

from circlepass.analysis.symbols import Symbols
from circlepass.analysis.views import can_reshape_to
from circlepass.ir import Node, Value
from circlepass.ops import VIEWS, Margin, pad_widths, windows_of
from circlepass.rewrite.patch import Patch


def before_views(value: Value) -> Value:
    while (view := value.made_by(*VIEWS)) and view.inputs[0].quantization == value.quantization:
        value = view.inputs[0]
    return value


def spatial_margins(pad: Node) -> list[Margin] | None:
    """The margins of a PAD that leaves the batch, the channels and the quantization alone."""
    widths = pad_widths(pad)
    if not widths or min(map(min, widths)) < 0 or any(widths[0] + widths[-1]):
        return None
    return widths[1:-1] if pad.inputs[0].quantization == pad.output.quantization else None


def spatial_axes(conv: Node, pairs: Sequence[tuple[Value, Value]]) -> tuple[int, ...] | None:
    """The axes along which `conv` works: height and width, or one of them for a sequence.

    Each pair is a tensor and a view of it, of which one is an image that `conv` reads or writes.
    None unless that differs from the other at most by the axis that a sequence lacks.
    """
    symbols = Symbols(at_declared_sizes=True)
    shapes = [sorted((symbols.shape(v) or () for v in pair), key=len) for pair in pairs]
    for axes in ((1, 2), (2,), (1,)):
        idle = [axis for axis in (1, 2) if axis not in axes]
        if all(
            len(image) == 4
            and other == tuple(image[axis] for axis in (0, *axes, 3))
            and all(image[axis] == 1 == windows_of(conv)[axis - 1].taps for axis in idle)
            for other, image in shapes
        ):
            return axes
    return None


def as_image(op: Patch, x: Value, axes: tuple[int, ...]) -> Value:
    """`x` at rank 4, with its spatial axes at `axes`."""
    if len(axes) == 2:
        return x
    idle, shape = 3 - axes[0], x.dims
    shape = (*shape[:idle], 1, *shape[idle:])
    return op.RESHAPE(x, shape) if can_reshape_to(shape) else op.EXPAND_DIMS(x, idle)


def shaped_as(op: Patch, image: Value, axes: tuple[int, ...], like: Value) -> Value:
    """`image` in the shape of `like`, which undoes `as_image`."""
    if len(axes) == 2:
        return image
    if can_reshape_to(like.shape):
        return op.RESHAPE(image, like.shape, like=like)
    return op.SQUEEZE(image, squeeze_dims=(3 - axes[0],), like=like)
