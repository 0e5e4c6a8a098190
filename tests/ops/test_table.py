"""What the table says of operators, held against the schemas and against LiteRT."""

import pytest

from circlepass.formats.dialects import DIALECTS
from circlepass.ir import CUSTOM, DYNAMIC
from circlepass.ops import CIRCLE_ONLY, Builder, axis_cuts
from circlepass.ops.entry import OPERATORS, Operator
from tests.support import tensor


def test_a_strided_slice_has_a_cut_for_each_axis():
    masks = {"shrink_axis_mask": 1, "new_axis_mask": 2, "ellipsis_mask": 4, "end_mask": 8}
    bounds = [-1, 0, 0, 1], [0] * 4, [1, 1, 1, 2]
    node = Builder().node("STRIDED_SLICE", [tensor((2, -1, 6)), *bounds], masks)
    assert axis_cuts(node) == [
        (0, slice(-1, None), 1, True),
        (None, slice(None), 1, False),
        (1, slice(None), DYNAMIC, False),
        (2, slice(1, None, 2), 3, False),
    ]


@pytest.mark.parametrize("op", [op for op in OPERATORS if not op.startswith(CUSTOM)])
def test_an_entry_fits_the_schemas(op):
    entry, dialect = OPERATORS[op], DIALECTS["circle" if op in CIRCLE_ONLY else "tflite"]
    assert dialect.has_operator(op)
    assert DIALECTS["tflite"].has_operator(op) != entry.is_circle_only
    named = {*entry.parameters, entry.type_option, entry.axes and entry.axes.option} - {None}
    assert named <= {*dialect.option_names(op)}
    assert not entry.options or dialect.options_table(op)


def test_a_second_entry_or_a_misspelt_fact_is_refused():
    with pytest.raises(TypeError, match="ADD has an entry already"):
        Operator("ADD")
    with pytest.raises(TypeError, match="no is_statefull"):
        Operator("CUSTOM:Counter", is_statefull=True)
