"""What worked in a GPU delegate still does, and what was delegated still is."""

import numpy as np
import pytest

from circlepass.formats import load
from circlepass.ir import DType
from circlepass.ir.constants import reads_only_constants
from circlepass.rewrite.guards.partitions import Partitions
from tests.support import assert_fires, assert_stays, build, ops_of, run_passes, tensor, weights
from tests.support.elsewhere import compare, loss, random_tflite, standings
from tests.support.parity import random_inputs
from tests.support.samples import gelu_model

SAME = {"padding": 0, "stride_h": 1, "stride_w": 1}
IMAGE = (1, 4, 4, 4)
SEEDS = (50, 60, 74, 79, 127, 132, 157, 213, 229, 352, 363, 542)
"""Few random graphs run on OpenGL. These did when they were chosen."""


def conv(op, x, channels, taps=3):
    kernel = weights(channels, taps, taps, x.shape[3]) / 8
    return op.CONV_2D(x, kernel, weights(channels), **SAME)


def upsampling(op, x):
    small = op.CONV_2D(x, weights(64, 1, 1, 4), weights(64), stride_h=2, stride_w=2)
    large = op.RESIZE_NEAREST_NEIGHBOR(small, [12, 12])
    return conv(op, op.CONCATENATION(large, x, axis=3), 32)


def instance_norm(op, x):
    centred = op.SUB(x, op.MEAN(x, [1, 2], keep_dims=True))
    variance = op.MEAN(op.MUL(centred, centred), [1, 2], keep_dims=True)
    return op.MUL(centred, op.RSQRT(op.ADD(variance, 1e-5)))


def embedding(op, ids):
    x = op.GATHER(weights(9, 4), ids)
    for _ in range(2):
        x = op.TANH(op.FULLY_CONNECTED(x, weights(4, 4), weights(4), keep_num_dims=True))
    return x


def output_with_a_reader(op, x):
    """Were the RESHAPEs merged, the first output would lose its reader."""
    first = op.RESHAPE(op.TANH(x), [1, 16, 4])
    return [first, op.SIN(op.RESHAPE(first, [1, 64]))]


def on_android(data):
    return standings("android", [(data, random_inputs(data))])[0]


def test_an_upsampling_gets_no_resize_that_shrinks_where_opengl_ran_the_model():
    data = build(upsampling, (1, 12, 12, 4))
    assert_stays(data, None, "OpenGL fails on RESIZE_NEAREST_NEIGHBOR that shrinks")
    assert loss(on_android(data), on_android(run_passes(data, target="litert")[0]))


def test_a_model_that_opengl_never_ran_gets_the_fast_form():
    data = build(lambda op, x: upsampling(op, op.TRANSPOSE(x, [0, 2, 3, 1])), (1, 4, 12, 12))
    assert on_android(data).error == np.inf
    assert "DEPTH_TO_SPACE" in ops_of(assert_fires(data, None))


def test_a_norm_for_the_gpu_stays_right_on_opengl():
    data = build(instance_norm, IMAGE)
    after = on_android(run_passes(data, target="gpu")[0])
    assert after.is_whole
    assert after.error < 1e-5


def test_an_embedding_is_whole_on_one_gpu_and_still_starts_on_the_other():
    data = build(embedding, tensor((1, 6), DType.INT32))
    after = assert_fires(data, None, target="gpu")
    [accelerator] = standings("gpu", [(after, random_inputs(after))])
    assert accelerator.is_whole
    assert accelerator.error < 1e-5
    assert [on_android(each).on_gpu for each in (data, after)] == [4, 4]


def test_an_embedding_needs_no_copy_in_a_model_that_opengl_cannot_run():
    data = build(lambda op, i: op.SUM(embedding(op, i), [1]), tensor((1, 6), DType.INT32))
    assert "REVERSE_V2" not in ops_of(assert_fires(data, None, target="gpu"))


@pytest.mark.parametrize("target", [None, "gpu"])
def test_the_outputs_keep_their_order_in_mediapipe(target):
    data = build(output_with_a_reader, IMAGE)
    assert_stays(data, None, "another order", target=target)


def test_mediapipe_does_reorder_an_output_that_loses_its_reader():
    data = build(output_with_a_reader, IMAGE)
    jobs = [(each, random_inputs(data)) for each in (data, run_passes(data, target="litert")[0])]
    assert [each.order for each in standings("android tasks", jobs)] == [(1, 0), (0, 1)]


def test_the_last_output_may_lose_its_reader():
    data = build(lambda op, x: output_with_a_reader(op, x)[::-1], IMAGE)
    assert not load(assert_fires(data, None)).main.outputs[1].users


def test_a_product_gets_adj_y_only_where_android_has_one_already():
    def scores(op, x, y):
        return op.BATCH_MATMUL(x, op.TRANSPOSE(y, [0, 2, 1]))

    shapes = (1, 3, 4), (1, 5, 4)
    assert_stays(build(scores, *shapes), None, "adj_x or adj_y")
    data = build(lambda op, x, y: [scores(op, x, y), op.BATCH_MATMUL(y, x, adj_y=True)], *shapes)
    assert_fires(data, None, {"BATCH_MATMUL": 2})


def test_a_partition_of_layers_stays_longer_than_one_of_cheap_functions():
    def body(op, x):
        for _ in range(2):
            x = op.MUL(op.MUL(op.ADD(op.TANH(conv(op, x, 16)), 1), 3), 0.5)
        x = op.L2_NORMALIZATION(x)
        for function in ["SIN", "TANH"] * 4 + ["SIN"]:
            x = op.call(function, x)
        return x

    data = build(body, (1, 8, 8, 16))
    assert_stays(after := assert_fires(data, None), None, "would leave more work to the CPU")
    found = standings("gpu", [(each, random_inputs(data)) for each in (data, after)])
    assert [(each.on_gpu, each.on_cpu) for each in found] == [(10, 10), (9, 10)]


def test_a_listed_miscompile_gives_way_only_to_the_same_form():
    def scaled(op, x):
        return op.MUL(op.MUL(x, weights(2, 3, 4)), weights(4))

    def in_rows(op, x):
        return op.RESHAPE(op.MUL(op.RESHAPE(x, [6, 4]), weights(6, 4)), [2, 3, 4])

    assert_fires(build(scaled, (2, 3, 4)), None, {"MUL": 1})
    assert_stays(build(in_rows, (2, 3, 4)), None, "miscomputes MUL")


def test_a_patch_does_not_visit_all_the_turns_below_it(monkeypatch):
    place, visits = Partitions._place, []
    monkeypatch.setattr(Partitions, "_place", lambda *given: visits.append(1) or place(*given))
    counts = []
    for count in (10, 40):
        visits.clear()
        assert ops_of(run_passes(gelu_model(count=count), "fuse_gelu")[0])["GELU"] == count
        counts.append(len(visits))
    assert 0 < counts[1] < 5 * counts[0]


@pytest.mark.sweep
def test_partitions_that_follow_the_patches_equal_fresh_ones(monkeypatch):
    follow, seen = Partitions.of, []

    def checked(context, runtime):
        known, fresh = follow(context, runtime), Partitions(context, runtime)
        # A node that is about to be folded counts as a constant already.
        if not any(map(reads_only_constants, context.graph.nodes)):
            nodes = context.graph.nodes
            seen.append([*map(known.place_of, nodes)] == [*map(fresh.place_of, nodes)])
        return known

    monkeypatch.setattr(Partitions, "of", staticmethod(checked))
    for seed in range(40):
        run_passes(random_tflite(seed))
    # Each GELU that is fused joins two turns.
    run_passes(gelu_model(count=8))
    assert len(seen) > 100
    assert all(seen)


@pytest.mark.parametrize("target", [None, "gpu"])
@pytest.mark.sweep
def test_random_graphs_get_no_worse_on_android(target):
    models = {seed: random_tflite(seed) for seed in SEEDS}
    found = list(compare(models, runtimes=["android"], target=target))
    assert sum(before.is_right for _, _, before, _ in found) >= 3
    assert [(name, loss(*pair)) for name, _, *pair in found if loss(*pair)] == []
