"""A TensorList, as a Keras RNN fills in its loop, becomes one tensor with an axis for the items.

A size that is open when the list is made, such as the batch, starts as 1. The list is broadcast
to each item that is put in, which after the first is a plain copy.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from circlepass.analysis.attributes import attributes, require_expressed
from circlepass.ir import DYNAMIC, FLEX, DType, Graph, Node, Shape, Value
from circlepass.ir.copying import Copier, reachable_graphs
from circlepass.ir.model import execution_order
from circlepass.ops import Builder, partial_ints
from circlepass.passes.common.custom import take_over
from circlepass.passes.convert.flex.forms import PLAIN
from circlepass.passes.convert.flex.sizes import Size, as_int32, cast, listed, shape_of, sizes_of
from circlepass.rewrite import MatchFailure, Numbers, Patch, Rule, Stage, require
from circlepass.rewrite.surgery import Namer, remove_dead

_LIST = FLEX + "TensorList"
_MAKERS = _LIST + "Reserve", _LIST + "FromTensor"


class _List(NamedTuple):
    tensor: Value
    item: Shape
    """The items' shape, with DYNAMIC where the list's maker lets them differ."""
    is_exact: bool
    """Whether each item is known to have the very shape that it has in the tensor."""

    @property
    def shape(self) -> Shape:
        """The shape that the tensor has whatever is put in."""
        return shape_of(self.tensor)[0], *self.item

    def blank(self) -> Value:
        return Value(self.tensor.dtype, self.shape)


def _lists(values: Iterable[Value]) -> list[Value]:
    return [each for each in values if each.dtype is DType.VARIANT]


def _an_item(source: Value) -> tuple[DType, int]:
    """The type and rank of a list's items, from the operators that put them in or read them."""
    pending = [source]
    for value in pending:
        for node in value.users:
            kind = node.op.removeprefix(_LIST)
            item = node.input(2) if kind == "SetItem" else next(iter(node.outputs), value)
            if kind in ("SetItem", "GetItem", "Stack") and item.rank is not None:
                return item.dtype, item.rank - (kind == "Stack")
            if node.op == "WHILE":
                for group in (node.outputs, *(graph.inputs for graph in node.subgraphs)):
                    pending += [b for a, b in zip(node.inputs, group, strict=False) if a is value]
    raise MatchFailure("the rank of this list's items is not known", source)


class _Translation:
    """Translates the operators of one graph that touch lists."""

    def __init__(self, op: Builder) -> None:
        self._op = op
        self.lists: dict[Value, _List] = {}
        self.results: dict[Value, Value] = {}
        """The new values for the results that are no lists."""

    def add(self, node: Node) -> None:
        for value in _lists(node.inputs):
            require(value in self.lists, "this list is not made here", value)
        operands = [self.lists.get(v) or self.results.get(v, v) for v in node.inputs]
        if node.op == "WHILE":
            results = self._loop(node, operands)
        else:
            places = [n for n, each in enumerate(operands) if isinstance(each, _List)]
            kind = node.op.removeprefix(_LIST)
            require(kind in _KINDS, f"no builtin can replace {node.kind} on a list")
            translate, count = _KINDS[kind]
            is_sound = (len(operands), len(node.outputs)) == (count, 1) and all(node.inputs)
            is_sound &= places == ([] if node.op in _MAKERS else [0])
            require(is_sound, f"this {node.kind} has the wrong operands")
            require_expressed(node, ("num_elements", "resize_if_index_out_of_bounds"))
            results = [translate(self, node, *operands)]
        for old, new in zip(node.outputs, results, strict=True):
            require(isinstance(new, _List) == (old.dtype is DType.VARIANT), "the types differ", old)
            if isinstance(new, _List):
                require(new.tensor.dtype in PLAIN, "no builtin puts items of this type", old)
                self.lists[old] = new
            else:
                self.results[old] = new

    def _reserve(self, node: Node, sizes: Value, count: Value) -> _List:
        op, (dtype, rank) = self._op, _an_item(node.output)
        known = (partial_ints(sizes) if sizes.rank == 1 else None) or (DYNAMIC,) * rank
        require(len(known) == rank, "the items do not have the list's rank", sizes)
        require(sizes.rank in (0, 1), "the rank of this list's items is not known", sizes)
        computed = op.ABS(as_int32(op, sizes))
        start = [op.GATHER(computed, axis) if n is None else abs(n) for axis, n in enumerate(known)]
        item = tuple(DYNAMIC if size is None or size < 0 else size for size in known)
        zeros = op.FILL(listed(op, [self._scalar(count), *start]), op.constant(0, dtype))
        return _List(zeros, item, DYNAMIC not in item)

    def _from_tensor(self, _: Node, tensor: Value, sizes: Value) -> _List:
        known = sizes.ints if sizes.rank == 1 else None
        return _List(tensor, known or (DYNAMIC,) * (len(shape_of(tensor)) - 1), True)

    def _set_item(self, node: Node, old: _List, index: Value, item: Value) -> _List:
        op, is_fixed = self._op, DYNAMIC not in old.item
        grows = attributes(node).get(b"resize_if_index_out_of_bounds")
        require(not grows, "this list grows as items are put in", node.output)
        require(item.rank == len(old.item), "this item does not have the list's rank", item)
        tensor, whole = op.EXPAND_DIMS(item, 0), old.tensor
        if old.shape[0] != 1:
            if not is_fixed:
                sizes = [sizes_of(op, whole)[0], *sizes_of(op, item)]
                whole = op.BROADCAST_TO(whole, listed(op, sizes))
            start = listed(op, [self._scalar(index), *[0] * len(old.item)])
            tensor = op.DYNAMIC_UPDATE_SLICE(whole, tensor, start)
        return _List(tensor, old.item, is_fixed)

    def _get_item(self, node: Node, source: _List, index: Value, _: Value) -> Value:
        require(source.is_exact, "the items of this list may differ in shape", node.inputs[0])
        return self._op.GATHER(source.tensor, self._scalar(index))

    def _stack(self, _: Node, source: _List, sizes: Value) -> Value:
        """Where nothing was put in, `sizes` decide those that were open."""
        op, tensor = self._op, source.tensor
        if source.is_exact or sizes.rank == 0 or sizes.ints == source.item:
            return cast(op, tensor, tensor.dtype)
        wanted = op.CONCATENATION([DYNAMIC], as_int32(op, sizes), axis=0)
        shape = op.SELECT_V2(op.LESS(wanted, 0), op.SHAPE(tensor, out_type=DType.INT32), wanted)
        return op.BROADCAST_TO(tensor, shape, like=Value(tensor.dtype, source.shape))

    def _length(self, _: Node, source: _List) -> Value:
        return self._op.GATHER(self._op.SHAPE(source.tensor, out_type=DType.INT32), 0)

    def _scalar(self, number: Value) -> Size:
        if number.ints:
            return number.ints[0]
        return number if number.rank == 0 else self._op.RESHAPE(number, [])

    def _loop(self, node: Node, operands: list[_List | Value]) -> list[_List | Value]:
        graphs = {key: node.option(key) for key in ("body_subgraph", "cond_subgraph")}
        body, condition = graphs.values()
        require(body and condition, "this loop lacks a subgraph")
        groups = node.outputs, body.inputs, body.outputs, condition.inputs
        require({*map(len, groups)} == {len(operands)}, "this loop's subgraphs do not fit it")
        inner = [each for graph in reachable_graphs([body, condition]) for each in graph.nodes]
        has_state = any(each.is_stateful and not each.subgraphs for each in inner)
        require(not has_state, "this loop has state or side effects", node.output)
        carried = {
            place: each if DYNAMIC not in each.item or is_kept else each._replace(is_exact=False)
            for place, each in enumerate(operands)
            if isinstance(each, _List)
            for is_kept in [body.outputs[place] is body.inputs[place]]
        }
        results = self._op.node(
            "WHILE",
            [each.tensor if isinstance(each, _List) else each for each in operands],
            {key: _with_tensors(graph, carried) for key, graph in graphs.items()},
            [carried[n].blank() if n in carried else old for n, old in enumerate(node.outputs)],
        ).outputs
        return [carried[n]._replace(tensor=v) if n in carried else v for n, v in enumerate(results)]


def _with_tensors(original: Graph, carried: Mapping[int, _List]) -> Graph:
    """A copy of a loop's subgraph, whose inputs at the places in `carried` are lists."""
    op = Builder()
    graph, translation = Copier().graph(original), _Translation(op)
    lists, results = translation.lists, translation.results
    lists |= {graph.inputs[n]: each._replace(tensor=each.blank()) for n, each in carried.items()}
    for node in graph.nodes:
        if _lists((*node.inputs, *node.outputs)):
            first = len(op.nodes)
            translation.add(node)
            graph.remove(node)
            for new in op.nodes[first:]:
                new.lineage = node.lineage
                graph.add(new, node.position)
    for old, result in results.items():
        graph.redirect(old, result)
    for place, value in enumerate(graph.outputs):
        before, after = carried.get(place), lists.get(value)
        is_alike = before and after and before.shape == after.shape
        require(value.dtype is not DType.VARIANT or is_alike, "this loop swaps a list", value)
    results |= {old: each.tensor for old, each in lists.items()}
    graph.set_interface(*([results.get(v, v) for v in vs] for vs in (graph.inputs, graph.outputs)))
    remove_dead(graph, op.nodes)
    namer = Namer(graph)
    for value in graph.values:
        namer.name(value, "list")
    return graph


_KINDS: dict[str, tuple[Callable[..., _List | Value], int]] = {
    "Reserve": (_Translation._reserve, 2),
    "FromTensor": (_Translation._from_tensor, 2),
    "SetItem": (_Translation._set_item, 3),
    "GetItem": (_Translation._get_item, 3),
    "Stack": (_Translation._stack, 2),
    "Length": (_Translation._length, 1),
}
"""Each translator comes with the number of its operands."""


def _connected(root: Node) -> list[Node]:
    """The operators that share a list with `root`. A list's maker may go on serving others."""
    found = [root]
    for node in found:
        near = [value.producer for value in _lists(node.inputs) if value.producer]
        if node.op not in _MAKERS:
            near += [user for value in _lists(node.outputs) for user in value.users]
        found += [each for each in dict.fromkeys(near) if each not in found]
    return execution_order(found)


class TensorLists(Rule):
    """Turn the Flex TensorList operators of an RNN into builtins, keeping a dynamic batch."""

    name = "resolve_flex_tensor_lists"
    roots = ("WHILE", _LIST + "GetItem", _LIST + "Length", _LIST + "Stack")
    stage = Stage.PREPARE
    numbers = Numbers.QUANTIZED
    shares = True

    def rewrite(self, op: Patch, node: Node) -> None:
        nodes = _connected(node) if _lists(node.inputs) else []
        translation = _Translation(op)
        # A list that comes from outside is translated from there, with this whole graph.
        if nodes and all(value.producer for each in nodes for value in _lists(each.inputs)):
            for each in nodes:
                for value in _lists(each.outputs):
                    require(not value.is_visible, "this list leaves its graph", value)
                translation.add(each)
                op.take_state(each)  # Any loop with a custom operator in it seems to have some.
                op.stop_at(*(v for v in each.inputs if v.producer not in nodes))
            take_over(op, translation.results)
