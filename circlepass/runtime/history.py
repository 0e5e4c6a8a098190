"""What verification may know of the rewrites: where they were, and never how they work."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

from circlepass.graph import Graph, Model


class Step(Protocol):
    number: int
    pass_name: str
    subgraph: int
    tensor: str | None
    lossy: str | None
    is_in_entry_graph: bool


class History(Protocol):
    """The rewrites that led from one model to the other, played again on demand."""

    @property
    def steps(self) -> Sequence[Step]: ...

    def model_after(self, count: int) -> Model: ...

    def regions(self, wanted: Callable[[Step], bool]) -> Iterator[tuple[Step, Graph, Graph]]: ...


def named(step: Step) -> str:
    where = "" if step.tensor is None else f" at tensor {step.tensor!r}"
    return f"rewrite {step.number}, by {step.pass_name}{where}"
