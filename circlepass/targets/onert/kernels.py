"""onert 0.2.0.dev250922."""

from circlepass.ir import DYNAMIC, Node
from circlepass.ir.wiring import Wiring
from circlepass.targets.cost_model import CostModel
from circlepass.targets.litert.kernels import CPU_KERNELS
from circlepass.targets.tables import Aliasing, Faults, Slowdowns, Types
from circlepass.targets.target import Backend, Target

# It loads SPLIT_V and then computes it wrongly, and crashes in its LSTM.
TYPES = Types("""
ABS BATCH_MATMUL COS DIV ELU EXP FLOOR GELU LEAKY_RELU LOG POW RELU RELU6 REVERSE_V2 RMS_NORM ROPE
    ROUND RSQRT SELECT SELECT_V2 SIN SQRT SQUARE SQUARED_DIFFERENCE TILE CUSTOM:Erf: float32
ADD_N BROADCAST_TO FLOOR_DIV PACK REDUCE_MAX REDUCE_PROD SUM UNPACK ZEROS_LIKE: float32 int32
FLOOR_MOD: float32 int64
FILL NEG: float32 int32 int64
STRIDED_SLICE: float32 int16 int32 int64
CAST: float32 int32 int64 bool
FULLY_CONNECTED L2_NORMALIZATION LOGISTIC LOG_SOFTMAX MAXIMUM MAX_POOL_2D MEAN SLICE SPACE_TO_DEPTH
    TANH: float32 uint8
MINIMUM TRANSPOSE: float32 uint8 int32
GATHER: float32 uint8 int32 bool
SPLIT: float32 uint8 int32 int64
EQUAL GREATER GREATER_EQUAL LESS LESS_EQUAL NOT_EQUAL: float32 uint8 int32 int64 bool
AVERAGE_POOL_2D CONV_2D DEPTHWISE_CONV_2D PAD PADV2 QUANTIZE RESIZE_BILINEAR SOFTMAX:
    float32 int8 uint8
ARG_MAX ARG_MIN: float32 int8 uint8 int32
ADD DEPTH_TO_SPACE SUB: float32 int8 uint8 int32 int64
MUL: float32 int8 uint8 int32 int64 bool
CONCATENATION: float32 int8 uint8 int16 int32 int64
EXPAND_DIMS RESHAPE SQUEEZE: float32 int8 uint8 int16 int32 int64 bool
DEQUANTIZE: int8 uint8 int16
LOGICAL_AND LOGICAL_NOT LOGICAL_OR REDUCE_ALL REDUCE_ANY: bool
BATCH_TO_SPACE_ND DYNAMIC_UPDATE_SLICE IF ONE_HOT RANGE RANK SHAPE SPACE_TO_BATCH_ND TOPK_V2
    WHILE CUSTOM:AddV2 CUSTOM:All CUSTOM:BatchMatMulV2
    CUSTOM:BroadcastTo CUSTOM:FusedBatchNormV3 CUSTOM:StatelessRandomUniform
    CUSTOM:TFLite_Detection_PostProcess: *
""")

LIMITS = Faults("""
*: rank>6|out:rank>6 -> above rank 6
PACK STRIDED_SLICE: rank>5 -> above rank 5
BATCH_MATMUL EQUAL GREATER GREATER_EQUAL LESS LESS_EQUAL MAXIMUM MEAN MINIMUM NOT_EQUAL PAD PADV2
    REDUCE_ALL REDUCE_ANY REDUCE_MAX REDUCE_PROD SLICE SQUARED_DIFFERENCE SUM:
    rank>4 -> above rank 4
FLOOR_DIV FLOOR_MOD LOGICAL_AND LOGICAL_OR SELECT_V2:
    rank>4 broadcasts -> with a broadcast above rank 4
MEAN REDUCE_ALL REDUCE_ANY REDUCE_MAX REDUCE_PROD SUM:
    drops_inner_axes -> at rank 4 without keep_dims, over these axes
BATCH_MATMUL: !computed:0 -> with a constant on the left
BATCH_MATMUL: 0:rank<2|1:rank<2 -> below rank 2
BATCH_MATMUL CONV_2D DEPTHWISE_CONV_2D: hybrid -> on floats with quantized weights
FULLY_CONNECTED: hybrid per_channel -> on floats with weights quantized by channel
FULLY_CONNECTED: 1:int4 -> with 4-bit weights
FULLY_CONNECTED: inputs<3 -> without an entry for the bias
CONV_2D DEPTHWISE_CONV_2D: !has:2 -> without a bias
CONV_2D: grouped -> in groups
BROADCAST_TO PAD PADV2: 1:int64 -> with int64 sizes
CAST: !out:float32 !out:int32 !out:int64 !out:bool -> to this type
RESHAPE: inputs<2 -> without its shape as an input
RESHAPE: out:rank=0 -> to a scalar
TOPK_V2: computed:1 -> without a constant k
QUANTIZE: float32|int8 !out:uint8 -> to this type
STRIDED_SLICE: ellipsis_mask|new_axis_mask -> with an ellipsis or a new axis
""")

MISCOMPILES = Faults()


@LIMITS.add(["RMS_NORM", "ROPE"], "at dynamic sizes")
def _is_dynamic(node: Node, _: Wiring) -> bool:
    return DYNAMIC in (node.input(0).shape or (DYNAMIC,))


@MISCOMPILES.add(["*"], Aliasing("on a graph output, which it overwrites"))
def _reads_an_output(node: Node, wiring: Wiring) -> bool:
    """It reuses the memory after the last read. Where the readers can be listed, the first stands
    for all, since more do no further harm."""
    outputs = filter(wiring.is_output, node.inputs)
    return any((wiring.readers(each) or [node])[0].outputs == node.outputs for each in outputs)


PRECISIONS = Slowdowns("""
FULLY_CONNECTED: hybrid 1:int8 -> 1
*: float32 !hybrid -> 1
""")

TARGET = Target(
    "onert",
    TYPES,
    limits=LIMITS,
    miscompiles=MISCOMPILES,
    cost=CostModel(precisions=PRECISIONS),
    backend=Backend("onert"),
    verified_in=(CPU_KERNELS,),
    default_for="circle",
)
