"""The tables of the Ethos-U targets, held against Vela."""

from collections import Counter

import pytest

from circlepass.formats import load, pack
from circlepass.ir import DType, Graph
from circlepass.ir.copying import model_of
from circlepass.runtime.child import RunFailure
from circlepass.targets import named_target
from tests.support.kernels import FORMS, IMAGE_FORMS, Probe
from tests.support.models import SHARED, needs_shared, tensor
from tests.support.npu import (
    IMAGE,
    coded,
    codes,
    conv,
    deconv,
    dense,
    depthwise,
    filters,
    in_vela,
    mean,
    pool,
    resize,
    stepped,
    window,
)
from tests.support.parity import assert_same_values, run_passes

NPUS = ["ethos-u55", "ethos-u65", "ethos-u85"]
BILINEAR, NEAREST = "RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"

LIMITS = [
    (lambda op, x: conv(op, x, (5, 5), stride=4), IMAGE),
    (lambda op, x: conv(op, x, (4, 4), stride=4), IMAGE),
    (lambda op, x: conv(op, x, stride=4, padding=1, dilation_h_factor=2), IMAGE),
    (lambda op, x: conv(op, x, groups=2), IMAGE),
    *((lambda op, x, s=s: depthwise(op, x, stride=s, padding=1), IMAGE) for s in (3, 4)),
    *((lambda op, x, s=s: deconv(op, x, stride=s), (1, 3, 3, 4)) for s in (2, 3, (2, 1))),
    (lambda op, x: deconv(op, x, (1, 4), stride=(1, 2)), (1, 1, 9, 4)),
    *((pool("AVERAGE", size), IMAGE) for size in (8, 9)),
    (pool("AVERAGE", 12, stride=12), IMAGE),
    (pool("MAX", 5, stride=4), IMAGE),
    *((mean(axes), IMAGE) for axes in ([1, 2], [3])),
    (mean([1, 2]), (2, 5, 5, 8)),
    *((mean([1]), (1, size, 2)) for size in (4096, 4097)),
    *((stepped(steps), IMAGE) for steps in ([1, 2, 2, 1], [1, 1, 1, 2], [1, -1, 1, 1])),
    *((stepped(steps), (6, 8)) for steps in ([2, 1], [1, 2])),
    *(
        (resize(kind, size, **options), (1, 3, 3, 8))
        for kind in (BILINEAR, NEAREST)
        for size, options in [
            *(((6, 6), {}), ((9, 9), {}), ((6, 12), {}), ((48, 48), {})),
            *(((5, 5), {"align_corners": True}), ((12, 12), {"half_pixel_centers": True})),
        ]
    ),
    *((lambda op, x: op.ARG_MAX(x, 1, output_type=DType.INT32), (1, n)) for n in (127, 128)),
    (lambda op, x: op.GATHER(x, [1, 0], axis=1), IMAGE),
    (lambda op, x, y: op.MAXIMUM(x, y), IMAGE, tensor(IMAGE, DType.INT8, 0.3)),
    (lambda op, x: op.QUANTIZE(x, like=tensor(IMAGE, DType.INT32, 0.01)), IMAGE),
    (lambda op, x: op.RESHAPE(x, [2, 2]), tensor((4,), DType.INT8)),
    *((lambda op, x: op.TANH(x), shape) for shape in ((1, -1, 4), (-1, 3, 4))),
]
"""On either side of each limit."""

FATAL = [
    (lambda op, x: op.HARD_SWISH(x), tensor(IMAGE)),
    (lambda op, c, x: op.SELECT_V2(c, x, x), tensor(IMAGE, DType.BOOL), IMAGE),
    (lambda op, x, y: op.GREATER(x, y), IMAGE, IMAGE),
    (resize(NEAREST, (8, 8)), (2, 4, 4, 4)),
    (lambda op, x, w: op.CONV_2D(x, w, None, **window()), IMAGE, (4, 1, 1, 8)),
    (
        lambda op, x: conv(op, op.PAD(x, [[0, 0], [1, 1], [1, 1], [0, 0]]), stride=4, padding=1),
        IMAGE,
    ),
]

TIMED = [
    lambda op, x: op.ADD(x, x),
    lambda op, x: op.ADD(x, filters(64)),
    lambda op, x: op.TANH(x),
    lambda op, x: op.TANH(op.MUL(x, x)),
    lambda op, x: op.SOFTMAX(x, beta=1.0),
    lambda op, x: op.SQUARED_DIFFERENCE(x, x),
    lambda op, x: op.TRANSPOSE(x, [0, 2, 1, 3]),
    lambda op, x: op.CONCATENATION(x, x, axis=3),
    lambda op, x: op.BATCH_MATMUL(x, x, adj_y=True),
    lambda op, x: conv(op, x, depth=32),
    lambda op, x: dense(op, x, 32),
    depthwise,
    mean([1, 2]),
]


def one_operator_graphs():
    for forms, rank in ((FORMS, 3), (IMAGE_FORMS, 4)):
        for build in forms.values():
            for kind in ("int8", "uint8", "int16"):
                build(probe := Probe(kind, rank, hides_uint8=False))
                yield probe.finish()
    yield from (load(coded(*each)).main for each in LIMITS)


def left_to_cpu(graphs, name):
    """Some side by side in each model: Vela takes long to start, and longer to place many."""
    left = Counter()
    for some in (graphs[start : start + 12] for start in range(0, len(graphs), 12)):
        keys = ("inputs", "outputs", "nodes")
        graph = Graph(*([x for each in some for x in getattr(each, key)] for key in keys))
        for number, value in enumerate(graph.values):
            value.name = f"t{number}"
        left.update(in_vela(pack(model_of(graph)).to_bytes(), name)[0])
    return left


@pytest.mark.parametrize("name", ["ethos-u55", "ethos-u85"])  # The U65 has the U55's tables.
def test_vela_leaves_to_the_cpu_just_what_the_tables_refuse(name):
    target = named_target(name)
    graphs = [(graph, graph.nodes[0]) for graph in one_operator_graphs()]
    taken = [graph for graph, node in graphs if not target.unsupported(node)]
    left = [graph for graph, node in graphs if target.falls_back(node)]
    assert len(taken) > 150 and len(left) > 20
    assert not left_to_cpu(taken, name)
    assert left_to_cpu(left, name) == Counter(graph.nodes[0].kind for graph in left)


@pytest.mark.parametrize("form", FATAL)
def test_what_makes_vela_give_up_is_no_work_for_the_cpu(form):
    data = coded(*form)
    with pytest.raises(RunFailure, match=r"could not run on NPU|valid TFLite Semantics"):
        in_vela(data)
    last = load(data).main.nodes[-1]
    assert named_target("ethos-u55").stops_at(last)
    assert "Vela, which rejects the file" in named_target("ethos-u55").unsupported(last)


def taken_apart(op, x, shape=(4, 2, 5, 8)):
    return op.RESHAPE(op.SLICE(x, [1, 0, 0, 0, 0], [1, *x.shape[1:]]), shape)


def unpacked(op, x, axis):
    return op.node("UNPACK", [x], {"num": x.shape[axis], "axis": axis}).outputs[1]


HEADS = (3, 4, 2, 5, 8)


@pytest.mark.parametrize(
    "form",
    [
        (lambda op, x: op.MUL(taken_apart(op, x), filters(8)), HEADS),
        (lambda op, x: conv(op, unpacked(op, x, 0)), HEADS),
        (lambda op, x: op.TANH(unpacked(op, x, 1)), (1, *HEADS)),
    ],
)
def test_a_slice_that_crashes_vela_is_taken_at_rank_4(form):
    data = coded(*form)
    with pytest.raises(RunFailure, match="Vela aborted"):
        in_vela(data)
    assert named_target("ethos-u55").stops_at(load(data).main.nodes[0])
    result = run_passes(data, None, "ethos-u55")[0]
    assert in_vela(result)[0] == []
    assert_same_values(data, result)


def test_similar_slices_do_vela_no_harm():
    forms = [
        (lambda op, x: op.TANH(taken_apart(op, x, (8, 5, 8))), HEADS),
        (lambda op, x: op.TANH(taken_apart(op, x, (1, 4, 2, 5, 8))), HEADS),
        (lambda op, x: op.TANH(unpacked(op, x, 2)), HEADS),
        (lambda op, x: op.TANH(unpacked(op, x, 0)), (3, 1, 2, 5, 8)),
        (lambda op, x: op.SOFTMAX(taken_apart(op, x), beta=1.0), HEADS),
    ]
    graphs = [load(coded(*each)).main for each in forms]
    assert not any(named_target("ethos-u55").unsupported(each.nodes[0]) for each in graphs)
    assert not left_to_cpu(graphs, "ethos-u55")


@pytest.mark.parametrize("name", NPUS)
def test_the_cycles_are_near_velas(name):
    ratios = []
    for body in TIMED:
        data = coded(body, (1, 16, 16, 64))
        ratios.append(named_target(name).cost.total(load(data).nodes()) / in_vela(data, name)[1])
    assert [(n, ratio) for n, ratio in enumerate(ratios) if not 0.5 < ratio < 2] == []


def test_an_operator_that_neither_runs_says_so():
    target = named_target("ethos-u55")
    [slow] = load(coded(lambda op, x: op.LOG_SOFTMAX(x), (1, 8))).nodes()
    [lost] = load(coded(lambda op, x: op.SIN(x), codes((1, 8), DType.INT16))).nodes()
    assert target.unsupported(slow) == "ethos-u55 has no LOG_SOFTMAX"
    assert target.unsupported(lost) == "ethos-u55 has no SIN, and micro cannot run SIN on int16"
    assert target.cost.time(slow) > 10_000 and target.falls_back(slow) and target.stops_at(lost)


@pytest.mark.parametrize("name", NPUS)
def test_forms_for_micro_stay_away_from_the_npu(name):
    data = coded(lambda op, x: op.EXP(op.MUL(op.GELU(x), op.TRANSPOSE(x, [1, 0]))), (8, 8))
    assert run_passes(data, None, "micro")[1].rewrites
    assert not run_passes(data, None, name)[1].rewrites


WHOLE = "effnet_dyn gelu_chain gru_unroll mish mnv3 tcn_dyn yolo"


@needs_shared
@pytest.mark.parametrize("model", WHOLE.split())
def test_a_sample_that_was_whole_gets_no_slower(model):
    before = (SHARED / f"models/quantized/{model}_int8.tflite").read_bytes()
    left, cycles = in_vela(run_passes(before, None, "ethos-u55")[0])
    share = {"gelu_chain": 0.3, "tcn_dyn": 0.6}.get(model, 1)
    assert left == [] and cycles <= share * in_vela(before)[1]


ISLANDS = "hard_swish_island_16x8 kwt_native_int8 kwt_native_16x8"


@needs_shared
@pytest.mark.parametrize("model", ISLANDS.split())
def test_a_sample_with_float_islands_comes_whole_onto_the_npu(model):
    name = "ethos-u85" if model == "kwt_native_16x8" else "ethos-u55"
    before = (SHARED / f"models/quantized/{model}.tflite").read_bytes()
    assert in_vela(run_passes(before, None, name)[0], name)[0] == []
