"""A quick part of what tools/mutate.py measures."""

from pathlib import Path

import pytest

from circlepass.ir import DType
from circlepass.runtime.child import Child
from tests.support import SHARED, build, mutants, tensor, weights
from tests.support.codes import chain, codes, island

EXAMPLE = Path(__file__).parents[2] / "examples/bert.tflite"
SAMPLES = "exporters/onnx2tf_gpt2_op17", "quantized/gelu_chain_int8", "quantized/tcn_dyn_int8"
PATHS = [EXAMPLE, *filter(Path.exists, (SHARED / f"models/{name}.tflite" for name in SAMPLES))]


@pytest.mark.parametrize(
    ("plant", "path"),
    [(mutants.in_a_rule, EXAMPLE), *((mutants.in_a_model, path) for path in PATHS)],
    ids=lambda each: getattr(each, "stem", None),
)
@pytest.mark.sweep
def test_faults_that_change_the_function_are_refused(plant, path):
    with Child() as child:
        counted = [each for seed in range(8) if (each := plant(child, path, seed)).answer]
    assert len(counted) >= 3
    assert [each for each in counted if each.answer != "refused"] == []


@pytest.mark.parametrize("fault", [*mutants.FAULTS[-3:], *mutants.ON_INPUTS])
def test_faults_on_rare_values_and_in_single_channels_are_refused(fault, tmp_path):
    def body(op, x, ids):
        x = op.ADD(x, op.GATHER(weights(100, 8), op.FLOOR_MOD(ids, 100)))
        return op.FULLY_CONNECTED(
            op.SUB(x, op.MEAN(x, [0])) if fault is mutants.cancellation else x,
            weights(4, 8),
            weights(4),
        )

    (path := tmp_path / "in").write_bytes(build(body, (6, 8), tensor([6], DType.INT32)))
    with Child() as child:
        answers = (mutants.in_a_model(child, path, n, faults=[fault]).answer for n in range(8))
        assert next(filter(None, answers)) == "refused"


@pytest.mark.parametrize(
    ("target", "data"),
    [
        ("micro", chain(lambda op, x: op.MUL(op.EXP(op.TANH(x)), x), codes())),
        ("ethos-u55", island(lambda op, x: op.MUL(op.SQUARE(x), 0.5), codes(0, 18), codes())),
    ],
    ids=["a table", "an island"],
)
def test_faults_in_tables_and_in_rules_that_requantize_are_refused(target, data, tmp_path):
    (path := tmp_path / "in").write_bytes(data)
    with Child() as child:
        answers = [mutants.in_a_rule(child, path, seed, target).answer for seed in range(3)]
    assert set(answers) - {None} == {"refused"}
