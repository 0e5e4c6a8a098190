"""A proposed rewrite. Building one changes nothing: the engine checks it, then applies it."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from circlepass.cost.objective import Objective
from circlepass.ir import ACTIVATION, Activation, Graph, Model, Node, Value
from circlepass.ops import CIRCLE_ONLY, CLAMPS, Builder, Operand
from circlepass.ops.versions import operator_version
from circlepass.targets.target import Target

_Item = TypeVar("_Item")


@dataclass
class Context:
    """Where a rule is being tried."""

    model: Model
    graph: Graph
    target: Target
    explain: bool = False
    objective: Objective = field(default_factory=Objective)
    memory: dict[Hashable, Any] = field(default_factory=dict)
    """Rules keep their own indexes here. It lasts for one sweep, so entries can be stale."""
    scratch: dict[Hashable, Any] = field(default_factory=dict)
    """Several rules share work here. It is emptied before the next node."""
    fruitless: set[Hashable] = field(default_factory=set)
    """Costly searches that found nothing. It lasts for the whole run, so a key has to hold all that
    its search depends on."""

    def remembered(self, compute: Callable[[Context], _Item]) -> _Item:
        """`compute(self)`, worked out once in each sweep."""
        if compute not in self.memory:
            self.memory[compute] = compute(self)
        result: _Item = self.memory[compute]
        return result

    def has(self, op: str) -> bool:
        """Whether the format and the target both have `op`, for a rule with a choice of forms."""
        return self.target.has(op) and (self.model.format == "circle" or op not in CIRCLE_ONLY)


class Patch(Builder):
    """New nodes, and the values that they replace.

    The patch's region is everything between the replaced values and the values that it reads.
    The guards judge that region. Methods here tell them what the rule has taken care of.
    """

    def __init__(self, context: Context, root: Node) -> None:
        self.nodes = []
        self.context, self.root = context, root
        self.replacements: dict[Value, Value] = {}
        self.boundary: set[Value] = set()
        self.kept: set[Value] = set()
        self.handled: set[Node] = set()
        self.stateful: set[Node] = set()
        self.released: set[Value] = set()
        self.materialized: set[Node] = set()
        """The conversions that the legalizer lets stand although the target does not run them."""
        self.later_steps: list[tuple[str, str]] = []
        """The pass and the rule of each lowering that the legalizer has put after the first."""
        self.requantizes = False
        """One of those lowerings requantizes."""
        self.site: str | None = None
        self.keeps_shared_views = False

    def replace(self, old: Value, new: Value) -> None:
        self.replacements[old] = new

    def clone(
        self,
        node: Node,
        inputs: Sequence[Operand] | None = None,
        like: Value | None = None,
        **options: Any,
    ) -> Value:
        """`node` again, with other inputs or options. Its result is quantized as before.

        The root's fused activation is taken along. That of any other node is only copied: the
        rule must vouch for it with `take_activation`.
        """
        if node is self.root and ACTIVATION not in options:
            self.handled.add(node)
        model = like or Value(node.output.dtype, None, None, node.output.quantization)
        operands = node.inputs if inputs is None else inputs
        clone = self.node(node.op, operands, node.options | options, [model])
        clone.custom_options = node.custom_options
        # The writer keeps a stamp that the input got by with, and delegates go by that stamp.
        understated = self.context.model.carried.get("understated")
        if understated and understated.get((clone.op, operator_version(clone))) == node.version:
            clone.version = node.version
        return clone.output

    def take_activation(self, node: Node) -> int:
        """The fused activation of `node`, which the rule promises to apply in the right place."""
        self.handled.add(node)
        return node.activation

    def take_state(self, node: Node) -> None:
        """The rule answers for the state of `node`."""
        self.stateful.add(node)

    def activated(self, value: Value, node: Node | None = None) -> Value:
        """`value` after the fused clamp of `node`, or of the root. New arithmetic takes it in."""
        node = node or self.root
        if node.activation not in CLAMPS:
            return value
        activation, last = self.take_activation(node), value.made_by("ADD", "INSTANCE_NORM", "MUL")
        if last is not None and last in self.nodes and not last.activation:
            return self.clone(last, like=value, fused_activation_function=activation)
        return self.call(Activation(activation).name, value)

    def stop_at(self, *values: Value) -> None:
        """End the region at values that the new nodes rightly do not read."""
        self.boundary.update(values)

    def keep(self, *values: Value) -> None:
        """Let these inner values, and what computes them, live on for their other users."""
        self.kept.update(values)

    def release(self, *constants: Value) -> None:
        """Count these constants as gone, since the same rewrite will reach their other readers."""
        self.released.update(constants)

    def found(self, site: str) -> None:
        """Count the root as one `site` in the report. Left as it is, it counts as already best."""
        self.site = site
