"""The model of tflite-micro's arena, against the wheel and against CMSIS-NN's formulas."""

import numpy as np
import pytest
from flatbuffers import flexbuffers

from circlepass.formats import load, pack
from circlepass.ir import DType, Node, Padding, Quantization, Value
from circlepass.ir.copying import model_of
from circlepass.targets import named_target
from circlepass.targets.micro import persistent
from circlepass.targets.micro.arena import arena_of
from circlepass.targets.micro.builds import M0, M4, M55, WHEEL
from circlepass.targets.micro.kernels import TYPES
from circlepass.targets.micro.scratch import scratch_bytes
from tests.support import build, needs_shared, tensor
from tests.support.arena import interpreter, outputs_within, reported
from tests.support.kernels import probes
from tests.support.models import graph_of, shared_paths
from tests.support.random_graphs import random_model


def hold(data, capfd, name=None, runs=True):
    """The figures are the wheel's, and the wheel gives the same results within its own."""
    arena = arena_of(load(data))
    own = arena.layouts[WHEEL]
    assert (arena.wheel, own.planned) == reported(data, capfd), name
    assert not arena.unknown
    assert arena.enough >= own.enough
    if runs:
        assert outputs_within(data, own.enough) == outputs_within(data, 8 << 20), name
    else:
        interpreter(data, own.enough)


def is_supported(model):
    return not any(map(named_target("micro").fault, model.nodes()))


def test_every_operator_of_the_table_is_known():
    assert [op for op in TYPES.refused if not persistent.is_known(Node(op, [], []))] == []


@pytest.mark.sweep
def test_each_operator_and_type_takes_what_the_wheel_reports(capfd):
    models = {key: model_of(graph) for key, graph in probes() if key[2] <= 4}
    models = {key: model for key, model in models.items() if is_supported(model)}
    assert len({node.op for model in models.values() for node in model.nodes()}) > 80
    for key, model in models.items():
        hold(pack(model).to_bytes(), capfd, key)


def test_random_graphs_take_what_the_wheel_reports(capfd):
    files = {seed: random_model(seed).reference for seed in range(120)}
    files = {seed: d for seed, d in files.items() if d[4:8] == b"TFL3" and is_supported(load(d))}
    # With a size of 1 for an image's dynamic width, some windows no longer fit.
    files = {seed: d for seed, d in files.items() if -1 not in load(d).main.inputs[0].dims[1:]}
    assert len(files) > 30
    assert any(len(load(data).graphs) > 1 for data in files.values())
    for seed, data in files.items():
        hold(data, capfd, seed, runs=False)


@needs_shared
def test_the_samples_take_what_the_wheel_reports(capfd):
    folders = "microcontroller", "public/esphome*", "public/mlcommons*", "public/*tflite-micro"
    paths = [path for folder in folders for path in shared_paths(f"models/{folder}/*.tflite")]
    paths = [path for path in paths if "vela" not in path.name and "float32" not in path.name]
    assert len(paths) > 20
    for path in paths:
        hold(path.read_bytes(), capfd, path.name, runs=path.stat().st_size < 200_000)


def custom(name, inputs, outputs, **options):
    def body(op, *values):
        node = op.node(f"CUSTOM:{name}", values, like=outputs)
        node.custom_options = bytes(flexbuffers.Dumps(options))
        return node.outputs

    return build(body, *inputs)


def test_custom_operators_take_what_the_wheel_reports(capfd):
    def sound(*shape):
        return tensor(shape, DType.INT16)

    valid = tensor((), DType.BOOL)
    framing = {"frame_size": 50, "frame_step": 16, "prefill": False}
    stacking = {"stacker_left_context": 2, "stacker_right_context": 1, "stacker_step": 1}
    scales = dict.fromkeys(("x_scale", "y_scale", "w_scale", "h_scale"), 1.0)
    limits = {"max_detections": 7, "max_classes_per_detection": 1, "num_classes": 9}
    limits |= {"nms_score_threshold": 0.1, "nms_iou_threshold": 0.5}
    found = [tensor(shape) for shape in ((1, 7, 4), (1, 7), (1, 7), (1,))]
    boxes = [(1, 30, 4), (1, 30, 10), (30, 4)]
    for data in (
        custom("SignalDelay", [sound(3, 20)], [sound(3, 20)], delay_length=33),
        custom("SignalFramer", [sound(3, 32)], [sound(3, 2, 50), valid], **framing),
        custom("SignalStacker", [sound(10)], [sound(40), valid], num_channels=10, **stacking),
        custom("SignalOverlapAdd", [sound(3, 2, 30)], [sound(3, 20)], T=7, frame_step=10),
        custom("SignalRfft", [sound(2, 60)], [sound(2, 66)], T=7, fft_length=64),
        custom("SignalIrfft", [(2, 66)], [tensor((2, 64))], T=0, fft_length=64),
        custom("TFLite_Detection_PostProcess", boxes, found, **scales, **limits),
    ):
        hold(data, capfd, load(data).main.nodes[0].op, runs=False)


def test_an_unknown_kernel_is_named():
    assert arena_of(load(custom("Mine", [(4,)], [tensor((4,))]))).unknown == ("Mine",)
    unreadable = custom("SignalRfft", [(2, 60)], [tensor((2, 66))], T=0)
    assert arena_of(load(unreadable)).unknown == ("SignalRfft",)


def test_a_plan_fixes_offsets_and_overlapping_tensors_count_once(capfd):
    model = model_of(graph_of(lambda op, x: op.NEG(op.MEAN(op.ABS(op.NEG(x)), [1])), (8, 256)))
    assert arena_of(model).live[:2] == [2 * 8192] * 2
    model.main.set_plan({value: 64 for value in model.main.values if value.size == 2048})
    hold(pack(model).to_bytes(), capfd)
    arena = arena_of(model)
    assert arena.live == [8192, 8192, 8192 + 64, 64]
    assert (arena.peak.node.op, arena.peak.scratch) == ("MEAN", 32)
    assert [size for _, size in arena.peak.tensors] == [8192, 32]


def test_loading_sets_the_size_for_a_long_chain_of_small_tensors(capfd):
    def body(op, x):
        for _ in range(50):
            x = op.NEG(x)
        return x

    data = build(body, (4,))
    arena = arena_of(load(data))
    assert arena.enough > 1.5 * arena.wheel
    hold(data, capfd)
    with pytest.raises(RuntimeError, match="failed to allocate"):
        interpreter(data, arena.enough - 16)


def layer(op, name, x, shape, **options):
    """On int8, with a scale for each filter."""
    axis = 3 if name.startswith("DEPTH") else 0
    scheme = Quantization.of([0.01] * shape[axis], [0] * shape[axis], axis)
    scheme = Quantization.of(0.01) if name == "FULLY_CONNECTED" else scheme
    kernel = Value.constant(np.ones(shape, np.int8), quantization=scheme)
    bias = Value.constant(np.zeros(shape[axis], np.int32), quantization=scheme)
    options = options if len(shape) == 2 else {"stride_h": 1, "stride_w": 1} | options
    return op.call(
        name, x, kernel, bias, like=Value(DType.INT8, None, None, x.quantization), **options
    )


def image(*shape):
    return tensor(shape, DType.INT8, 1.0)


def test_the_keyword_model_needs_more_on_the_m55_than_in_the_wheel(capfd):
    """This is the architecture of MLPerf Tiny's model. An emulated M55 used 27,204 bytes for it."""

    def body(op, x):
        x = layer(op, "CONV_2D", x, (64, 10, 4, 1), stride_h=2, stride_w=2)
        for _ in range(4):
            x = layer(op, "DEPTHWISE_CONV_2D", x, (1, 3, 3, 64), depth_multiplier=1)
            x = layer(op, "CONV_2D", x, (64, 1, 1, 64))
        window = {"filter_height": 25, "filter_width": 5, "stride_h": 25, "stride_w": 5}
        x = op.AVERAGE_POOL_2D(x, padding=Padding.VALID, like=image(1, 1, 1, 64), **window)
        x = layer(op, "FULLY_CONNECTED", x, (12, 64))
        return op.SOFTMAX(x, beta=1.0, like=tensor((1, 12), DType.INT8, 1 / 256, -128))

    data = build(body, image(1, 49, 10, 1))
    hold(data, capfd)
    arena = arena_of(load(data))
    assert (arena.wheel, arena.largest.kernels) == (24_128, M55)
    assert 27_204 <= arena.enough <= 27_204 + 128
    assert (arena.peak.node.op, arena.peak.scratch) == ("DEPTHWISE_CONV_2D", 4464)


@pytest.mark.parametrize(
    ("name", "source", "kernel", "options", "expected"),
    [
        ("CONV_2D", (1, 8, 8, 3), (4, 3, 3, 3), {}, [(112,), (112,), (128,)]),
        ("CONV_2D", (1, 8, 8, 8), (4, 1, 1, 8), {}, [(), (), ()]),
        ("CONV_2D", (1, 1, 20, 8), (4, 1, 5, 8), {}, [(160,), (160,), (56,)]),
        ("DEPTHWISE_CONV_2D", (1, 8, 8, 6), (1, 3, 3, 6), {}, [(), (), (4464,)]),
        ("DEPTHWISE_CONV_2D", (1, 8, 8, 6), (1, 5, 5, 6), {}, [(), (300,), (12400,)]),
        ("DEPTHWISE_CONV_2D", (1, 8, 8, 6), (1, 3, 3, 6), {"dilation_h_factor": 2}, [(), (), ()]),
        ("DEPTHWISE_CONV_2D", (1, 8, 8, 1), (1, 3, 3, 8), {}, [(), (), (136,)]),
        ("FULLY_CONNECTED", (1, 5, 8), (6, 8), {"keep_num_dims": True}, [(48,)] * 3),
    ],
)
def test_the_scratch_buffers_of_cmsis_nn(name, source, kernel, options, expected):
    graph = graph_of(lambda op, x: layer(op, name, x, kernel, **options), image(*source))
    assert [scratch_bytes(graph.nodes[0], each) for each in (M0, M4, M55)] == expected
