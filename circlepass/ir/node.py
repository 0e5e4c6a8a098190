"""Operators in a graph."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeAlias

from circlepass.ir.dtypes import DType
from circlepass.ir.options import ACTIVATION, CUSTOM, OPTION_DEFAULTS, STATEFUL, Activation
from circlepass.ir.value import ABSENT, Value

if TYPE_CHECKING:
    from circlepass.ir.model import Graph

Lineage: TypeAlias = "int | tuple[Lineage, ...]"
"""Origins as a tree: joining two takes constant time, however many each holds."""

SUBGRAPH_OPTIONS = frozenset(
    {
        "body_subgraph",
        "branch_subgraphs",
        "called_computations",
        "comparator_subgraph",
        "cond_subgraph",
        "decomposition_subgraph",
        "else_subgraph",
        "init_subgraph",
        "subgraph",
        "then_subgraph",
        "update_computation_subgraph",
    }
)
"""The options that hold a Graph, or a tuple of them."""


@dataclass(eq=False, slots=True, repr=False)
class Node:
    """One operator. Only the Graph that holds it changes its inputs and outputs."""

    op: str
    """A builtin's name, or CUSTOM followed by a custom operator's."""
    inputs: list[Value]
    outputs: list[Value]
    options: dict[str, Any] = field(default_factory=dict)
    """The options, by the schema's field names. Nodes may share the dictionary: never change it."""
    custom_options: bytes | None = None
    version: int | None = None
    """The version is None in a new node: the writer then works it out."""
    intermediates: tuple[Value, ...] = ()
    lineage: Lineage = ()
    position: int = 0
    """Its place in the execution order. New nodes share one until the graph is next sorted."""
    graph: Graph | None = None
    carried: dict[str, Any] = field(default_factory=dict)
    """What the file says beyond the above. Only `formats` looks inside."""

    def __repr__(self) -> str:
        return f"{self.outputs} = {self.op}{self.inputs}"

    @property
    def output(self) -> Value:
        return self.outputs[0]

    def input(self, position: int) -> Value:
        """An optional input, which is ABSENT also where the list ends before it."""
        return self.inputs[position] if position < len(self.inputs) else ABSENT

    def option(self, name: str) -> Any:
        return self.options.get(name, OPTION_DEFAULTS.get(name, 0))

    @property
    def activation(self) -> int:
        """The fused activation: an `Activation`."""
        return int(self.options.get(ACTIVATION, Activation.NONE))

    @property
    def is_custom(self) -> bool:
        return self.op.startswith(CUSTOM)

    @property
    def kind(self) -> str:
        """The operator's name as people know it."""
        return self.op.removeprefix(CUSTOM)

    @property
    def origins(self) -> tuple[int, ...]:
        """The positions, in the input file's subgraph, of the operators that it came from."""
        return flatten(self.lineage)

    @property
    def subgraphs(self) -> list[Graph]:
        found: list[Graph] = []
        if not SUBGRAPH_OPTIONS.isdisjoint(self.options):
            for name, item in self.options.items():
                if name in SUBGRAPH_OPTIONS:
                    found += item if isinstance(item, tuple) else [item]
        return found

    @property
    def is_stateful(self) -> bool:
        """Whether it reads or writes anything that outlasts a run."""
        if self.op in STATEFUL or not self.outputs:
            return True
        for value in self.inputs:
            if value.is_variable or value.dtype is DType.RESOURCE:
                return True
        return any(value.is_variable for value in self.outputs) or any(
            not graph.is_pure for graph in self.subgraphs
        )

    @property
    def is_pure(self) -> bool:
        """Whether its outputs are known to follow from its inputs alone."""
        return not self.is_custom and not self.is_stateful


def flatten(lineage: Lineage) -> tuple[int, ...]:
    found: set[int] = set()
    seen: set[int] = set()
    pending = [lineage]
    while pending:
        item = pending.pop()
        if isinstance(item, int):
            found.add(item)
        elif id(item) not in seen:
            seen.add(id(item))
            pending += item
    return tuple(sorted(found))
