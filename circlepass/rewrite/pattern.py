"""Rules that are written as a formula and its replacement."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import cached_property
from typing import Any

from circlepass.graph import Node, Value
from circlepass.graph.shapes import ShapeError
from circlepass.match import algebra
from circlepass.match.curves import SAMPLED, Formula
from circlepass.match.expressions import Call, Either, Expr, Var, folded
from circlepass.match.matcher import Match, is_arithmetic, matches
from circlepass.rewrite import sampling
from circlepass.rewrite.patch import Miss, Patch, Scene
from circlepass.rewrite.rule import Rule, Stage, as_miss


class Pattern(Rule):
    """Define `pattern(self, x, ...)`, which returns an expression of its parameters, and
    `replacement(self, op, x, ...)`, which builds what takes its place and may name any of them.
    """

    stage = Stage.RECOGNISE
    label = "the pattern"
    """What `--explain` calls it."""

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
        """Set where the pattern is a function of one value, and more than a polynomial."""
        calls = [part for part in self._expression.walk() if isinstance(part, Call)]
        if len(self._variables) != 1 or all(map(is_arithmetic, calls)):
            return None
        return Formula.of(self._expression, self._variables[0])

    @cached_property
    def _wanted(self) -> list[str]:
        return list(inspect.signature(self.replacement).parameters)[1:]

    @cached_property
    def roots(self) -> Collection[str] | None:  # type: ignore[override]
        if self._formula is None:
            return _root_operators(self._expression)
        is_product = self._formula.is_forked and is_arithmetic(self._expression)
        return (*algebra.ARITHMETIC, "SELECT_V2") if is_product else SAMPLED

    def check_definition(self) -> None:
        _root_operators(self._expression)
        bound = {getattr(part, "name", None) for part in self._expression.walk()}
        if unbound := [name for name in self._wanted if name not in bound]:
            raise TypeError(f"the replacement takes {unbound[0]}, which the pattern does not bind")

    def patches(self, scene: Scene, node: Node) -> Iterator[Patch | Miss]:
        if self._formula:
            name = str(self._variables[0].name)
            for fit in sampling.fits(scene, node, self._formula, self.label):
                if isinstance(fit, Miss):
                    yield fit
                else:
                    yield self._proposal(scene, node, fit.argument(name), fit.finish)
            return
        for match in matches(self._expression, node.output, Match(lenient=scene.explain)):
            if match.flaw is None:
                yield self._proposal(scene, node, _given(match.bound), lambda _, result: result)
            else:
                yield Miss(sampling.wrong_number(*match.flaw, self.label), distance=1e-9)

    def _proposal(
        self,
        scene: Scene,
        node: Node,
        bind: Callable[[Patch], Mapping[str, Any]],
        finish: Callable[[Patch, Value], Value | None],
    ) -> Patch | Miss:
        op = Patch(scene, node)
        try:
            bound = bind(op)
            result = self.replacement(op, **{name: bound.get(name) for name in self._wanted})
            if result is not None and (finished := finish(op, result)) is not None:
                op.replace(node.output, finished)
        except (Miss, ShapeError) as error:
            return as_miss(error)
        return op


def _given(bound: Mapping[str, Any]) -> Callable[[Patch], Mapping[str, Any]]:
    def bind(op: Patch) -> Mapping[str, Any]:
        op.stop_at(*(item for item in bound.values() if isinstance(item, Value)))
        return bound

    return bind


def _root_operators(expr: Expr) -> frozenset[str]:
    if isinstance(expr, Either):
        return frozenset().union(*map(_root_operators, expr.choices))
    if not isinstance(expr, Call):
        raise TypeError("a pattern must hold at least one operator")
    return frozenset(algebra.ARITHMETIC if is_arithmetic(expr) else expr.ops)
