"""Other forms for a patch that Android's GPU delegate has ruled out, whichever rule made it."""

from __future__ import annotations

from circlepass.analysis.views import reshaped_input
from circlepass.ir import DType, Padding, Value
from circlepass.rewrite.patch import Patch
from circlepass.rewrite.region import Region

_ADJOINTS = ("adj_x", "adj_y")


def to_second_form(op: Patch) -> bool:
    """Change `op` in place, and tell whether there was another form to try."""
    region = Region(op)
    return _transpose_adjoints(op, region) or _pool_maxima(op, region) or _fence(op, region)


def _transpose_adjoints(op: Patch, region: Region) -> bool:
    """Transpose explicitly, if that still leaves fewer operators. Else a rule could cycle."""
    sites = [
        (node, place)
        for node in region.new_nodes
        for place, option in enumerate(_ADJOINTS)
        if node.op == "BATCH_MATMUL" and node.option(option) and node.inputs[place].rank
    ]
    if not 0 < len(sites) < len(region.wiring.removed) - len(region.new_nodes):
        return False
    for node, place in sites:
        *batch, rows, columns = range(node.inputs[place].rank or 0)
        node.inputs[place] = op.TRANSPOSE(node.inputs[place], [*batch, columns, rows])
        node.options = node.options | {_ADJOINTS[place]: False}
        op.nodes.insert(op.nodes.index(node), op.nodes.pop())
    return True


def _pool_maxima(op: Patch, region: Region) -> bool:
    """OpenGL has no REDUCE_MAX. Over an image a pool gives the same, though more slowly."""
    changed = False
    for node in region.new_nodes:
        shape, axes = node.input(0).dims, node.input(1)
        if node.op != "REDUCE_MAX" or not node.option("keep_dims") or len(shape) != 4:
            continue
        is_image = {axis % 4 for axis in axes.ints or ()} == {1, 2} and min(shape[1:3]) > 0
        if is_image and node.output.dtype is DType.FLOAT32:
            window = {"filter_height": shape[1], "filter_width": shape[2], "padding": Padding.VALID}
            node.op, node.inputs, changed = "MAX_POOL_2D", node.inputs[:1], True
            node.options = window | {"stride_h": 1, "stride_w": 1}
    return changed


def _fence(op: Patch, region: Region) -> bool:
    """Put copies around a lowering that LiteRT's accelerator takes and Android's delegate refuses.

    The first then gets the whole model, and the second the partition that it had. A copy that
    turns out to be needless goes again, like any operator that changes nothing.
    """
    is_lowering = any(map(op.context.target.leaves_to_cpu, region.wiring.removed))
    if not is_lowering or any(n.op == "REVERSE_V2" and reshaped_input(n) for n in region.new_nodes):
        return False
    count = len(op.nodes)
    copies = {value: _copied(op, value) for value in region.read if value.producer}
    op.nodes[:] = op.nodes[count:] + op.nodes[:count]
    for node in region.new_nodes:
        node.inputs[:] = [copies.get(value, value) for value in node.inputs]
    for old, new in op.replacements.items():
        op.replacements[old] = copies.get(new) or _copied(op, new)
    return len(op.nodes) > count


def _copied(op: Patch, x: Value) -> Value:
    """`x` reversed along an axis of size 1, or else `x` itself."""
    shape = x.dims
    if x.is_const or x.dtype is not DType.FLOAT32 or len(shape) > 4 or 1 not in shape:
        return x
    return op.REVERSE_V2(x, [shape.index(1)])
