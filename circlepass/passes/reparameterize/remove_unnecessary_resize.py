from circlepass.analysis.symbols import Symbols
from circlepass.ir import Node, Value
from circlepass.ops import RESIZES
from circlepass.passes.common.views import passed_on
from circlepass.rewrite import Numbers, Patch, Rule


class SameSize(Rule):
    """Remove a resize to the size that its input has."""

    name = "remove_unnecessary_resize"
    roots = RESIZES
    numbers = Numbers.QUANTIZED

    def rewrite(self, op: Patch, node: Node) -> Value | None:
        source = node.inputs[0]
        # With both options, the nearest neighbour is the next one.
        if source.rank != 4 or (node.option("align_corners") and node.option("half_pixel_centers")):
            return None
        symbols = Symbols()
        if (symbols.shape(source) or ())[1:3] != symbols.elements(node.inputs[1]):
            return None
        op.stop_at(node.inputs[1])
        return passed_on(op, source, node.output)
