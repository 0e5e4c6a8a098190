"""A rewrite that changes how a dynamic-range layer rounds its input counts as requantizing."""

import numpy as np
import pytest

import circlepass
from circlepass.formats import load, pack
from circlepass.ir import Padding
from circlepass.rewrite import Pass, Rule
from circlepass.rewrite.engine import Settings, rewrite
from circlepass.targets import find_target
from circlepass.verify.metrics.comparable import with_float_weights
from tests.support import assert_fires, assert_same_values, build, ops_of, run, run_passes, weights
from tests.support.layers import C, conv, fc, int8

IMAGE = (1, 8, 8, C)
REQUANTIZED = "would round its input another way"


def dilated(op, x):
    """With these paddings each phase has the shape of the whole image."""
    spread = op.SPACE_TO_BATCH_ND(x, [2, 2], [[4, 4], [4, 4]])
    return op.BATCH_TO_SPACE_ND(conv(op, spread, int8, padding=Padding.VALID), [2, 2], [[2, 2]] * 2)


def widened(data):
    return pack(with_float_weights(load(data), {})).to_bytes()


def test_dilation_stays_where_nothing_needs_it():
    after, outcome = run_passes(build(dilated, IMAGE))
    assert ops_of(after)["SPACE_TO_BATCH_ND"] == 1
    assert any(REQUANTIZED in each.miss.reason for each in outcome.misses)


@pytest.mark.parametrize(("passes", "target"), [(None, "gpu"), ("fuse_dilation", None)])
def test_dilation_is_fused_where_needed_or_named_and_is_marked(passes, target):
    data = build(dilated, IMAGE)
    after, outcome = run_passes(data, passes, target)
    assert ops_of(after) == {"CONV_2D": 1}
    assert [each.pass_name for each in outcome.rewrites if each.requantizes] == ["fuse_dilation"]
    assert_same_values(widened(data), widened(after))
    x = [weights(*IMAGE)]
    assert not np.array_equal(run(data, x), run(after, x))


@pytest.mark.parametrize("target", ["gpu", "micro"])
def test_a_needed_rewrite_is_verified(target):
    report = circlepass.optimize(build(dilated, IMAGE), target=target).report
    assert report.verification.status == "verified"


def test_float_weights_are_marked():
    outcome = run_passes(build(lambda op, x: fc(op, x, int8), IMAGE), target="micro")[1]
    assert [each.pass_name for each in outcome.rewrites if each.requantizes] == [
        "dequantize_weights"
    ]


class AheadOfLayer(Rule):
    """Right for float weights: an operator that the 1x1 convolution commutes with goes first."""

    roots = ("MEAN", "SLICE")

    def rewrite(self, op, node):
        layer = node.inputs[0].made_by("CONV_2D")
        if layer is None:
            return None
        moved = op.clone(node, [layer.inputs[0], *node.inputs[1:]])
        return op.clone(layer, [moved, *layer.inputs[1:]])


@pytest.mark.parametrize(
    "after",
    [
        lambda op, y: op.SLICE(y, [0, 0, 0, 0], [1, 4, 8, C]),
        lambda op, y: op.MEAN(y, [0], keep_dims=True),
    ],
)
def test_no_rule_can_forget_it(after):
    def body(op, x):
        kernel = int8(op, weights(C, 1, 1, C))
        return after(op, op.CONV_2D(x, kernel, weights(C), stride_h=1, stride_w=1))

    unnamed = Pass("ahead", "", AheadOfLayer).as_default()
    settings = Settings(find_target("litert", "tflite"), explain=True)
    outcome = rewrite(load(build(body, (2, *IMAGE[1:]))), [unnamed], settings)
    assert not outcome.rewrites
    assert REQUANTIZED in outcome.misses[0].miss.reason


def padded(op, x):
    return conv(op, op.PAD(x, [(0, 0), (1, 1), (1, 1), (0, 0)]), int8, padding=Padding.VALID)


@pytest.mark.parametrize(
    ("name", "body"),
    [
        ("fuse_pad_with_conv", padded),
        ("fuse_mul_with_conv", lambda op, x: op.MUL(conv(op, x, int8), 0.3)),
        ("fuse_mul_to_fullyconnected_weights", lambda op, x: fc(op, op.MUL(x, 0.5), int8)),
        (
            "compute_only_what_is_read",
            lambda op, x: op.SLICE(fc(op, x, int8), [0, 0, 0, 0], [1, 1, 8, C]),
        ),
    ],
)
def test_the_same_quantized_values_are_no_requantizing(name, body):
    data = build(body, IMAGE)
    assert not any(each.requantizes for each in run_passes(data, name)[1].rewrites)
    assert_fires(data, name)
