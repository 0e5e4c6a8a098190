"""What an entry in the table of Flex operators says."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, NamedTuple

from circlepass.ir import DType, Value
from circlepass.rewrite import MatchFailure, Patch

FLOAT = (DType.FLOAT32,)
BOOL = (DType.BOOL,)
COMPLEX = (DType.COMPLEX64,)
INT32 = (DType.INT32,)
INTEGERS = (DType.INT32, DType.INT64)
NARROW = (*FLOAT, *INT32)
NUMBERS = (*FLOAT, *INTEGERS)
PLAIN = (*NUMBERS, *BOOL)
"""No narrower integer is among them, since builtins take those for quantized numbers."""
STORED = (*PLAIN, DType.UINT8, DType.FLOAT64)
"""For operators that compute nothing."""


@dataclass(frozen=True)
class Form:
    types: Collection[DType]
    _: KW_ONLY
    data: int = 0
    """The operand whose type is one of `types`."""
    sizes: Collection[int] = ()
    """The operands that hold sizes or axes, which builtins take as int32."""
    ranks: range = range(7)
    """The ranks of the data that it takes."""

    @property
    def attributes(self) -> Mapping[str, Any]:
        """The attributes that it expresses, each with TensorFlow's default."""
        raise NotImplementedError

    def build(self, op: Patch, operands: list[Value], given: Mapping[str, Any]) -> Sequence[Value]:
        raise NotImplementedError


class Attribute(NamedTuple):
    """An option that is copied from an attribute."""

    default: Any
    name: str | None = None
    """The attribute's name, where it is not the option's."""


class ResultType(NamedTuple):
    """An option that names the type of a result."""

    result: int = 0


@dataclass(frozen=True)
class Builtin(Form):
    """A builtin that takes the same operands."""

    builtin: str
    operands: int = 1
    options: Mapping[str, Any] = field(default_factory=dict)

    @property
    def attributes(self) -> Mapping[str, Any]:
        copied = {key: each for key, each in self.options.items() if isinstance(each, Attribute)}
        return {each.name or key: each.default for key, each in copied.items()}

    def build(self, op: Patch, operands: list[Value], given: Mapping[str, Any]) -> Sequence[Value]:
        if len(operands) != self.operands:
            raise _miscounted(op)
        options = dict(self.options)
        for key, each in self.options.items():
            if isinstance(each, Attribute):
                options[key] = given[each.name or key]
            elif isinstance(each, ResultType):
                options[key] = op.root.outputs[: each.result + 1][-1].dtype
        return op.node(self.builtin, operands, options).outputs


@dataclass(frozen=True)
class Lowered(Form):
    """A function of the patch and the operands. Its keywords are the attributes."""

    function: Callable[..., Value | Sequence[Value]]

    @property
    def attributes(self) -> Mapping[str, Any]:
        return self.function.__kwdefaults__ or {}

    def build(self, op: Patch, operands: list[Value], given: Mapping[str, Any]) -> Sequence[Value]:
        try:
            inspect.signature(self.function).bind(op, *operands)
        except TypeError:
            raise _miscounted(op) from None
        results = self.function(op, *operands, **given)
        return [results] if isinstance(results, Value) else results


def _miscounted(op: Patch) -> MatchFailure:
    return MatchFailure(f"this {op.root.kind} has the wrong number of operands")
