"""The child's side of the runtimes that models are shipped to. Each runs a main graph, as it is."""

from __future__ import annotations

import csv
import math
import os
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any


def deploy(runtime: str, sources: list[Any], trials: list[list[Any]], order: Any) -> Any:
    """The outputs of each trial, and what the runtime printed. `order` numbers the tensors."""

    def results() -> list[list[Any]]:
        run = (_micro if runtime == "micro" else _gpu)(sources[0], order, runtime)
        return [run(inputs) for inputs in trials]

    return _logged(results)


def arena(_: str, sources: list[Any]) -> int:
    """The bytes that tflite-micro allocates for a model."""
    printed = _logged(lambda: micro_interpreter(sources[0]).print_allocations())[1]
    return int(re.findall(r"Arena allocation total (\d+) bytes", printed)[0])


def compile_for_npu(_: str, sources: list[Any], configuration: str, folder: Path) -> Any:
    """The file that Vela makes of a model, and its estimate of the NPU's cycles."""
    from ethosu.vela.vela import main

    path, source = folder / "model.tflite", sources[0]  # Vela goes by the suffix.
    path.write_bytes(Path(source).read_bytes() if isinstance(source, str) else source)
    main([str(path), "--accelerator-config", configuration, "--output-dir", str(folder)])
    [summary] = folder.glob("model_summary_*.csv")
    [row] = csv.DictReader(summary.read_text().splitlines())
    return (folder / "model_vela.tflite").read_bytes(), round(float(row["cycles_total"]))


def _logged(action: Callable[[], Any]) -> tuple[Any, str]:
    """The result, and what was printed meanwhile."""
    with tempfile.TemporaryFile() as log:
        kept = os.dup(2)
        for descriptor in (1, 2):
            os.dup2(log.fileno(), descriptor)
        try:
            result, failure = action(), None
        except Exception as error:
            result, failure = None, str(error)
        for descriptor in (1, 2):
            os.dup2(kept, descriptor)
        os.close(kept)
        log.seek(0)
        printed = log.read().decode(errors="replace")
    if failure is not None:
        # The exception itself names only a line of the runtime's source.
        noise = r"INFO|[IW]0|WARN|└|===|third_party|error: XDG|\s*$"
        causes = [line for line in printed.splitlines() if not re.match(noise, line)]
        raise RuntimeError(" ".join(causes[-3:]) or failure)
    return result, printed


def _gpu(source: str | bytes, order: Any, runtime: str) -> Callable[[list[Any]], list[Any]]:
    from ai_edge_litert.compiled_model import CompiledModel, HardwareAccelerator, Options

    options = Options(HardwareAccelerator.GPU | HardwareAccelerator.CPU)
    options.gpu_options.enforce_f32 = runtime == "gpu"
    load = CompiledModel.from_file if isinstance(source, str) else CompiledModel.from_buffer
    model, (number, inputs, outputs) = load(source, options=options), order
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


def micro_interpreter(source: str | bytes) -> Any:
    from tflite_micro.python.tflite_micro.runtime import Interpreter

    load = Interpreter.from_file if isinstance(source, str) else Interpreter.from_bytes
    return load(source, arena_size=256 << 20)  # Pages that it does not use cost nothing.


def _micro(source: str | bytes, order: Any, _: str) -> Callable[[list[Any]], list[Any]]:
    interpreter = micro_interpreter(source)

    def run(arrays: list[Any]) -> list[Any]:
        for place, array in enumerate(arrays):
            interpreter.set_input(array, place)
        interpreter.invoke()
        return [interpreter.get_output(place).copy() for place in range(len(order[2]))]

    return run
