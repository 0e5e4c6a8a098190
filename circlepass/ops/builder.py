"""Makes new nodes, with their result types worked out: `op.MUL(op.TANH(x), 0.5)`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from circlepass.ir import ABSENT, DType, Node, Quantization, Value
from circlepass.ops.entry import data, entry_of
from circlepass.ops.propagation import completed
from circlepass.ops.shapes import ShapeError, infer

Operand: TypeAlias = "Value | ArrayLike | None"


class Builder:
    """Collects nodes that are in no graph yet. Existing values do not learn of them."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []

    def __getattr__(self, op: str) -> Callable[..., Value]:
        if not op.isupper():
            raise AttributeError(op)
        return partial(self.call, op)

    def call(self, op: str, *operands: Operand, like: Value | None = None, **options: Any) -> Value:
        """Add an operator with one result. Keywords are its options, under the schema's names."""
        return self.node(op, operands, options, None if like is None else [like]).output

    def node(
        self,
        op: str,
        operands: Sequence[Operand],
        options: dict[str, Any] | None = None,
        like: Sequence[Value] | None = None,
    ) -> Node:
        """Add an operator with any number of results.

        Numbers and arrays become constants, and None an absent input. The results' types are
        inferred. `like` supplies what inference cannot: quantization, and unknown dimensions.
        """
        node = Node(op, self._values(op, operands), [], options or {})
        node.outputs = [Value(v.dtype, None, None, v.quantization) for v in like or ()]
        inferred = infer(node)
        if like is not None:
            for position, (result, model) in enumerate(zip(node.outputs, like, strict=True)):
                result.shape = model.shape
                if inferred is not None:
                    result.shape = completed(inferred[position].shape, model.shape)
        elif inferred is None:
            raise ShapeError(f"the result type of {op} cannot be inferred: give it with like=")
        else:
            kept = data(node).quantization if entry_of(op).is_movement else None
            node.outputs = [Value(each.dtype, each.shape, None, kept) for each in inferred]
        for result in node.outputs:
            result.producer = node
        self.nodes.append(node)
        return node

    def constant(
        self, data: ArrayLike, dtype: DType | None = None, quantization: Quantization | None = None
    ) -> Value:
        """Without `dtype`, floats become float32 and Python's integers int32."""
        array = np.asarray(data)
        if dtype is not None:
            array = array.astype(dtype.numpy, copy=False)
        elif not isinstance(data, np.ndarray | np.generic) and (
            array.dtype.kind == "i" or array.size == 0
        ):
            array = array.astype(np.int32)
        elif array.dtype == np.float64:
            array = array.astype(np.float32)
        return Value.constant(array, quantization=quantization)

    def _values(self, op: str, operands: Sequence[Operand]) -> list[Value]:
        dtype = None
        if entry_of(op).is_same_typed:
            dtype = next((each.dtype for each in operands if isinstance(each, Value)), None)
        return [
            each
            if isinstance(each, Value)
            else ABSENT
            if each is None
            else self.constant(each, dtype)
            for each in operands
        ]
