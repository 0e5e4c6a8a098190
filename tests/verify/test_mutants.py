"""A quick part of what tools/mutate.py measures."""

from pathlib import Path

import pytest

from circlepass.runtime.child import Child
from tests.support import SHARED, mutants
from tests.support.codes import chain, codes, island

EXAMPLE = Path(__file__).parents[2] / "examples/bert.tflite"
SAMPLES = "exporters/onnx2tf_gpt2_op17", "quantized/gelu_chain_int8", "quantized/tcn_dyn_int8"
PATHS = [EXAMPLE, *filter(Path.exists, (SHARED / f"models/{name}.tflite" for name in SAMPLES))]


@pytest.mark.parametrize(
    ("plant", "path"),
    [(mutants.in_a_rule, EXAMPLE), *((mutants.in_a_model, path) for path in PATHS)],
    ids=lambda each: getattr(each, "stem", None),
)
def test_faults_that_change_the_function_are_refused(plant, path):
    with Child() as child:
        counted = [each for seed in range(8) if (each := plant(child, path, seed)).answer]
    assert len(counted) >= 3
    assert [each for each in counted if each.answer != "refused"] == []


@pytest.mark.parametrize(
    ("target", "data"),
    [
        ("micro", chain(lambda op, x: op.MUL(op.EXP(op.TANH(x)), x), codes())),
        ("ethos-u55", island(lambda op, x: op.MUL(op.SQUARE(x), 0.5), codes(0, 18), codes())),
    ],
    ids=["a table", "an island"],
)
def test_faults_in_tables_and_in_rules_that_round_anew_are_refused(target, data, tmp_path):
    (path := tmp_path / "in").write_bytes(data)
    with Child() as child:
        answers = [mutants.in_a_rule(child, path, seed, target).answer for seed in range(3)]
    assert set(answers) - {None} == {"refused"}
