"""What the check of one region showed."""

from __future__ import annotations

from dataclasses import dataclass, field

from circlepass.verify.metrics.closeness import TOLERANCE, Error
from circlepass.verify.quantized.distance import Distances

UNREACHED = "no input reaches it"
HIDDEN_BY_ROUNDING = "rounding errors dominate its result"


@dataclass(frozen=True)
class Finding:
    """If it is neither faulty nor inconclusive, the change is right, and a wrong one would show."""

    fault: str | None = None
    inconclusive: str | None = None
    error: Error = field(default=Error())
    tolerance: float = TOLERANCE
    kernels: tuple[str, ...] = ()
    distances: Distances | None = None
    """The distances from the float reference, if the region was judged against that."""
    is_proof: bool = False
    """The region ran on every value of its only input."""

    @property
    def is_right(self) -> bool:
        return self.fault is None and self.inconclusive is None
