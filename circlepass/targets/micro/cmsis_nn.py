"""CMSIS-NN, whose kernels take the place of tflite-micro's own on Cortex-M boards.

No package has them, so these tables are untested by CI. They follow from tflite-micro's source,
and from runs on emulated boards.
"""

from circlepass.targets.tables import Faults
from circlepass.targets.target import Target

LIMITS = Faults("""
BATCH_MATMUL: rank>4 -> above rank 4
FULLY_CONNECTED: int16 per_channel -> on int16 with a scale for each channel
FULLY_CONNECTED: int8 1:int4 per_channel -> with 4-bit weights and a scale for each channel
""")
"""These fail to prepare."""

MISCOMPILES = Faults("""
FULLY_CONNECTED: int8 1:int8 !per_channel out:rank>2
    -> on int8 with one weight scale and a result above rank 2
FULLY_CONNECTED: !hybrid out:rank<2|out:rank>4 -> with a result below rank 2 or above rank 4
TRANSPOSE: int8 rank>4 -> on int8 above rank 4
""")
"""An assertion can abort FULLY_CONNECTED. TRANSPOSE writes nothing, and reports success."""

CMSIS_NN = Target("CMSIS-NN", missing=(), limits=LIMITS, miscompiles=MISCOMPILES)
