"""What the tests share: `build` a model, then `assert_fires` or `assert_stays`."""

from tests.support.models import SHARED, build, needs_shared, ops_of, shared_files, tensor, weights
from tests.support.parity import (
    SILENT,
    assert_fires,
    assert_same_values,
    assert_stays,
    run,
    run_passes,
)

__all__ = [
    "SHARED",
    "SILENT",
    "assert_fires",
    "assert_same_values",
    "assert_stays",
    "build",
    "needs_shared",
    "ops_of",
    "run",
    "run_passes",
    "shared_files",
    "tensor",
    "weights",
]
