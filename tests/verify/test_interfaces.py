import pytest

import circlepass
from circlepass import MismatchError, assert_parity, load
from circlepass.formats import pack
from circlepass.patterns import Pattern, ops
from circlepass.rewrite import ModelPass, Pass
from tests.support import build
from tests.support.command import invoke, refusal
from tests.support.models import graph_of
from tests.support.samples import SHAPE, gelu_chain, gelu_model, with_signatures


def two_ways(batch=-1):
    both = graph_of(lambda op, x: (op.SIN(x), op.COS(x)), (batch, 8))
    return with_signatures(both, graph_of(lambda op, x: (op.ABS(x), op.EXP(x)), SHAPE))


def edited(edit):
    model = load(two_ways())
    edit(model)
    return pack(model).to_bytes()


def removed(model):
    del model.signatures[1]


def renamed(model):
    model.signatures[1].key = "other"


@pytest.mark.parametrize("place", [0, 1])
def test_names_that_lead_to_other_tensors_are_a_mismatch(place):
    def swap(model):
        (a, first), (b, second) = model.signatures[place].outputs
        model.signatures[place].outputs = [(a, second), (b, first)]

    with pytest.raises(MismatchError):
        assert_parity(two_ways(), edited(swap))


@pytest.mark.parametrize(
    ("narrower", "loss"),
    [
        (edited(removed), "is gone"),
        (edited(renamed), "is now 'other'"),
        (two_ways(2), "takes only"),
    ],
    ids=["removed", "renamed", "pinned"],
)
def test_a_narrower_interface_is_a_warning_unless_strict(narrower, loss, tmp_path):
    with pytest.warns(UserWarning, match=loss):
        assert_parity(two_ways(), narrower)
    with pytest.raises(MismatchError, match=loss):
        assert_parity(two_ways(), narrower, strict=True)
    (a := tmp_path / "a").write_bytes(two_ways())
    (b := tmp_path / "b").write_bytes(narrower)
    said = invoke("verify", a, b).stdout
    assert "Warning: The interface is narrower" in said
    assert "Verified" not in said
    assert loss in refusal("verify", "--strict", a, b, status=1)


def test_a_wider_interface_draws_no_warning():
    assert_parity(two_ways(2), two_ways(), strict=True)


def test_a_pass_may_not_narrow_the_interface():
    class Forget(ModelPass):
        def apply(self, model):
            is_due = len(model.signatures) > 1
            del model.signatures[1:]
            return is_due

    with pytest.raises(MismatchError, match="narrower: signature 'key1' is gone"):
        circlepass.optimize(two_ways(), [Pass("forget", "", Forget())])


def test_a_shape_that_the_user_sets_is_a_change_and_no_loss(tmp_path):
    data = build(lambda op, x: op.SIN(x), (-1, 8))
    result = circlepass.optimize(data, [], input_shapes={"x0": (3, 8)}, strict=True)
    assert result.report.changed
    assert result.report.verification.status == "verified"
    (path := tmp_path / "in").write_bytes(data)
    assert (
        "would change" in invoke("run", path, "--check", "--input-shape", "x0=3,8", status=1).stdout
    )


class Resolve(Pattern):
    def pattern(self, x):
        return ops("CUSTOM:Unknown")(x)

    def replacement(self, op, x):
        return op.ABS(x)


def test_strict_takes_nothing_short_of_verified_or_unchanged(tmp_path):
    unknown = build(lambda op, x: gelu_chain(op, op.call("CUSTOM:Unknown", x, like=x)), SHAPE)
    assert circlepass.optimize(gelu_model(), strict=True).report.changed
    plain = build(lambda op, x: op.SIN(x), SHAPE)
    assert not circlepass.optimize(plain, strict=True).report.changed
    for passes, status in (([Resolve], "not_verified"), ([Resolve, "fuse_gelu"], "partly")):
        with pytest.raises(MismatchError, match=f"strict, and the result is {status}"):
            circlepass.optimize(unknown, passes, strict=True)
    (path := tmp_path / "in").write_bytes(gelu_model())
    words = "run", path, "-o", tmp_path / "out", "--strict", "--no-verify"
    assert "turned off" in refusal(*words, status=1)
    assert not (tmp_path / "out").exists()
