"""Puts a composite's decomposition in its place."""

from circlepass.ir import Graph, Node, Value
from circlepass.ops import completed, settle_shapes
from circlepass.passes.common.views import can_stand_for, stand_in
from circlepass.passes.convert.composites.calls import COMPOSITE, replay
from circlepass.rewrite import Numbers, Pass, Patch, Rule, Stage, require


def _agree(outer: list[Value], inner: tuple[Value, ...]) -> bool:
    """Whether values pass between a composite and its decomposition as they are."""
    return len(outer) == len(inner) and all(
        a and a.dtype is b.dtype and (a.dtype.is_float or a.quantization == b.quantization)
        for a, b in zip(outer, inner, strict=True)
    )


class InlineComposite(Rule):
    roots = (COMPOSITE,)
    stage = Stage.PREPARE
    numbers = Numbers.QUANTIZED

    def __init__(self, everywhere: bool) -> None:
        self.only_on_request = everywhere

    def rewrite(self, op: Patch, node: Node) -> None:
        if op.context.target.has(COMPOSITE) and not self.only_on_request:
            return
        if node.version is None:
            return  # outline_composites has just made it.
        body: Graph = node.option("decomposition_subgraph")
        fits = _agree(node.inputs, body.inputs) and _agree(node.outputs, body.outputs)
        require(fits, "the decomposition's inputs and outputs are not those of the composite")
        settle_shapes(body)
        op.stop_at(*node.inputs)
        copy_of = replay(op, body.nodes, dict(zip(body.inputs, node.inputs, strict=True)))
        for old, result in zip(node.outputs, body.outputs, strict=True):
            if old.users or old.is_visible:
                op.replace(old, self._standing_for(op, copy_of(result), old))

    def _standing_for(self, op: Patch, new: Value, old: Value) -> Value:
        # The file's shape stands where inference knows less, and also where it knows more.
        is_compatible = completed(old.shape, new.shape) == completed(new.shape, old.shape)
        if new.producer in op.nodes and is_compatible:
            new.resize(old.shape)
        is_taken = new in op.replacements.values()
        if can_stand_for(new, old) and not (is_taken and old.is_visible):
            return new
        return require(stand_in(op, new, old), "this output needs an operator of its own", old)


PASSES = [
    Pass(
        "inline_composites",
        "Inline each STABLEHLO_COMPOSITE if the target lacks composites, or when named.",
        InlineComposite(everywhere=False),
        InlineComposite(everywhere=True),
    )
]
