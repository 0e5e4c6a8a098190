"""A target of your own: circlepass run MODEL -o OUT --target examples/toy_npu.py"""

from circlepass.targets import define_target

TARGET = define_target(
    "toy-npu",
    runs="""
    ADD CONCATENATION CONV_2D DEPTHWISE_CONV_2D FULLY_CONNECTED LOGISTIC MUL PAD: float32 int8
    RELU RESHAPE STRIDED_SLICE TANH TRANSPOSE: float32 int8
    """,
    limits="""
    *: rank>4 -> above rank 4
    CONV_2D DEPTHWISE_CONV_2D: stride_h>2|stride_w>2 -> with a stride above 2
    """,
    slow="LOGISTIC: float32 -> 9",
)
