import pytest

from tests.support import SILENT, assert_fires, assert_stays, build, ops_of, weights
from tests.support.layers import RELU, half, int8, plain
from tests.support.resizing import with_fixed_sizes

PASS = "share_fully_connected"


def layer(op, store=plain, units=5, depth=6):
    numbers = weights(units, depth) / (depth // 6)
    matrix = op.constant(numbers) if store is plain else store(op, numbers)
    bias = op.constant(weights(units))
    return lambda x, **options: op.FULLY_CONNECTED(x, matrix, bias, **options)


def unrolled(steps, store=plain, units=5):
    def body(op, x):
        shared, state = layer(op, store, units, x.shape[-1]), None
        for step in steps(op, x):
            gates = shared(step)
            if state is not None:
                gates = op.ADD(gates, op.FULLY_CONNECTED(state, weights(units, units), None))
            state = op.TANH(gates)
        return state

    return body


def unpacked(op, x):
    return op.node("UNPACK", [x], {"num": 3, "axis": 1}).outputs


def sliced(op, x):
    return [op.RESHAPE(op.SLICE(x, [0, n, 0], [-1, 1, -1]), [-1, x.shape[-1]]) for n in (2, 1, 0)]


@pytest.mark.parametrize("store", [plain, half, int8])
@pytest.mark.parametrize(("steps", "batch"), [(unpacked, 2), (sliced, -1)])
def test_the_input_products_of_all_steps_become_one(steps, batch, store):
    # The layer is large enough for the saving to pay for the new option keep_num_dims.
    data = with_fixed_sizes(build(unrolled(steps, store, 16), (batch, 3, 192)), [2])
    passes = None if steps is unpacked else PASS  # Slices would let a caller resize the steps.
    assert ops_of(assert_fires(data, passes))["FULLY_CONNECTED"] == 3


def test_steps_that_leave_rows_unread_stay():
    data = build(unrolled(lambda op, x: sliced(op, x)[1:]), (2, 3, 6))
    assert_stays(data, PASS, SILENT)


def test_a_layer_runs_once_on_two_views():
    def twice(**options):
        def body(op, x):
            shared = layer(op)
            viewed = shared(op.RESHAPE(x, [2, 2, 2, 6]), keep_num_dims=True, **options)
            return op.TANH(shared(x)), op.SIN(viewed)

        return build(body, (2, 4, 6))

    assert_fires(twice(), PASS, {"FULLY_CONNECTED": 1, "RESHAPE": 1, "SIN": 1, "TANH": 1})
    assert_stays(twice(**RELU), PASS, SILENT)
