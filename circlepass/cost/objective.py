"""Says what a better model is. Passes offer forms, targets price them, the objective chooses."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cached_property

from circlepass.analysis.failure import MatchFailure
from circlepass.cost.cost import Cost
from circlepass.cost.features import Feature, features
from circlepass.limits import MAX_FOLDED_BYTES

_FEW_NUMBERS = 64
"""So many bytes of constants are no weights."""


class Purpose(Enum):
    """Why a form is offered."""

    SIMPLIFY = auto()
    """It is meant to be plainer or faster, and has to pay for its drawbacks."""
    EXPOSE = auto()
    """It folds constants or resolves an operator, within a limit on growth of its own."""
    LOWER = auto()
    """The legalizer has chosen it for the target."""
    PREPARE = auto()
    """The target or the user wants this very form."""


@dataclass
class Offer:
    before: Cost
    after: Cost
    purpose: Purpose
    pass_name: str
    is_requested: bool
    known_features: Collection[Feature]
    """What the model uses already."""
    spare_operators: int
    """How many operators fewer the graph has than it began with."""
    whole_time: Callable[[], float]
    """Gives the time of the whole graph."""
    arena_growth: Callable[[], int]
    """Gives the bytes that the whole model would need more."""

    @cached_property
    def is_needed(self) -> bool:
        """Whether a fault goes. An NPU's first QUANTIZE that is merely built anew is no need."""
        fault = self.before.target.fault
        old, new = (Counter(map(fault, each.nodes)) for each in (self.before, self.after))
        return any(old - new)


class TooLittleSaved(MatchFailure):
    """The form requantizes to save time, which only its whole pass's saving can justify."""


@dataclass(frozen=True)
class Objective:
    must_run: bool = True
    """The user chose the target, and accepts a larger or requantized model to have it run there."""
    saves_bytes: bool = False
    """The file has a limit, so only a rewrite that is needed or requested may add to it."""
    requantizing: frozenset[str] = frozenset()
    """The passes that have been shown to save `requantizing_gain`."""

    free_bytes: int = 32 << 10
    """What any one rewrite may add to the file."""
    formula_bytes: int = 256
    """What a lowering may add for a target that the user did not choose."""
    time_per_byte: float = 1000
    """What a byte of added weights counts for among lowerings, in multiplications."""
    clear_gain: float = 0.75
    """A form is surely faster if its estimated time stays under this share of the old one's."""
    new_feature_gain: float = 0.01
    """The share of the model's time that pays for a new kind of operator, or a new option."""
    requantizing_gain: float = 0.05
    """The share of the model's cycles that a pass must save, if it requantizes for speed."""

    def letting_requantize(self, pass_name: str) -> Objective:
        return replace(self, requantizing=self.requantizing | {pass_name})

    def is_gain(self, before: Cost, after: Cost) -> bool:
        return (after.time, len(after.nodes)) < (before.time, len(before.nodes))

    def is_clear_gain(self, before: float, after: float) -> bool:
        return after <= self.clear_gain * before and after < before

    def rank(self, cost: Cost) -> tuple[float, ...]:
        """The key by which the best of several legal forms comes first."""
        # A count of cycles includes the fetching of weights already.
        weights = 0 if cost.target.cost.counts_cycles else max(cost.bytes - _FEW_NUMBERS, 0)
        effort = cost.time + self.time_per_byte * weights
        return len(cost.unsupported), cost.has_error, effort, cost.peak_memory

    def check(self, offer: Offer) -> None:
        """Raise a MatchFailure unless the offer pays for its drawbacks, or is needed."""
        if offer.after.bytes > self.formula_bytes and offer.after.bytes > self._room(offer):
            raise MatchFailure(f"it would add {offer.after.bytes:,} bytes to the file")
        if offer.is_requested:
            return
        is_costly = self.saves_bytes and offer.after.bytes > 0
        if is_costly and offer.purpose is not Purpose.PREPARE and not offer.is_needed:
            raise MatchFailure(f"it would add about {offer.after.bytes:,} bytes to a limited file")
        if offer.after.has_error:
            self._check_error(offer)
        if offer.purpose is Purpose.SIMPLIFY:
            self._check_operators(offer)
        if offer.purpose in (Purpose.SIMPLIFY, Purpose.EXPOSE):
            self._check_features(offer)
        if offer.purpose is not Purpose.PREPARE:
            self._check_arena(offer)

    def _room(self, offer: Offer) -> int:
        if offer.purpose is Purpose.SIMPLIFY:
            return self.free_bytes
        if offer.purpose is Purpose.LOWER and not offer.is_requested:
            if offer.is_needed:
                return MAX_FOLDED_BYTES if self.must_run else self.formula_bytes
            return MAX_FOLDED_BYTES if self._is_for_cycles(offer) else self.free_bytes
        return MAX_FOLDED_BYTES

    def _is_for_cycles(self, offer: Offer) -> bool:
        is_gain = self.is_clear_gain(offer.before.time, offer.after.time)
        return offer.before.target.cost.counts_cycles and is_gain

    def _check_error(self, offer: Offer) -> None:
        if offer.is_needed and (self.must_run or offer.purpose is not Purpose.LOWER):
            return
        if not self._is_for_cycles(offer):
            raise MatchFailure("it would requantize: name the pass to get it")
        if offer.pass_name not in self.requantizing:
            raise TooLittleSaved(
                f"it would requantize, and the pass saves less than {self.requantizing_gain:.0%} "
                "of the model's cycles: name the pass to get it"
            )

    def _check_operators(self, offer: Offer) -> None:
        before, after = offer.before, offer.after
        is_longer = len(after.nodes) - len(before.nodes) > max(offer.spare_operators, 0)
        if is_longer and after.time >= before.time and not offer.is_needed:
            raise MatchFailure("the faster form has more operators: name the pass to get it")

    def _check_arena(self, offer: Offer) -> None:
        if not offer.is_needed and (growth := offer.arena_growth()):
            raise MatchFailure(
                f"it would add {growth:,} bytes to the arena: name the pass to get it"
            )

    def _check_features(self, offer: Offer) -> None:
        before, after = offer.before, offer.after
        new = features(after.nodes).difference(offer.known_features)
        if not new or offer.is_needed or offer.pass_name in before.target.passes:
            return
        # Fewer operators are a gain, unless only views go and a new kind comes for them.
        has_new_kind = not new.isdisjoint(node.kind for node in after.nodes)
        if len(after.nodes) < len(before.nodes) and (before.time or not has_new_kind):
            return
        if after.slow_kernels < before.slow_kernels:
            return
        if before.time - after.time <= self.new_feature_gain * offer.whole_time():
            raise MatchFailure(
                f"it gains too little to bring in {min(new)}, which the model does not use: "
                "name the pass to get it"
            )
