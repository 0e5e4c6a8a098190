"""Narrows a target to what an earlier release of TensorFlow Lite runs too."""

from __future__ import annotations

import re
from dataclasses import replace

from circlepass.errors import UsageError
from circlepass.ir.model import Format
from circlepass.ops import newest_runtime, operators_after
from circlepass.targets.litert.old_runtime import KERNELS, TESTED, too_new_for
from circlepass.targets.tables import Faults
from circlepass.targets.target import Target

EARLIEST = "2.5"
"""LiteRT's own numbers are lower so far, and must not be taken for TensorFlow Lite's."""
_APPENDED_WEIGHTS = (2, 14)
_TRUSTED_WITH_WEIGHTS = (2, 20)

LATE_WEIGHTS = Faults("""
BATCH_MATMUL CONV_2D DEPTHWISE_CONV_2D FULLY_CONNECTED:
    hybrid 1:int4 -> on floats with 4-bit weights
BATCH_MATMUL: hybrid per_channel -> on floats with weights quantized by channel
EMBEDDING_LOOKUP FULLY_CONNECTED: blockwise -> with weights quantized in blocks
""")
"""These came after 2.14 with no version of their own, so that it may load them and be wrong."""

OLDER_KERNELS = Target(
    "tflite-runtime 2.7",
    missing=(),
    limits=Faults("""
ADD MUL SELECT_V2: rank>4 broadcasts -> with a broadcast above rank 4
BATCH_MATMUL: rank>4 -> above rank 4
FULLY_CONNECTED: int8|int16 per_channel -> on integers with weights quantized by channel
PAD PADV2: 1:int64 -> with int64 sizes
QUANTIZE: int32 -> on int32
"""),
)
"""This target holds what 2.7 lacks beyond 2.14, where no operator's version tells it."""


def back_to(text: str, target: Target, format: Format) -> Target:
    release = _release(text)
    if format != "tflite":
        raise UsageError("an oldest runtime is for .tflite files: run `circlepass convert` first")
    if target.older is None:
        raise UsageError(f"an oldest runtime is for LiteRT, and cannot go with {target.name}")
    if release >= newest_runtime()[:2]:
        return replace(target, default_for=None)
    limits = LATE_WEIGHTS if release < _TRUSTED_WITH_WEIGHTS else Faults()
    versions = Target(
        f"TensorFlow Lite {release[0]}.{release[1]}",
        missing=operators_after(release),
        limits=limits.joined(too_new_for(release)),
    )
    passes = ["lower_operator_versions"]
    if release < _APPENDED_WEIGHTS:
        passes.append("move_weights_inside")
    # An older XNNPACK has no integer BATCH_MATMUL, so no form of one is faster there.
    cost = replace(target.cost, slowdowns=target.cost.slowdowns.without("BATCH_MATMUL"))
    return replace(
        target.with_miscompiles_of(KERNELS),
        older=(versions, KERNELS, OLDER_KERNELS) if release < TESTED else (versions, KERNELS),
        cost=cost,
        passes=(*target.passes, *passes),
        default_for=None,
    )


def _release(text: str) -> tuple[int, int]:
    if not isinstance(text, str):
        raise UsageError(
            f'the oldest runtime is a string such as "2.14", not {text!r}: '
            "as a number, 2.10 would be 2.1"
        )
    found = re.fullmatch(r"v?([0-9]{1,3})\.([0-9]{1,3})(\.[0-9]+)?", text.strip())
    release = (int(found[1]), int(found[2])) if found else (0, 0)
    if not tuple(map(int, EARLIEST.split("."))) <= release < (3, 0):
        raise UsageError(
            f"the oldest runtime is a release of TensorFlow Lite from {EARLIEST} on, such as 2.14, "
            f"not {text!r}. For LiteRT's own releases, from 1.0 on, give 2.17"
        )
    return release
