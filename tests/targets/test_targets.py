from functools import cache

import numpy as np
import pytest

from circlepass.errors import UsageError
from circlepass.formats import pack
from circlepass.ir import DType
from circlepass.ir.copying import model_of
from circlepass.targets import all_targets, find_target, named_target
from circlepass.targets.luci import ANY_TARGET
from tests.support import tensor
from tests.support.kernels import Probe, inputs_of, probes
from tests.support.models import graph_of
from tests.support.runtimes import Refused, run_all


@cache
def accepted(name):
    """The probes that the target does not object to."""
    target = named_target(name)
    graphs = dict(probes(hides_uint8=name == "onert"))
    return {key: g for key, g in graphs.items() if not any(map(target.unsupported, g.nodes))}


def results(runtime, graphs):
    format = "circle" if runtime == "onert" else "tflite"
    jobs = [(pack(model_of(g, format)).to_bytes(), inputs_of(g)) for g in graphs.values()]
    return dict(zip(graphs, run_all(runtime, jobs), strict=True))


# test_secondary_targets.py and test_ethos.py do this for accelerators.
@pytest.mark.parametrize("name", ["litert", "micro", "onert"])
@pytest.mark.sweep
def test_the_runtime_runs_what_draws_no_objection(name):
    """With the version that circlepass writes, and on floats with LiteRT's values."""
    graphs = accepted(name)
    assert len(graphs) > 500
    found = results(name, graphs)
    assert [key for key, each in found.items() if isinstance(each, Refused)] == []
    floats = {key: g for key, g in graphs.items() if key[1] == "float32" and name != "litert"}
    wrong = [
        key
        for key, expected in results("litert", floats).items()
        if not isinstance(expected, Refused)
        for old, new in zip(expected, found[key], strict=True)
        if not np.allclose(old.ravel(), new.ravel(), 1e-4, 1e-4, equal_nan=True)
    ]
    assert wrong == []


def test_litert_refuses_what_draws_an_objection():
    graphs = {key: graph for key, graph in probes() if key not in accepted("litert")}
    found = results("litert", graphs)
    assert [key for key, each in found.items() if not isinstance(each, Refused)] == []


@pytest.mark.parametrize(
    ("op", "indices"), [("CUMSUM", 0), ("GATHER_ND", [[1], [0]]), ("DYNAMIC_UPDATE_SLICE", [0, 0])]
)
def test_micro_has_the_types_that_it_runs(op, indices):
    graphs = {}
    for kind in ("float32", "int8", "int16", "int32", "int64", "bool"):
        probe = Probe(kind, 2, hides_uint8=False)
        operands = [probe.x() for _ in range(1 + op.endswith("SLICE"))]
        shape = (2, 4) if op == "GATHER_ND" else probe.shape
        probe.call(op, *operands, np.array(indices, np.int32), like=probe.typed(shape))
        graphs[kind] = probe.finish()
    refused = [isinstance(each, Refused) for each in results("micro", graphs).values()]
    assert refused == [bool(named_target("micro").unsupported(g.nodes[0])) for g in graphs.values()]
    assert set(refused) == {False, True}


@pytest.mark.parametrize(
    ("op", "names"),
    [
        ("GELU", "gpu litert onert"),
        ("POW", "gpu litert onert"),
        ("PRELU", "gpu litert micro"),
        ("RMS_NORM", "onert"),
        ("INSTANCE_NORM", ""),
        ("STABLEHLO_COMPOSITE", "litert"),
        ("CUSTOM:Erf", "onert"),
        ("CUSTOM:FlexErf", ""),
        ("CUSTOM:SignalWindow", "micro"),
        ("CUSTOM:TFLite_Detection_PostProcess", "litert onert micro"),
    ],
)
def test_who_has_an_operator(op, names):
    targets = [each for each in all_targets() if not each.fallback]
    assert [each.name for each in targets if each.has(op)] == sorted(names.split())
    assert ANY_TARGET.has(op)


@pytest.mark.parametrize(
    ("target", "x", "refusal"),
    [
        (named_target("micro"), tensor([2], DType.INT8, 0.1), "micro cannot run EXP on int8"),
        (named_target("onert"), tensor([1] * 7), "onert cannot run EXP above rank 6"),
        (ANY_TARGET, tensor([2], DType.FLOAT64), "no kernel can run EXP on float64"),
        (ANY_TARGET, tensor([2], DType.UINT8, 0.1), None),
    ],
)
def test_an_objection_names_the_fault(target, x, refusal):
    [node] = graph_of(lambda op, x: op.EXP(x), x).nodes
    assert target.unsupported(node) == refusal


def test_the_format_picks_the_default_target():
    assert [find_target(None, each).name for each in ("tflite", "circle")] == ["litert", "onert"]
    with pytest.raises(UsageError, match="litert, micro, onert"):
        find_target("abacus", "tflite")
