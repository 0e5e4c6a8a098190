"""The metadata that tells tflite-micro where in its arena each tensor lies.

It is a list of int32: a version, the number of subgraphs, the number of tensors, and then the
offset of each tensor of each subgraph.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from itertools import chain

import numpy as np

from circlepass.ir import Buffer, Graph, Metadata, Model, Value

NAME = "OfflineMemoryAllocation"
_HEADER = 3
_UNPLANNED = -1


def came_with_plan(model: Model) -> bool:
    """Whether the file that was read had one, even if a rewrite has ended it since."""
    return any(entry.name == NAME for entry in model.metadata)


def read_offsets(buffer: Buffer, graphs: list[Graph], tensors: list[list[Value]]) -> None:
    """Raises ValueError or IndexError if it is no plan.

    One for another number of tensors is stale: a tool changed the file, and it says nothing now.
    """
    words = np.frombuffer(buffer.raw[: len(buffer) // 4 * 4].tobytes(), "<i4").tolist()
    values = list(chain(*tensors))
    if len(values) != words[_HEADER - 1] == len(words) - _HEADER:
        return
    offsets = dict(zip(values, words[_HEADER : _HEADER + len(values)], strict=True))
    for graph, own in zip(graphs, tensors, strict=True):
        graph.offsets = {value: offsets[value] for value in own if offsets[value] != _UNPLANNED}


def plan_entries(tensors: Mapping[Graph, Iterable[Value]]) -> list[Metadata]:
    """The entry for these tensors, in their order in the file. There is none without a plan."""
    if not any(graph.offsets for graph in tensors):
        return []
    offsets = [
        graph.offsets.get(value, _UNPLANNED)
        for graph, values in tensors.items()
        for value in values
        if value
    ]
    return [Metadata(NAME, Buffer.of(np.array([0, len(tensors), len(offsets), *offsets], "<i4")))]
