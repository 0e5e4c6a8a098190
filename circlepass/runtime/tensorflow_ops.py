"""Runs one Flex operator with TensorFlow's own kernel. Only the child process imports this."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from flatbuffers import flexbuffers

from circlepass.ir import FLEX, Array, DType, Node

try:
    import tensorflow as tf
    from tensorflow.python.eager import context, execute
    from tensorflow.python.framework import op_def_registry
except ImportError:
    raise ImportError(
        "Flex operators run only in TensorFlow, which comes with the extra [tensorflow]"
    ) from None

_SCALARS = {"bool": "b", "float": "f", "int": "i", "shape": "shape", "string": "s", "type": "type"}
"""The field of an AttrValue that holds each type of attribute."""


class Operator:
    """A file must not reach beyond its tensors, as WriteFile would. So no operator runs that has
    state or calls a function, or that takes any text with which to name a file or a host."""

    def __init__(self, node: Node) -> None:
        self._node, self._name = node, node.op.removeprefix(FLEX)
        definition = op_def_registry.get(self._name)
        if definition is None:
            raise ValueError(f"TensorFlow has no operator {self._name}")
        stored = flexbuffers.GetRoot(node.custom_options).AsVector[1].AsStringBytes
        given = tf.compat.v1.NodeDef.FromString(bytes(stored)).attr
        if (
            definition.is_stateful
            or not all(_is_plain(each, given.get(each.name)) for each in definition.attr)
            or any(v.dtype in (DType.STRING, DType.RESOURCE) for v in (*node.inputs, *node.outputs))
        ):
            raise ValueError(f"{node.kind} has state or takes text, and so is not run")
        self._attributes = tuple(
            item
            for each in definition.attr
            if each.name in given
            for item in (each.name, _plain(given[each.name], each.type))
        )

    def __call__(self, operands: Sequence[Any]) -> list[Any]:
        """Run the operator on arrays. A tensor list stays a tensor of TensorFlow's."""
        tensors = [tf.convert_to_tensor(each) for each in operands]
        if any(each.dtype == tf.string for each in tensors):
            raise ValueError(f"{self._node.kind} takes text, and so is not run")
        with tf.device("CPU"):
            results = execute.execute(
                self._name, len(self._node.outputs), tensors, self._attributes, context.context()
            )
        arrays = [each if each.dtype == tf.variant else np.asarray(each) for each in results]
        if self._name == "Cast" and _overflows(operands[0], arrays[0]):
            raise ValueError("Cast has no defined result for a number out of range")
        return arrays


def _overflows(x: Array, result: Array) -> bool:
    return x.dtype.kind == "f" and result.dtype.kind in "iu" and bool((np.trunc(x) != result).any())


def _element(kind: str) -> str:
    return kind.removeprefix("list(").removesuffix(")")


def _is_plain(attribute: Any, stored: Any) -> bool:
    if _element(attribute.type) == "string":
        is_empty = stored is None or not (stored.s or stored.list.s)
        return is_empty or bool(attribute.allowed_values.list.s) or attribute.name == "equation"
    return _element(attribute.type) in _SCALARS


def _plain(stored: Any, kind: str) -> Any:
    field = _SCALARS[_element(kind)]
    items = getattr(stored.list, field) if kind.startswith("list") else [getattr(stored, field)]
    items = [tf.TensorShape(each) if field == "shape" else each for each in items]
    return items if kind.startswith("list") else items[0]
