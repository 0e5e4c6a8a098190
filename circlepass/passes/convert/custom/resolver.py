"""What the rules for custom operators share."""

from collections.abc import Sequence

from circlepass.analysis.attributes import require_expressed
from circlepass.ir import CUSTOM, DType, Node, Value
from circlepass.passes.common.custom import take_over
from circlepass.rewrite import Numbers, Patch, Rule, Stage, require


def spellings(*names: str) -> frozenset[str]:
    return frozenset(CUSTOM + prefix + name for name in names for prefix in ("", "Flex"))


def require_real_numbers(node: Node, plain: Sequence[DType] = (DType.FLOAT32,)) -> None:
    """The builtins read any narrow integer as quantized, and each result as the inputs' type."""
    values = [*node.inputs, *node.outputs]
    dtype = node.output.dtype
    require(all(value.dtype is dtype for value in values), "the operands differ in type")
    is_quantized = all(value.quantization and value.quantization.per_tensor for value in values)
    is_narrow = (dtype.bits or 32) <= 16 and not dtype.is_float
    reason = f"this {node.kind} works on plain {dtype.name.lower()}"
    require(dtype in plain or (is_narrow and is_quantized), reason, node.output)


class Resolver(Rule):
    stage = Stage.PREPARE
    numbers = Numbers.QUANTIZED
    inputs = 2
    outputs: int | None = 1
    """The number of results, or None for any number."""
    expresses: Sequence[str] = ()
    """The attributes that it reads."""

    def resolve(self, op: Patch, node: Node) -> Sequence[Value]:
        """The new results, in the order of the old ones."""
        raise NotImplementedError

    def rewrite(self, op: Patch, node: Node) -> None:
        if len(node.inputs) != self.inputs or self.outputs not in (None, len(node.outputs)):
            return
        if not all(node.inputs) or not all(node.outputs):
            return
        require_expressed(node, self.expresses)
        take_over(op, dict(zip(node.outputs, self.resolve(op, node), strict=True)))
