"""Keys that are equal where tensors, operators or graphs are the same, whatever their names."""

from __future__ import annotations

import hashlib
from collections.abc import Hashable

import numpy as np

from circlepass.ir import OPTION_DEFAULTS, Graph, Node, Value
from circlepass.ir.node import SUBGRAPH_OPTIONS


def content(value: Value) -> Hashable:
    """Return a key that is equal for tensors of one type that hold the same bytes, or none."""
    if value.buffer is None and value.quantization is None and not value.opaque:
        return value.dtype, value.shape, value.is_variable
    digest = hashlib.sha256(repr(value.name if value.opaque else _plain(value.sparsity)).encode())
    for chunk in value.buffer.chunks() if value.buffer is not None else ():
        digest.update(chunk.data)
    return value.dtype, value.shape, value.is_variable, scheme(value), digest.digest()


def scheme(value: Value) -> Hashable:
    """Return a key for the quantization parameters."""
    quantization = None if value.dtype.is_float else value.quantization
    if quantization is None or quantization.details is None:
        return quantization
    return _plain(quantization.details)


def operation(node: Node) -> Hashable:
    """Return a key that is equal for nodes that do the same with their inputs and subgraphs."""
    options = {
        name: plain
        for name, item in sorted(node.options.items())
        if name not in SUBGRAPH_OPTIONS and (plain := _plain(item)) != OPTION_DEFAULTS.get(name, 0)
    }
    return node.op, node.custom_options, *options.items(), *map(content, node.intermediates)


def fingerprint(graph: Graph) -> Hashable:
    numbers = {value: number for number, value in enumerate(graph.values)}
    nodes = (
        (operation(n), *map(fingerprint, n.subgraphs), *map(numbers.get, (*n.inputs, *n.outputs)))
        for n in graph.nodes
    )
    return len(graph.inputs), *map(content, numbers), *nodes, *map(numbers.get, graph.outputs)


def _plain(item: object) -> Hashable:
    if isinstance(item, Value):
        return content(item)
    if isinstance(item, np.ndarray):
        return item.tobytes()
    if isinstance(item, dict):
        return tuple((key, _plain(each)) for key, each in sorted(item.items()))
    if isinstance(item, list | tuple):
        return tuple(map(_plain, item))
    return item
