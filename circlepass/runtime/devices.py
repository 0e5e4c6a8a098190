"""The child's side of the runtimes that models are shipped to. Each runs a main graph, as it is."""

from __future__ import annotations

import os
import re
import tempfile
from collections.abc import Callable
from typing import Any

from circlepass.targets.gpu import backend as gpu
from circlepass.targets.micro.backend import Micro


def deploy(runtime: str, sources: list[Any], trials: list[list[Any]], order: Any) -> Any:
    """The outputs of each trial, and what the runtime printed. `order` numbers the tensors."""

    def results() -> list[list[Any]]:
        if runtime == "micro":
            return [*map(Micro(sources[0]).run, trials)]
        if runtime == "litert":
            return _by_reference_kernels(sources[0], trials)
        return [*map(gpu.load(sources[0], order, in_float32=runtime == "gpu"), trials)]

    return _logged(results)


def _by_reference_kernels(source: str | bytes, trials: list[list[Any]]) -> list[list[Any]]:
    """Of LiteRT's kernels, these come nearest to tflite-micro's."""
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    interpreter = Interpreter(
        **{"model_path" if isinstance(source, str) else "model_content": source},
        experimental_op_resolver_type=OpResolverType.BUILTIN_REF,
    )
    interpreter.allocate_tensors()
    results = []
    for arrays in trials:
        for detail, array in zip(interpreter.get_input_details(), arrays, strict=True):
            interpreter.set_tensor(detail["index"], array)
        interpreter.invoke()
        results.append(
            [interpreter.get_tensor(e["index"]) for e in interpreter.get_output_details()]
        )
    return results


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
