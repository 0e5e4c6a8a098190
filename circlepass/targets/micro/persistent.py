"""What tflite-micro keeps at the end of the arena for as long as a model is loaded.

Sizes of structures come in pairs: in the 64-bit wheel, and on a 32-bit board with CMSIS-NN. A
compiler with short enumerations needs a few bytes less.
"""

from __future__ import annotations

from collections.abc import Iterator

from circlepass.ir import DType, Node, Value
from circlepass.ops import names, rows
from circlepass.targets.micro.builds import (
    Kernels,
    aligned,
    data_bytes,
    dims,
    elements,
    setting,
    width,
)
from circlepass.targets.micro.scratch import summed_weights


def _pairs(table: str) -> dict[str, tuple[int, int]]:
    """Lines of `OPERATORS: bytes`, with a second figure where a board's differs."""
    sizes = {op: text.split() for ops, text in rows(table) for op in ops}
    return {op: (int(each[0]), int(each[-1])) for op, each in sizes.items()}


_OPTIONS = _pairs("""
MEAN REDUCE_ALL REDUCE_MAX REDUCE_MIN SUM: 1
CUMSUM RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR: 2
BATCH_MATMUL: 3
ARG_MAX ARG_MIN CALL_ONCE DEPTH_TO_SPACE DIV L2_NORMALIZATION LEAKY_RELU MIRROR_PAD MUL SHAPE
    SOFTMAX SPACE_TO_DEPTH SPLIT SPLIT_V: 4
ADD CAST CONCATENATION GATHER IF PACK SUB UNPACK WHILE: 8
SVDF: 12
UNIDIRECTIONAL_SEQUENCE_LSTM: 16
VAR_HANDLE: 16 8
TRANSPOSE_CONV: 20
STRIDED_SLICE: 24
CONV_2D DEPTHWISE_CONV_2D: 28
FULLY_CONNECTED: 32 24
RESHAPE SQUEEZE: 36
AVERAGE_POOL_2D L2_POOL_2D MAX_POOL_2D: 40
""")
"""The parsed builtin options."""

_KERNEL_DATA = _pairs("""
ADD_N ARG_MAX ARG_MIN BATCH_TO_SPACE_ND BROADCAST_ARGS BROADCAST_TO CAST CEIL COS CUMSUM
    DEPTH_TO_SPACE DYNAMIC_UPDATE_SLICE EXP EXPAND_DIMS FILL FLOOR FLOOR_DIV FLOOR_MOD GATHER
    GATHER_ND L2_POOL_2D LOG LOGICAL_AND LOGICAL_NOT LOGICAL_OR MAXIMUM MINIMUM NEG PACK
    READ_VARIABLE RESHAPE RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR REVERSE_V2 ROUND SHAPE SIN SLICE
    SPACE_TO_DEPTH SPLIT SPLIT_V SQRT SQUARE SQUEEZE TRANSPOSE UNPACK ZEROS_LIKE LOG_SOFTMAX
    CUSTOM:SignalFftAutoScale CUSTOM:SignalFilterBankSquareRoot CUSTOM:TFLM_DECODE: 0
SELECT_V2: 1
ASSIGN_VARIABLE L2_NORMALIZATION SPACE_TO_BATCH_ND VAR_HANDLE CUSTOM:SignalPCAN: 4
CALL_ONCE IF RELU6 WHILE CUSTOM:CIRCULAR_BUFFER CUSTOM:SignalEnergy CUSTOM:SignalFilterBankLog
    CUSTOM:SignalWindow: 8
CUSTOM:ethos-u: 12
EMBEDDING_LOOKUP LOGISTIC TANH: 16
HARD_SWISH MIRROR_PAD: 20
LEAKY_RELU: 24
ABS DIV PRELU RELU RSQRT: 28
DEQUANTIZE EQUAL GREATER GREATER_EQUAL LESS LESS_EQUAL NOT_EQUAL QUANTIZE CUSTOM:SignalDelay
    CUSTOM:SignalIrfft CUSTOM:SignalOverlapAdd: 32
AVERAGE_POOL_2D BATCH_MATMUL MAX_POOL_2D: 32 36
MUL: 36
SVDF: 36 40
CUSTOM:SignalFramer: 40 28
MEAN REDUCE_ALL REDUCE_MAX REDUCE_MIN SUM: 44
CUSTOM:SignalRfft: 48 32
SUB: 52
PAD PADV2: 56
CUSTOM:SignalFilterBankSpectralSubtraction CUSTOM:SignalStacker: 56 44
ADD: 60
CUSTOM:SignalFilterBank: 64 36
FULLY_CONNECTED: 72 76
CONCATENATION CONV_2D DEPTHWISE_CONV_2D SOFTMAX: 80 64
TRANSPOSE_CONV: 88 80
STRIDED_SLICE: 84
SQUARED_DIFFERENCE CUSTOM:TFLite_Detection_PostProcess: 112
ELU: 256
UNIDIRECTIONAL_SEQUENCE_LSTM: 688 912
""")
"""What a kernel takes whatever its operands. Every kernel that is known has a line."""

_SIGNAL = "CUSTOM:Signal"
_CONVOLUTIONS = {"CONV_2D": 0, "DEPTHWISE_CONV_2D": 3, "TRANSPOSE_CONV": 0}
"""The axis of the weights that counts the filters."""

_COPY_A_SHAPE = names(
    "BATCH_MATMUL DEPTH_TO_SPACE EMBEDDING_LOOKUP GATHER GATHER_ND L2_POOL_2D SPACE_TO_DEPTH"
)


def persistent_bytes(node: Node, kernels: Kernels) -> int:
    """What one more operator costs, its tensors aside. The node need be in no graph."""
    sizes = initial_bytes(node, kernels), *prepared_bytes(node, kernels)
    return node_record(kernels) + option_bytes(node, kernels) + sum(map(aligned, sizes))


def is_known(node: Node) -> bool:
    return node.op in _KERNEL_DATA


def node_record(kernels: Kernels) -> int:
    return 8 * kernels.pointer


def tensor_record(kernels: Kernels) -> int:
    """What each tensor of the file costs, a constant too."""
    return 3 * kernels.pointer


def option_alignment(node: Node, kernels: Kernels) -> int:
    if node.op in ("FULLY_CONNECTED", "VAR_HANDLE"):
        return kernels.pointer
    return 4 if option_bytes(node, kernels) >= 4 else 1


def option_bytes(node: Node, kernels: Kernels) -> int:
    return _OPTIONS.get(node.op, (0, 0))[bool(kernels.cmsis_nn)]


def initial_bytes(node: Node, kernels: Kernels) -> int:
    """What the kernel takes before any operator is prepared."""
    return _KERNEL_DATA.get(node.op, (0, 0))[bool(kernels.cmsis_nn)]


def prepared_bytes(node: Node, kernels: Kernels) -> list[int]:
    """The tables and the state that depend on the operands. Each is aligned."""
    is_signal = node.op.startswith(_SIGNAL)
    return [*filter(None, (_signal_state if is_signal else _tables)(node, kernels))]


def scale_count(value: Value) -> int:
    scheme = value.quantization
    return scheme.scale.size if scheme is not None and scheme.zero_point.size else 0


def full_record(value: Value, kernels: Kernels) -> int:
    """A TfLiteTensor with its zero points, as the model's inputs and outputs have for good, and
    each operand while its operator is prepared."""
    record, scales = 40 if kernels.cmsis_nn else 64, scale_count(value)
    return record + (3 * kernels.pointer + 4 + 4 * scales if scales else 0)


def _tables(node: Node, kernels: Kernels) -> Iterator[int]:
    op, dtype = node.op, node.input(0).dtype
    if op in _CONVOLUTIONS:
        # The reference kernels take multipliers and shifts for floats too.
        if not kernels.cmsis_nn or op == "TRANSPOSE_CONV" or not dtype.is_float:
            yield from [4 * dims(node.input(1), 4)[_CONVOLUTIONS[op]]] * 2
    elif op in ("FULLY_CONNECTED", "SVDF"):
        yield summed_weights(node, kernels)
        if op != "SVDF" and not dtype.is_float and scale_count(node.input(1)) > 1:
            yield from [4 * scale_count(node.input(1))] * 2
    elif op == "BATCH_MATMUL":
        yield 0 if dtype.is_float else 28
        for place, is_copied in enumerate((node.option("adj_x"), not node.option("adj_y"))):
            if is_copied:  # The kernel keeps room for the operand, transposed.
                value = node.input(place)
                yield from (tensor_record(kernels), 4 + 4 * len(dims(value)))
                yield data_bytes(value)
    elif op == "SOFTMAX" and dtype is DType.INT16:
        yield from [2 * 513] * 2
    elif op in ("ADD_N", "CUMSUM", "LOG_SOFTMAX") and dtype is DType.INT8:
        yield 40
    elif op == "CUSTOM:TFLM_DECODE":
        yield kernels.pointer * len(node.outputs)
        for value in node.outputs:  # These hold for the largest of its decoders.
            yield from (80, scale_count(value))
    if op in _COPY_A_SHAPE:
        yield 4 + 4 * len(dims(node.output))


def _signal_state(node: Node, kernels: Kernels) -> Iterator[int]:
    kind, source, pointer = node.op.removeprefix(_SIGNAL), node.input(0), kernels.pointer
    length = dims(source, 1)[-1]
    lanes = elements(source) // max(length, 1)

    def ring(capacity: int) -> int:
        return aligned((24 if kernels.cmsis_nn else 40) + 4 * capacity)

    if kind == "Delay":
        yield from [lanes * pointer] * 2
        yield lanes * ring(length + setting(node, "delay_length"))
    elif kind == "Framer":
        yield from [lanes * pointer] * 2
        yield lanes * ring(aligned(setting(node, "frame_size"), setting(node, "frame_step") or 1))
    elif kind == "Stacker":
        frames = setting(node, "stacker_left_context") + setting(node, "stacker_right_context") + 1
        yield ring(frames * setting(node, "num_channels"))
    elif kind == "OverlapAdd":
        lanes //= max(dims(source, 2)[-2], 1)
        yield from (lanes * pointer, lanes * aligned(length * width(source)))
    elif kind == "FilterBank":
        yield 8 * (setting(node, "num_channels") + 1)
    elif kind == "FilterBankSpectralSubtraction":
        yield 4 * setting(node, "num_channels")
    elif kind in ("Rfft", "Irfft"):
        half = setting(node, "fft_length") // 2
        pointers = 5 if kind == "Irfft" and source.dtype.is_float else 3
        yield pointers * pointer + 264 + 2 * width(source) * (half + half * 3 // 2)  # KISS FFT's.
