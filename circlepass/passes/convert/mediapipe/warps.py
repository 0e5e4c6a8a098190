"""MediaPipe's operators that crop around landmarks, and that sample an image at computed places.

Points are pairs (x, y) along the last of four axes, where every runtime can compute with them.
"""

import math

import numpy as np
from numpy.typing import ArrayLike

from circlepass.analysis.mediapipe import (
    CROP_MATRIX,
    RESAMPLER,
    TRANSFORM_IMAGE,
    TRANSFORM_POINTS,
    Crop,
)
from circlepass.ir import DType, Node, Padding, Value
from circlepass.passes.common.views import sliced
from circlepass.passes.convert.mediapipe.lowering import (
    MediaPipeLowering,
    as_number,
    fixed_shape,
    lowering_pass,
)
from circlepass.rewrite import Patch, require

_MATRIX = 1, 4, 4
_LAST = 3


def _mapped(op: Patch, x: Value, matrix: ArrayLike, bias: ArrayLike = 0) -> Value:
    """`matrix @ x + bias` along the last axis."""
    weights = np.asarray(matrix, np.float32)[:, None, None]
    offsets = np.full(len(weights), bias, np.float32)
    return op.CONV_2D(x, weights, offsets, padding=Padding.VALID, stride_h=1, stride_w=1)


def _columns(op: Patch, matrix: Value) -> list[Value]:
    """The points to which a transform's x axis, y axis and origin go."""
    require(fixed_shape(matrix) == _MATRIX, "the transform is not one 4 x 4 matrix", matrix)
    flat = op.RESHAPE(matrix, [1, 1, 1, 16])
    return [_mapped(op, flat, np.eye(16)[[column, column + 4]]) for column in (0, 1, 3)]


def _sampled(op: Patch, image: Value, points: Value, is_bounded: bool) -> Value:
    """Interpolate between four pixels. Zeros surround the image, and if it `is_bounded`, a point
    beyond the outer pixels gives 0 at once."""
    batch, height, width, channels = image.dims
    require(min(height, width) > 1, "the image is a single line", image)
    last = np.array([width - 1, height - 1])
    inside = op.MINIMUM(op.RELU(points), last)
    corner = op.MINIMUM(op.FLOOR(inside), last - 1)
    offset = op.SUB(points, corner)
    # The weights of the pixels at the corner and after it. They fade to 0 beyond the image.
    weights = [op.RELU(op.SUB(1, op.ABS(each))) for each in (offset, op.SUB(offset, 1))]
    if is_bounded:
        mask = as_number(op, op.EQUAL(inside, points))
        weights = [op.MUL(each, mask) for each in weights]
    across, down = ([sliced(op, each, _LAST, axis, 1) for each in weights] for axis in (0, 1))

    # A GPU's float16 could not count the pixels.
    column, row = (
        op.CAST(each, like=Value(DType.INT32, each.shape))
        for each in (sliced(op, corner, _LAST, axis, 1) for axis in (0, 1))
    )
    first = op.ADD(op.MUL(row, width), column)
    if batch > 1:
        first = op.ADD(first, height * width * np.arange(batch).reshape(-1, 1, 1, 1))
    first, pixels = op.RESHAPE(first, [first.size]), op.RESHAPE(image, [-1, channels])

    def line(start: int) -> Value:
        places = [op.ADD(first, step) if step else first for step in (start, start + 1)]
        taps = [op.RESHAPE(op.GATHER(pixels, at), [*points.dims[:3], channels]) for at in places]
        return op.ADD(*map(op.MUL, taps, across))

    return op.ADD(*map(op.MUL, (line(0), line(width)), down))


class Resample(MediaPipeLowering):
    roots = (RESAMPLER,)

    def lower(self, op: Patch, node: Node) -> list[Value]:
        image, points = node.inputs
        fits = fixed_shape(points)[::3] == (fixed_shape(image)[0], 2)
        require(fits, "these are not pairs of coordinates for each image", points)
        return [_sampled(op, image, points, is_bounded=False)]


class TransformImage(MediaPipeLowering):
    roots = (TRANSFORM_IMAGE,)

    def lower(self, op: Patch, node: Node) -> list[Value]:
        image, sizes = node.inputs[0], node.output.declared_shape or (0,)
        require(fixed_shape(image)[0] == 1, "there are several images", image)
        require(min(sizes) > 0, "the size of this value is not fixed", node.output)
        x_axis, y_axis, origin = _columns(op, node.inputs[1])
        # The matrix maps the centres of pixels. This is the kernel's own order of operations.
        origin = op.ADD(origin, op.SUB(op.MUL(op.ADD(x_axis, y_axis), 0.5), 0.5))
        rows, columns = (np.repeat(np.arange(size), 2) for size in sizes[1:3])
        along = op.MUL(x_axis, columns.reshape(1, 1, -1, 2))
        points = op.ADD(op.ADD(along, op.MUL(y_axis, rows.reshape(1, -1, 1, 2))), origin)
        return [_sampled(op, image, points, is_bounded=True)]


class TransformPoints(MediaPipeLowering):
    roots = (TRANSFORM_POINTS,)

    def lower(self, op: Patch, node: Node) -> list[Value]:
        batch, count, axes = shape = fixed_shape(node.inputs[0])
        require(batch == 1 and axes in (2, 3), "these are not one list of points", node.inputs[0])
        points = op.RESHAPE(node.inputs[0], [1, 1, count, axes])
        x_axis, y_axis, origin = _columns(op, node.inputs[1])
        x, y = (_mapped(op, points, np.eye(axes)[[axis, axis]]) for axis in (0, 1))
        moved = op.ADD(op.ADD(op.MUL(x, x_axis), op.MUL(y, y_axis)), origin)
        if axes == 3:
            moved = op.CONCATENATION(moved, sliced(op, points, _LAST, 2, 1), axis=_LAST)
        return [op.RESHAPE(moved, shape)]


def _direction(op: Patch, line: Value) -> Value:
    """The cosine and the sine of a line's angle, which is 0 for a line of no length."""
    longest = op.REDUCE_MAX(op.ABS(line), [_LAST], keep_dims=True)
    is_point = as_number(op, op.EQUAL(longest, 0))
    # Divided by its longer side, its square can neither overflow nor vanish.
    line = op.DIV(op.ADD(line, _mapped(op, is_point, [[1], [0]])), op.ADD(longest, is_point))
    # With two channels, a GPU would carry the infinity in its unused ones into the next CONV_2D.
    return op.MUL(line, op.RSQRT(_mapped(op, op.MUL(line, line), [[1, 1]])))


class CropMatrix(MediaPipeLowering):
    roots = (CROP_MATRIX,)

    def lower(self, op: Patch, node: Node) -> list[Value]:
        crop, landmarks = Crop.of(node), node.inputs[0]
        table = op.RESHAPE(landmarks, [math.prod(fixed_shape(landmarks)) // 3, 3])
        chosen = [crop.left, crop.right, *crop.subset]
        fits = landmarks.dims[2] % 3 == 0 and 0 <= min(chosen) <= max(chosen) < table.dims[0]
        require(fits, "it reads landmarks that this value lacks", landmarks)
        points = op.RESHAPE(op.GATHER(table, chosen), [1, 1, len(chosen), 3])
        left, right, subset = (
            op.SLICE(points, [0, 0, start, 0], [1, 1, count, 2])
            for start, count in ((0, 1), (1, 1), (2, len(crop.subset)))
        )
        direction = _direction(op, op.SUB(right, left))

        cosine, sine = math.cos(crop.angle), math.sin(crop.angle)
        turns = [[cosine, sine], [-sine, cosine]], [[sine, -cosine], [cosine, sine]]
        steps, starts = [], []
        for turn, scale, size in zip(turns, crop.scales, crop.sizes, strict=True):
            axis = _mapped(op, direction, turn)
            along = _mapped(op, op.MUL(subset, axis), np.ones((2, 2)))
            low, high = (op.call(f"REDUCE_{e}", along, [2], keep_dims=True) for e in ("MIN", "MAX"))
            extent = op.SUB(high, low)
            steps.append(op.MUL(axis, op.MUL(extent, scale / size)))
            starts.append(op.MUL(axis, op.ADD(low, op.MUL(extent, (1 - scale) / 2))))
        columns = op.CONCATENATION(*steps, op.ADD(*starts), axis=_LAST)
        placed, rest = np.eye(16)[:, [0, 4, 1, 5, 3, 7]], np.diag([0, 0, 1, 1]).reshape(-1)
        return [op.RESHAPE(_mapped(op, columns, placed, rest), _MATRIX)]


PASSES = [
    lowering_pass(
        "lower_mediapipe_warps",
        "Lower MediaPipe's Resampler, TransformTensorBilinear, TransformLandmarks and "
        "Landmarks2TransformMatrix to GATHER and arithmetic.",
        *(Resample, TransformImage, TransformPoints, CropMatrix),
    ),
]
