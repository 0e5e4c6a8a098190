"""What an entry in the table of operators says. The entries are in `table/`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, ClassVar, TypeVar

from circlepass.ir import OPTION_DEFAULTS, DType, Node, Value
from circlepass.ir.options import STATEFUL
from circlepass.ops.indexing_map import Axes, Direct, IndexingMap, Regrouped

OPERATORS: dict[str, Operator] = {}


class Operator:
    """A subclass holds what a kind of operator shares. An instance is an entry in the table."""

    versions = ""
    """`VERSION@RUNTIME CONDITION; ...`, in the words of conditions.py. The first that holds is
    the stamp. Those after one with no condition are only met in files."""
    options = ""
    """The schema's table of options, where it is not named after the operator."""
    defaults: ClassVar[Mapping[str, Any]] = {}
    """Any other option that is not set counts as 0. A name has one default for all operators."""
    data = 0
    """The input that it works on, which gives the results their type."""
    all_data = False
    """Whether the other inputs are data too."""
    required: int | None = None
    """How many inputs it needs, if the later ones may be absent."""
    typed_like: int | None = None
    """The input that gives the results their type, if it is not the data."""
    result_type: DType | None = None
    type_option: str | None = None
    """This option chooses the result's type, whose default is then `result_type`."""
    axes: Axes | None = None
    """These give the indexing map, and let layout passes change the rank or the order of axes."""
    keeps_layout = False
    """Layout passes leave it alone: its kernels take only some ranks, axes or broadcasts."""
    rounds_by_place = False
    """An integer result may round another way if the same elements lie elsewhere."""

    is_commutative = False
    is_movement = False
    """It copies elements and computes nothing, so a result is quantized like its data."""
    is_same_typed = False
    """All its inputs have one type."""
    is_stateful = False
    is_circle_only = False
    clamps = False
    """Its fused activation is a clamp of the result in every runtime. Having the field is not
    enough: LiteRT ignores or refuses it on CONCATENATION and L2_NORMALIZATION, older kernels
    ignore it on TRANSPOSE_CONV, and in an LSTM it is the cell's."""
    copies_sizes = False
    """Its shape rule only passes sizes on or multiplies them, so it holds for symbols too."""

    function: Callable[..., Any] | None = None
    """What it computes for each element, from the inputs and then the `parameters`."""
    parameters: tuple[str, ...] = ()

    # The rest are methods, for the operators that have them.
    shape: Callable[..., Any] | None = None
    """It takes the node, and gives the shape of the one result, or a list for several."""
    evaluate: Callable[..., Any] | None = None
    """It takes the node and an array for each input, and gives the result, or a list."""
    trace: Callable[..., Any] | None = None
    """It takes a Tracer and the node, and gives what is known of the sizes that it computes."""
    lower: Callable[..., Any] | None = None
    """It takes a Builder and the node, and gives a float32 result in builtins, or None."""

    def __init__(self, ops: str, versions: str = "", **facts: Any) -> None:
        """Enter each of `ops`, with any `facts` in which they differ from their kind."""
        if unknown := [name for name in facts if not hasattr(self, name)]:
            raise TypeError(f"an entry has no {unknown[0]}")
        if known := sorted(OPERATORS.keys() & ops.split()):
            raise TypeError(f"{known[0]} has an entry already")
        vars(self).update(facts, versions=versions or self.versions)
        OPERATORS.update(dict.fromkeys(ops.split(), self))
        OPTION_DEFAULTS.update(self.defaults)
        STATEFUL.update(ops.split() if self.is_stateful else ())

    def dtype(self, node: Node) -> DType | list[DType]:
        """The type of the results, or a list where they differ."""
        if self.result_type is None:
            return node.inputs[self.data if self.typed_like is None else self.typed_like].dtype
        if self.type_option is None:
            return self.result_type
        return chosen_type(node, self.type_option, self.result_type)

    def data_places(self, node: Node) -> range:
        return range(len(node.inputs)) if self.all_data else range(self.data, self.data + 1)

    def indexing(self, node: Node) -> IndexingMap | None:
        """The indexing map of `node`, all of whose ranks are known."""
        return self.axes.indexing(node, self.data_places(node)) if self.axes else None


_Kind = TypeVar("_Kind", bound=type[Operator])
_BLANK = Operator("")


def entry(ops: str, versions: str = "", **facts: Any) -> Callable[[_Kind], _Kind]:
    """Enter `ops` as operators of the kind that is defined below."""

    def enter(kind: _Kind) -> _Kind:
        kind(ops, versions, **facts)
        return kind

    return enter


def entry_of(op: str) -> Operator:
    """An operator that is not in the table has an entry that says nothing."""
    return OPERATORS.get(op, _BLANK)


def of_kind(*kinds: type[Operator]) -> frozenset[str]:
    return frozenset(op for op, each in OPERATORS.items() if isinstance(each, kinds))


def having(fact: str) -> frozenset[str]:
    return frozenset(op for op, each in OPERATORS.items() if getattr(each, fact))


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


def data_position(op: str) -> int:
    return entry_of(op).data


def data(node: Node) -> Value:
    return node.input(entry_of(node.op).data)


def data_inputs(node: Node) -> list[Value]:
    """The inputs that are not axes, sizes or weights."""
    return [node.input(place) for place in entry_of(node.op).data_places(node)]


def indexing_map(node: Node) -> IndexingMap | None:
    """What each axis of the results of `node` reads, or None where that is not known."""
    if any(value and value.shape is None for value in (*node.inputs, *node.outputs)):
        return None
    try:
        found = entry_of(node.op).indexing(node)
    except (IndexError, ValueError):  # The ranks do not fit, which shape inference reports.
        return None
    return found if found is not None and len(found) == node.output.rank else None


def axis_sources(node: Node) -> list[Direct | None]:
    """The indexing map with only the axes that pass straight through. It is empty if unknown."""
    return [each if isinstance(each, dict) else None for each in indexing_map(node) or ()]


def passed_axes(node: Node, place: int = 0) -> dict[int, int]:
    """Where the axes of one input end up, if they stay whole. All count from the back."""
    found: dict[int, int] = {}
    rank, entries = node.inputs[place].rank or 0, indexing_map(node) or []
    for back, each in enumerate(reversed(entries), 1):
        if isinstance(each, Regrouped):
            found |= {axis - rank: -back for axis in each.whole[::-1] if axis - rank not in found}
        elif isinstance(each, dict) and place in each:
            found[each[place] - rank] = -back
    return found


def worked_axes(node: Node) -> list[int] | None:
    """The axes of its data that `node` reduces, joins, splits or moves along, if they are fixed."""
    axes, rank = entry_of(node.op).axes, data(node).rank
    along = None if axes is None or rank is None else axes.along(node, rank)
    return None if along is None else sorted(along)


def chosen_type(node: Node, option: str, default: DType, result: int = 0) -> DType:
    """The type that an option chooses. Runtimes go by the result's, where there is one."""
    return node.outputs[result].dtype if node.outputs else DType(node.options.get(option, default))
