"""The model in memory: objects that point at each other, with no index and no file format."""

from circlepass.ir.dtypes import DYNAMIC, Array, DType, Quantization, Shape
from circlepass.ir.model import Format, Graph, Metadata, Model, Signature
from circlepass.ir.node import Node
from circlepass.ir.options import ACTIVATION, CUSTOM, FLEX, OPTION_DEFAULTS, Activation, Padding
from circlepass.ir.value import ABSENT, Buffer, Value

__all__ = [
    "ABSENT",
    "ACTIVATION",
    "CUSTOM",
    "DYNAMIC",
    "FLEX",
    "OPTION_DEFAULTS",
    "Activation",
    "Array",
    "Buffer",
    "DType",
    "Format",
    "Graph",
    "Metadata",
    "Model",
    "Node",
    "Padding",
    "Quantization",
    "Shape",
    "Signature",
    "Value",
]
