import gzip
import random
import struct

import pytest
from ai_edge_litert import schema_py_generated as schema

from circlepass import ModelError, load, optimize
from circlepass.formats import reader
from circlepass.ir import DType
from tests.support import build, raw, samples, tensor
from tests.support.fuzzing import exercise
from tests.support.models import graph_of

MODEL = samples.gelu_model()

FOREIGN = {
    "empty": b"",
    "Git LFS": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n",
    "gzip": gzip.compress(MODEL),
    ".task bundle": b"\0\0" + samples.with_zip(b"", **{"model.tflite": MODEL}),
    "ONNX": b"\x08\x08\x12\x07pytorch\x1a\x052.1.0",
    "web page": b"\n<!DOCTYPE html><html>",
    "neither identifier": b"just some text, and no model",
}


@pytest.mark.parametrize("cause", FOREIGN)
def test_a_foreign_file_is_requested(cause):
    with pytest.raises(ModelError, match=cause):
        load(FOREIGN[cause])


@pytest.mark.parametrize(
    "data", [MODEL, *samples.varied_models()[-2:]], ids=["plain", "outside", "npu"]
)
def test_a_file_cut_anywhere_is_refused(data):
    """But for the padding after the last weight."""
    for size in range(8, len(data) - 16 * data.endswith(bytes(16)), 7):
        with pytest.raises(ModelError, match="cut short"):
            load(data[:size])


def test_a_cut_zip_is_refused():
    with pytest.raises(ModelError, match="zip"):
        load(samples.with_zip(MODEL, labels=b"cat")[:-10])


def first(model):
    return model.subgraphs[0].operators[0]


def weights_of(model):
    return model.subgraphs[0].tensors[first(model).inputs[1]]


DAMAGE = {
    "tensor 999": lambda m: setattr(first(m), "inputs", [999]),
    "tensor -2": lambda m: setattr(m.subgraphs[0], "outputs", [-2]),
    "buffer 999": lambda m: setattr(weights_of(m), "buffer", 999),
    "operator code 99": lambda m: setattr(first(m), "opcodeIndex", 99),
    "needs 4,000,000,000,000 bytes": lambda m: setattr(weights_of(m), "shape", [10**6] * 2),
    "has the shape": lambda m: setattr(weights_of(m), "shape", [-8, -8]),
    "more than 32 dimensions": lambda m: setattr(weights_of(m), "shape", [1] * 33),
    "cycle": lambda m: setattr(first(m), "inputs", m.subgraphs[0].outputs),
    "no subgraph": lambda m: setattr(m, "subgraphs", []),
    "buffer 1 ends at byte": lambda m: vars(m.buffers[1]).update(offset=1 << 40, size=1),
    "operator code 9999 is unknown": lambda m: setattr(m.operatorCodes[0], "builtinCode", 9999),
    "tensor type 99 is unknown": lambda m: setattr(weights_of(m), "type", 99),
    "member 200 of union BuiltinOptions": lambda m: setattr(first(m), "builtinOptionsType", 200),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_damage_is_requested(cause):
    model = raw.unpack(MODEL)
    DAMAGE[cause](model)
    with pytest.raises(ModelError, match=cause):
        load(raw.repack(model))


MALFORMED = {
    "too few inputs": lambda m: setattr(first(m), "inputs", [-1, *first(m).inputs[1:]]),
    "of TANH are malformed": lambda m: setattr(m.subgraphs[0].operators[-1], "inputs", [0, 0]),
    "out of range": lambda m: setattr(m.subgraphs[0].tensors[0], "shape", [2**30, 2**30, 8]),
    "which subgraph": lambda m: setattr(m.operatorCodes[0], "builtinCode", 206),
}


@pytest.mark.parametrize("cause", MALFORMED)
def test_a_malformed_operator_is_carried_and_its_graph_left_alone(cause):
    model = raw.unpack(MODEL)
    MALFORMED[cause](model)
    report = optimize(raw.repack(model), ["fuse_gelu"]).report
    assert not report.changed
    assert cause in report.notes[0]


def test_a_field_newer_than_the_bindings_is_refused_by_name():
    class Newer(schema.FullyConnectedOptionsT):
        def Pack(self, builder):
            builder.StartObject(31)
            builder.PrependInt32Slot(30, 1, 0)
            return builder.EndObject()

    model = raw.unpack(MODEL)
    first(model).builtinOptions = Newer()
    with pytest.raises(ModelError, match="field 30 of table FullyConnectedOptions"):
        load(raw.repack(model))


def test_subgraphs_that_call_each_other_are_refused():
    model = raw.unpack(samples.looping_model())
    first(model).builtinOptions.bodySubgraphIndex = 0
    with pytest.raises(ModelError, match="cycle"):
        load(raw.repack(model))


def test_nesting_has_a_limit():
    inputs = tensor([1], DType.BOOL), (2,)

    def nested(depth):
        def body(op, condition, x):
            if not depth:
                return op.TANH(x)
            inner = graph_of(nested(depth - 1), *inputs)
            return op.IF(condition, condition, x, then_subgraph=inner, else_subgraph=inner, like=x)

        return body

    assert exercise(build(nested(64), *inputs), rewrite=True)
    with pytest.raises(ModelError, match="nested more than 64 deep"):
        load(build(nested(65), *inputs))


def test_the_number_of_operators_has_a_limit(monkeypatch):
    monkeypatch.setattr(reader, "MAX_OPERATORS", 10)
    with pytest.raises(ModelError, match="14 operators; the limit is 10"):
        load(MODEL)


def test_shared_tables_cannot_unfold_without_end():
    class Shared(schema.TensorT):
        offset = None

        def Pack(self, builder):
            self.offset = self.offset or super().Pack(builder)
            return self.offset

    model = raw.unpack(MODEL)
    model.subgraphs[0].tensors += [Shared(name="n" * 100_000)] * 10_000
    with pytest.raises(ModelError, match="over and over"):
        load(raw.repack(model))


@pytest.mark.parametrize("number", range(len(samples.varied_models())))
@pytest.mark.sweep
def test_mutated_files_are_read_or_refused(number):
    rng, original, outcomes = random.Random(number), samples.varied_models()[number], set()
    for attempt in range(400):
        data = bytearray(original)
        for _ in range(rng.randint(1, 3)):
            word = rng.choice([0, 1, 2, 3, 5, 255, 2**31 - 1, 2**32 - 1, rng.getrandbits(32)])
            struct.pack_into("<I", data, 4 * rng.randrange(2, len(data) // 4), word)
        outcomes.add(exercise(bytes(data), rewrite=attempt % 2))
    assert outcomes == {True, False}
