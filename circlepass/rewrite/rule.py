"""Rules, and the passes that they make up."""

from __future__ import annotations

import inspect
import re
from collections.abc import Collection, Iterable
from copy import copy
from enum import Enum, IntEnum, auto

from circlepass.analysis.failure import MatchFailure
from circlepass.errors import PassError
from circlepass.formats.spelling import check_spelling
from circlepass.ir import Model, Node, Value
from circlepass.ops import ShapeError
from circlepass.rewrite.patch import Context, Patch
from circlepass.rewrite.spelling import check_builder_calls


class Stage(IntEnum):
    """While a rule of an earlier stage can fire anywhere in the graph, no later one is tried."""

    PREPARE = 0
    """These rules make patterns visible: they resolve custom operators, fold and merge equals."""
    RECOGNISE = 1
    """These match large patterns, which must be seen before smaller rules take them apart."""
    SIMPLIFY = 2
    POLISH = 3
    """These would hide a chance from the rules above, as a fused activation does."""
    NARROW = 4
    """These carry what readers need upwards, and so are tried on the last operators first."""
    LOWER = 5
    """These give a form that the rules above would not know. They wait until all has settled."""
    LEGALIZE = 6
    """These are the lowerings, among which the legalizer chooses. They wait too."""


class Numbers(Enum):
    """The tensors for which a rule is right."""

    FLOAT = auto()
    """It relies on real arithmetic: float32 only, with weights stored in any way."""
    EXACT = auto()
    """It is right for integers too, and for quantized tensors that are moved and never rescaled."""
    QUANTIZED = auto()
    """The rule itself answers for types and quantization."""
    REQUANTIZED = auto()
    """Like QUANTIZED, but the rule requantizes. It runs on request, where the target needs it, or
    where it saves an NPU 5% of the model's cycles. It is judged against the float reference."""


class Rule:
    """Looks at one node and proposes a Patch. It changes nothing itself."""

    name: str
    """A rule with a name is a pass by itself, and its docstring is the summary."""
    roots: Collection[str] | None = None
    """The operators to try it on. None for all."""
    stage = Stage.SIMPLIFY
    numbers = Numbers.FLOAT
    lossy: str | None = None
    """What it changes beyond float rounding. A lossy rule runs only when its pass is requested."""

    only_on_request = False
    """It keeps the values, but may make the model slower or larger."""
    is_speculative = False
    """The rule cannot tell whether its form is better. It applies only where the cost falls."""
    shares = False
    """Inner values may have other users, for whom they live on."""
    materializations: Collection[str] = ()
    """The conversions around its result. They cancel against those of the neighbours, or are left
    at the graph's edge, so a target that leaves operators to the CPU need not support them."""
    trusts_sizes = False
    """It sees the declared sizes, also those that a caller can resize. Users' rules do."""

    @property
    def title(self) -> str:
        """What the report calls the rule."""
        return type(self).__name__

    def at_any_cost(self) -> Rule:
        """Copy this speculative rule so that it applies on request, gain or not."""
        clone = copy(self)
        clone.only_on_request, clone.is_speculative = True, False
        return clone

    def check_definition(self) -> None:
        """Raise if the rule cannot work."""
        for op in self.roots or ():
            check_spelling(op)
        check_builder_calls(self.rewrite)

    def rewrite(self, op: Patch, node: Node) -> Value | None:
        """Return what replaces the node's result, or call `op.replace`, or do neither.

        Return None where the pattern is simply not there. Use `require` for a near miss.
        """
        raise NotImplementedError

    def patches(self, context: Context, node: Node) -> Iterable[Patch | MatchFailure]:
        """The proposals, of which the engine applies the first that passes the guards."""
        op = Patch(context, node)
        try:
            result = self.rewrite(op, node)
        except (MatchFailure, ShapeError) as error:
            op.replacements.clear()
            yield op
            yield as_miss(error)
            return
        if result is not None:
            op.replace(node.output, result)
        if op.replacements or op.site:
            yield op


def as_miss(error: MatchFailure | ShapeError) -> MatchFailure:
    if isinstance(error, MatchFailure):
        return error
    return MatchFailure(f"the replacement does not fit: {error}")


class ModelPass:
    """A change to the whole model that no patch can express, such as one to its interface.

    No guard checks it. It is repeated until it reports no change.
    """

    name: str
    lossy: str | None = None
    only_on_request = False
    once = False
    """Apply it a single time."""
    waits = False
    """Apply it only when the rules have settled. Other model passes also go before them."""

    @property
    def title(self) -> str:
        return type(self).__name__

    def apply(self, model: Model) -> bool:
        raise NotImplementedError


def summary_of(kind: type) -> str:
    return " ".join(inspect.cleandoc(kind.__doc__ or "").partition("\n\n")[0].split())


class Pass:
    """Rules under one name. A module in `circlepass.passes` lists such passes in `PASSES`."""

    is_requested = True
    """The user asked for it, and so accepts a larger model, or one for fewer runtimes."""
    joins_default = False
    """It runs in the default pipeline although that does not list it."""

    def __init__(
        self,
        name: str,
        summary: str,
        *steps: Rule | ModelPass | type[Rule | ModelPass],
        changes_interface: bool = False,
    ) -> None:
        self.name, self.summary = name, summary
        self.steps = tuple(step() if isinstance(step, type) else step for step in steps)
        self.changes_interface = changes_interface

    def __repr__(self) -> str:
        return f"<pass {self.name}>"

    @staticmethod
    def of(rule: Rule | type[Rule]) -> Pass:
        """A user's rule as a pass, named after its class unless it has a `name`."""
        kind = rule if isinstance(rule, type) else type(rule)
        name = getattr(rule, "name", re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", kind.__name__).lower())
        try:
            instance = rule() if isinstance(rule, type) else rule
            instance.check_definition()
            instance.trusts_sizes = True
        except Exception as error:
            raise PassError(
                f"pass {name} is not well defined: {type(error).__name__}: {error}"
            ) from error
        return Pass(name, summary_of(kind), instance)

    @property
    def losses(self) -> list[str]:
        return list(dict.fromkeys(step.lossy for step in self.steps if step.lossy))

    @property
    def is_lossy(self) -> bool:
        """Whether it has no step that keeps the values."""
        return bool(self.steps) and all(step.lossy for step in self.steps)

    @property
    def decomposes(self) -> bool:
        return any(isinstance(step, Rule) and step.stage is Stage.LEGALIZE for step in self.steps)

    def as_default(self) -> Pass:
        """Return a copy without the steps that apply only on request."""
        clone = copy(self)
        clone.steps = tuple(s for s in self.steps if not s.lossy and not s.only_on_request)
        clone.is_requested = False
        return clone
