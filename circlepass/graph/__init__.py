"""The model in memory: objects that point at each other, with no index and no file format."""

from circlepass.graph.builder import Builder, Operand
from circlepass.graph.dtypes import DYNAMIC, Array, DType, Quantization, Shape
from circlepass.graph.model import Format, Graph, Metadata, Model, Signature
from circlepass.graph.node import Node
from circlepass.graph.operators import ACTIVATION, CUSTOM, Activation, Padding
from circlepass.graph.value import ABSENT, Buffer, Value

__all__ = [
    "ABSENT",
    "ACTIVATION",
    "CUSTOM",
    "DYNAMIC",
    "Activation",
    "Array",
    "Buffer",
    "Builder",
    "DType",
    "Format",
    "Graph",
    "Metadata",
    "Model",
    "Node",
    "Operand",
    "Padding",
    "Quantization",
    "Shape",
    "Signature",
    "Value",
]
