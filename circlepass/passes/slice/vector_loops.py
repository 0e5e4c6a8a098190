"""Some of LiteRT's integer kernels round a tie one way in their vector loop, and another after it.

To keep the integers, no channel may move between the two.
"""

from __future__ import annotations

from math import gcd, prod

from circlepass.analysis.ranges import real_bounds
from circlepass.ir import DYNAMIC, DType, Node
from circlepass.ops import REDUCTIONS, entry_of
from circlepass.ops.quantization import quant_params

VECTOR = 16
"""The elements of one round of most such loops."""
_LAYER_VECTOR = 8


def vector_width(node: Node, channels: int) -> int | None:
    """How many channels make one round of the loop. It is 1 where the rest rounds alike.

    None where the loop runs on across the channels, and its rounds do not end with them.
    """
    if (result := quant_params(node.output)) is None:
        return 1
    if node.op in ("DEPTHWISE_CONV_2D", "TRANSPOSE_CONV"):
        if real_bounds(result, node.activation)[0] >= 0:  # Only negative ties differ.
            return 1
        if result.dtype is not DType.UINT8:
            return _LAYER_VECTOR
    is_flat = node.op == "TRANSPOSE_CONV" or entry_of(node.op).rounds_by_place
    if node.op in REDUCTIONS or not is_flat:
        return VECTOR if is_flat and node.option("keep_dims") else 1
    sizes = [size for size in node.output.dims if size != DYNAMIC]
    width = VECTOR // gcd(prod(sizes) // channels, VECTOR)
    return None if channels % width else width
