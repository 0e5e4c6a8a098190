"""Fits a formula of one value to the chains that end at a node."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from circlepass.analysis.algebra import wrong_number
from circlepass.analysis.failure import MatchFailure, require
from circlepass.analysis.layers import LINEAR_LAYERS
from circlepass.ir import DYNAMIC, Node, Value
from circlepass.match import function
from circlepass.match.curves import Curve, Formula, Traced, curves
from circlepass.ops import VIEWS
from circlepass.rewrite.patch import Context, Patch
from circlepass.rewrite.weights import scaled_result

_FAR = 2.0
"""For a chain this far from the formula, no wrong constant is looked for."""
_CLOSE = (1e-3, 0.05)
"""The distances of a near miss that no constant explains. Closer ones are kindred formulas."""


@dataclass
class Fit:
    """The curve computes formula(scale * x)."""

    curve: Curve
    traced: Traced
    x: Value
    scale: float = 1.0

    def argument(self, name: str) -> Callable[[Patch], dict[str, Value]]:
        def bind(op: Patch) -> dict[str, Value]:
            op.stop_at(*self.curve.sources)
            op.handled.update(self.traced.activations)
            op.keep(*(node.output for node in self.curve.nodes if self._views_source(node)))
            return {name: self.x if self.scale == 1 else scaled_result(op, self.x, self.scale)}

        return bind

    def finish(self, op: Patch, result: Value) -> Value | None:
        """`result` in the shape of the chain's. None if it is the chain over again."""
        view, old = self.traced.last_view, self.curve.result
        if view is not None and (result.shape != old.shape or old.size is None):
            if old.shape is not None and old.shape.count(DYNAMIC) <= 1:
                result = op.RESHAPE(result, old.shape, like=old)
            else:
                require(view.op == "RESHAPE", "the chain changes shape in a way that is not known")
                result = op.clone(view, [result, *view.inputs[1:]], like=view.output)
        return None if _census(op.nodes) == _census(self.curve.nodes) else result

    def _views_source(self, node: Node) -> bool:
        return node.op in VIEWS and node.inputs[0] in self.curve.sources


def _census(nodes: list[Node]) -> Counter[str]:
    return Counter(node.op for node in nodes if node.op not in VIEWS)


def fits(
    context: Context, node: Node, formula: Formula, label: str
) -> Iterator[Fit | MatchFailure]:
    def found(lenient: bool) -> list[Curve]:
        key = curves, formula.is_closed, lenient
        if key not in context.scratch:
            context.scratch[key] = list(curves(node.output, formula.is_closed, lenient))
        listed: list[Curve] = context.scratch[key]
        return listed

    for curve in found(lenient=False):
        if fit := _fit(curve, formula):
            yield fit
            return
    # A search of its own, so that asking for reasons never changes the result.
    if context.explain:
        for curve in found(lenient=True):
            if curve.is_forked == formula.is_forked:
                yield from _near_misses(curve, formula, label)


def _tolerance(traced: Traced, curve: Curve) -> float:
    layers = [x.producer for x in curve.sources if x.producer and len(curve.sources) > 1]
    is_half = any(each.producer and each.is_const for n in layers for each in n.inputs)
    return function.HALF_TOLERANCE if traced.half_precision or is_half else function.TOLERANCE


def _fit(curve: Curve, formula: Formula) -> Fit | None:
    for x in curve.sources:
        traced = curve.traced(x, formula.has_clamps)
        if not traced.is_sound:
            return None
        if function.distance(traced.function, formula.function) <= _tolerance(traced, curve):
            return Fit(curve, traced, x)
    # The layer that computed the plain x may be gone, leaving only scaled copies of it.
    x = max(curve.sources, key=lambda each: abs(curve.sources[each]))
    if len(curve.sources) == 1 and not (formula.is_forked and x.made_by(*LINEAR_LAYERS)):
        return None
    traced = curve.traced(x, formula.has_clamps)
    scale = function.best_scale(traced.function, formula.function)
    distance = function.distance(traced.function, formula.function, scale)
    return Fit(curve, traced, x, scale) if distance <= _tolerance(traced, curve) else None


def _near_misses(curve: Curve, formula: Formula, label: str) -> Iterator[MatchFailure]:
    subject = next(iter(curve.sources))
    for x in curve.sources:
        traced = curve.traced(x, formula.has_clamps)
        distance = function.distance(traced.function, formula.function)
        if distance > _FAR or not traced.is_sound:
            continue
        if traced.uneven is not None and distance <= _tolerance(traced, curve):
            reason = f"the constant differs between channels, {label} needs one number"
            yield MatchFailure(reason, traced.uneven.output, subject=subject)
        elif traced.uneven is not None:
            continue
        elif wrong := function.wrong_constant(traced.function, formula.function):
            step, found, needed = wrong
            reason = wrong_number(found, needed, label)
            yield MatchFailure(reason, traced.step_results[step], distance=1e-9, subject=subject)
        elif _CLOSE[0] < distance < _CLOSE[1]:
            reason = f"the chain is close to {label}, but differs from it by {distance:.2g}"
            yield MatchFailure(reason, distance=distance, subject=subject)
