"""The options of MediaPipe's custom operators. Each reader raises a MatchFailure on other forms."""

from __future__ import annotations

import struct
from typing import NamedTuple

from circlepass.analysis.attributes import attributes
from circlepass.analysis.failure import MatchFailure, require
from circlepass.ir import DType, Node, Padding
from circlepass.ops import Window

TRANSPOSED = "CUSTOM:Convolution2DTransposeBias"
POOL = "CUSTOM:MaxPoolingWithArgmax2D"
UNPOOL = "CUSTOM:MaxUnpooling2D"
RESAMPLER = "CUSTOM:Resampler"
CROP_MATRIX = "CUSTOM:Landmarks2TransformMatrix"
TRANSFORM_POINTS = "CUSTOM:TransformLandmarks"
TRANSFORM_IMAGE = "CUSTOM:TransformTensorBilinear"

INDEX_MARGIN = 0.1
"""MediaPipe writes a place in a window as a float, and adds this so that truncation is safe."""

_FORMS = {
    TRANSPOSED: (1, (4, 4, 1), (4,)),
    POOL: (1, (4,), (4, 4)),
    UNPOOL: (1, (4, 4), (4,)),
    RESAMPLER: (1, (4, 4), (4,)),
    CROP_MATRIX: (2, (3,), (3,)),
    TRANSFORM_POINTS: (2, (3, 3), (3,)),
    TRANSFORM_IMAGE: (2, (4, 3), (4,)),
}
"""The version that MediaPipe has a CPU kernel for, and the ranks of its inputs and results."""
_SAME, _VALID = 1, 2
_PADDINGS = {_SAME: Padding.SAME, _VALID: Padding.VALID}
"""The options are C structures, whose numbers differ from the schema's."""


def require_known_form(node: Node) -> None:
    version, *ranks = _FORMS[node.op]
    require((node.version or 1) == version, f"only version {version} of {node.kind} is known")
    # TensorFlow Addons has a MaxUnpooling2D too, whose int32 indices count over the whole image.
    for values, expected in zip((node.inputs, node.outputs), ranks, strict=True):
        is_float = all(each and each.dtype is DType.FLOAT32 for each in values)
        require(is_float, f"this {node.kind} is not MediaPipe's, which takes only float32")
        fits = len(values) == len(expected) and all(
            each.rank in (None, rank) for each, rank in zip(values, expected, strict=True)
        )
        require(fits, f"the operands of this {node.kind} are not those of MediaPipe's")


def _fields(node: Node, count: int) -> tuple[Padding, tuple[int, ...]]:
    """The padding and the `count` sizes after it. An activation may follow them."""
    raw = (node.custom_options or b"")[: 4 * count + 8].ljust(4 * count + 8, b"\0")
    padding, *sizes, activation = struct.unpack(f"<{count + 2}i", raw)
    require(padding in _PADDINGS and min(sizes) > 0, f"the options of {node.kind} cannot be read")
    require(not activation, "runtimes disagree on this operator's fused activation")
    return _PADDINGS[padding], tuple(sizes)


def transposed_options(node: Node) -> dict[str, int]:
    """The options of the TRANSPOSE_CONV that does the same."""
    padding, (columns, rows) = _fields(node, 2)
    return {"padding": padding, "stride_h": rows, "stride_w": columns}


def with_valid_padding(node: Node) -> bytes:
    """The node's options, but for the padding."""
    return struct.pack("<i", _VALID) + (node.custom_options or b"")[4:]


class Pooling(NamedTuple):
    rows: Window
    columns: Window
    padding: Padding

    @staticmethod
    def of(node: Node) -> Pooling:
        padding, (stride_w, stride_h, width, height) = _fields(node, 4)
        rows, columns = Window.of(height, stride_h, padding), Window.of(width, stride_w, padding)
        return Pooling(rows, columns, padding)

    @property
    def tiles(self) -> bool:
        """Whether each window starts where the last one ends."""
        return all(axis.taps == axis.stride for axis in (self.rows, self.columns))


class Crop(NamedTuple):
    """The box around some landmarks, turned so that the line from `left` to `right` has `angle`."""

    subset: tuple[int, ...]
    left: int
    right: int
    angle: float
    scales: tuple[float, float]
    """The box grows by these factors, along x and y."""
    sizes: tuple[int, int]
    """The width and the height of the image that shows the box."""

    @staticmethod
    def of(node: Node) -> Crop:
        given = {key.decode("latin1"): item for key, item in attributes(node).items()}
        match given:
            case {
                "subset_idxs": (_, *_) as subset,
                "left_rotation_idx": int(left),
                "right_rotation_idx": int(right),
                "target_rotation_radians": int(angle) | float(angle),
                "scale_x": int(scale_x) | float(scale_x),
                "scale_y": int(scale_y) | float(scale_y),
                "output_width": int(width),
                "output_height": int(height),
                **rest,
            } if min(scale_x, scale_y, width, height) > 0 and rest in ({}, {"multiplier": 1}):
                return Crop(tuple(subset), left, right, angle, (scale_x, scale_y), (width, height))
        raise MatchFailure(f"the options of this {node.kind} are not known")
