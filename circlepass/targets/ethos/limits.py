"""What Vela leaves to the CPU of the operators that an Ethos-U has."""

from __future__ import annotations

from itertools import combinations
from math import prod

from circlepass.analysis.failure import MatchFailure
from circlepass.analysis.slices import kept_ranges
from circlepass.ir import DYNAMIC, DType, Node, Shape, Value
from circlepass.ir.wiring import Wiring
from circlepass.ops import CONVOLUTIONS, ELEMENTWISE, PADS, VIEWS, data, margins, names, padded
from circlepass.targets.tables import Faults

_LAYERS = ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "TRANSPOSE_CONV")
_RESIZES = ("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR")
_SLICES = names("SLICE SPLIT SPLIT_V STRIDED_SLICE UNPACK")
_ABSORB_SLICES = (
    CONVOLUTIONS | ELEMENTWISE | PADS | names("AVERAGE_POOL_2D CONCATENATION MAX_POOL_2D QUANTIZE")
)
_QUANTIZED_TYPES = (DType.INT8, DType.UINT8, DType.INT16)
_SCALELESS = names(
    """ARG_MAX ASSIGN_VARIABLE CUSTOM:ethos-u EXPAND_DIMS GATHER MIRROR_PAD PAD PADV2 QUANTIZE
    TRANSPOSE"""
)
_LONGEST_AXIS = 1 << 16
_LONGEST_MEAN = 4096

SHARED = Faults("""
FULLY_CONNECTED: sparse -> with sparse weights
BATCH_MATMUL CONV_2D DEPTHWISE_CONV_2D FULLY_CONNECTED TRANSPOSE_CONV
    UNIDIRECTIONAL_SEQUENCE_LSTM: hybrid -> on floats with quantized weights
CONV_2D DEPTHWISE_CONV_2D FULLY_CONNECTED TRANSPOSE_CONV: 1:int4|1:int2|1:int16|1:int32
    -> with weights of other than 8 bits
CONV_2D DEPTHWISE_CONV_2D FULLY_CONNECTED: computed:2 -> with a computed bias
TRANSPOSE_CONV: computed:3 -> with a computed bias
MEAN MIRROR_PAD PAD PADV2 SLICE STRIDED_SLICE TRANSPOSE: computed:1|computed:2|computed:3
    -> with computed parameters
UNIDIRECTIONAL_SEQUENCE_LSTM: !has:1|has:10|has:16|has:21 -> except as a plain cell
CAST: out:float16|out:float32|out:float64 -> to a float
""")

QUANTIZATION = Faults()
"""The limits on quantization parameters, which a float model has yet to get."""

SMALL = Faults("""
CONV_2D DEPTHWISE_CONV_2D: computed:1 -> with computed weights
QUANTIZE: out:int32 -> to int32
CONV_2D: stride_h>3|stride_w>3 dilated -> dilated, with a stride above 3
DEPTHWISE_CONV_2D: stride_h>3|stride_w>3 -> with a stride above 3
FULLY_CONNECTED: computed:1 uint8|int16 -> with computed weights, except on int8
""")
"""The limits of the U55 and the U65."""

LARGE = Faults("""
RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR: align_corners half_pixel_centers
    -> with both align_corners and half_pixel_centers
""")
"""The limits of the U85."""

FATAL = Faults("ARG_MAX HARD_SWISH: !int8 !uint8 -> on other than 8 bits")
"""The forms that make Vela give up the whole file."""

SMALL_FATAL = Faults("CONV_2D DEPTHWISE_CONV_2D: quantized computed:1 -> with computed weights")


def sizes(value: Value) -> Shape:
    """Vela takes a dynamic batch as 1."""
    return tuple(1 if size == DYNAMIC else size for size in value.dims)


def _image(value: Value) -> Shape:
    """Return the sizes, padded to rank 4 or more."""
    return padded(sizes(value))


def _is_padded(node: Node) -> bool:
    return any(map(any, margins(node) or ()))


def _reduced(node: Node) -> set[int]:
    """Return the reduced axes, counted from the back."""
    rank = node.inputs[0].rank or 1
    return {axis % rank - rank for axis in node.input(1).ints or ()}


@SHARED.add(["*"], "with a dynamic size other than the batch (use --input-shape)")
def _is_dynamic(node: Node, _: Wiring) -> bool:
    return any(DYNAMIC in value.dims[1:] for value in (*node.inputs, *node.outputs))


@SHARED.add(["AVERAGE_POOL_2D", "MAX_POOL_2D"], "with a window this large")
def _has_large_window(node: Node, _: Wiring) -> bool:
    height, width = node.option("filter_height"), node.option("filter_width")
    is_padded = node.op == "AVERAGE_POOL_2D" and _is_padded(node)
    return bool(height > 256 or height * width > 1 << 16 or (is_padded and max(height, width) > 8))


@SHARED.add(["MEAN"], "on a batch of images")
def _is_batched(node: Node, _: Wiring) -> bool:
    return _image(node.inputs[0])[-4] > 1


@SHARED.add(["MEAN"], "over the channels of an image")
def _averages_channels(node: Node, _: Wiring) -> bool:
    return -1 in _reduced(node) and 1 not in _image(node.inputs[0])[-3:]


@SHARED.add(["MEAN"], "over this many elements")
def _is_long_mean(node: Node, _: Wiring) -> bool:
    lengths = [_image(node.inputs[0])[axis] for axis in _reduced(node)]
    most = {DType.INT16: 1 << 16, DType.UINT8: 1 << 23}.get(data(node).dtype, 1 << 24)
    return max(lengths, default=0) > _LONGEST_MEAN or prod(lengths) > most


@SHARED.add(["SOFTMAX"], "on this many rows")
def _has_many_rows(node: Node, _: Wiring) -> bool:
    return prod(_image(node.inputs[0])[-3:-1]) > _LONGEST_AXIS


@SHARED.add(["STRIDED_SLICE"], "backwards, or with steps along the batch or the channels")
def _has_odd_steps(node: Node, _: Wiring) -> bool:
    steps = node.input(3).ints or ()
    steps += (1,) * ((node.inputs[0].rank or 0) - len(steps))
    return any(step < 0 for step in steps) or any(step > 1 for step in (*steps[:-3], *steps[-1:]))


@QUANTIZATION.add(["MAXIMUM", "MINIMUM"], "on differing scales")
def _mixes_scales(node: Node, _: Wiring) -> bool:
    return any(value.quantization != node.output.quantization for value in node.inputs)


@QUANTIZATION.add(["*"], "on integers without a scale")
def _lacks_a_scale(node: Node, _: Wiring) -> bool:
    x = data(node)
    return x.dtype in _QUANTIZED_TYPES and not x.is_quantized and node.op not in _SCALELESS


@QUANTIZATION.add(["*"], "with a scale for each channel")
def _is_per_channel(node: Node, _: Wiring) -> bool:
    values = [data(node)] if node.op in _LAYERS else node.inputs
    return any(value.quantization and value.quantization.scale.size > 1 for value in values)


@SMALL.add(["AVERAGE_POOL_2D", "CONV_2D", "MAX_POOL_2D"], "padded, with a stride above 3")
def _strides_over_padding(node: Node, _: Wiring) -> bool:
    return max(node.option("stride_h"), node.option("stride_w")) > 3 and _is_padded(node)


@SMALL.add(["CONV_2D"], "after a PAD, with a stride above 3")
@SMALL_FATAL.add(["CONV_2D"], "after a PAD, with a stride above 3")
def _strides_over_a_pad(node: Node, _: Wiring) -> bool:
    """Vela moves the PAD into the convolution, and only then finds that it cannot run that."""
    x = node.inputs[0]
    if max(node.option("stride_h"), node.option("stride_w")) <= 3 or not x.is_quantized:
        return False
    while view := x.made_by(*VIEWS):
        x = view.inputs[0]
    return x.made_by("PAD", "PADV2") is not None and len(x.users) <= 1


@SMALL.add(_SLICES, "above rank 4, into a batch that is read at a lower rank")
@SMALL_FATAL.add(_SLICES, "above rank 4, into a batch that is read at a lower rank")
def _loses_leading_axes(node: Node, wiring: Wiring) -> bool:
    """Vela moves a slice into a reader whose shape is the same but for leading axes of size 1.
    That operand then has more axes than the result, and Vela crashes as it splits the batch."""
    whole = sizes(data(node))
    for part in node.outputs if len(whole) > 4 and data(node).is_quantized else ():
        try:
            kept = kept_ranges(node, part)
        except MatchFailure:
            continue
        block = tuple(len(kept[axis]) if axis in kept else n for axis, n in enumerate(whole))
        views = [part]
        for view in views:
            readers, shape = wiring.readers(view), sizes(view)
            views += [each.output for each in readers if each.op in VIEWS]
            is_lower = len(shape) < len(block) and padded(shape, len(block)) == block
            if is_lower and prod(shape[:-3]) > 1 and any(r.op in _ABSORB_SLICES for r in readers):
                return True
    return False


@SMALL.add(_RESIZES, "on a batch of images")
@SMALL_FATAL.add(_RESIZES, "on a batch of images")
def _resizes_a_batch(node: Node, _: Wiring) -> bool:
    return _image(node.inputs[0])[0] > 1 and node.inputs[0].is_quantized


@SMALL_FATAL.add(["*"], "on a bool input or output of the model")
def _has_outer_bool(node: Node, wiring: Wiring) -> bool:
    flags = (each for each in (*node.inputs, *node.outputs) if each.dtype is DType.BOOL)
    return any(each.is_input or wiring.is_output(each) for each in flags)


@SMALL.add(["ARG_MAX"], "except over at most 127 channels")
def _is_wide_search(node: Node, _: Wiring) -> bool:
    return _reduced(node) != {-1} or _image(node.inputs[0])[-1] > 127


@SMALL.add(["TRANSPOSE_CONV"], "with these strides")
def _has_odd_strides(node: Node, _: Wiring) -> bool:
    strides = node.option("stride_h"), node.option("stride_w")
    image, window = _image(data(node))[1:3], _image(node.inputs[1])[1:3]
    is_doubled = [
        s == 2 or s == n == k == 1 for s, n, k in zip(strides, image, window, strict=True)
    ]
    return strides != (1, 1) and not all(is_doubled)


@SMALL.add(["TRANSPOSE"], "of a tensor this large")
def _is_large_transpose(node: Node, _: Wiring) -> bool:
    shape = _image(node.inputs[0])
    groups = combinations(shape, 1 if prod(shape[:-3]) == 1 else len(shape) - 2)
    return any(prod(each) > _LONGEST_AXIS for each in groups)


def _factors(node: Node) -> set[float]:
    """Return the factors by which a resize stretches the axes that have a length."""
    given, made = (_image(value)[1:3] for value in (node.inputs[0], node.output))
    ends = int(bool(node.option("align_corners")))
    if given in ((1, 1), made):
        return set()
    return {
        (after - ends) / max(before - ends, 1)
        for before, after in zip(given, made, strict=True)
        if (before, after) != (1, 1)
    }


@SMALL.add(_RESIZES, "except by 2, 4 or 8")
def _has_odd_factor(node: Node, _: Wiring) -> bool:
    return _factors(node) not in (set(), {2}, {4}, {8})


@SMALL.add(["RESIZE_BILINEAR"], "with half_pixel_centers, except by 2")
def _is_far_centred(node: Node, _: Wiring) -> bool:
    return bool(node.option("half_pixel_centers") and _factors(node) - {2})


@LARGE.add(["RESIZE_BILINEAR"], "except by a power of 2")
def _is_no_doubling(node: Node, _: Wiring) -> bool:
    return bool(_factors(node) - {2**n for n in range(11)})


@LARGE.add(["GATHER"], "except along its first axis after the batches")
def _gathers_inside(node: Node, _: Wiring) -> bool:
    return bool(node.option("axis") % (node.inputs[0].rank or 1) != node.option("batch_dims"))
