"""Lowerings whose result may hold the very operator that they replace."""

from __future__ import annotations

from collections.abc import Sequence

from circlepass.ir import Node, Value
from circlepass.ir.wiring import Wiring
from circlepass.rewrite.patch import Patch
from circlepass.rewrite.region import Region
from circlepass.rewrite.rule import Numbers, Rule, Stage
from circlepass.targets.tables import Aliasing
from circlepass.targets.target import Target


class Workaround(Rule):
    """A rule that applies only where the target finds fault with an operator, and the fault goes.

    So it terminates, also when its pass is requested.
    """

    stage = Stage.LEGALIZE
    numbers = Numbers.EXACT
    shares = True

    def lower(self, op: Patch, node: Node) -> Value | Sequence[Value] | None:
        """What replaces each result of `node`."""
        raise NotImplementedError

    def rewrite(self, op: Patch, node: Node) -> None:
        target = op.context.target
        faults = self._faults(target, node, Wiring())
        if not faults or any(v and v.shape is None for v in (*node.inputs, *node.outputs)):
            return
        # A view's last reader may overwrite it. Where that is safe, the views merge afterwards.
        op.keeps_shared_views = True
        if (made := self.lower(op, node)) is None:
            return
        op.stop_at(*(each for each in node.inputs if each not in op.kept))
        for old, new in zip(node.outputs, [made] if isinstance(made, Value) else made, strict=True):
            op.replace(old, new)
        region = Region(op)
        lasting = (new for new in region.new_nodes if new.op not in self.materializations)
        same_kind = (new for new in lasting if new.op == node.op)
        if any(faults <= self._faults(target, new, region.wiring) for new in same_kind):
            op.replacements.clear()

    def _faults(self, target: Target, node: Node, wiring: Wiring) -> set[str]:
        if reason := target.unsupported(node, wiring):
            return {reason, *target.limits.of(node)}
        return {how for how in target.miscompiles.of(node, wiring) if not isinstance(how, Aliasing)}
