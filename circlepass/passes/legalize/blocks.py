"""SPACE_TO_BATCH_ND and BATCH_TO_SPACE_ND as the moves that they are."""

from circlepass.analysis.axes import flat
from circlepass.ir import Node, Shape, Value
from circlepass.ops import product
from circlepass.passes.common.integer_forms import padded_first
from circlepass.passes.common.low_rank import sliced, transposed, viewed
from circlepass.passes.legalize.rank import AtRankFour
from circlepass.patterns import Expr, ops
from circlepass.rewrite import Lowering, Numbers, Patch, require


class Blocks(AtRankFour):
    """Lower SPACE_TO_BATCH_ND and BATCH_TO_SPACE_ND to TRANSPOSE."""

    name = "decompose_space_to_batch"
    roots = ("BATCH_TO_SPACE_ND", "SPACE_TO_BATCH_ND")
    numbers = Numbers.QUANTIZED

    def results(self, op: Patch, node: Node, x: Value, shape: Shape) -> list[Value]:
        blocks, margins = (require(v.ints, "its blocks are computed") for v in node.inputs[1:])
        require(x.quantization == node.output.quantization, "it changes the scale", x)
        require(x.size, "the shape is dynamic", x)
        count, rest = len(blocks), product(shape[len(blocks) + 1 :])
        pairs = list(zip(margins[::2], margins[1::2], strict=True))
        if node.op == "SPACE_TO_BATCH_ND":
            if any(margins):
                x = op.PAD(x, [(0, 0), *pairs, *[(0, 0)] * (len(shape) - count - 1)])
            outer = node.output.dims[1 : count + 1]
            split = (shape[0], *flat(zip(outer, blocks, strict=True)), rest)
            axes = (*range(2, 2 * count + 1, 2), 0, *range(1, 2 * count + 2, 2))
            return [transposed(op, x, split, axes)]
        batch, outer = shape[0] // product(blocks), shape[1 : count + 1]
        axes = (count, *flat((count + 1 + n, n) for n in range(count)), 2 * count + 1)
        x = transposed(op, x, (*blocks, batch, *outer, rest), axes)
        whole = (batch, *map(product, zip(outer, blocks, strict=True)), rest)
        cuts = {n: range(a, whole[n] - b) for n, (a, b) in enumerate(pairs, 1)}
        return [sliced(op, viewed(op, x, whole), whole, cuts)]


class SeparatePadding(Lowering):
    """Move the padding of a SPACE_TO_BATCH_ND, which the target fills wrongly, into a PAD."""

    name = "decompose_space_to_batch_padding"
    numbers = Numbers.QUANTIZED

    def pattern(self, x: Expr, blocks: Expr, margins: Expr) -> Expr:
        return ops.SPACE_TO_BATCH_ND(x, blocks, margins)

    def replacement(self, op: Patch, x: Value, margins: Value) -> Value | None:
        require(margins.ints, "its padding is computed", margins)
        is_kept = x.quantization == op.root.output.quantization
        return padded_first(op, op.root, x) if is_kept else None
