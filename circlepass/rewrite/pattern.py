"""Rules that are written as a formula and its replacement."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import cached_property, partial
from typing import Any

from circlepass.analysis import algebra
from circlepass.analysis.failure import MatchFailure
from circlepass.formats.spelling import check_spelling
from circlepass.ir import Node, Value
from circlepass.match.curves import SAMPLED, Formula
from circlepass.match.expressions import Call, Expr, Var, Viewed, folded
from circlepass.match.matcher import Match, Merged, matches
from circlepass.ops import VIEWS, ShapeError
from circlepass.rewrite import sampling
from circlepass.rewrite.patch import Context, Patch
from circlepass.rewrite.rule import Rule, Stage, as_miss
from circlepass.rewrite.spelling import check_builder_calls
from circlepass.rewrite.weights import stored_like


class Pattern(Rule):
    """Define `pattern(self, x, ...)`, which returns an expression of its parameters, and
    `replacement(self, op, x, ...)`, which builds what takes its place and may name any of them.
    """

    stage = Stage.RECOGNISE
    label = "the pattern"
    """The name that `--explain` gives it."""

    pattern: Callable[..., Expr]
    replacement: Callable[..., Value | None]

    @cached_property
    def _variables(self) -> list[Var]:
        return [Var(name) for name in inspect.signature(self.pattern).parameters]

    @cached_property
    def _expression(self) -> Expr:
        return folded(self.pattern(*self._variables))

    @cached_property
    def _formula(self) -> Formula | None:
        """The pattern as a function of one value, if it is one and more than a polynomial."""
        calls = [part for part in self._expression.walk() if isinstance(part, Call)]
        if len(self._variables) != 1 or all(each.is_arithmetic for each in calls):
            return None
        return Formula.of(self._expression, self._variables[0])

    @cached_property
    def _wanted(self) -> list[str]:
        return list(inspect.signature(self.replacement).parameters)[1:]

    @cached_property
    def roots(self) -> Collection[str] | None:  # type: ignore[override]
        if self._formula is None:
            return _root_operators(self._expression)
        is_product = self._formula.is_forked and self._expression.is_arithmetic
        return (*algebra.ARITHMETIC, "SELECT_V2") if is_product else SAMPLED

    def check_definition(self) -> None:
        _root_calls(self._expression)
        super().check_definition()
        parts = list(self._expression.walk())
        bound = {getattr(part, "name", None) for part in parts}
        if unbound := [name for name in self._wanted if name not in bound]:
            raise TypeError(f"the replacement takes {unbound[0]}, which the pattern does not bind")
        for call in (part for part in parts if isinstance(part, Call)):
            for op in call.ops:
                check_spelling(op, dict(call.options) if len(call.ops) == 1 else ())
        check_builder_calls(self.replacement)

    def patches(self, context: Context, node: Node) -> Iterable[Patch | MatchFailure]:
        if self._formula:
            return self._fits(context, node, self._formula)
        return self._matches(context, node) if self._expression.admits(node.output) else ()

    def _fits(
        self, context: Context, node: Node, formula: Formula
    ) -> Iterator[Patch | MatchFailure]:
        name = str(self._variables[0].name)
        for fit in sampling.fits(context, node, formula, self.label):
            if isinstance(fit, MatchFailure):
                yield fit
            else:
                yield self._proposal(context, node.output, fit.argument(name), fit.finish)

    def _matches(self, context: Context, node: Node) -> Iterator[Patch | MatchFailure]:
        start = Match(label=self.label if context.explain else None)
        for old in node.outputs if self._picks_result else node.outputs[:1]:
            for match in matches(self._expression, old, start):
                if match.flaw is None:
                    yield self._proposal(context, old, partial(_bound, match), lambda _, new: new)
                else:
                    yield MatchFailure(*match.flaw, distance=1e-9)

    @cached_property
    def _picks_result(self) -> bool:
        return any(call.result is not None for call in _root_calls(self._expression))

    def _proposal(
        self,
        context: Context,
        old: Value,
        bind: Callable[[Patch], Mapping[str, Any]],
        finish: Callable[[Patch, Value], Value | None],
    ) -> Patch | MatchFailure:
        assert old.producer is not None
        op = Patch(context, old.producer)
        try:
            bound = bind(op)
            result = self.replacement(op, **{name: bound.get(name) for name in self._wanted})
            if result is not None and (finished := finish(op, result)) is not None:
                op.replace(old, finished)
        except (MatchFailure, ShapeError) as error:
            return as_miss(error)
        return op


class Lowering(Pattern):
    """States that one operator equals a form in other operators. The legalizer uses it where the
    target needs that, and a requested pass applies it wherever it can."""

    stage = Stage.LEGALIZE


def _bound(match: Match, op: Patch) -> Mapping[str, Any]:
    op.stop_at(*match.ends)
    op.keep(*match.kept)
    op.handled.update(match.handled)
    return {k: _stored(op, v) if isinstance(v, Merged) else v for k, v in match.bound.items()}


def _stored(op: Patch, factor: Merged) -> Value:
    numbers, original = factor
    if original and numbers.size > 1:
        return stored_like(op, numbers, original)
    return op.constant(numbers)


def _root_calls(expr: Expr) -> list[Call]:
    if isinstance(expr, Call):
        return [expr]
    if expr.args is None:
        raise TypeError("a pattern must hold at least one operator")
    views = [Call(tuple(VIEWS))] if isinstance(expr, Viewed) else []
    return views + [call for each in expr.args for call in _root_calls(each)]


def _root_operators(expr: Expr) -> set[str]:
    calls = _root_calls(expr)
    return {op for call in calls for op in (algebra.ARITHMETIC if call.is_arithmetic else call.ops)}
