"""A graph optimizer for .tflite and .circle files that checks its own results.

The names in `__all__`, and those in `circlepass.patterns`, are the public interface.
"""

import importlib
from typing import TYPE_CHECKING

from circlepass.errors import (
    BudgetError,
    CirclepassError,
    MismatchError,
    ModelError,
    OutputError,
    PassError,
    UsageError,
)

if TYPE_CHECKING:
    from circlepass.api import (
        Model,
        Report,
        Result,
        assert_parity,
        compare,
        load,
        optimize,
        quantize,
        save,
    )

__version__ = "0.1.0"

__all__ = [
    "BudgetError",
    "CirclepassError",
    "MismatchError",
    "Model",
    "ModelError",
    "OutputError",
    "PassError",
    "Report",
    "Result",
    "UsageError",
    "assert_parity",
    "compare",
    "load",
    "optimize",
    "quantize",
    "save",
]

if not TYPE_CHECKING:

    def __getattr__(name):
        # Imported on first use, so that `circlepass --help` does not wait for numpy.
        if name not in __all__:
            raise AttributeError(f"module 'circlepass' has no attribute {name!r}")
        return getattr(importlib.import_module("circlepass.api"), name)

    def __dir__():
        return sorted({*globals(), *__all__})
