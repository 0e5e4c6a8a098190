"""The kernels of tflite-micro that may write their result over an operand of the same shape."""

from circlepass.ops import names

IN_PLACE = names(
    """ABS ADD DIV ELU HARD_SWISH LEAKY_RELU LOGISTIC MAXIMUM MINIMUM MUL NEG PRELU QUANTIZE RELU
    RELU6 RSQRT SQRT SQUARE SQUARED_DIFFERENCE SUB TANH"""
)
"""Each reads an element before it writes the one in that place, and never again.

No convolution is among them: the reference kernels allow some overlap, and CMSIS-NN's do not.
"""
