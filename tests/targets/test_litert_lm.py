"""What worked in LiteRT-LM still works: magic sizes, and the composites that hold the cache."""

import numpy as np
import pytest

import circlepass
from circlepass.analysis.litert_lm import magic_sizes
from circlepass.formats import load, pack
from circlepass.ir import DType, Model, Signature
from circlepass.passes.convert.composites.calls import composite
from tests.support import SHARED, needs_shared, ops_of, tensor, weights
from tests.support.litert_lm import LETTERS, scores, write_bundle
from tests.support.models import graph_of

STEPS, CONTEXT, WIDTH = 19, 41, 8
"""The runtime replaces the first two, by 16 and 32."""
TARGETS = (None, "gpu")


def last_row(op, x):
    masks = {"begin_mask": 5, "end_mask": 7}
    rows = op.FULLY_CONNECTED(op.TANH(x), weights(WIDTH, WIDTH), None, keep_num_dims=True)
    return op.ADD(x, op.STRIDED_SLICE(rows, [0, -1, 0], [0, 0, 0], [1, 1, 1], **masks))


def divided_by_length(op, x):
    length = op.SLICE(op.SHAPE(x, out_type=DType.INT32), [1], [1])
    return op.DIV(op.MUL(x, 10), op.CAST(length, like=tensor([1])))


def with_positions(op, x):
    places = op.CAST(op.RANGE(0, STEPS, 1), like=tensor([STEPS]))
    return op.ADD(x, op.RESHAPE(op.SIN(places), [1, STEPS, 1]))


def with_a_filled_table(op, x):
    return op.ADD(x, op.CUMSUM(op.FILL([1, STEPS, WIDTH], 0.1), 1))


def summed(op, x):
    return op.ADD(x, op.MUL(op.SUM(x, [1], keep_dims=True), 1 / STEPS))


def repeated(op, x):
    first = op.BROADCAST_TO(op.SLICE(x, [0, 0, 0], [1, 1, WIDTH]), [1, STEPS, WIDTH])
    return op.ADD(x, op.CUMSUM(first, 1))


def gelu(op, x):
    cubic = op.ADD(x, op.MUL(op.POW(x, 3), 0.044715))
    return op.MUL(op.MUL(x, 0.5), op.ADD(op.TANH(op.MUL(cubic, 0.7978845608)), 1))


BODIES = (last_row, divided_by_length, with_positions, with_a_filled_table, summed, repeated, gelu)


def signature(key, steps, body, update):
    """The cache holds what `body` makes of the tokens, and the logits read all of it."""

    def step(op, tokens, positions, mask, keys, values):
        rows = op.GATHER(weights(len(LETTERS), WIDTH), op.RESHAPE(tokens, [steps]))
        x = op.RESHAPE(body(op, op.RESHAPE(rows, [1, steps, WIDTH])), [1, 1, steps, WIDTH])
        start = op.CONCATENATION([0, 0], op.SLICE(positions, [0], [1]), [0])
        keys, values = (update(op, cache, x, start) for cache in (keys, values))
        if key != "decode":
            return keys, values
        seen = op.BATCH_MATMUL(op.SOFTMAX(mask, beta=1), op.ADD(keys, values))
        logits = op.FULLY_CONNECTED(seen, weights(len(LETTERS), WIDTH, seed=1), None)
        return keys, values, op.RESHAPE(logits, [1, 1, len(LETTERS)])

    inputs = {
        "tokens": tensor([1, steps], DType.INT32),
        "input_pos": tensor([steps], DType.INT32),
        "mask": (1, 1, steps, CONTEXT),
        "kv_cache_k_0": (1, 1, CONTEXT, WIDTH),
        "kv_cache_v_0": (1, 1, CONTEXT, WIDTH),
    }
    graph = graph_of(step, *inputs.values())
    outputs = zip(("kv_cache_k_0", "kv_cache_v_0", "logits"), graph.outputs, strict=False)
    return Signature(key, graph, [*zip(inputs, graph.inputs, strict=True)], [*outputs])


def updated(op, *operands):
    return op.DYNAMIC_UPDATE_SLICE(*operands)


def language_model(body, update=updated):
    signatures = [
        signature(f"prefill_{STEPS}", STEPS, body, update),
        signature("decode", 1, lambda _, x: x, update),
    ]
    graphs = [each.graph for each in signatures]
    graphs += [called for graph in graphs for node in graph.nodes for called in node.subgraphs]
    return pack(Model("tflite", graphs, signatures)).to_bytes()


def optimized(data, target=None):
    return circlepass.optimize(data, target=target, verify=False).data


def test_the_scores_of_bare_models_stay_the_same(tmp_path):
    paths = []
    for body in BODIES:
        data = language_model(body)
        for number, model in enumerate([data, *(optimized(data, each) for each in TARGETS)]):
            paths.append(write_bundle(tmp_path / f"{body.__name__}{number}.litertlm", model))
    found = scores(paths)
    for body, start in zip(BODIES, range(0, len(paths), 3), strict=True):
        before, *after = found[start : start + 3]
        assert isinstance(before, float), before
        assert after == pytest.approx([before] * 2, rel=1e-5), body.__name__


def test_the_same_rewrites_break_a_model_whose_magic_sizes_go_unnoticed(tmp_path):
    """So the runtime does replace sizes, and the bodies do tempt a rule."""

    def rekeyed(data, rename):
        model = load(data)
        for each in model.signatures:
            each.key = rename(each.key)
        return pack(model).to_bytes()

    paths = []
    for body in (divided_by_length, last_row):
        data = language_model(body)
        blind = rekeyed(optimized(rekeyed(data, str.upper)), str.lower)
        for number, model in enumerate([data, blind]):
            paths.append(write_bundle(tmp_path / f"{body.__name__}{number}.litertlm", model))
    found = scores(paths)
    for before, after in zip(found[::2], found[1::2], strict=True):
        assert after != pytest.approx(before, rel=1e-4)


def test_a_rewrite_that_holds_at_any_length_is_still_made():
    assert ops_of(optimized(language_model(gelu)))["GELU"] == 1


def test_a_refusal_names_the_magic_sizes():
    report = circlepass.optimize(language_model(with_positions), verify=False, explain=True).report
    assert any("magic sizes" in each.reason for each in report.near_misses)


def test_only_a_language_model_has_magic_sizes():
    model = load(language_model(gelu))
    assert magic_sizes(model) == [STEPS, CONTEXT]
    for each in model.signatures:
        each.key = f"serving_{each.key}"
    assert magic_sizes(model) == []


def test_a_shape_shares_its_bytes_with_nothing():
    """The runtime overwrites the shape [19], which is also a list of one operator's results."""
    data = bytearray(language_model(gelu))
    schema = pytest.importorskip("ai_edge_litert.schema_py_generated")
    graph = schema.Model.GetRootAs(data).Subgraphs(0)
    for number in range(graph.TensorsLength()):
        if graph.Tensors(number).ShapeLength():
            shape = graph.Tensors(number).ShapeAsNumpy()
            shape[shape == STEPS] = 16
    results = [graph.Operators(n).Outputs(0) for n in range(graph.OperatorsLength())]
    assert STEPS in results
    assert len(set(results)) == len(results)


def test_the_gpu_keeps_the_composites_beside_a_cache_that_is_updated_in_place():
    def body(op, x):
        return composite(op, "odml.rms_norm", lambda op, x: op.TANH(x), [x])

    def in_place(op, *operands):
        return composite(op, "odml.cache_update", updated, operands)

    result = circlepass.optimize(language_model(body, in_place), target="gpu", verify=False)
    assert ops_of(result.data)["STABLEHLO_COMPOSITE"] == 5
    assert not result.report.obstacles
    assert not ops_of(optimized(language_model(body), "gpu"))["STABLEHLO_COMPOSITE"]


def before_and_after(name, targets, folder):
    paths = [SHARED / f"models/regressions/{name}.litertlm"]
    for target in targets:
        paths.append(folder / f"{target}.litertlm")
        result = circlepass.optimize(paths[0], target=target, verify=False)
        assert result.report.changed
        result.save(paths[-1])
    return paths


@needs_shared
@pytest.mark.parametrize("name", ["lm-gemma-magic-sizes", "lm-llama-magic-sizes-inlined"])
def test_sample_bundles_score_the_same_on_the_cpu(name, tmp_path):
    before, *after = scores(before_and_after(name, TARGETS, tmp_path))
    np.testing.assert_allclose(after, before, rtol=1e-5)


@needs_shared
def test_a_sample_bundle_scores_the_same_on_the_gpu(tmp_path):
    before, *after = scores(before_and_after("lm-llama-for-gpu", TARGETS, tmp_path), "gpu")
    np.testing.assert_allclose(after, before, rtol=2e-3)  # It computes in float16.
