"""The GPU as LiteRT-LM uses it: the accelerator, with kernels for the `odml.*` composites.

tests/targets/test_litert_lm.py holds this against the runtime.
"""

from dataclasses import replace

from circlepass.analysis.litert_lm import is_for_litert_lm, updates_cache_in_place
from circlepass.ir import Model
from circlepass.targets.gpu import phone as gpu
from circlepass.targets.gpu.accelerator import GPU, TYPES
from circlepass.targets.target import Target


def as_run(target: Target, model: Model) -> Target:
    """`target`, unless that is the GPU and `model` is one that LiteRT-LM runs there."""
    if target.name != gpu.TARGET.name or not is_for_litert_lm(model):
        return target
    # Android's older delegate never meets such a model.
    miscompiles = GPU.miscompiles.joined(gpu.SOMETIMES)
    target = replace(target, limits=GPU.limits, miscompiles=miscompiles, secondary_targets=())
    if not updates_cache_in_place(model):
        return target
    # Without those kernels, a run in LiteRT's own accelerator says nothing about the result.
    return replace(target, types=TYPES, runtime=None)
