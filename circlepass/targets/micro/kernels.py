"""tflite-micro, with its reference kernels or those of CMSIS-NN."""

from circlepass.analysis.detection import DETECTION, detection_shapes
from circlepass.formats import declared_shape
from circlepass.ir import DYNAMIC, Node
from circlepass.ir.copying import reachable_graphs
from circlepass.ir.wiring import Wiring
from circlepass.ops import MEASURES
from circlepass.targets.cost_model import CostModel
from circlepass.targets.litert.kernels import CPU_KERNELS
from circlepass.targets.micro.cmsis_nn import CMSIS_NN
from circlepass.targets.micro.growth import arena_growth
from circlepass.targets.tables import Faults, Slowdowns, Types
from circlepass.targets.target import Backend, InputSizes, Target

TYPES = Types("""
CEIL COS EXP FLOOR FLOOR_DIV FLOOR_MOD L2_POOL_2D LOG NEG ROUND SIN SQRT SQUARE: float32
ADD_N ARG_MAX ARG_MIN BATCH_TO_SPACE_ND DEPTH_TO_SPACE ELU GATHER HARD_SWISH L2_NORMALIZATION
    LOG_SOFTMAX MIRROR_PAD PRELU REDUCE_MAX REDUCE_MIN RESIZE_BILINEAR SPACE_TO_BATCH_ND
    SPACE_TO_DEPTH: float32 int8
ABS AVERAGE_POOL_2D BATCH_MATMUL CONV_2D DEPTHWISE_CONV_2D EXPAND_DIMS FULLY_CONNECTED LEAKY_RELU
    LOGISTIC MAX_POOL_2D MEAN RELU RELU6 RESIZE_NEAREST_NEIGHBOR RSQRT SELECT_V2 SOFTMAX SUM TANH
    TRANSPOSE TRANSPOSE_CONV: float32 int8 int16
DIV FILL: float32 int8 int32
ADD MUL PAD PADV2 SPLIT SPLIT_V SQUARED_DIFFERENCE SUB UNPACK: float32 int8 int16 int32
CAST SLICE STRIDED_SLICE: float32 int8 int16 int32 bool
GREATER GREATER_EQUAL LESS LESS_EQUAL ZEROS_LIKE: float32 int8 int32 int64
EQUAL NOT_EQUAL: float32 int8 int32 int64 bool
MAXIMUM MINIMUM PACK: float32 int8 int16 int32 int64
CONCATENATION: float32 int8 int16 int32 int64 bool
QUANTIZE: float32 int8 uint8 int16 int32
REVERSE_V2: float32 int8 uint8 int16 int32 int64 bool
DEQUANTIZE: int8 uint8 int16
LOGICAL_AND LOGICAL_NOT LOGICAL_OR REDUCE_ALL: bool
CUMSUM GATHER_ND: float32 int8
DYNAMIC_UPDATE_SLICE: float32 int8 int16 int32
ASSIGN_VARIABLE BROADCAST_ARGS BROADCAST_TO CALL_ONCE
    EMBEDDING_LOOKUP IF READ_VARIABLE RESHAPE SHAPE SQUEEZE SVDF
    UNIDIRECTIONAL_SEQUENCE_LSTM VAR_HANDLE WHILE CUSTOM:CIRCULAR_BUFFER CUSTOM:SignalDelay
    CUSTOM:SignalEnergy CUSTOM:SignalFftAutoScale CUSTOM:SignalFilterBank CUSTOM:SignalFilterBankLog
    CUSTOM:SignalFilterBankSpectralSubtraction CUSTOM:SignalFilterBankSquareRoot CUSTOM:SignalFramer
    CUSTOM:SignalIrfft CUSTOM:SignalOverlapAdd CUSTOM:SignalPCAN CUSTOM:SignalRfft
    CUSTOM:SignalStacker CUSTOM:SignalWindow CUSTOM:TFLM_DECODE CUSTOM:TFLite_Detection_PostProcess
    CUSTOM:ethos-u: *
""")

LIMITS = Faults("""
CONCATENATION REVERSE_V2: rank>6 -> above rank 6
BATCH_MATMUL BROADCAST_TO PAD PADV2 SLICE TRANSPOSE: rank>5|out:rank>5 -> above rank 5
L2_NORMALIZATION PRELU STRIDED_SLICE: rank>4 -> above rank 4
BATCH_MATMUL: 0:rank<2|1:rank<2 -> below rank 2
BATCH_MATMUL CONV_2D DEPTHWISE_CONV_2D FULLY_CONNECTED SVDF TRANSPOSE_CONV
    UNIDIRECTIONAL_SEQUENCE_LSTM: hybrid -> on floats with quantized weights
CONCATENATION L2_NORMALIZATION: fused_activation_function -> with a fused activation
CONCATENATION: inputs>10 -> with more than 10 inputs
DEPTHWISE_CONV_2D: !has:2 inputs>2 -> without a bias
FULLY_CONNECTED: weights_format -> with shuffled weights
BATCH_MATMUL: int16 1:int8 -> on int16 with int8 weights
QUANTIZE: out:uint8 !int8 -> to uint8 from any type but int8
QUANTIZE: uint8 !out:int8 -> from uint8 to any type but int8
QUANTIZE: out:int32 float32|int32 -> to int32 from this type
ARG_MAX ARG_MIN: out:int64 -> to int64
ARG_MAX ARG_MIN: 1:int64 -> with an int64 axis
CUSTOM:TFLite_Detection_PostProcess: !0:float32|!1:float32|!2:float32 -> on quantized inputs
FILL: computed:0 -> without a constant shape
BROADCAST_TO: computed:1 -> without a constant shape
GATHER: 1:int64 -> with int64 indices
UNIDIRECTIONAL_SEQUENCE_LSTM: !has:1|has:10|has:16|has:21|!fused_activation_function=4
    -> except as a plain cell with TANH
PAD PADV2: 1:int64|computed:1 -> without constant int32 sizes
CAST: out:complex64|out:float16|out:float64|out:int64|out:uint8 -> to this type
STRIDED_SLICE: ellipsis_mask|new_axis_mask -> with an ellipsis or a new axis
""")

MISCOMPILES = Faults("FULLY_CONNECTED: sparse -> with sparse weights, which it reads as dense ones")


@MISCOMPILES.add(["SPACE_TO_BATCH_ND"], "that pads with a zero point other than 0")
def _ignores_zero_point(node: Node, _: Wiring) -> bool:
    """The kernel pads with the quantized value 0."""
    scheme, margins = node.output.quantization, node.input(2).ints
    is_shifted = node.output.is_quantized and scheme and scheme.zero_point.any()
    return bool(is_shifted and (margins is None or any(margins)))


@MISCOMPILES.add(["RELU6"], "into another scale")
def _rescales(node: Node, _: Wiring) -> bool:
    """The kernel only clamps the quantized values."""
    return node.output.is_quantized and node.output.quantization != node.inputs[0].quantization


@MISCOMPILES.add([DETECTION], "where the file lacks the sizes of its results")
def _writes_past_its_results(node: Node, _: Wiring) -> bool:
    """The kernel cannot resize them, and does not check."""
    return detection_shapes(node) not in (None, [*map(declared_shape, node.outputs)])


@MISCOMPILES.add(["WHILE"], "whose body has a dynamic size that is not 1")
def _outgrows_body(node: Node, _: Wiring) -> bool:
    """Converters store 1 for a dynamic size, and the body keeps that when an input is fixed."""
    pairs = (
        pair for each in node.subgraphs for pair in zip(node.inputs, each.inputs, strict=False)
    )
    return any(v.dims[:1] == (DYNAMIC,) and given.dims[:1] > (1,) for given, v in pairs)


@MISCOMPILES.add(["WHILE"], "whose steps compute the sizes of tensors")
def _resizes_tensors(node: Node, _: Wiring) -> bool:
    """Each tensor keeps its declared size. The converter writes an RNN's results with slices that
    grow and shrink, and a list that was a Flex one is broadcast to its items."""
    inner = [each for graph in reachable_graphs(node.subgraphs) for each in graph.nodes]
    sources = [each.input(2) for each in inner if each.op == "SLICE"]
    for value in sources:
        if value.producer and value.producer.op not in MEASURES:
            sources += [each for each in value.producer.inputs if each not in sources]
    is_broadcast = any(each.op == "BROADCAST_TO" and each.input(1).producer for each in inner)
    return is_broadcast or any(value.is_input for value in sources)


PRECISIONS = Slowdowns("""
*: int8 1:int4 -> 1.3
*: int8|out:int8 -> 1
*: int16|out:int16 !1:int4 -> 2
*: float32 -> 10
""")
"""These are rough figures for CMSIS-NN, which has kernels only for integers."""

UNTESTED = " in CMSIS-NN (untested by CI)"

TARGET = Target(
    "micro",
    TYPES,
    limits=LIMITS.joined(CMSIS_NN.limits.joined(CMSIS_NN.miscompiles), UNTESTED),
    miscompiles=MISCOMPILES,
    cost=CostModel(precisions=PRECISIONS, arena_growth=arena_growth),
    backend=Backend("micro"),
    input_sizes=InputSizes.FIXED,
    passes=("correct_stored_sizes", "plan_memory", "move_weights_inside", "store_detection_sizes"),
    verified_in=(CPU_KERNELS,),
)
