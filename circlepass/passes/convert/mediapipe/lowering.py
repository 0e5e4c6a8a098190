"""What the lowerings of MediaPipe's operators share."""

from collections.abc import Sequence

from circlepass.analysis.mediapipe import require_known_form
from circlepass.ir import DType, Node, Shape, Value
from circlepass.passes.common.custom import take_over
from circlepass.rewrite import Numbers, Pass, Patch, Rule, Stage, require


class MediaPipeLowering(Rule):
    stage = Stage.LEGALIZE
    numbers = Numbers.QUANTIZED

    def lower(self, op: Patch, node: Node) -> Sequence[Value]:
        """The new results, in the order of the old ones."""
        raise NotImplementedError

    def rewrite(self, op: Patch, node: Node) -> None:
        # With no target, the file is most likely meant for MediaPipe, whose own kernels are faster.
        is_wanted = self.only_on_request or op.context.objective.must_run
        require(is_wanted, "MediaPipe runs it: name a target to get builtins")
        require_known_form(node)
        results = self.lower(op, node)
        op.stop_at(*node.inputs)
        take_over(op, dict(zip(node.outputs, results, strict=True)))


def lowering_pass(name: str, summary: str, *kinds: type[MediaPipeLowering]) -> Pass:
    """A pass whose rules apply where a named target needs them, and everywhere on request."""
    return Pass(name, summary, *(kind().at_any_cost() for kind in kinds), *kinds)


def fixed_shape(value: Value) -> Shape:
    require(value.size, "the size of this value is not fixed", value)
    return value.dims


def as_number(op: Patch, condition: Value) -> Value:
    """1 where `condition` holds, and else 0."""
    return op.CAST(condition, like=Value(DType.FLOAT32, condition.shape))
