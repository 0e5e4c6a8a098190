"""Why a rewrite does not apply."""

from __future__ import annotations

from collections.abc import Hashable
from typing import TypeVar

from circlepass.ir import Value

_Item = TypeVar("_Item")


class MatchFailure(Exception):
    """A pattern almost applied. `--explain` shows the reason."""

    def __init__(
        self,
        reason: str,
        value: Value | None = None,
        *,
        distance: float = 0.0,
        subject: Hashable = None,
        is_unsupported: bool = False,
        by_secondary: bool = False,
    ) -> None:
        super().__init__(reason)
        self.reason, self.value = reason, value
        self.distance, self.subject = distance, subject
        """Of a pass's misses with one subject, only the one at the least distance is shown."""
        self.is_unsupported = is_unsupported
        """The format or the target is in the way. A user who requested the pass is always told."""
        self.by_secondary = by_secondary
        """Only a runtime other than the target is in the way."""


def require(condition: _Item | None, reason: str, value: Value | None = None) -> _Item:
    """Give up on this match, with a reason for `--explain`, if `condition` is None or False."""
    if condition is None or (getattr(condition, "ndim", 0) == 0 and not condition):
        raise MatchFailure(reason, value)
    return condition
