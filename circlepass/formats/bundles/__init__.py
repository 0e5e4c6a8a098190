"""Files that hold several models, and what goes with them."""

from __future__ import annotations

from circlepass.formats.bundles.bundle import Bundle, Member
from circlepass.formats.bundles.litertlm import LiteRtLm
from circlepass.formats.bundles.task import Task
from circlepass.formats.source import Source

__all__ = ["Bundle", "Member", "as_bundle"]


def as_bundle(source: Source) -> Bundle | None:
    return next((kind(source) for kind in (LiteRtLm, Task) if kind.starts(source)), None)
