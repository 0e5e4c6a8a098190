"""The version that an operator needs, and the first runtime that has that version."""

from circlepass.graph.node import Node


def operator_version(node: Node) -> int:
    return 2 if node.op == "BROADCAST_TO" else 1


def first_runtime(op: str, version: int) -> tuple[int, ...]:
    return (2, 9, 0) if op == "GELU" else ()
