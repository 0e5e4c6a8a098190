import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter

import circlepass
from circlepass.formats import load, pack
from tests.support import SILENT, assert_stays, build


def unsigned(*names):
    model = load(build(lambda op, a, b: op.SUB(a, b), (1, 2), (1, 2)))
    model.signatures = []
    for value, name in zip([*model.main.inputs, *model.main.outputs], names, strict=True):
        value.name = name
    return pack(model).to_bytes()


@pytest.mark.parametrize(
    ("names", "keys"),
    [
        (("b", "a", "gap"), ("b", "a", "gap")),
        (("x", "x", ""), ("input_0", "input_1", "output_0")),
    ],
)
def test_litert_calls_the_model_by_the_new_signature(names, keys):
    result = circlepass.optimize(unsigned(*names), ["add_signature"])
    assert result.report.verification.status == "verified"
    call = Interpreter(model_content=result.data).get_signature_runner("serving_default")
    outputs = call(**{keys[0]: np.float32([[5, 7]]), keys[1]: np.float32([[1, 2]])})
    assert outputs[keys[2]].tolist() == [[4, 5]]
    assert_stays(result.data, "add_signature", SILENT)


@pytest.mark.parametrize(
    ("options", "is_suggested"),
    [
        ({"target": "ethos-u55"}, True),
        ({"target": "ethos-u55", "also": ["add_signature"]}, False),
        ({}, False),
    ],
)
def test_the_report_suggests_it_for_a_model_that_has_to_be_quantized(options, is_suggested):
    result = circlepass.optimize(unsigned("a", "b", "c"), verify=False, **options)
    assert any("add_signature" in note for note in result.report.notes) == is_suggested
    assert bool(load(result.data).signatures) == ("also" in options)
