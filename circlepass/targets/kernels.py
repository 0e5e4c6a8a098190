"""What each runtime's kernels take. tests/targets/test_targets.py holds it against the runtimes.

A table has lines of `OPERATORS: ...`, and an indented line continues the one before it.
In TYPES, the types of data that the kernel takes; `*` where they are not tabled.
In LIMITS, `CONDITION -> what the kernel cannot do`; `*` stands for every operator.
"""

TABLED_TYPES = "float32 float16 float64 int8 uint8 int16 int32 int64 bool"
"""Nothing is known, and so nothing objected, about any other type."""

LITERT_MISSING = """
CALL CONCAT_EMBEDDINGS DELEGATE PLACEHOLDER_FOR_GREATER_OP_CODES STABLEHLO_ABS STABLEHLO_CBRT
STABLEHLO_BROADCAST_IN_DIM STABLEHLO_CLAMP STABLEHLO_COMPARE STABLEHLO_CONCATENATE STABLEHLO_CONVERT
STABLEHLO_CONVOLUTION STABLEHLO_COSINE STABLEHLO_CUSTOM_CALL STABLEHLO_DIVIDE STABLEHLO_DOT_GENERAL
STABLEHLO_DYNAMIC_SLICE STABLEHLO_DYNAMIC_UPDATE_SLICE STABLEHLO_EXPONENTIAL STABLEHLO_FLOOR
STABLEHLO_IOTA STABLEHLO_LOG STABLEHLO_LOGISTIC STABLEHLO_NEGATE STABLEHLO_OR STABLEHLO_POWER
STABLEHLO_REDUCE STABLEHLO_REMAINDER STABLEHLO_RESHAPE STABLEHLO_RSQRT STABLEHLO_SELECT
STABLEHLO_SLICE STABLEHLO_SORT STABLEHLO_SUBTRACT STABLEHLO_TANH STABLEHLO_TRANSPOSE STABLEHLO_WHILE
"""

LITERT_TYPES = """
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
CUSTOM:AudioSpectrogram CUSTOM:Convolution2DTransposeBias CUSTOM:MaxUnpooling2D CUSTOM:Mfcc
    CUSTOM:NumericVerify CUSTOM:TFLite_Detection_PostProcess: *
"""

LITERT_LIMITS = """
BATCH_MATMUL PAD PADV2: rank>5 -> above rank 5
BATCH_MATMUL: 0:rank<2|1:rank<2 -> below rank 2
CONCATENATION L2_NORMALIZATION: fused_activation_function -> with a fused activation
CONV_2D: !has:2 -> without a bias
DEPTHWISE_CONV_2D: !has:2 inputs>2 -> without a bias
"""

# This onert loads SPLIT_V and then computes it wrongly, and crashes in its LSTM.
ONERT_TYPES = """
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
"""

ONERT_LIMITS = """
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
"""

MICRO_TYPES = """
CEIL COS EXP FLOOR FLOOR_DIV FLOOR_MOD L2_POOL_2D LOG NEG ROUND SIN SQRT SQUARE: float32
ADD_N ARG_MAX ARG_MIN DEPTH_TO_SPACE ELU GATHER HARD_SWISH L2_NORMALIZATION LOG_SOFTMAX MIRROR_PAD
    PRELU REDUCE_MAX REDUCE_MIN RESIZE_BILINEAR SPACE_TO_DEPTH: float32 int8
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
ASSIGN_VARIABLE BATCH_TO_SPACE_ND BROADCAST_ARGS BROADCAST_TO CALL_ONCE CUMSUM DYNAMIC_UPDATE_SLICE
    EMBEDDING_LOOKUP GATHER_ND IF READ_VARIABLE RESHAPE SHAPE SPACE_TO_BATCH_ND SQUEEZE SVDF
    UNIDIRECTIONAL_SEQUENCE_LSTM VAR_HANDLE WHILE CUSTOM:CIRCULAR_BUFFER CUSTOM:SignalDelay
    CUSTOM:SignalEnergy CUSTOM:SignalFftAutoScale CUSTOM:SignalFilterBank CUSTOM:SignalFilterBankLog
    CUSTOM:SignalFilterBankSpectralSubtraction CUSTOM:SignalFilterBankSquareRoot CUSTOM:SignalFramer
    CUSTOM:SignalIrfft CUSTOM:SignalOverlapAdd CUSTOM:SignalPCAN CUSTOM:SignalRfft
    CUSTOM:SignalStacker CUSTOM:SignalWindow CUSTOM:TFLM_DECODE CUSTOM:TFLite_Detection_PostProcess
    CUSTOM:ethos-u: *
"""

MICRO_LIMITS = """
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
FILL: computed:0 -> without a constant shape
GATHER: 1:int64 -> with int64 indices
UNIDIRECTIONAL_SEQUENCE_LSTM: !has:1|has:10|has:16|has:21|!fused_activation_function=4
    -> except as a plain cell with TANH
PAD PADV2: 1:int64|computed:1 -> without constant int32 sizes
CAST: out:float16|out:float64|out:int64|out:uint8 -> to this type
STRIDED_SLICE: ellipsis_mask|new_axis_mask -> with an ellipsis or a new axis
"""
