"""MediaPipe's custom operators in NumPy, as the reference for models that LiteRT cannot run.

XNNPACK has the pooling pair only in part, and with other indices. The tests hold each function
against MediaPipe's own kernel. This knows none of the passes.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import product

import numpy as np

from circlepass.analysis import mediapipe
from circlepass.analysis.failure import MatchFailure
from circlepass.analysis.mediapipe import Crop, Pooling
from circlepass.ir import Array, Node


def _pool(node: Node, x: Array) -> list[Array]:
    (rows, columns, _), (height, width) = Pooling.of(node), x.shape[1:3]
    margins = [(0, 0), rows.margin(height), columns.margin(width), (0, 0)]
    padded = np.pad(x, margins, constant_values=np.finfo(np.float32).min)
    windows = np.lib.stride_tricks.sliding_window_view(padded, (rows.taps, columns.taps), (1, 2))
    windows = windows[:, :: rows.stride, :: columns.stride]
    flat = windows.reshape(*windows.shape[:4], -1)
    return [flat.max(-1), flat.argmax(-1) + mediapipe.INDEX_MARGIN]


def _unpool(node: Node, x: Array, indices: Array) -> list[Array]:
    """An index outside its window, with which the kernel would write anywhere, places nothing."""
    rows, columns, _ = pooling = Pooling.of(node)
    if not pooling.tiles:
        raise ValueError("the window of this MaxUnpooling2D is not its stride")
    result = np.zeros(np.multiply(x.shape, (1, rows.taps, columns.taps, 1)))
    for place, (row, column) in enumerate(product(range(rows.taps), range(columns.taps))):
        result[:, row :: rows.taps, column :: columns.taps] = x * (np.floor(indices) == place)
    return [result]


def _bilinear(image: Array, x: Array, y: Array) -> Array:
    """Sample one image, around which lie zeros."""
    height, width, _ = image.shape
    padded = np.pad(image.astype(np.float64), [(1, 2), (1, 2), (0, 0)])
    x, y = (np.clip(np.nan_to_num(at.astype(float)), -1, n) for at, n in ((x, width), (y, height)))
    left, top = np.floor(x).astype(int), np.floor(y).astype(int)
    across, down = (x - left)[..., None], (y - top)[..., None]
    upper, lower = (
        padded[row, left + 1] * (1 - across) + padded[row, left + 2] * across
        for row in (top + 1, top + 2)
    )
    return np.asarray(upper * (1 - down) + lower * down)


def _resample(_: Node, images: Array, points: Array) -> list[Array]:
    pairs = zip(images, points, strict=True)
    return [np.stack([_bilinear(image, at[..., 0], at[..., 1]) for image, at in pairs])]


def _transform_image(node: Node, images: Array, matrix: Array) -> list[Array]:
    (image,), half = images, np.float32(0.5)
    rows, columns = np.indices(node.output.dims[1:3], np.float32)
    x, y = (
        a * columns + b * rows + (shift + (a * half + b * half - half))
        for a, b, _, shift in matrix[0, :2]
    )
    is_inside = (x >= 0) & (x <= image.shape[1] - 1) & (y >= 0) & (y <= image.shape[0] - 1)
    return [(_bilinear(image, x, y) * is_inside[..., None])[None]]


def _transform_points(_: Node, points: Array, matrix: Array) -> list[Array]:
    result = points.astype(np.float64)
    result[..., :2] = result[..., :2] @ matrix[0, :2, :2].T + matrix[0, :2, 3]
    return [result]


def _crop_matrix(node: Node, landmarks: Array) -> list[Array]:
    crop, points = Crop.of(node), landmarks.reshape(-1, 3)[:, :2].astype(np.float64)
    across, down = points[crop.right] - points[crop.left]
    angle = crop.angle - np.arctan2(down, across)
    turn = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    turned = points[list(crop.subset)] @ turn.T
    centre, extents = (turned.max(0) + turned.min(0)) / 2, np.ptp(turned, 0) * crop.scales
    matrix = np.eye(4)
    matrix[:2, :2] = turn.T * extents / crop.sizes
    matrix[:2, 3] = turn.T @ (centre - extents / 2)
    return [matrix[None]]


_FUNCTIONS: dict[str, Callable[..., list[Array]]] = {
    mediapipe.POOL: _pool,
    mediapipe.UNPOOL: _unpool,
    mediapipe.RESAMPLER: _resample,
    mediapipe.CROP_MATRIX: _crop_matrix,
    mediapipe.TRANSFORM_POINTS: _transform_points,
    mediapipe.TRANSFORM_IMAGE: _transform_image,
}


def has_reference(node: Node) -> bool:
    if node.op not in _FUNCTIONS:
        return False
    try:
        mediapipe.require_known_form(node)
    except MatchFailure:
        return False
    return True


def reference_results(node: Node, operands: Sequence[Array]) -> list[Array]:
    with np.errstate(all="ignore"):
        return [each.astype(np.float32) for each in _FUNCTIONS[node.op](node, *operands)]
