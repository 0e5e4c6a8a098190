"""Wraps norms, attention and masked softmax in composites, for back ends with kernels for them.

The `odml.*` names promise a layout of operands. What has no such name gets a `circlepass.*` one.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from itertools import takewhile

from circlepass.analysis.attention import read_softmax
from circlepass.analysis.norms import Norm
from circlepass.ir import Node, Value
from circlepass.ops import VIEWS, Builder
from circlepass.passes.common.norm_forms import Statistics, affine, as_rows, placed, vectors
from circlepass.passes.common.norm_rule import Form, NormRule
from circlepass.passes.common.views import reshaped
from circlepass.passes.convert.composites.attention import OdmlAttention
from circlepass.passes.convert.composites.calls import composite, is_decomposition, replay
from circlepass.rewrite import Pass, Patch, Rule, Stage, require
from circlepass.rewrite.patch import Context
from circlepass.rewrite.region import Region


def _decomposition(norm: Norm, dimensions: list[int], op: Builder, x: Value, *rest: Value) -> Value:
    """`rest` is gamma and beta, as far as there are any."""
    statistics = Statistics(op, x, norm, dimensions)
    result = op.MUL(statistics.centred, statistics.inverse)
    for kind, operand in zip(("MUL", "ADD"), rest, strict=False):
        result = op.call(kind, result, operand)
    return result


def as_odml(op: Patch, norm: Norm, _: Statistics) -> Value:
    """Normalise the last axis at rank 2 to 4, with every operand: some back ends need them all."""
    rows, axes = as_rows(op, norm, norm.x, (2, 3, 4))
    gamma, beta, scale, bias = vectors(op, norm, axes)
    last = (rows.rank or 0) - 1
    body = partial(_decomposition, norm, [last])
    if norm.is_centred:
        # LiteRT has no name for LayerNorm. It is a group norm of one group and sub-type 1.
        name, operands = "odml.group_norm", [rows, gamma, beta]
        attributes = {"num_groups": 1, "sub_type": 1, "channel_axis": last}
    else:
        name, operands, attributes = "odml.rms_norm", [rows, gamma], {}
        bias = placed(op, norm, norm.bias)
    result = composite(op, name, body, operands, epsilon=norm.epsilon, **attributes)
    return affine(op, reshaped(op, result, norm.x.shape), scale, bias)


def as_own(op: Patch, norm: Norm, _: Statistics) -> Value:
    name = "circlepass.layer_norm" if norm.is_centred else "circlepass.rms_norm"
    body = partial(_decomposition, norm, norm.dimensions)
    result = composite(op, name, body, [norm.x], epsilon=norm.epsilon, axes=norm.dimensions)
    return affine(op, result, placed(op, norm, norm.scale), placed(op, norm, norm.bias))


class OutlineNorm(NormRule):
    only_on_request = True
    stage = Stage.POLISH

    def accepts(self, norm: Norm) -> bool:
        return norm.site is not None

    def forms(self, context: Context) -> Sequence[Form]:
        return () if context.remembered(is_decomposition) else (as_odml, as_own)

    def is_gain(self, region: Region, norm: Norm) -> bool:
        return True


def _wrapped(op: Patch, name: str, nodes: list[Node], first: Sequence[Value]) -> Value:
    """Wrap `nodes` as they are. The operands are `first`, then any other computed input."""
    made = {node.output for node in nodes}
    require(made.isdisjoint(first), "an inner value is also one of the operands")
    computed = [v for node in nodes for v in node.inputs if v.buffer is None and v not in made]
    operands = list(dict.fromkeys(filter(None, [*first, *computed])))

    def body(inner: Builder, *inputs: Value) -> Value:
        return replay(inner, nodes, dict(zip(operands, inputs, strict=True)))(nodes[-1].output)

    op.handled.update(nodes)
    return composite(op, name, body, operands)


class OtherAttention(Rule):
    """Wraps attention that has several masks, a selecting one, shared keys or dynamic sizes."""

    roots = ("BATCH_MATMUL",)

    def rewrite(self, op: Patch, node: Node) -> Value | None:
        nodes = [node]
        while view := nodes[0].inputs[0].made_by(*VIEWS):
            nodes.insert(0, view)
        softmax = read_softmax(nodes[0].inputs[0].producer)
        product = softmax.scores.made_by("BATCH_MATMUL") if softmax else None
        if softmax is None or product is None or op.context.remembered(is_decomposition):
            return None
        nodes = [product, *(step.node for step in softmax.steps), softmax.node, *nodes]
        operands = [*product.inputs, node.inputs[1], *(step.operand for step in softmax.steps)]
        return _wrapped(op, "circlepass.attention", nodes, operands)


class MaskedSoftmax(Rule):
    roots = ("SOFTMAX",)
    stage = Stage.POLISH  # After attention, which it would cut in two.

    def rewrite(self, op: Patch, node: Node) -> Value | None:
        softmax = read_softmax(node)
        nearest = reversed(softmax.steps if softmax else [])
        steps = list(takewhile(lambda step: step.node.output.sole_user, nearest))[::-1]
        if not any(step.is_mask for step in steps) or op.context.remembered(is_decomposition):
            return None
        operands = [steps[0].source, *(step.operand for step in steps)]
        nodes = [*(step.node for step in steps), node]
        return _wrapped(op, "circlepass.masked_softmax", nodes, operands)


PASSES = [
    Pass(
        "outline_composites",
        "Wrap each LayerNorm, RMSNorm, attention and masked softmax in one STABLEHLO_COMPOSITE.",
        *(OutlineNorm, OdmlAttention, OtherAttention, MaskedSoftmax),
    )
]
