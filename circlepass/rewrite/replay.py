"""Tells whether a rewrite relies on a size, by running its rule again on other shapes."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from circlepass.analysis.resizing import Shapes
from circlepass.analysis.sizes import Sizes
from circlepass.ir import Node, Value
from circlepass.rewrite.patch import Context, Patch
from circlepass.rewrite.region import Region
from circlepass.rewrite.rule import Rule


def replayed_shapes(region: Region, rule: Rule) -> Shapes | None:
    """The shapes of the region's new values, if `rule` builds the same nodes again.

    The caller shows the graph at the other shapes.
    """
    for patch in replayed_patches(region.patch.context, rule, region.patch.root):
        if (shapes := _shapes_if_same(region, patch)) is not None:
            return shapes
    return None


def replayed_patches(context: Context, rule: Rule, root: Node) -> Iterator[Patch]:
    """What `rule` proposes at `root`, without what the context has learnt of other shapes."""
    memory = {key: item for key, item in context.memory.items() if key is not Sizes}
    context = replace(context, memory=memory, scratch={}, fruitless=set())
    return (p for p in rule.patches(context, root) if isinstance(p, Patch) and p.replacements)


def _shapes_if_same(region: Region, other: Patch) -> Shapes | None:
    ours, theirs = region.patch.replacements, other.replacements
    if ours.keys() != theirs.keys():
        return None
    new_nodes, shapes = set(region.new_nodes), Shapes()
    pending = [(ours[old], theirs[old]) for old in ours]
    seen = set()
    while pending:
        first, second = pair = pending.pop()
        if pair in seen:
            continue
        seen.add(pair)
        node, again = first.producer, second.producer
        if node is None or node not in new_nodes:
            if first is not second and not _is_same_constant(first, second):
                return None
        elif not (again and _is_same_operator(node, again)) or _place(first) != _place(second):
            return None
        else:
            shapes.update((a, b.shape) for a, b in zip(node.outputs, again.outputs, strict=True))
            pending += zip(node.inputs, again.inputs, strict=True)
    return shapes


def _place(value: Value) -> int | None:
    return value.producer.outputs.index(value) if value.producer else None


def _is_same_operator(first: Node, second: Node) -> bool:
    heads = [(node.op, len(node.inputs), len(node.outputs)) for node in (first, second)]
    names = first.options.keys() | second.options.keys()
    if first.op == "RESHAPE" and first.input(1).rank == 1:
        names.discard("new_shape")  # The operand overrules it.
    return heads[0] == heads[1] and all(
        np.array_equal(first.option(name), second.option(name)) for name in names
    )


def _is_same_constant(first: Value, second: Value) -> bool:
    if first.buffer is None or second.buffer is None:
        return False
    types = [(value.dtype, value.shape, value.quantization) for value in (first, second)]
    return types[0] == types[1] and (
        first.buffer is second.buffer or np.array_equal(first.buffer.raw, second.buffer.raw)
    )
