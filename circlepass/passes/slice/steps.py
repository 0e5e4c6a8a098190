"""What an operator needs of its inputs to compute one part of its results, and how it does."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from circlepass.analysis.dynamic_range import quantized_weights
from circlepass.analysis.views import can_reshape_to
from circlepass.ir import Node, Shape, Value
from circlepass.ir.constants import is_unpacked
from circlepass.ops import (
    LAYERS,
    PADS,
    VIEWS,
    AxisCut,
    Direct,
    Regrouped,
    Sliding,
    axis_cuts,
    entry_of,
    indexing_map,
)
from circlepass.passes.slice.parts import (
    FIRST,
    LAST,
    Extent,
    Lookup,
    Need,
    Part,
    SliceStep,
    is_dynamic,
    only,
    regrouped,
    sizes_of,
)
from circlepass.passes.slice.selections import SLICES, finished, read_selections
from circlepass.passes.slice.taking import can_cut_constant
from circlepass.passes.slice.vector_loops import VECTOR, vector_width
from circlepass.passes.slice.windows import through_join, through_padding, through_window
from circlepass.rewrite import Patch
from circlepass.rewrite.patch import Context


def step_through(context: Context, node: Node, part: Part) -> SliceStep | None:
    """How `node` computes only `part`. None where it has to compute everything."""
    tensors = [each for each in (*node.inputs, *node.outputs) if each]
    if node.is_stateful or any(each.shape is None or 0 in each.shape for each in tensors):
        return None
    if any(v.quantization and not v.quantization.per_tensor for v in tensors if not v.buffer):
        return None
    step = _by_map(context, node, part)
    if step is None:
        return None
    for place, (value, need) in enumerate(zip(node.inputs, step.needs, strict=True)):
        if isinstance(need, Part) and not _may_cut(node, place, need, sizes_of(context, value)):
            return None
    return step


def _may_cut(node: Node, place: int, need: Part, sizes: Shape) -> bool:
    value = node.inputs[place]
    if is_unpacked(value):
        computes_weights = node.op in LAYERS and isinstance(need.picks, Lookup)
        return not computes_weights and can_cut_constant(value, need)
    if entry_of(node.op).rounds_by_place and node.output.is_quantized:
        return need.stride(sizes) % VECTOR == 0  # Such rows lie wholly in the vector loop.
    if node.op == "DEPTHWISE_CONV_2D" and need.axis == 3:
        width = vector_width(node, sizes[3]) or 1
        if sizes[3] >= width and (sizes[3] % width or need.shape_in(sizes)[3] % width):
            return False
    # A dynamic-range convolution rounds by the range of a whole image.
    return need.axis == 0 or "CONV" not in node.op or not quantized_weights(node)


def _again(node: Node, op: Patch, inputs: list[Value], like: list[Value]) -> list[Value]:
    clone = op.node(node.op, inputs, node.options, like)
    clone.custom_options = node.custom_options
    return clone.outputs


def _by_map(context: Context, node: Node, part: Part) -> SliceStep | None:
    entries = indexing_map(node)
    match entry := entries[part.axis] if entries else None:
        case Regrouped():
            return (_view if node.op in VIEWS else _rows)(context, node, part)
        case Sliding() if node.op in PADS:
            return through_padding(node, part, entry.windows[0])
        case Sliding() if entry_of(node.op).all_data:
            return through_join(node, part, entry)
        case Sliding():
            return through_window(node, part, entry.windows[0])
        case dict() | AxisCut() if node.op in SLICES:
            return _slice(context, node, part, entry)
        case dict() if entry and not _normalizes(node, entry):
            return _direct(context, node, part, entry)
    return None


def _direct(context: Context, node: Node, part: Part, sources: Direct) -> SliceStep | None:
    size = sizes_of(context, node.output)[part.axis]
    needs: list[Need] = [Extent.ALL] * len(node.inputs)
    for place, axis in sources.items():
        own = sizes_of(context, node.inputs[place])[axis]
        if own == size:
            needs[place] = replace(part, axis=axis)
        elif need := _at_other_size(part, size, own, is_alone=len(sources) == 1):
            needs[place] = replace(need, axis=axis)
        else:
            return None
    return SliceStep(needs, partial(_again, node))


def _at_other_size(part: Part, size: int, own: int, is_alone: bool) -> Part | None:
    """The part of an input whose size is not known to be the result's. It may be a 1 that is
    broadcast, which is its own first and last element."""
    if (part.length, part.inner) != (size, 1) or not (is_dynamic(size) or is_dynamic(own)):
        return None
    if part.picks in (LAST, (size - 1,)):
        return Part(part.axis, own, LAST if is_dynamic(own) else (own - 1,))
    return replace(part, length=own) if part.picks == FIRST or is_alone else None


def _normalizes(node: Node, sources: Direct) -> bool:
    """Whether it is the last step of a norm along this axis, which runtimes fuse if it is whole."""
    others = (value for place, value in enumerate(node.inputs) if place not in sources)
    return node.op in ("DIV", "MUL") and any(each.made_by("RSQRT", "SQRT") for each in others)


def _view(context: Context, node: Node, part: Part) -> SliceStep | None:
    sizes = sizes_of(context, node.output)
    need = regrouped(part, part.stride(sizes), sizes_of(context, node.inputs[0]))
    if need is None:
        return None
    if can_reshape_to(shape := part.shape_in(sizes)):
        return SliceStep(
            only(node, 0, need, Extent.NOTHING),
            lambda op, inputs, like: [op.RESHAPE(inputs[0], shape, like=like[0])],
        )
    names_axes = node.op == "EXPAND_DIMS" or node.option("squeeze_dims")
    return SliceStep(only(node, 0, need), partial(_again, node)) if names_axes else None


def _rows(context: Context, node: Node, part: Part) -> SliceStep | None:
    """The rows of a FULLY_CONNECTED are all the leading axes of its input, flattened."""
    depth, sizes = sizes_of(context, node.inputs[1])[-1], sizes_of(context, node.inputs[0])
    need = regrouped(part, part.inner * depth, sizes)
    return SliceStep(only(node, 0, need), partial(_again, node)) if need else None


def _slice(context: Context, node: Node, part: Part, entry: Direct | AxisCut) -> SliceStep | None:
    source, axis = node.inputs[0], entry.axis if isinstance(entry, AxisCut) else entry[0]
    if axis is None or not all(each.cut for each in axis_cuts(node) or ()):
        return None
    size, own = sizes_of(context, node.output)[part.axis], sizes_of(context, source)[axis]
    need = replace(part, axis=axis)
    if isinstance(entry, AxisCut):
        kept = next((each.picks.get(axis) for each in read_selections(node) or ()), None)
        if not isinstance(kept, tuple) or isinstance(part.picks, Lookup):
            return None
        if (part.length, part.inner) != (len(kept), 1):
            return None
        need = Part(axis, own, tuple(kept[pick] for pick in part.picks))
    elif own != size:
        return None
    return SliceStep(
        only(node, 0, need, Extent.NOTHING),
        lambda op, inputs, like: [finished(op, node, inputs[0], axis, like[0])],
    )
