"""Runs a model in tflite-micro. Only the child process imports this."""

from __future__ import annotations

from pathlib import Path
from typing import Any

_ARENA_BYTES = 256 << 20
"""Pages that the model does not use cost nothing."""


class Micro:
    def __init__(self, source: str | bytes) -> None:
        from ai_edge_litert.schema_py_generated import Model
        from tflite_micro.python.tflite_micro.runtime import Interpreter

        content = Path(source).read_bytes() if isinstance(source, str) else source
        self.interpreter = Interpreter.from_bytes(content, arena_size=_ARENA_BYTES)
        self._output_count = Model.GetRootAs(content).Subgraphs(0).OutputsLength()

    def run(self, arrays: list[Any]) -> list[Any]:
        for place, array in enumerate(arrays):
            self.interpreter.set_input(array, place)
        self.interpreter.invoke()
        return [self.interpreter.get_output(n).copy() for n in range(self._output_count)]

    def call(self, signature: str | None, inputs: dict[Any, Any]) -> dict[Any, Any]:
        if signature is not None:
            raise ValueError("tflite-micro runs only the main graph")
        return dict(enumerate(self.run([inputs[place] for place in sorted(inputs)])))
