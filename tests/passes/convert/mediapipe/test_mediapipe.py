"""MediaPipe's operators, whose own kernels are the truth for the lowerings and the reference."""

import struct
from functools import cache

import numpy as np
import pytest
from flatbuffers import flexbuffers

import circlepass
from circlepass.formats import load
from circlepass.ir import DType
from circlepass.runtime.mediapipe_ops import reference_results
from circlepass.targets import named_target
from tests.support import assert_stays, build, ops_of, run, run_passes, tensor, weights
from tests.support.runtimes import run_all, run_in

SAME, VALID = 1, 2


def custom(op, name, inputs, shapes, options=None, version=1):
    node = op.node(f"CUSTOM:{name}", inputs, None, [*map(tensor, shapes)])
    node.custom_options, node.version = options, version
    return node.outputs


def transposed(op, x, taps, strides, padding, sizes, activation=()):
    options = struct.pack(f"<{3 + len(activation)}i", padding, *strides[::-1], *activation)
    inputs = [x, weights(2, *taps, x.shape[3]), weights(2)]
    return custom(op, "Convolution2DTransposeBias", inputs, [(x.shape[0], *sizes, 2)], options)[0]


def pool_options(taps, strides, padding):
    return struct.pack("<10i", padding, *strides[::-1], *taps[::-1], *[0] * 5)


def pool(op, x, taps, strides=None, padding=SAME):
    strides = strides or taps
    sizes = [
        -(-size // stride) if padding == SAME else (size - tap) // stride + 1
        for size, tap, stride in zip(x.shape[1:3], taps, strides, strict=True)
    ]
    shape, options = (x.shape[0], *sizes, x.shape[3]), pool_options(taps, strides, padding)
    return custom(op, "MaxPoolingWithArgmax2D", [x], [shape, shape], options)


def unpool(op, x, indices, taps, strides=None, padding=SAME):
    shape, options = (
        np.multiply(x.shape, (1, *taps, 1)),
        pool_options(taps, strides or taps, padding),
    )
    return custom(op, "MaxUnpooling2D", [x, indices], [shape.tolist()], options)[0]


def pair(op, x, taps=(2, 2), padding=SAME):
    largest, indices = pool(op, x, taps, padding=padding)
    return unpool(op, op.ADD(largest, 3), indices, taps, padding=padding)


def crop_matrix(op, landmarks, version=2, **changed):
    options = {
        "left_rotation_idx": 1,
        "right_rotation_idx": 4,
        "target_rotation_radians": 0.3,
        "scale_x": 1.5,
        "scale_y": 1.25,
        "output_height": 5,
        "output_width": 4,
    } | changed
    builder = flexbuffers.Builder()
    with builder.Map():
        builder.TypedVectorFromElements("subset_idxs", [0, 2, 3, 5, 6])
        for key, item in options.items():
            builder.Add(key, item)
    raw = bytes(builder.Finish())
    return custom(op, "Landmarks2TransformMatrix", [landmarks], [(1, 4, 4)], raw, version)[0]


def transform_image(op, image, matrix):
    options = bytes(flexbuffers.Dumps({"output_height": 5, "output_width": 4}))
    shape = 1, 5, 4, image.shape[3]
    return custom(op, "TransformTensorBilinear", [image, matrix], [shape], options, 2)[0]


def transform_points(op, points, matrix):
    return custom(op, "TransformLandmarks", [points, matrix], [points.shape], None, 2)[0]


def everything(op, tied, image, landmarks, flat, places, matrix):
    crop = crop_matrix(op, landmarks)
    return [
        transposed(op, image, (2, 2), (2, 2), SAME, (12, 16)),
        transposed(op, image, (3, 4), (2, 2), SAME, (12, 16)),
        transposed(op, image, (3, 2), (1, 3), VALID, (8, 23)),
        pair(op, tied),
        pair(op, tied, (3, 2), VALID),
        *pool(op, tied, (3, 3), (2, 1)),
        *pool(op, tied, (1, 1), (2, 2)),
        op.MUL(crop, 2),
        crop_matrix(op, op.MUL(landmarks, 0)),
        transform_image(op, image, crop),
        transform_image(op, image, matrix),
        transform_points(op, landmarks, matrix),
        transform_points(op, flat, crop),
        *custom(op, "Resampler", [tied, places], [tied.shape]),
    ]


INPUTS = [
    np.rint(weights(2, 7, 5, 3)) - 1,
    weights(1, 6, 8, 3),
    3 + 2 * weights(1, 7, 3),
    weights(1, 5, 2),
    2 + 3 * weights(2, 7, 5, 2),
    # Its points lie on the last row and column, and beyond both.
    np.float32([[[3, 0, 0, 0], [0, 2, 0, -1.5], [0, 0, 1, 0], [0, 0, 0, 1]]]),
]
EVERYTHING = build(everything, *(each.shape for each in INPUTS))


@cache
def truth():
    return run_in("mediapipe", EVERYTHING, INPUTS)


def assert_true(results):
    for number, (expected, found) in enumerate(zip(truth(), results, strict=True)):
        np.testing.assert_allclose(found.ravel(), expected, 1e-4, 2e-5, err_msg=f"output {number}")


@pytest.mark.parametrize("target", ["micro", pytest.param("gpu", marks=pytest.mark.sweep)])
def test_the_target_computes_what_mediapipe_does(target):
    results = run_in(target, run_passes(EVERYTHING, None, target)[0], INPUTS)
    assert "will run on the CPU" not in results.log
    for indices in (6, 8) if target == "gpu" else ():  # Its own kernel writes whole numbers.
        results[indices] += 0.1
    assert_true(results)


def test_the_reference_computes_what_mediapipe_does():
    graph = load(EVERYTHING).main
    known = dict(zip(graph.inputs, INPUTS, strict=True))
    for node in graph.nodes:
        operands = [known.get(each, each.const) for each in node.inputs]
        if node.kind == "Convolution2DTransposeBias":  # XNNPACK is its reference.
            results = [truth()[graph.outputs.index(node.output)]]
        elif node.is_custom:
            results = reference_results(node, operands)
        else:
            results = [{"ADD": np.add, "MUL": np.multiply}[node.op](*operands)]
        known.update(zip(node.outputs, results, strict=True))
    assert_true([known[each] for each in graph.outputs])


@pytest.mark.sweep
def test_a_run_is_verified():
    def network(op, image, landmarks):
        cropped = transform_image(op, pair(op, image), crop_matrix(op, landmarks))
        return transposed(op, cropped, (2, 2), (2, 2), VALID, (10, 8))

    result = circlepass.optimize(build(network, (1, 6, 8, 3), (1, 7, 3)), target="micro")
    verification = result.report.verification
    assert (verification.status, verification.warnings) == ("verified", [])


@pytest.mark.parametrize(
    ("body", "runs"),
    [
        (lambda op, x: pair(op, x, padding=VALID), True),
        (lambda op, x: transposed(op, x, (2, 2), (2, 2), SAME, (8, 10)), True),
        (pair, False),
        (lambda op, x: pool(op, x, (2, 2))[0], False),
        (lambda op, x: pool(op, x, (3, 3), (1, 1)), False),
    ],
)
def test_litert_lacks_only_what_xnnpack_refuses(body, runs):
    model, inputs = build(body, (1, 4, 5, 3)), [weights(1, 4, 5, 3)]
    assert runs != any(map(named_target("litert").unsupported, load(model).nodes()))
    lowered = run_passes(model, None, "micro")[0]
    if runs:
        assert run_passes(model, None, "litert")[0] == model
        np.testing.assert_allclose(run(lowered, inputs), run(model, inputs), atol=1e-5)
    else:
        with pytest.raises(RuntimeError):
            run(model, inputs)
        after = run_passes(model, None, "litert")[0]
        np.testing.assert_array_equal(run(after, inputs), run(lowered, inputs))


@pytest.mark.sweep
def test_the_gpu_misplaces_an_unpooling_with_same_padding():
    model, inputs = build(pair, (1, 4, 6, 3)), [weights(1, 4, 6, 3)]
    after = run_passes(model, None, "gpu")[0]
    assert ops_of(after) == ops_of(model)
    wrong, right = run_all("gpu", [(model, inputs), (after, inputs)])
    np.testing.assert_array_equal(right, run(after, inputs))
    assert np.abs(wrong[0] - right[0]).max() > 1


def test_xnnpack_writes_other_indices():
    model, x = build(lambda op, x: pool(op, x, (2, 2)), (1, 2, 2, 1)), np.float32([0, 1, 0, 0])
    assert run(model, [x.reshape(1, 2, 2, 1)])[1].view(np.int32).item() == 2
    after = run_passes(model, None, "litert")[0]
    assert run(after, [x.reshape(1, 2, 2, 1)])[1].item() == np.float32(1.1)


def test_they_stay_without_a_target():
    assert_stays(build(crop_matrix, (1, 7, 3)), None, "name a target")


def test_the_report_says_what_android_loses():
    report = circlepass.optimize(build(crop_matrix, (1, 7, 3)), target="gpu", verify=False).report
    assert any("on OpenGL started with the input, and will fail" in note for note in report.notes)


def test_half_a_pair_is_never_lowered():
    model = build(lambda op, x: pair(op, x, padding=VALID), (1, 4, 4, 3))
    result = circlepass.optimize(model, avoid=["CUSTOM:MaxUnpooling2D"], verify=False)
    assert ops_of(result.data) == ops_of(model)


@pytest.mark.parametrize(
    ("body", "inputs", "reason"),
    [
        (lambda op, x: crop_matrix(op, x, version=1), [(1, 7, 3)], "only version 2"),
        (lambda op, x: crop_matrix(op, x, multiplier=2.0), [(1, 7, 3)], "are not known"),
        (crop_matrix, [(1, 6, 3)], "landmarks that this value lacks"),
        (transform_image, [(2, 4, 4, 1), (1, 4, 4)], "several images"),
        (
            lambda op, x, at: unpool(op, x, at, (2, 2)),
            [(1, 2, 2, 1), tensor((1, 2, 2, 1), DType.INT32)],
            "is not MediaPipe's",
        ),
        (
            lambda op, x: unpool(op, *pool(op, x, (3, 3), (2, 2)), (3, 3), (2, 2)),
            [(1, 4, 4, 1)],
            "window is not its stride",
        ),
        (
            lambda op, x: transposed(op, x, (2, 2), (2, 2), SAME, (8, 8), activation=[1]),
            [(1, 4, 4, 1)],
            "fused activation",
        ),
        (
            lambda op, x: transposed(op, x, (2, 2), (2, 2), SAME, (12, 8)),
            [(1, 4, 4, 1)],
            "does not fit the padding",
        ),
    ],
)
def test_other_forms_stay(body, inputs, reason):
    assert_stays(build(body, *inputs), None, reason, target="micro")
