"""`oldest_runtime`, in the real tflite-runtime 2.14 and 2.7."""

import re
from functools import cache
from itertools import chain

import numpy as np
import pytest

import circlepass
from circlepass.formats import load, pack
from circlepass.ir import DType, Value
from circlepass.ir.copying import model_of
from circlepass.targets import named_target
from circlepass.targets.litert.releases import OLDER_KERNELS, back_to
from tests.passes.legalize.test_stored_weights import dense, lookup, product, quantized
from tests.support import SHARED, build, needs_shared, ops_of, tensor, weights
from tests.support.command import invoke
from tests.support.elsewhere import standings
from tests.support.kernels import WINDOW, inputs_of
from tests.support.parity import assert_same_values, random_inputs, run
from tests.support.runtimes import Refused, run_all
from tests.support.samples import SHAPE, gelu_chain
from tests.targets.test_secondary_targets import probed_graphs

IMAGE = (1, 4, 4, 4)
CODES, MASK = tensor((16, 16), DType.INT8, 0.03, -7), tensor((3, 4), DType.BOOL)


def function_of_codes(name):
    return lambda op, x: op.call(name, x, like=tensor(x.shape, DType.INT8, 0.021, -30))


def wide_layer(op, x, bias_type=DType.INT64, by_channel=True):
    codes = quantized(op, 6, 8)
    if not by_channel:
        codes = op.constant(codes.array, quantization=tensor((), scale=0.01).quantization)
    bias = op.constant(
        np.arange(6), bias_type, tensor((), scale=0.001 * codes.quantization.scale).quantization
    )
    result = tensor((2, 6), DType.INT16, 0.01)
    return op.FULLY_CONNECTED(x, codes, bias, quantized_bias_type=bias_type, like=result)


def integer_layer(**options):
    result = Value(DType.INT8, None, None, tensor((), scale=0.2, zero_point=3).quantization)
    return lambda op, x: op.FULLY_CONNECTED(x, quantized(op, 6, 16), None, like=result, **options)


def grouped(store):
    return lambda op, x: op.CONV_2D(
        x, store(op, 6, 2, 2, 2), weights(6), fused_activation_function=1, **WINDOW
    )


def transposed(op, x):
    return op.TRANSPOSE_CONV(
        IMAGE, weights(4, 2, 2, 4), x, like=x, fused_activation_function=1, **WINDOW
    )


FOR_BOTH = {
    "scales by channel": (dense(), (3, 8)),
    "scales by channel, no bias": (dense(bias=False, keep_num_dims=True), (2, 3, 8)),
    "4-bit weights": (dense(dtype=DType.INT4), (3, 8)),
    "4-bit convolution": (
        lambda op, x: op.CONV_2D(
            x, quantized(op, 6, 2, 2, 4, dtype=DType.INT4), weights(6), **WINDOW
        ),
        IMAGE,
    ),
    "product by channel": (product(adj_y=False), (2, 3, 8)),
    "transposed product by channel": (product(adj_y=True), (2, 3, 8)),
    "table by row": (lookup, tensor([5], DType.INT32)),
    "bias type": (wide_layer, tensor((2, 8), DType.INT16, 0.001)),
    "8-bit LOG": (function_of_codes("LOG"), CODES),
    "GATHER_ND on bool": (
        lambda op, x: op.GATHER_ND(x, [[2], [0]], like=tensor((2, 4), DType.BOOL)),
        MASK,
    ),
    "PAD on bool": (lambda op, x: op.PAD(x, [[1, 0], [0, 2]]), MASK),
    "one slope": (lambda op, x: op.PRELU(x, np.float32([0.3])), IMAGE),
    "a stride beyond the kernel": (
        lambda op, x: op.CONV_2D(x, weights(4, 3, 1, 4), weights(4), stride_h=2, stride_w=2),
        IMAGE,
    ),
    "adj_x": (lambda op, x, y: op.BATCH_MATMUL(x, y, adj_x=True), (2, 3, 4), (1, 3, 5)),
}
FOR_THE_OLDER = {
    "GELU": (lambda op, x: op.GELU(x), IMAGE),
    "8-bit GELU": (function_of_codes("GELU"), CODES),
    "8-bit EXP": (function_of_codes("EXP"), CODES),
    "integers by channel": (integer_layer(fused_activation_function=1), CODES),
    "rows of integers": (integer_layer(keep_num_dims=True), tensor((-1, -1, 16), DType.INT8, 0.03)),
    "image of integers": (
        integer_layer(keep_num_dims=True),
        tensor((1, 2, 3, 16), DType.INT8, 0.03),
    ),
    "groups": (grouped(lambda op, *shape: weights(*shape)), IMAGE),
    "float16 groups": (grouped(lambda op, *n: op.DEQUANTIZE(np.float16(weights(*n)))), IMAGE),
    "dynamic-range groups": (grouped(quantized), IMAGE),
    "fused activation": (transposed, IMAGE),
    "int64 paddings": (lambda op, x: op.PAD(x, np.int64([[1, 0], [0, 2]])), (3, 4)),
    "ABS": (lambda op, x: op.ABS(op.SUB(x, 1)), tensor((4, 4), DType.INT32)),
    "SIGN": (lambda op, x: op.SIGN(op.ROUND(x)), IMAGE),
    "RELU_0_TO_1": (lambda op, x: op.RELU_0_TO_1(x), IMAGE),
}
CASES = {"2.14": FOR_BOTH, "2.7": FOR_BOTH | FOR_THE_OLDER}


@cache
def rewritten(release, name):
    data = build(*CASES[release][name])
    return data, circlepass.optimize(data, oldest_runtime=release, verify=release == "2.7")


def has_codes(data):
    return any(v.buffer is not None and v.quantization for v in load(data).main.values)


def assert_right_in(runtime, cases):
    """Dynamic-range kernels round their input, each release in its own way."""
    jobs = [(after, random_inputs(before, 1)) for before, after in cases.values()]
    for (name, (before, _)), (_, inputs), found in zip(
        cases.items(), jobs, run_all(runtime, jobs), strict=True
    ):
        assert not isinstance(found, Refused), f"{name}: {found}"
        for old, new in zip(np.float64(run(before, inputs)), found, strict=True):
            share = 0.03 if has_codes(before) else 1e-5
            np.testing.assert_allclose(new, old, 0, share * np.abs(old).max(), err_msg=name)


@pytest.mark.parametrize("name", CASES["2.7"])
def test_a_late_form_is_respelt_and_verified(name):
    data, result = rewritten("2.7", name)
    assert result.report.verification.status == "verified"
    assert not result.report.obstacles
    assert has_codes(result.data) >= has_codes(data)
    assert not circlepass.optimize(result.data, oldest_runtime="2.7").report.changed


@pytest.mark.parametrize("name", [name for name in CASES["2.7"] if name.startswith("8-bit")])
def test_a_table_gives_the_same_for_every_code(name):
    data, result = rewritten("2.7", name)
    assert_same_values(data, result.data, [np.arange(-128, 128, dtype=np.int8).reshape(16, 16)])


@pytest.mark.parametrize("release", CASES)
def test_the_results_are_right_in_the_release(release):
    results = {name: rewritten(release, name) for name in CASES[release]}
    assert_right_in(release, {name: (data, new.data) for name, (data, new) in results.items()})


@pytest.mark.parametrize(("release", "cases"), [("2.14", FOR_BOTH), ("2.7", FOR_THE_OLDER)])
def test_the_release_fails_on_each_as_it_came(release, cases):
    jobs = [(data := build(*case), random_inputs(data)) for case in cases.values()]
    found = zip(cases, standings(release, jobs), strict=True)
    assert [name for name, standing in found if standing and standing.error < 1e-3] == []


def skipping(kind, kernel, stride, dilation=1):
    options = {"stride_h": stride, "stride_w": stride, "dilation_h_factor": dilation}
    options |= {"depth_multiplier": 1} if kind == "DEPTHWISE_CONV_2D" else {}
    shape = (4 if kind == "CONV_2D" else 1, *kernel, 4)
    return lambda op, x: op.call(kind, x, weights(*shape), weights(4), **options)


def test_a_long_stride_is_right_at_every_size_that_the_file_allows():
    plain, dilated = skipping("CONV_2D", (3, 3), 10), skipping("DEPTHWISE_CONV_2D", (2, 4), 6, 2)
    jobs, wanted = [], []
    for declared, sizes in [
        ((17, 18), [(17, 18)]),
        ((11, 20), [(11, 20)]),
        ((-1, -1), [(n, 21 - n) for n in (1, 2, 3, 5, 10)]),
    ]:
        before = build(lambda op, x: [plain(op, x), dilated(op, x)], (1, *declared, 4))
        after = circlepass.optimize(before, oldest_runtime="2.14", verify=False).data
        for inputs in ([weights(1, *size, 4)] for size in sizes):
            jobs += [(before, inputs)] * (not jobs) + [(after, inputs)]
            wanted.append(run(before, inputs, False))
    original, *results = run_all("2.14", jobs)
    for found, right in zip(original, wanted[0], strict=True):
        assert not np.allclose(found, right, atol=0.1)
    for found, right in zip(chain(*results), chain(*wanted), strict=True):
        np.testing.assert_allclose(found, right, atol=1e-4)


def test_a_stride_within_a_dilated_kernel_stays():
    data = build(skipping("CONV_2D", (2, 3), 3, dilation=2), (1, 9, 9, 4))
    assert not circlepass.optimize(data, oldest_runtime="2.14", verify=False).report.changed
    assert_right_in("2.14", {"dilated": (data, data)})


def test_each_operator_fares_in_the_older_release_as_the_tables_say():
    target = back_to("2.7", named_target("litert"), "tflite")
    others = [each for each in target.older if each is not OLDER_KERNELS]
    graphs = {
        graph: key
        for graph, key in probed_graphs().items()
        if not any(map(target.miscompiles.of, graph.nodes))
        and not any(each.unsupported(node) for each in others for node in graph.nodes)
    }
    jobs = [(pack(model_of(graph)).to_bytes(), inputs_of(graph)) for graph in graphs]
    found = zip(graphs.items(), standings("2.7", jobs), strict=True)
    assert [
        key
        for (graph, key), standing in found
        if (standing.error < (0.01 if "hybrid" in key[0] else 1e-3))
        == any(map(OLDER_KERNELS.unsupported, graph.nodes))
    ] == []


@needs_shared
@pytest.mark.parametrize(
    ("release", "path"),
    [
        ("2.14", "reports/R34-per-channel-dense"),
        ("2.14", "phone/lt_whisper_encoder_dr4"),
        ("2.7", "quantized/kwt_native_int8"),
        ("2.7", "reports/R26-offset-buffer"),
    ],
)
def test_reported_models(release, path):
    data = (SHARED / f"models/{path}.tflite").read_bytes()
    result = circlepass.optimize(data, oldest_runtime=release)
    assert result.report.verification.status == "verified"
    assert "dequantize_weights" not in result.report.rewrites_by_pass
    assert_right_in(release, {path: (data, result.data)})


def test_no_pass_emits_what_the_release_lacks():
    data = build(gelu_chain, SHAPE)
    assert "GELU" in ops_of(circlepass.optimize(data, oldest_runtime="2.9", verify=False).data)
    result = circlepass.optimize(data, "fuse_gelu", oldest_runtime="2.8")
    assert not result.report.changed
    assert "fuse_gelu did not apply: TensorFlow Lite 2.8 has no GELU." in result.report.notes


def test_what_the_release_has_stays():
    data = build(dense(), (3, 8))
    for release in ("2.17", "2.17.1", "2.99"):
        assert circlepass.optimize(data, oldest_runtime=release).data == data


def stamped(version, shape=(2, 3)):
    model = load(build(lambda op, x: op.TRANSPOSE(x, [1, 0], like=tensor((3, 2))), shape))
    next(model.nodes()).version, model.main.changed = version, True
    return pack(model).to_bytes()


def test_a_stamp_that_is_merely_high_is_lowered():
    result = circlepass.optimize(stamped(6), oldest_runtime="2.7")
    assert [node.version for node in load(result.data).nodes()] == [1]
    assert result.report.verification.status == "verified"
    assert not circlepass.optimize(stamped(6)).report.changed
    assert_right_in("2.7", {"stamp": (stamped(6), result.data)})


@pytest.mark.parametrize(
    ("data", "note"),
    [
        (stamped(99), "2.14 cannot run TRANSPOSE in a newer form (1 operator left"),
        (
            build(lambda op, x: wide_layer(op, x, DType.INT32, False), FOR_BOTH["bias type"][1]),
            "1 operator left: a sum in int64 would round another way",
        ),
    ],
    ids=["unknown version", "int32 bias"],
)
def test_what_is_left_is_told(data, note):
    report = circlepass.optimize(data, oldest_runtime="2.14").report
    assert not report.changed
    assert note in " ".join(report.obstacles)


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ({"oldest_runtime": 2.10}, "2.10 would be 2.1"),
        *[({"oldest_runtime": each}, "such as 2.14") for each in ("2.1", "2", "", "3.0", "2.x")],
        ({"oldest_runtime": "2.14", "target": "micro"}, "cannot go with micro"),
        ({"oldest_runtime": "2.14", "format": "circle"}, "is for .tflite files"),
    ],
)
def test_a_bad_value_is_an_error(arguments, complaint):
    data = build(gelu_chain, SHAPE, format=arguments.pop("format", "tflite"))
    with pytest.raises(circlepass.UsageError, match=re.escape(complaint)):
        circlepass.optimize(data, **arguments)


def test_the_command_reads_the_release_as_text(tmp_path):
    (path := tmp_path / "model").write_bytes(build(gelu_chain, SHAPE))
    invoke("run", path, "-o", path, "--oldest-runtime", "2.10", "--target", "litert", "--no-verify")
    assert ops_of(path.read_bytes()) == {"GELU": 1}
