"""What a run of the engine did, and what it almost did."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from circlepass.analysis.failure import MatchFailure
from circlepass.ir import Graph, Node

Place: TypeAlias = tuple[str, str] | tuple[str, str, int, str | None]
"""A pass and a rule of it: everywhere, or at one tensor of one subgraph."""


@dataclass(slots=True)
class Rewrite:
    number: int
    """Rewrites are numbered from 1, as `--stop-after` counts."""
    pass_name: str
    rule: str
    subgraph: int = 0
    tensor: str | None = None
    lossy: str | None = None
    graphs: tuple[Graph, Graph] | None = None
    """The region before and after, for the rewrites that the report draws."""
    requantizes: bool = False
    widens_weights: bool = False
    later_steps: Sequence[tuple[str, str]] = ()
    """The pass and the rule of each further lowering in its chain."""


@dataclass
class Site:
    """One LayerNorm, say, however often it is rewritten."""

    kind: str
    subgraph: int
    tensor: str | None
    state: Literal["rewritten", "already_best", "left"] = "already_best"
    reason: str | None = None


@dataclass(frozen=True)
class NearMiss:
    pass_name: str
    subgraph: int
    node: Node
    miss: MatchFailure
    is_decomposition: bool = False

    @property
    def tensor(self) -> str | None:
        value = self.miss.value or (self.node.output if self.node.outputs else None)
        return None if value is None else value.name

    @property
    def reason(self) -> str:
        """The guards do not know the pass, so its option is filled in here."""
        return self.miss.reason.replace("name the pass", f"add `--also {self.pass_name}`")


@dataclass
class Outcome:
    rewrites: list[Rewrite] = field(default_factory=list)
    sites: list[Site] = field(default_factory=list)
    misses: list[NearMiss] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def closest(misses: list[NearMiss]) -> list[NearMiss]:
    """One miss for each pass and subject, without repeats."""
    best: dict[Hashable, NearMiss] = {}
    for each in misses:
        key = each.pass_name, each.miss.subject or each.node
        if key not in best or each.miss.distance < best[key].miss.distance:
            best[key] = each
    return list(
        {(m.pass_name, m.miss.value or m.node, m.miss.reason): m for m in best.values()}.values()
    )
