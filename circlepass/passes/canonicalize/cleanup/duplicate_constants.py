"""Equal constants are stored once. Equal means bit for bit, so 0.0 and -0.0 stay apart."""

from __future__ import annotations

import hashlib
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import TypeVar

from circlepass.analysis.litert_lm import holds_magic, magic_sizes
from circlepass.ir import Array, Buffer, Graph, Model, Value
from circlepass.passes.canonicalize.cleanup.common_subexpressions import is_repeatable
from circlepass.rewrite import ModelPass

_Item = TypeVar("_Item")
_SAMPLE_BYTES = 64


class DuplicateConstants(ModelPass):
    """Store constants that are equal only once.

    Within a graph the tensors merge. Across graphs they share one buffer.
    """

    name = "remove_duplicate_const"
    waits = True

    def apply(self, model: Model) -> bool:
        # LiteRT-LM overwrites some constants that hold a magic size, and not their equals.
        magic = magic_sizes(model)
        homes = {v: g for g in model.graphs for v in _constants(g) if not holds_magic(v, magic)}
        changed = False
        for alike in _groups(homes, lambda value: (value.dtype, value.shape, value.quantization)):
            buffers = [value.buffer for value in alike if value.buffer is not None]
            first_of = {each: group[0] for group in _equal(buffers) for each in group}
            survivors: dict[tuple[Graph, Buffer], Value] = {}
            for value, buffer in zip(alike, buffers, strict=True):
                graph, first = homes[value], first_of.get(buffer, buffer)
                survivor = survivors.setdefault((graph, first), value)
                if survivor is not value:
                    graph.redirect(value, survivor)
                    changed = True
                elif first is not buffer:
                    value.buffer = first
                    graph.changed = changed = True
        return changed


def _constants(graph: Graph) -> list[Value]:
    """Return the constants that operators only read, and that nothing else refers to."""
    read: dict[Value, None] = {}
    barred: set[Value] = set()
    for node in graph.nodes:
        constants = [value for value in node.inputs if value.buffer is not None]
        read.update(dict.fromkeys(constants))
        if node.is_custom and not is_repeatable(node):
            barred.update(constants)
    return [
        value
        for value in read
        if not (value.is_visible or value.is_variable or value.opaque or value.sparsity)
        and value not in barred
    ]


def _groups(items: Iterable[_Item], key: Callable[[_Item], Hashable]) -> list[list[_Item]]:
    """The groups of two or more items with the same key."""
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return [group for group in groups.values() if len(group) > 1]


def _equal(buffers: list[Buffer]) -> Iterator[list[Buffer]]:
    """Groups of equal buffers. None is read past the chunk in which it proves to be unique."""
    readers: dict[Buffer, Iterator[Array]] = {buffer: buffer.chunks() for buffer in buffers}
    pending = _groups(readers, _sample) if len(readers) > 1 else []
    while pending:
        group = pending.pop()
        digests = {buffer: _digest(next(readers[buffer], None)) for buffer in group}
        if digests[group[0]] is None:
            yield group
        else:
            pending += _groups(group, digests.__getitem__)


def _sample(buffer: Buffer) -> Hashable:
    starts = (0, len(buffer) // 2, max(0, len(buffer) - _SAMPLE_BYTES))
    return len(buffer), *(buffer.read(start, _SAMPLE_BYTES).tobytes() for start in starts)


def _digest(chunk: Array | None) -> bytes | None:
    return None if chunk is None else hashlib.sha256(chunk.data).digest()
