"""The reference for Flex operators is TensorFlow's own kernels."""

import sys
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest
import tensorflow as tf

import circlepass
from circlepass.errors import MismatchError
from circlepass.passes.convert.flex import tensor_lists
from circlepass.passes.convert.flex.table import FORMS
from circlepass.runtime.child import Child
from circlepass.runtime.inputs import entries
from circlepass.runtime.trials import Runner, Trial
from circlepass.verify import models
from circlepass.verify.device import shipping
from circlepass.verify.metrics.closeness import gap_between
from tests.support import SHARED, build, needs_shared, weights
from tests.support.flex import converted, flex_model, flex_operators

X = weights(2, 5)
pytestmark = pytest.mark.usefixtures("one_child")


@pytest.fixture(scope="module")
def child():
    with Child() as child:
        yield child


@pytest.fixture
def one_child(child, monkeypatch):
    """Each new one would import TensorFlow again."""
    for module in (shipping, models):
        monkeypatch.setattr(module, "Child", lambda *_: nullcontext(child))


@pytest.fixture(scope="module")
def loop():
    def function(x):
        return tf.scan(lambda state, row: tf.tanh(state + row), x)

    return converted(function, tf.TensorSpec([4, None, 3]))


@needs_shared
@pytest.mark.parametrize("number", range(30, 34))
def test_the_reference_gives_what_the_flex_delegate_did(child, number):
    (path,) = (SHARED / "models/reports").glob(f"R{number}-*.tflite")
    recorded, model = np.load(path.with_suffix(".npz")), circlepass.load(path)
    trial = Trial(0, [recorded[f"in/{each.name}"] for each in model.main.inputs])
    (found,) = Runner(child, model, entries(model)).run("plain", [trial])[trial]
    np.testing.assert_allclose(found, recorded["out/0"], atol=1e-5)


def test_a_model_is_verified_whole_and_rewrite_by_rewrite():
    def function(x):
        return tf.nn.softplus(tf.cumsum(x, 1, reverse=True)) / x, tf.raw_ops.ZerosLike(x=x)

    result = circlepass.optimize(flex_model(function, X)).report.verification
    assert (result.status, result.method) == ("verified", "whole_model")
    assert result.regions_checked >= 4
    assert result.notes == ["Flex operators were run with TensorFlow's own kernels."]


def test_a_loop_with_a_list_is_verified(loop):
    result = circlepass.optimize(loop)
    assert not flex_operators(result.data)
    for each in (
        result.report.verification,
        models.verify_models(*map(circlepass.load, (loop, result.data))),
    ):
        assert (each.status, each.method) == ("verified", "whole_model")


@pytest.mark.parametrize(
    ("name", "fault", "function"),
    [
        ("Floor", {"builtin": "CEIL"}, tf.floor),
        ("Softmax", {"options": {"beta": 1.01}}, tf.nn.softmax),
    ],
)
def test_a_wrong_entry_is_refused(monkeypatch, name, fault, function):
    monkeypatch.setitem(FORMS, name, replace(FORMS[name], **fault))
    with pytest.raises(MismatchError, match=r"by resolve_flex_operators .* is wrong"):
        circlepass.optimize(flex_model(function, X), strict=True)


def test_a_wrong_list_is_refused(monkeypatch, loop):
    def in_the_first_place(translation, node, old, index, item):
        return set_item(translation, node, old, translation._op.constant(0), item)

    set_item, count = tensor_lists._KINDS["SetItem"]
    monkeypatch.setitem(tensor_lists._KINDS, "SetItem", (in_the_first_place, count))
    with pytest.raises(MismatchError, match=r"by resolve_flex_tensor_lists .* is wrong"):
        circlepass.optimize(loop, strict=True)


def test_the_largest_float_passes_for_an_infinity_and_nothing_else_does():
    data = flex_model(lambda x: 1 / tf.floor(x), X)
    assert circlepass.optimize(data).report.verification.status == "verified"
    largest = np.finfo(np.float32).max
    result, reference = np.float32([[largest, 3e38, -largest, largest], [np.inf] * 3 + [1]])
    shares = [gap_between(a, b, 1).share for a, b in zip(reference, result, strict=True)]
    assert shares == [0, 1, 1, 1]


def test_an_operator_that_could_write_a_file_is_not_run(tmp_path):
    def function(x):
        return tf.raw_ops.DebugIdentity(input=x + x, debug_urls=[f"file://{tmp_path}"])

    result = circlepass.optimize(flex_model(function, X)).report.verification
    assert "has state or takes text" in result.notes[0]
    assert not any(tmp_path.iterdir())


def test_tensorflow_is_needed_only_for_flex_and_its_lack_is_told(monkeypatch, tmp_path):
    mark = tmp_path / "imported"
    (tmp_path / "tensorflow.py").write_text(f"open({str(mark)!r}, 'w')\nraise ImportError")
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    monkeypatch.setattr(shipping, "Child", Child)
    plain = build(lambda op, x: op.RELU(op.ADD(x, 1)), X.shape)
    assert circlepass.optimize(plain).report.verification.status == "verified"
    assert not mark.exists()
    result = circlepass.optimize(flex_model(tf.floor, X)).report.verification
    assert result.status == "not_verified"
    assert "resolve_flex_operators is not verified" in result.notes[1]
    assert "extra [tensorflow]" in result.notes[1]
