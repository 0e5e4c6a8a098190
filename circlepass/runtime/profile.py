"""Where a model's time goes. LiteRT's Python package has no profiler, so each operator runs alone.

Its weights may then stay in the cache, and XNNPACK cannot merge it with a neighbour. So the times
show proportions, and need not add up to the model's.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from contextlib import suppress
from statistics import median

import numpy as np

from circlepass.analysis.work import pads_a_convolution
from circlepass.ir import Array, DType, Graph, Model, Node, Value
from circlepass.ir.change import Change
from circlepass.ir.copying import Copier, model_of
from circlepass.ir.wiring import Wiring
from circlepass.ops import VIEWS, Builder
from circlepass.runtime.child import Child, RunFailure
from circlepass.runtime.destination import fix_sizes
from circlepass.runtime.inputs import Inputs

_ROUNDS, _ROUND_SECONDS = 5, 3e-4
_LEAST_SECONDS = 5e-8
_SMALL = 8
"""A constant of up to this many elements may be axes or sizes."""


def operator_seconds(
    child: Child, model: Model, inputs: Inputs, threads: int = 1
) -> dict[Node, float]:
    """Measure CPU times on the values that `inputs` bring. What cannot run alone is left out."""
    graph, alike = model.main, dict[Hashable, list[Node]]()
    for node in filter(_can_run_alone, graph.nodes):
        alike.setdefault(_timing_key(node), []).append(node)
    parts = [Change(nodes[:1], nodes[0].outputs, (), ()) for nodes in alike.values()]
    known = {graph.inputs[int(place)]: array for place, array in inputs.items()}
    if wanted := list({v: None for part in parts for v in part.inputs() if v not in known}):
        known |= zip(wanted, _computed(child, model, inputs, wanted), strict=True)
    seconds, idle = dict[Node, float](), _idle_seconds(child, threads)
    for nodes, part in zip(alike.values(), parts, strict=True):
        with suppress(RunFailure):
            arrays = [known[value] for value in part.inputs()]
            spent = _timed(child, part.sides()[0], arrays, threads)
            seconds |= dict.fromkeys(nodes, max(spent - idle, _LEAST_SECONDS))
    return seconds


def _can_run_alone(node: Node) -> bool:
    """What costs nothing inside a model is left out too."""
    holds_state = any(v.dtype in (DType.RESOURCE, DType.VARIANT) for v in node.inputs)
    does_work = node.outputs and node.op not in VIEWS and not node.output.is_const
    does_work = does_work and not pads_a_convolution(node, Wiring())
    return bool(does_work) and not holds_state and node.output.dtype is not DType.RESOURCE


def _timing_key(node: Node) -> Hashable:
    """Return a key that is equal for nodes that take the same time."""
    if node.subgraphs or any(v and v.static_shape is None for v in (*node.inputs, *node.outputs)):
        return node
    tensors = [
        (v.shape, v.dtype, (v.storage or v).dtype, v.is_const, (v.size or 0) <= _SMALL and v.ints)
        for v in (*node.inputs, *node.outputs)
    ]
    return node.op, repr((node.options, tensors))


def _computed(child: Child, model: Model, inputs: Inputs, values: list[Value]) -> list[Array]:
    part = model_of(Copier().part(model.main.inputs, values, model.main.nodes))
    calls = [(None, inputs)]
    ((error, found),) = child.request("run", [child.program(part)], xnnpack=True, calls=calls)
    if error is not None:
        raise RunFailure(error)
    return [found[place] for place in range(len(values))]


def _idle_seconds(child: Child, threads: int) -> float:
    """Measure the overhead of a call."""
    op, x = Builder(), Value(DType.FLOAT32, (1,))
    return _timed(child, Graph([x], [op.NEG(x)], op.nodes), [np.ones(1, np.float32)], threads)


def _timed(child: Child, graph: Graph, arrays: Sequence[Array], threads: int) -> float:
    fix_sizes(graph, [array.shape for array in arrays])
    (measured,) = child.request(
        "measure",
        [child.program(model_of(graph))],
        inputs=[dict(enumerate(arrays))],
        threads=threads,
        seconds=0,
        rounds=_ROUNDS,
        round_seconds=_ROUND_SECONDS,
    )
    return float(median(measured["cpu"]))
