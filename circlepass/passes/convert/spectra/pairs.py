"""Complex arithmetic on pairs of real tensors."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from circlepass.analysis.symbols import Symbols
from circlepass.ir import Activation, Array, Value
from circlepass.ops import broadcast
from circlepass.rewrite import Patch


class Pair(NamedTuple):
    """Both parts have the complex tensor's shape. One of them may be None, which stands for 0."""

    real: Value | None
    imag: Value | None

    @staticmethod
    def of(op: Patch, numbers: Array) -> Pair:
        real, imag = (op.constant(part.astype(np.float32)) for part in (numbers.real, numbers.imag))
        if not numbers.imag.any():
            return Pair(real, None)
        return Pair(real if numbers.real.any() else None, imag)

    @property
    def some(self) -> Value:
        """One part, for its shape."""
        part = self.real or self.imag
        assert part is not None
        return part

    def each(self, function: Callable[[Value], Value]) -> Pair:
        """Apply a linear function to both parts."""
        return Pair(self.real and function(self.real), self.imag and function(self.imag))

    def filled(self, op: Patch) -> tuple[Value, Value]:
        return self.real or _zeros(op, self.some), self.imag or _zeros(op, self.some)


def _zeros(op: Patch, like: Value) -> Value:
    """These zeros are positive, which an angle depends on."""
    return op.constant(np.zeros(like.dims)) if like.is_const else op.MUL(op.ABS(like), 0)


def _broadcast_with(op: Patch, part: Value, other: Value) -> Value:
    """`part` in the shape that it would have after arithmetic with `other`."""
    if part.shape is not None and other.shape is not None:
        is_whole = broadcast(part.shape, other.shape) == part.shape
        if is_whole and (other.size is not None or _is_alike(part, other)):
            return part
    return op.SUB(part, _zeros(op, other))


def _is_alike(first: Value, second: Value) -> bool:
    symbols = Symbols()
    return symbols.shape(first) == symbols.shape(second)


def joined(op: Patch, real: Value, imag: Value) -> Pair:
    """Make a pair of two parts that broadcast."""
    parts = _broadcast_with(op, real, imag), _broadcast_with(op, imag, real)
    is_zero = imag.is_const and not np.asarray(imag.const).view(np.uint32).any()
    return Pair(parts[0], None if is_zero else parts[1])


def added(op: Patch, first: Value | None, second: Value | None) -> Value | None:
    return op.ADD(first, second) if first and second else first or second


def _difference(op: Patch, first: Value | None, second: Value | None) -> Value | None:
    return op.SUB(first, second) if first and second else first or (second and op.NEG(second))


def _product(op: Patch, first: Value | None, second: Value | None) -> Value | None:
    if not (first and second):
        return None
    for factor, other in ((first, second), (second, first)):
        if factor.shape == () and factor.scalar == 1:
            return other
    return op.MUL(first, second)


def plus(op: Patch, x: Pair, y: Pair) -> Pair:
    def part(first: Value | None, second: Value | None) -> Value | None:
        if first and not second:
            return _broadcast_with(op, first, y.some)
        if second and not first:
            return _broadcast_with(op, second, x.some)
        return added(op, first, second)

    return Pair(*map(part, x, y))


def minus(op: Patch, x: Pair, y: Pair) -> Pair:
    return plus(op, x, y.each(op.NEG))


def times(op: Patch, x: Pair, y: Pair) -> Pair:
    real = _difference(op, _product(op, x.real, y.real), _product(op, x.imag, y.imag))
    return Pair(real, added(op, _product(op, x.real, y.imag), _product(op, x.imag, y.real)))


def over(op: Patch, x: Pair, y: Pair) -> Pair:
    """Divide by the size of `y` twice, since its square may overflow."""
    if y.imag is None:
        return x.each(lambda part: op.DIV(part, y.some))
    size = magnitude(op, y)
    turned = times(op, x, conjugate(op, y).each(lambda part: op.DIV(part, size)))
    return turned.each(lambda part: op.DIV(part, size))


def conjugate(op: Patch, x: Pair) -> Pair:
    return Pair(x.real, x.imag and op.NEG(x.imag))


def exponential(op: Patch, x: Pair) -> Pair:
    size = Pair(x.real and op.EXP(x.real), None)
    if x.imag is None:
        return size
    if angle := x.imag.made_by("ATAN2"):
        turn = _direction(op, *reversed(angle.inputs))
    else:
        turn = Pair(op.COS(x.imag), op.SIN(x.imag))
    return times(op, size, turn) if x.real else turn


def _direction(op: Patch, real: Value, imag: Value) -> Pair:
    """The number of size 1 at the same angle. That of 0 is 1."""
    size = magnitude(op, Pair(real, imag))
    one_at_zero = _one_at_zero(op, size)
    divisor = op.ADD(size, one_at_zero)
    return Pair(op.ADD(op.DIV(real, divisor), one_at_zero), op.DIV(imag, divisor))


def _one_at_zero(op: Patch, size: Value) -> Value:
    """1 where `size` is 0, and else 0. No tiny divisor would suit both float16 and float32."""
    return op.ADD(op.FLOOR(op.NEG(size)), 1, fused_activation_function=Activation.RELU)


def magnitude(op: Patch, x: Pair) -> Value:
    """Only the ratio of the parts is squared, so nothing overflows or vanishes on the way."""
    if not (x.real and x.imag):
        return op.ABS(x.some)
    sizes = x.each(op.ABS)
    larger, smaller = op.MAXIMUM(*sizes), op.MINIMUM(*sizes)
    ratio = op.DIV(smaller, op.ADD(larger, _one_at_zero(op, larger)))
    return op.MUL(larger, op.SQRT(op.ADD(op.MUL(ratio, ratio), 1)))


def power(op: Patch, x: Pair) -> Value:
    """The square of the magnitude."""
    squares = [op.MUL(part, part) for part in x if part]
    return op.ADD(*squares) if squares[1:] else squares[0]
