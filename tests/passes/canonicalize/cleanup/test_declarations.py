import numpy as np
import pytest

import circlepass
from circlepass.formats import load, pack, store_sizes, stored_sizes
from tests.support import SHARED, build, needs_shared
from tests.support.parity import random_inputs, run
from tests.support.runtimes import run_in


def in_batches(op, x):
    spread = op.SPACE_TO_BATCH_ND(x, [2], [[0, 0]])
    return op.BATCH_TO_SPACE_ND(op.LOGISTIC(spread), [2], [[0, 0]])


def as_converted():
    """Converters store 1 for every dynamic size."""
    model = load(build(in_batches, (-1, 6, 4)))
    for value, sizes in stored_sizes(model.main).items():
        store_sizes(value, (1, *sizes[1:]))
    model.main.changed = True
    return pack(model).to_bytes()


def test_sizes_follow_from_the_inputs_and_stay_dynamic():
    result = circlepass.optimize(as_converted(), target="micro")
    assert result.report.verification.status == "verified"
    assert (
        sorted(stored_sizes(load(result.data).main).values()) == [(1, 6, 4)] * 2 + [(2, 3, 4)] * 2
    )
    assert not circlepass.optimize(result.data, target="micro").report.changed
    assert "correct_stored_sizes" not in circlepass.optimize(as_converted()).report.rewrites_by_pass


@pytest.mark.parametrize("path", [None, pytest.param("tcn_dyn_f32.tflite", marks=needs_shared)])
def test_micro_is_right_only_with_them(path):
    data = (SHARED / "models/quantized" / path).read_bytes() if path else as_converted()
    after, inputs = (
        circlepass.optimize(data, None, False, target="micro").data,
        random_inputs(data, 1),
    )
    [expected] = run(data, inputs)
    close = pytest.approx(expected, abs=1e-5 * float(np.abs(expected).max()))
    assert run_in("micro", data, inputs)[0] != close
    assert run_in("micro", after, inputs)[0] == close


def test_micro_needs_the_right_stored_size_of_an_output_too():
    model = load(build(lambda op, x: op.CONCATENATION(x, op.TANH(x), axis=0), (-1, 4)))
    store_sizes(model.main.outputs[0], (1, 4))
    model.main.changed = True
    after, x = (
        circlepass.optimize(pack(model).to_bytes(), target="micro").data,
        np.ones((1, 4), "f4"),
    )
    graph = load(after).main
    assert (graph.outputs[0].shape, stored_sizes(graph)[graph.outputs[0]]) == ((-1, 4), (2, 4))
    np.testing.assert_allclose(run_in("micro", after, [x])[0], [x[0], np.tanh(x[0])], 1e-6)


def test_an_operator_code_that_nothing_uses_goes_for_an_old_runtime():
    model = load(build(lambda op, x: op.TANH(x), (2, 3)))
    [code] = load(build(lambda op, x: op.GELU(x), (2, 3))).carried["codes"]
    model.spare, model.main.changed = [code], True
    data = pack(model).to_bytes()
    after = circlepass.optimize(data, oldest_runtime="2.7").data
    assert [len(load(each).carried["codes"]) for each in (data, after)] == [2, 1]
