"""LiteRT 2.4, with XNNPACK."""

from circlepass.analysis.layers import TransposedWindow, has_computed_weights
from circlepass.analysis.work import FAST_TAPS, elements, pads_a_convolution, products, usual_shape
from circlepass.ir import DType, Node
from circlepass.ir.wiring import Wiring
from circlepass.ops import CIRCLE_ONLY, is_uneven_fft, names
from circlepass.targets.cost_model import CostModel
from circlepass.targets.gpu.accelerator import GPU, GPU_FLOAT16
from circlepass.targets.gpu.android import ANDROID
from circlepass.targets.litert import mediapipe
from circlepass.targets.litert.adaptation import adapt
from circlepass.targets.litert.kernels import CPU_KERNELS
from circlepass.targets.litert.old_runtime import OLD_RUNTIME
from circlepass.targets.litert.time import xnnpack_time
from circlepass.targets.micro.cmsis_nn import CMSIS_NN
from circlepass.targets.tables import Faults, Slowdowns, Types
from circlepass.targets.target import Target

MISSING = names("""
CALL CONCAT_EMBEDDINGS DELEGATE PLACEHOLDER_FOR_GREATER_OP_CODES STABLEHLO_ABS STABLEHLO_CBRT
STABLEHLO_BROADCAST_IN_DIM STABLEHLO_CLAMP STABLEHLO_COMPARE STABLEHLO_CONCATENATE STABLEHLO_CONVERT
STABLEHLO_CONVOLUTION STABLEHLO_COSINE STABLEHLO_CUSTOM_CALL STABLEHLO_DIVIDE STABLEHLO_DOT_GENERAL
STABLEHLO_DYNAMIC_SLICE STABLEHLO_DYNAMIC_UPDATE_SLICE STABLEHLO_EXPONENTIAL STABLEHLO_FLOOR
STABLEHLO_IOTA STABLEHLO_LOG STABLEHLO_LOGISTIC STABLEHLO_NEGATE STABLEHLO_OR STABLEHLO_POWER
STABLEHLO_REDUCE STABLEHLO_REMAINDER STABLEHLO_RESHAPE STABLEHLO_RSQRT STABLEHLO_SELECT
STABLEHLO_SLICE STABLEHLO_SORT STABLEHLO_SUBTRACT STABLEHLO_TANH STABLEHLO_TRANSPOSE STABLEHLO_WHILE
""")

TYPES = Types("""
CEIL L2_POOL_2D SQUARE: float32
COS FLOOR ROUND SIN: float32 float16
ADD_N POW: float32 int32
ELU: float32 int8
SIGN: float32 float64 int32
ZEROS_LIKE: float32 int32 int64
SQUARED_DIFFERENCE: float32 int8 int32
HARD_SWISH L2_NORMALIZATION LOG_SOFTMAX RELU_0_TO_1 RELU_N1_TO_1: float32 int8 uint8
BATCH_MATMUL EXP LOG RSQRT SQRT: float32 int8 int16
ABS FLOOR_DIV: float32 int8 int16 int32
FLOOR_MOD REDUCE_PROD: float32 int8 int16 int32 int64
NEG: float32 float16 int8 int16 int32 int64
AVERAGE_POOL_2D CONV_2D DEPTHWISE_CONV_2D FULLY_CONNECTED LEAKY_RELU MAX_POOL_2D PRELU RELU RELU6
    RESIZE_BILINEAR TRANSPOSE_CONV: float32 int8 uint8 int16
GELU LOGISTIC SOFTMAX TANH: float32 float16 int8 uint8 int16
DIV: float32 int8 uint8 int16 int32
QUANTIZE: float32 float16 int8 uint8 int16 int32
DEQUANTIZE: float16 int8 uint8 int16
ARG_MAX ARG_MIN: float32 int8 uint8 int32 bool
DEPTH_TO_SPACE SPACE_TO_DEPTH: float32 int8 uint8 int32 int64
MEAN PACK REDUCE_MAX REDUCE_MIN SPLIT SPLIT_V SUB SUM: float32 int8 uint8 int16 int32 int64
ADD GREATER GREATER_EQUAL LESS LESS_EQUAL MAXIMUM MINIMUM MUL:
    float32 float16 int8 uint8 int16 int32 int64
RESIZE_NEAREST_NEIGHBOR UNPACK: float32 float16 int8 uint8 int16 int32 bool
CONCATENATION EQUAL GATHER NOT_EQUAL PAD PADV2 REVERSE_V2:
    float32 float16 int8 uint8 int16 int32 int64 bool
LOGICAL_AND LOGICAL_NOT LOGICAL_OR REDUCE_ALL REDUCE_ANY: bool
CUSTOM:AudioSpectrogram CUSTOM:Convolution2DTransposeBias CUSTOM:MaxPoolingWithArgmax2D
    CUSTOM:MaxUnpooling2D CUSTOM:Mfcc CUSTOM:NumericVerify CUSTOM:TFLite_Detection_PostProcess: *
""")

LIMITS = Faults("""
BATCH_MATMUL PAD PADV2: rank>5 -> above rank 5
BATCH_MATMUL: 0:rank<2|1:rank<2 -> below rank 2
CONCATENATION L2_NORMALIZATION: fused_activation_function -> with a fused activation
CONV_2D: !has:2 -> without a bias
QUANTIZE: out:int32 !int16 -> to int32 from any type but int16
QUANTIZE: out:uint8 int16|int32 -> to uint8 from a wider integer
DEPTHWISE_CONV_2D: !has:2 inputs>2 -> without a bias
""")

LIMITS.add(["RFFT2D"], "at a length that is no power of 2")(lambda node, _: is_uneven_fft(node))

SLOWDOWNS = Slowdowns("""
RELU_0_TO_1: float32 -> 4
GATHER: int8|uint8 computed:1 -> 1
BROADCAST_TO GATHER_ND: computed:0 -> 1
SELECT SELECT_V2: float32 computed:1|computed:2 -> 1
TRANSPOSE_CONV: has:3 !3:rank=1 -> 9
""")
"""XNNPACK hands these back to the plain kernels. A factor of 1 is in the usual time already."""

_SMALL = 1024
"""With fewer elements, a slow kernel costs less than the operators in its place would."""


@SLOWDOWNS.add(["FULLY_CONNECTED"], 1.5)
def _is_slower_than_a_product(node: Node, _: Wiring) -> bool:
    """XNNPACK packs a product's right operand on every run, which one row does not repay."""
    x = node.input(0).dims
    return len(x) in (2, 3, 4) and x[-2] > 1 and has_computed_weights(node)


@SLOWDOWNS.add(["MIRROR_PAD"], 1)
def _copies_element_by_element(node: Node, _: Wiring) -> bool:
    return elements(node.output) >= _SMALL


@SLOWDOWNS.add(["CONV_2D"], 26)
@SLOWDOWNS.add(["DEPTHWISE_CONV_2D"], 1)
def _has_too_many_taps(node: Node, _: Wiring) -> bool:
    """XNNPACK then multiplies one channel at a time, in a kernel that is made for many."""
    x, kernel = usual_shape(node.input(0)), usual_shape(node.input(1))
    if len(x) != 4 or len(kernel) != 4 or kernel[1] * kernel[2] <= FAST_TAPS:
        return False
    is_depthwise = sorted((kernel[0], kernel[3])) == [1, x[3]]
    is_depthwise = is_depthwise and (node.op == "DEPTHWISE_CONV_2D" or kernel[3] == 1)
    return is_depthwise and x[3] >= 8 and elements(node.output) >= _SMALL


@SLOWDOWNS.add(["TRANSPOSE_CONV"], 2.5)
def _is_slower_than_a_convolution(node: Node, _: Wiring) -> bool:
    """It is slower unless the input is so small that a convolution would work mostly on padding."""
    axes = TransposedWindow.both_of(node) or ()
    is_wide = all(axis.inputs >= 8 * (axis.taps // axis.stride - 1) for axis in axes)
    return is_wide and any(axis.stride > 1 for axis in axes) and elements(node.output) >= _SMALL


@SLOWDOWNS.add(["CONV_3D"], 1.6)
def _copies_each_window(node: Node, _: Wiring) -> bool:
    """XNNPACK has no such kernel, and the plain one is as fast only with a single tap."""
    return usual_shape(node.input(1))[:3] != (1, 1, 1) and elements(node.output) >= _SMALL


@SLOWDOWNS.add(["CONV_3D"], 3)
def _copies_few_channels_at_a_time(node: Node, wiring: Wiring) -> bool:
    return bool(_copies_each_window(node, wiring)) and usual_shape(node.input(1))[3:4] <= (4,)


@SLOWDOWNS.add(["BATCH_MATMUL"], 10)
def _has_a_zero_point(node: Node, _: Wiring) -> bool:
    """XNNPACK hands it back. Few rows would not repay the packing of another right operand."""
    right = node.input(1)
    if right.dtype is not DType.INT8 or not node.output.is_quantized or not right.quantization:
        return False
    rows = usual_shape(node.output)[-2:-1] >= (4 if node.option("adj_y") else 16,)
    return bool(right.quantization.zero_point.any()) and rows and products(node) >= 32 * _SMALL


@SLOWDOWNS.add(["SOFTMAX", "SQUARED_DIFFERENCE"], 4)
def _is_only_taken_in_float(node: Node, _: Wiring) -> bool:
    return node.output.dtype is DType.INT8 and elements(node.output) >= _SMALL


PRECISIONS = Slowdowns("""
CONV_2D FULLY_CONNECTED TRANSPOSE_CONV: hybrid 1:int8 !grouped -> 0.32
FULLY_CONNECTED: hybrid 1:int4 -> 0.42
CONV_2D FULLY_CONNECTED TRANSPOSE_CONV: int8 1:int8 -> 0.29
DEPTHWISE_CONV_2D: int8 1:int8 -> 0.7
CONV_2D DEPTHWISE_CONV_2D FULLY_CONNECTED TRANSPOSE_CONV: hybrid|1:int4 -> 5
CONV_2D DEPTHWISE_CONV_2D FULLY_CONNECTED TRANSPOSE_CONV: int16 -> 40
DEQUANTIZE QUANTIZE: !int16 !out:int16 -> 0.6
EMBEDDING_LOOKUP: out:float32 -> 1
*: float32 -> 1
*: int8 -> 0.5
""")
"""For a CPU with dot-product instructions. XNNPACK leaves the slow forms to the plain kernels."""

TARGET = Target(
    "litert",
    TYPES,
    MISSING | CIRCLE_ONLY,
    LIMITS.joined(mediapipe.LIMITS),
    CPU_KERNELS.miscompiles.joined(mediapipe.MISCOMPILES),
    CPU_KERNELS.miscompiles_travel,
    CostModel(xnnpack_time, SLOWDOWNS, merges=pads_a_convolution, precisions=PRECISIONS),
    passes=names(
        """convolve_before_upsampling hoist_attention_masks keep_group_norm_channels_last
        keep_transformer_in_xnnpack reorder_attention_projections"""
    ),
    older=(),
    adapt=adapt,
    default_for="tflite",
    secondary_targets=(GPU, GPU_FLOAT16, OLD_RUNTIME, CMSIS_NN, ANDROID),
)
