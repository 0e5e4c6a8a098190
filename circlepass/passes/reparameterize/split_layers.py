"""A layer on a concatenation is a sum of layers on its parts, each where it is small."""

from __future__ import annotations

from collections.abc import Iterator
from functools import reduce

import numpy as np

from circlepass.analysis.precision import require_precision
from circlepass.ir import ABSENT, Array, Node, Value
from circlepass.passes.common.views import reshaped
from circlepass.passes.reparameterize.paths import BLENDS, COPIES, MOVES, Path
from circlepass.passes.reparameterize.projection import PROJECTIONS, Projection
from circlepass.rewrite import MatchFailure, Patch, Rule, Stage
from circlepass.rewrite.patch import Context

_MAX_PARTS = 16


class SplitOverConcatenation(Rule):
    """Split a 1x1 convolution or FULLY_CONNECTED over a concatenation of enlarged parts.

    It tries one part at a time, so that each has to pay for its ADD, and then all together.
    """

    name = "split_layers_over_concatenation"
    roots = PROJECTIONS
    stage = Stage.POLISH
    is_speculative = shares = True

    def patches(self, context: Context, node: Node) -> Iterator[Patch | MatchFailure]:
        first = Path(node.inputs[0], -1)
        *_, moves = first, *first.longer(context, MOVES)
        joint = moves.start.made_by("CONCATENATION")
        if joint is None or not 1 < len(joint.inputs) <= _MAX_PARTS or joint.activation:
            return
        layer, rank = Projection.read(node), joint.output.rank
        if layer is None or not rank or joint.option("axis") % rank - rank != moves.axis:
            return
        if not all(part.shape and part.shape[moves.axis or -1] > 0 for part in joint.inputs):
            return
        found = (Path(v, moves.axis).from_smallest(context, COPIES | BLENDS) for v in joint.inputs)
        paths = {place: path for place, path in enumerate(found) if path}
        alone = [{place: path} for place, path in paths.items()]
        for chosen in [*alone, paths] if len(paths) > 1 else alone:
            op = Patch(context, node)
            try:
                op.replace(node.output, _split(op, layer, joint, moves, chosen))
            except MatchFailure as miss:
                yield miss
            else:
                yield op


def _split(op: Patch, layer: Projection, joint: Node, moves: Path, paths: dict[int, Path]) -> Value:
    result, axis = layer.node.output, moves.axis or -1
    require_precision(layer.bias_numbers, result)
    ends = np.cumsum([part.dims[axis] for part in joint.inputs])
    columns = np.split(np.arange(ends[-1]), ends[:-1])
    terms = []
    if rest := [n for n in range(len(columns)) if n not in paths]:
        parts = [joint.inputs[n] for n in rest]
        x = op.clone(joint, parts) if len(parts) > 1 else parts[0]
        kept: Array = np.concatenate([columns[n] for n in rest])
        terms.append(layer.applied(op, moves.repeated(op, x, len(kept)), columns=kept))
    for place, path in paths.items():
        bias = ABSENT if terms else None
        x = layer.applied(op, path.start, path.axis or -1, columns=columns[place], bias=bias)
        if rest and _is_one_position(path) and not moves.hops:
            op.stop_at(*(v for hop in path.hops for v in hop.node.inputs if v is not hop.source))
        else:
            x = moves.repeated(op, path.repeated(op, x, layer.channels), layer.channels)
        terms.append(x)
    like = Value(result.dtype, (*layer.source.dims[:-1], layer.channels))
    total = reduce(lambda a, b: op.ADD(a, b, like=like), terms)
    return reshaped(op, op.activated(total), result.shape)


def _is_one_position(path: Path) -> bool:
    """Whether the path only fills an image with one pixel, as an ADD does by itself."""
    shape = path.start.dims
    keeps_batch = path.ops <= {"BROADCAST_TO", "RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"}
    return keeps_batch and shape[1:-1] == (1, 1)
