"""Numbers that a tensor's readers cannot tell apart, and that its range therefore need not hold."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from circlepass.ir import Activation, Array, Value

SOFTMAX_DEPTH = 14
"""A score that is this far below the largest of its row gets no weight to speak of."""

_FLAT_BEYOND = {
    "ELU": (-9, np.inf),
    "GELU": (-5, np.inf),
    "HARD_SWISH": (-3, np.inf),
    "LOGISTIC": (-9, 9),
    "TANH": (-5, 5),
}
_SILU_FLOOR = -11


def saturated(value: Value, tensors: Mapping[Value, Array]) -> Array:
    """The numbers of `value` in one sample, as near to 0 as gives its readers the same results."""
    x, readers = tensors[value], sorted(value.users, key=lambda each: each.op)
    if value.is_visible:
        return x
    if [each.op for each in readers] == ["LOGISTIC", "MUL"]:
        is_silu = set(readers[1].inputs) == {value, readers[0].output}
        return np.maximum(x, _SILU_FLOOR) if is_silu else x
    if (reader := value.sole_user) is None:
        return x
    if reader.op in _FLAT_BEYOND:
        low, high = _FLAT_BEYOND[reader.op]
        return np.clip(x, np.float32(low), np.float32(high))
    if reader.op == "SOFTMAX" and x.ndim and (beta := reader.option("beta")) > 0:
        floors: Array = x.max(-1, keepdims=True) - np.float32(SOFTMAX_DEPTH / beta)
        return np.maximum(x, floors)
    if reader.op == "ADD" and reader.activation in (Activation.RELU, Activation.RELU6):
        # A term that outweighs the other gives 0, however far it does so.
        other = tensors.get(reader.inputs[reader.inputs[0] is value])
        if other is not None and other.shape == x.shape:
            return np.maximum(x, np.minimum(-other, 0))
    return x
