"""The scratch buffers that tflite-micro's kernels ask for. Each lives while its operator runs.

Tests hold the reference kernels' against the wheel. Those of CMSIS-NN follow from its source.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

from circlepass.ir import DType, Node
from circlepass.ops import Window, names
from circlepass.targets.micro.builds import Kernels, aligned, dims, elements, setting, width

_Sizes: TypeAlias = tuple[int, ...]
_Formula: TypeAlias = Callable[[Node, Kernels], _Sizes]

_REFERENCE: dict[str, _Formula] = {}
_CMSIS_NN: dict[str, _Formula] = {}
_INTEGERS = (DType.INT8, DType.INT16)
_CHANNEL_BLOCK = 124
"""With MVE, a depthwise convolution unfolds this many channels, however few it has."""


def scratch_bytes(node: Node, kernels: Kernels) -> _Sizes:
    """The size of each buffer, in the order of the requests. The node need be in no graph."""
    formula = (kernels.cmsis_nn and _CMSIS_NN.get(node.op)) or _REFERENCE.get(node.op)
    return formula(node, kernels) if formula else ()


def summed_weights(node: Node, kernels: Kernels) -> int:
    """The bytes of the sums of weights that a build for speed keeps, in the place of a buffer."""
    if kernels.cmsis_nn != "mve" or kernels.is_for_size or node.input(0).dtype is not DType.INT8:
        return 0
    if node.op == "SVDF":
        return 4 * dims(node.input(1), 2)[0]
    is_stored = all(each.buffer is not None for each in node.inputs[1:] if each)
    if node.op != "FULLY_CONNECTED" or not is_stored or node.input(1).dtype is DType.INT4:
        return 0
    return 0 if _runs_as_convolution(node) else 4 * dims(node.output, 1)[-1]


def _of(table: dict[str, _Formula], ops: str) -> Callable[[_Formula], _Formula]:
    def register(formula: _Formula) -> _Formula:
        table.update(dict.fromkeys(names(ops), formula))
        return formula

    return register


def _wanted(*sizes: int) -> _Sizes:
    return tuple(filter(None, sizes))


@_of(_REFERENCE, "CONV_2D DEPTHWISE_CONV_2D FULLY_CONNECTED")
def _unpacked_weights(node: Node, _: Kernels) -> _Sizes:
    return (elements(node.input(1)),) if node.input(1).dtype is DType.INT4 else ()


@_of(_REFERENCE, "TRANSPOSE_CONV")
def _accumulators(node: Node, _: Kernels) -> _Sizes:
    source, bias = node.input(2), node.input(3)
    if source.dtype not in _INTEGERS:
        return ()
    widened = source.dtype is bias.dtype is DType.INT16
    return _wanted(4 * width(source) * elements(node.output), 8 * elements(bias) * widened)


@_of(_REFERENCE, "MEAN SUM REDUCE_ALL REDUCE_MAX REDUCE_MIN")
def _reduction(node: Node, _: Kernels) -> _Sizes:
    counters = 4 * len(dims(node.input(0))), 4 * elements(node.input(1))
    accumulates = node.op in ("MEAN", "SUM") and node.input(0).dtype in _INTEGERS
    return (4 * elements(node.output), *counters) if accumulates else counters


@_of(_REFERENCE, "ADD_N")
def _pointers(node: Node, kernels: Kernels) -> _Sizes:
    return (kernels.pointer * len(node.inputs),)


@_of(_REFERENCE, "MIRROR_PAD")
def _strides(node: Node, _: Kernels) -> _Sizes:
    return (4 * len(dims(node.input(0))),) * 2


@_of(_REFERENCE, "SVDF")
def _svdf(node: Node, kernels: Kernels) -> _Sizes:
    batch, filters = dims(node.input(0), 2)[0], dims(node.input(1), 2)[0]
    if node.input(0).dtype is not DType.INT8:
        return (4 * batch * filters,)
    sums = 4 * filters * kernels.is_for_size
    return _wanted(4 * batch * filters, 4 * elements(node.output), sums)


@_of(_REFERENCE, "UNIDIRECTIONAL_SEQUENCE_LSTM")
def _gates(node: Node, kernels: Kernels) -> _Sizes:
    count = 3 if kernels.cmsis_nn and node.input(0).dtype in _INTEGERS else 4
    return (elements(node.input(19)) * width(node.input(19)),) * count


@_of(_REFERENCE, "CUSTOM:TFLite_Detection_PostProcess")
def _detections(node: Node, _: Kernels) -> _Sizes:
    boxes, (rows, scores) = dims(node.input(0), 3)[1], dims(node.input(1), 3)[1:3]
    most, classes = setting(node, "max_detections"), setting(node, "num_classes")
    words = 1, 1, most, most, 1, most, max(classes, most), min(boxes, most)
    return boxes, 16 * boxes, 4 * rows * scores, *(4 * boxes * each for each in words)


@_of(_REFERENCE, "CUSTOM:SignalRfft")
def _padded_frame(node: Node, _: Kernels) -> _Sizes:
    return (setting(node, "fft_length") * width(node.input(0)),)


@_of(_REFERENCE, "CUSTOM:ethos-u")
def _addresses(node: Node, kernels: Kernels) -> _Sizes:
    count = len(node.inputs) + len(node.outputs)
    return 8 * count, kernels.pointer * count


def _windows(node: Node) -> tuple[Window, Window]:
    """Along the rows and the columns. CMSIS-NN heeds the dilation of a single tap too."""
    pads = Window.of(2, 1, node.option("padding")).pads
    rows, columns = (
        Window(
            taps, node.option(f"stride_{axis}") or 1, node.option(f"dilation_{axis}_factor"), pads
        )
        for axis, taps in zip("hw", dims(node.input(1), 4)[1:3], strict=True)
    )
    return rows, columns


def _unfolded(taps: int, kernels: Kernels) -> int:
    """An int8 convolution unfolds four windows with MVE, and else two, widened to int16."""
    return 4 * aligned(taps, 16 if kernels.cmsis_nn == "mve" else 4)


def _pointwise(depth: int, kernels: Kernels) -> int:
    return 4 * depth * (kernels.cmsis_nn == "dsp" and kernels.is_armclang)


def _int8_convolution(node: Node, kernels: Kernels) -> int:
    (rows, columns), depth = _windows(node), dims(node.input(1), 1)[-1]
    height, length, channels = dims(node.input(0), 4)[-3:]
    if channels == depth and rows.taps == columns.taps == rows.dilation == columns.dilation == 1:
        return _pointwise(depth, kernels) if rows.stride == columns.stride == 1 else 0
    is_row = channels == depth and height == rows.taps == columns.dilation == 1
    if kernels.cmsis_nn == "mve" and is_row and columns.stride * depth % 4 == 0:
        # Only the padded ends of a single row are copied.
        count, stride, before = dims(node.output, 4)[2], columns.stride, columns.margin(length)[0]
        total = (count - 1) * stride + columns.taps - length
        odd = total % 2 if total >= 0 else -(total % 2)  # C keeps the sign of a remainder.
        left = -(-before // stride)
        right = max(1, -(-(before + odd) // stride)) if before + odd else 0
        if left + right <= count:
            return depth * (columns.taps + max(before, (right if odd else before) - 1))
    return _unfolded(rows.taps * columns.taps * depth, kernels)


@_of(_CMSIS_NN, "CONV_2D")
def _convolution(node: Node, kernels: Kernels) -> _Sizes:
    source, bias = node.input(0), node.input(2)
    rows, columns, depth = dims(node.input(1), 4)[-3:]
    if source.dtype is DType.INT8:
        return _wanted(_int8_convolution(node, kernels))
    if source.dtype is not DType.INT16 or (bias and bias.dtype is not DType.INT64):
        return ()
    taps = rows * columns * depth
    return _wanted(8 * aligned(taps, 8) if kernels.cmsis_nn == "mve" else 4 * taps)


@_of(_CMSIS_NN, "DEPTHWISE_CONV_2D")
def _depthwise(node: Node, kernels: Kernels) -> _Sizes:
    if node.input(0).dtype is not DType.INT8:
        return ()
    batch, *_, channels = dims(node.input(0), 4)
    (rows, columns), filters = _windows(node), dims(node.output, 1)[-1]
    taps, is_int4 = rows.taps * columns.taps, node.input(1).dtype is DType.INT4
    is_mve = kernels.cmsis_nn == "mve"
    if is_mve and not is_int4 and channels == 1 and filters > (8 if kernels.is_armclang else 1):
        return (_unfolded(taps, kernels) + taps * filters,)  # It runs as a convolution.
    if channels != filters or not batch == rows.dilation == columns.dilation == 1:
        return ()
    if is_mve:
        return (4 * _CHANNEL_BLOCK * taps,)
    needs_none = kernels.cmsis_nn == "plain" or rows.taps == columns.taps == 3
    return () if needs_none and not is_int4 else (2 * channels * taps,)


def _runs_as_convolution(node: Node) -> bool:
    return len(dims(node.output)) > 2 and dims(node.input(1), 1)[-1] % 4 == 0


@_of(_CMSIS_NN, "FULLY_CONNECTED")
def _dense(node: Node, kernels: Kernels) -> _Sizes:
    weights, units = node.input(1), dims(node.output, 1)[-1]
    if node.input(0).dtype is not DType.INT8 or weights.dtype is DType.INT4:
        return ()
    if _runs_as_convolution(node):
        has_one_scale = weights.quantization is None or weights.quantization.scale.size == 1
        return _wanted(8 * units * has_one_scale, _pointwise(dims(weights, 1)[-1], kernels))
    return _wanted(4 * units * (kernels.cmsis_nn == "mve") - summed_weights(node, kernels))


@_of(_CMSIS_NN, "BATCH_MATMUL")
def _product(node: Node, kernels: Kernels) -> _Sizes:
    has_sums = kernels.cmsis_nn == "mve" and node.input(0).dtype is DType.INT8
    return _wanted(4 * dims(node.output, 1)[-1] * has_sums)


@_of(_CMSIS_NN, "AVERAGE_POOL_2D")
def _average(node: Node, kernels: Kernels) -> _Sizes:
    has_sums = kernels.cmsis_nn == "dsp" and node.input(0).dtype in _INTEGERS
    return _wanted(4 * dims(node.output, 1)[-1] * has_sums)


@_of(_CMSIS_NN, "TRANSPOSE_CONV")
def _transposed(node: Node, kernels: Kernels) -> _Sizes:
    if node.input(2).dtype is not DType.INT8:
        return _accumulators(node, kernels)
    filters, rows, columns, depth = dims(node.input(1), 4)[-4:]
    down, across = node.option("stride_h"), node.option("stride_w")
    if max(down, across) <= 2 and depth > 16:  # It runs as a convolution, with mirrored weights.
        return _unfolded(rows * columns * depth, kernels), elements(node.input(1))
    length = (dims(node.input(2), 4)[2] - 1) * across + max(columns, down)
    return 4 * length * filters * max(rows, down), 0
