"""Runs a model on LiteRT's GPU accelerator. Only the child process imports this."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any


def load(source: str | bytes, order: Any, in_float32: bool) -> Callable[[list[Any]], list[Any]]:
    """`order` numbers the signature, and the tensors of the graph's inputs and outputs."""
    from ai_edge_litert.compiled_model import CompiledModel, HardwareAccelerator, Options

    options = Options(HardwareAccelerator.GPU | HardwareAccelerator.CPU)
    options.gpu_options.enforce_f32 = in_float32
    compiled = CompiledModel.from_file if isinstance(source, str) else CompiledModel.from_buffer
    model, (number, inputs, outputs) = compiled(source, options=options), order
    # Buffers go in the signature's order, and the arrays in the graph's.
    signature = model.get_signature_by_index(number)
    taken, given = model.create_input_buffers(number), model.create_output_buffers(number)
    input_details = model.get_input_tensor_details(signature["key"])
    output_details = model.get_output_tensor_details(signature["key"])

    def run(arrays: list[Any]) -> list[Any]:
        for name, buffer in zip(signature["inputs"], taken, strict=True):
            buffer.write(arrays[inputs.index(input_details[name]["index"])])
        model.run_by_index(number, taken, given)
        found = {}
        for name, buffer in zip(signature["outputs"], given, strict=True):
            index, shape, dtype = (output_details[name][key] for key in ("index", "shape", "dtype"))
            found[index] = buffer.read(math.prod(shape), dtype).reshape(shape)
        return [found[index] for index in outputs]

    return run
