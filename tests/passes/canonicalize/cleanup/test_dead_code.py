from circlepass.formats import load
from tests.support import SILENT, assert_fires, assert_stays, build, raw, weights

DEAD = "remove_dead_code"


def beside(dead):
    def body(op, x, y):
        dead(op, y)
        return op.NEG(x)

    return build(body, (4,), (4,))


def test_dead_operators_go_with_their_weights_and_inputs_stay():
    data = beside(lambda op, y: op.call("CUSTOM:Erf", op.MUL(y, weights(1000, 4))))
    assert len(assert_fires(data, DEAD, {"NEG": 1})) < 1000


def test_operators_that_may_have_side_effects_stay():
    assert_stays(beside(lambda op, y: op.call("CUSTOM:Print", op.TANH(y), like=y)), DEAD, SILENT)
    assert_stays(
        beside(lambda op, y: op.node("ASSIGN_VARIABLE", [0, op.TANH(y)], like=[])), DEAD, SILENT
    )


def test_entries_that_nothing_uses_go():
    clean = build(lambda op, x: op.NEG(x), (4,))
    assert_stays(clean, DEAD, SILENT)
    model = raw.unpack(clean)
    model.subgraphs[0].tensors.append(raw.tflite.TensorT())
    model.operatorCodes.append(raw.tflite.OperatorCodeT())
    model.buffers.append(raw.tflite.BufferT())
    assert_stays(raw.repack(model), DEAD, SILENT)
    model.buffers.append(raw.tflite.BufferT(list(b"weights that nothing reads")))
    after = load(assert_fires(raw.repack(model), DEAD))
    assert not after.spare
    assert not after.main.spare
