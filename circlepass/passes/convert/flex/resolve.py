"""A Flex operator becomes what the table says, if that expresses its types and attributes."""

from collections.abc import Sequence
from typing import Any

from circlepass.analysis.attributes import attributes, require_expressed
from circlepass.ir import FLEX, Node, Value
from circlepass.passes.common.custom import take_over
from circlepass.passes.convert.flex.forms import Form
from circlepass.passes.convert.flex.sizes import as_int32
from circlepass.passes.convert.flex.table import FORMS
from circlepass.rewrite import Numbers, Patch, Rule, Stage, require


def _given(node: Node, form: Form) -> dict[str, Any]:
    """The attributes that `form` takes. Any other has to be idle."""
    require_expressed(node, form.attributes)
    given, stored = dict(form.attributes), attributes(node)
    for name, default in form.attributes.items():
        given[name] = stored.get(name.encode(), default)
        is_sound = type(given[name]) is type(default)
        require(is_sound, f"the attribute {name} of this {node.kind} is malformed")
    return given


def as_builtins(op: Patch, node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
    """Build what the table has for `node`, on these inputs."""
    form = FORMS[node.op.removeprefix(FLEX)]
    operands = [as_int32(op, v) if n in form.sizes else v for n, v in enumerate(inputs)]
    return form.build(op, operands, _given(node, form))


class FlexOperator(Rule):
    """Turn Flex operators into builtins: direct equivalents, Einsum, patches and 3-D pools."""

    name = "resolve_flex_operators"
    roots = frozenset(FLEX + name for name in FORMS)
    stage = Stage.PREPARE
    numbers = Numbers.QUANTIZED

    def rewrite(self, op: Patch, node: Node) -> None:
        form, values = FORMS[node.op.removeprefix(FLEX)], [*node.inputs, *node.outputs]
        if not node.outputs or not node.input(form.data) or not all(values):
            return
        data = node.inputs[form.data]
        reason = f"no builtin can replace {node.kind}"
        require(data.dtype in form.types, f"{reason} on {data.dtype.name.lower()}", data)
        require(data.rank is None or data.rank in form.ranks, f"{reason} at rank {data.rank}", data)
        for value in values:
            require(value.dtype.is_float or not value.quantization, "this is quantized", value)
        op.stop_at(*node.inputs)
        results = as_builtins(op, node, node.inputs)
        require(len(results) <= len(node.outputs), f"this {node.kind} has too few results")
        take_over(op, dict(zip(node.outputs, results, strict=False)))
