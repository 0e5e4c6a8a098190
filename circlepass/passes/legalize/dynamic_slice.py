"""LiteRT sizes a SLICE's dynamic result only when it runs, and a STRIDED_SLICE's before."""

from circlepass.ir import DYNAMIC, Node, Value
from circlepass.passes.common.views import cropped
from circlepass.rewrite import Patch, require
from circlepass.rewrite.workaround import Workaround


class DynamicSlice(Workaround):
    """Lower a SLICE of dynamic size to STRIDED_SLICE."""

    name = "decompose_dynamic_slice"
    roots = ("SLICE",)

    def lower(self, op: Patch, node: Node) -> Value | None:
        x, begin, size = node.inputs
        if DYNAMIC not in node.output.dims:
            return None
        starts, counts = (require(v.ints, "the bounds are computed", v) for v in (begin, size))
        require(all(counts), "the result is empty", size)
        stops = [0 if n < 0 else start + n for start, n in zip(starts, counts, strict=True)]
        result = cropped(op, x, dict(enumerate(zip(starts, stops, strict=True))))
        return None if result is x else result
