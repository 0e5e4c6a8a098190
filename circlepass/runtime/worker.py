"""The child process. Some files abort the interpreter, so it never runs in the caller's.

This file is run as a script, and imports little from circlepass. It reads pickled requests
from its parent on standard input, each followed by the bytes of its models, and answers with a
pair: an error message or None, and a result.
"""

from __future__ import annotations

import importlib
import os
import pickle
import signal
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

from circlepass.runtime.devices import deploy
from circlepass.runtime.sampling import sample
from circlepass.targets.ethos.backend import compile_for_npu
from circlepass.targets.micro.backend import Micro
from circlepass.targets.onert.backend import Onert

_MODULES = {"litert": "ai_edge_litert.interpreter", "tensorflow": "tensorflow", "onert": "onert"}


class Lite:
    """A model in LiteRT's interpreter, or TensorFlow's."""

    def __init__(
        self,
        runtime: str,
        source: str | bytes,
        xnnpack: bool,
        threads: int = 1,
        keep_tensors: bool = False,
    ) -> None:
        if runtime == "tensorflow":
            import tensorflow as tf

            make, resolvers = tf.lite.Interpreter, tf.lite.experimental.OpResolverType
        else:
            from ai_edge_litert import interpreter

            make, resolvers = interpreter.Interpreter, interpreter.OpResolverType
        resolver = resolvers.BUILTIN if xnnpack else resolvers.BUILTIN_WITHOUT_DEFAULT_DELEGATES
        self.interpreter = make(
            **{"model_path" if isinstance(source, str) else "model_content": source},
            num_threads=threads,
            experimental_op_resolver_type=resolver,
            experimental_preserve_all_tensors=keep_tensors,
        )
        # Each signature's runner would list all the signatures again.
        signatures = self.interpreter._get_full_signature_list()
        self.interpreter._get_full_signature_list = lambda: signatures

    def feed(self, inputs: dict[Any, Any]) -> None:
        interpreter, details = self.interpreter, self.interpreter.get_input_details()
        pairs = [(detail, inputs[place]) for place, detail in enumerate(details)]
        for detail, array in pairs:
            if tuple(detail["shape"]) != array.shape:
                interpreter.resize_tensor_input(detail["index"], array.shape)
        interpreter.allocate_tensors()
        for detail, array in pairs:
            if array.size:
                interpreter.set_tensor(detail["index"], array)

    def call(self, signature: str | None, inputs: dict[Any, Any]) -> dict[Any, Any]:
        """The main graph's tensors go by position, a signature's by name."""
        if signature is not None:
            return dict(self.interpreter.get_signature_runner(signature)(**inputs))
        self.feed(inputs)
        self.interpreter.invoke()
        details = enumerate(self.interpreter.get_output_details())
        return {place: self.interpreter.get_tensor(each["index"]) for place, each in details}

    def probe(self, subgraph: int, tensors: list[int]) -> Iterator[tuple[int, Any]]:
        for index in tensors:
            try:
                yield index, self.interpreter.get_tensor(index, subgraph)
            except ValueError:  # It has no memory, as an empty tensor has none.
                continue

    def partitions(self) -> tuple[int, list[str]]:
        """How many pieces XNNPACK runs, and the operators that it leaves to other kernels."""
        nodes = self.interpreter._get_ops_details()
        delegates = [node for node in nodes if node["op_name"] == "DELEGATE"]
        outside = {node["index"]: node for node in nodes if node["op_name"] != "DELEGATE"}
        producers = {int(t): index for index, node in outside.items() for t in node["outputs"]}
        computed: set[int] = set()
        for delegate in delegates:
            computed.update(map(int, delegate["inputs"]))
            entry, pending = set(map(int, delegate["inputs"])), list(map(int, delegate["outputs"]))
            for tensor in pending:
                if tensor not in entry and (node := outside.pop(producers.get(tensor, -1), None)):
                    pending += map(int, node["inputs"])
        # XNNPACK unpacks float16 and sparse weights once, when it loads them.
        used = {int(tensor) for node in outside.values() for tensor in node["inputs"]}
        variable = {*producers, *(each["index"] for each in self.interpreter.get_input_details())}
        return len(delegates), [
            node["op_name"]
            for node in outside.values()
            if node["op_name"] not in ("DEQUANTIZE", "DENSIFY")
            or int(node["inputs"][0]) in variable
            or int(node["outputs"][0]) in used
        ]


def attempt(action: Callable[..., Any], *args: Any, **keywords: Any) -> tuple[str | None, Any]:
    try:
        return None, action(*args, **keywords)
    except Exception as error:
        return " ".join(str(error).split()) or type(error).__name__, None


def opened(
    runtime: str,
    source: Any,
    xnnpack: bool,
    keep_tensors: bool = False,
    flex: bool = False,
    float_layers: bool = False,
) -> Any:
    if runtime == "onert":
        return Onert(source)
    if runtime == "micro":
        return Micro(source)
    if flex or float_layers:
        from circlepass.runtime.parts import PartedModel

        return PartedModel(source, lambda p: Lite(runtime, p, xnnpack), float_layers, keep_tensors)
    return Lite(runtime, source, xnnpack, keep_tensors=keep_tensors)


def run(
    runtime: str, sources: list[Any], xnnpack: bool, calls: list[Any], **parts: bool
) -> list[Any]:
    """Each call is a signature and its inputs."""
    model, results = None, []
    for signature, inputs in calls:
        if model is None:
            model = opened(runtime, sources[0], xnnpack, **parts)
        results.append(attempt(model.call, signature, inputs))
        if results[-1][0] is not None:
            model = None  # An interpreter that has failed once cannot be trusted again.
    return results


def observe(
    runtime: str, sources: list[Any], calls: list[Any], most: int | None, **parts: bool
) -> list[Any]:
    """Each call is a signature, its inputs, its subgraph, and the inner tensors to give back."""
    model, results = opened(runtime, sources[0], False, keep_tensors=True, **parts), []
    for signature, inputs, subgraph, tensors in calls:
        model.call(signature, inputs)
        results.append({n: sample(each, most) for n, each in model.probe(subgraph, tensors)})
    return results


def measure(
    runtime: str,
    sources: list[Any],
    inputs: list[dict[Any, Any]],
    threads: int,
    seconds: float,
    rounds: int,
    round_seconds: float,
) -> list[dict[str, Any]]:
    """For each model: the wall and CPU seconds of one run in each round, and its partitions."""
    loaded = [Lite(runtime, source, True, threads) for source in sources]

    def timed(place: int, repeats: int) -> tuple[float, float]:
        loaded[place].feed(inputs[place])
        invoke, wall, cpu = (
            loaded[place].interpreter.invoke,
            time.perf_counter(),
            time.process_time(),
        )
        for _ in range(repeats):
            invoke()
        return (time.perf_counter() - wall) / repeats, (time.process_time() - cpu) / repeats

    places = list(range(len(sources)))
    warm = sum(min(timed(place, 1)[0] for _ in range(3)) for place in places)
    # Where the CPU clock is coarse, as on Windows, a round lasts for several of its ticks.
    round_seconds = max(round_seconds, 0.1 if sys.platform == "win32" else 0)
    repeats = max(1, round(round_seconds * len(places) / warm))
    times: list[list[tuple[float, float]]] = [[] for _ in places]
    deadline = time.monotonic() + seconds
    while len(times[0]) < rounds or time.monotonic() < deadline:
        for place in places:
            times[place].append(timed(place, repeats))
        places.reverse()  # So that neither always runs on the caches that the other left.
    keys = "wall", "cpu", "partitions", "outside"
    return [
        dict(zip(keys, (*zip(*spent, strict=True), *model.partitions()), strict=True))
        for spent, model in zip(times, loaded, strict=True)
    ]


def limit_memory(share: float) -> None:
    if sys.platform == "linux":
        import resource

        wanted = int(share * os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
        soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
        resource.setrlimit(resource.RLIMIT_DATA, (wanted if soft < 0 else min(soft, wanted), hard))
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def main() -> None:
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What a runtime prints must not mix with the answers.
    _, memory_share, runtime = sys.argv
    limit_memory(float(memory_share))
    # While the parent still rewrites. A failure comes up again in the first request.
    attempt(importlib.import_module, _MODULES.get(runtime, "numpy"))
    requests = open(0, "rb")  # noqa: SIM115 (it lasts as long as the process)
    actions: dict[str, Callable[..., Any]] = {
        "run": run,
        "observe": observe,
        "measure": measure,
        "deploy": deploy,
        "compile": compile_for_npu,
    }
    sources: list[str | bytes] = []
    while requests.peek(1):
        (action, seconds, arguments), sent = pickle.load(requests)
        if sent is not None:
            sources.clear()  # The old ones' memory goes first.
            sources += (each if isinstance(each, str) else requests.read(each) for each in sent)
        if hasattr(signal, "alarm"):
            signal.alarm(seconds + 5)  # Ends a hang even if the parent is gone.
        answer = attempt(actions[action], runtime, sources, **arguments)
        if hasattr(signal, "alarm"):
            signal.alarm(0)
        pickle.dump(answer, answers, pickle.HIGHEST_PROTOCOL)
        answers.flush()


if __name__ == "__main__":
    main()
