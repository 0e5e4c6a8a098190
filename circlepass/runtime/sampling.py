"""A part of a large tensor that stands for all of it."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import numpy as np
from numpy.random import default_rng
from numpy.typing import NDArray


def sample(array: NDArray[Any], most: int | None) -> NDArray[Any]:
    """The array, or `most` of its elements. Arrays of one size give those at the same places."""
    if most is None or array.size <= most:
        return array
    return array.reshape(-1)[_places(array.size, most)]


@lru_cache(256)
def _places(size: int, count: int) -> NDArray[np.int64]:
    """The places are random, since a stride that an axis divides never meets its other channels."""
    return np.sort(default_rng(size).choice(size, count, replace=False, shuffle=False))
