"""What LiteRT-LM expects of a model: its magic sizes, and the composites that hold its cache.

A magic size is a prime above 10 that stands for a length which the app chooses. As it loads the
file, the runtime overwrites each multiple of it in the tensors' shapes and in the size operands.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from math import isqrt

from circlepass.ir import Model, Node, Value

_SIZE_OPERANDS = {"BROADCAST_TO": 1, "FILL": 0, "RANGE": 1, "RESHAPE": 1, "SLICE": 2}
_LONGEST_SIZE_OPERAND = 8
_LEAST_MAGIC = 11


def magic_sizes(model: Model) -> list[int]:
    """The numbers that the runtime may replace, in ascending order.

    It finds them on the main model's masks, positions and logits, and replaces them in the
    bundle's other models too. Those name their tensors freely, so any size of the interface counts.
    """
    has_prefill = any((each.key or "").startswith("prefill") for each in model.signatures)
    sizes: set[int] = set()
    for signature in model.signatures:
        if (signature.key or "").startswith(("prefill", "decode")):
            for name, value in (*signature.inputs, *signature.outputs):
                if has_prefill or any(word in (name or "") for word in ("mask", "logits")):
                    sizes.update(value.declared_shape or ())
    return sorted(size for size in sizes if size >= _LEAST_MAGIC and _is_prime(size))


def size_operand(node: Node) -> Value | None:
    """The constant in which the runtime replaces magic sizes."""
    value = node.input(_SIZE_OPERANDS[node.op]) if node.op in _SIZE_OPERANDS else None
    return value if value and value.ints is not None else None


def has_multiple(numbers: Iterable[int] | None, magic: Collection[int]) -> bool:
    return any(number and not number % size for number in numbers or () for size in magic)


def holds_magic(value: Value, magic: Collection[int]) -> bool:
    """Whether a constant would change if its buffer were that of a size operand."""
    is_short = (value.size or 0) <= _LONGEST_SIZE_OPERAND
    return bool(magic) and is_short and has_multiple(value.ints, magic)


def is_for_litert_lm(model: Model) -> bool:
    return bool(magic_sizes(model)) or updates_cache_in_place(model)


def updates_cache_in_place(model: Model) -> bool:
    """On the GPU such a model runs only with the runtime's own kernels for its composites."""
    return any(node.option("name") == "odml.cache_update" for node in model.nodes())


def _is_prime(number: int) -> bool:
    return all(number % factor for factor in range(2, isqrt(number) + 1))
