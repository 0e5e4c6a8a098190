"""What a file says beside its graph, for the runtimes that go by it. No value changes."""

from circlepass.formats import has_unused_codes, move_inside, store_sizes, stored_sizes
from circlepass.ir import Graph, Model
from circlepass.ir.copying import Copier
from circlepass.ops import ShapeError, is_overstated, settle_shapes
from circlepass.rewrite import MatchFailure, ModelPass, Pass


class LowerVersions(ModelPass):
    def apply(self, model: Model) -> bool:
        overstated = [*filter(is_overstated, model.nodes())]
        for node in overstated:
            node.version = None
        # A runtime also looks up the operator codes that nothing uses.
        has_unused = has_unused_codes(model)
        if overstated or has_unused:
            model.drop_spare()
        return bool(overstated or has_unused)


class WeightsInside(ModelPass):
    waits = True

    def apply(self, model: Model) -> bool:
        if is_moved := move_inside(model):
            model.drop_spare()
        return is_moved


class StoredSizes(ModelPass):
    waits = True

    def apply(self, model: Model) -> bool:
        return sum(map(self._correct, model.entry_graphs)) > 0

    def _correct(self, graph: Graph) -> bool:
        stored = stored_sizes(graph)
        if stored.keys().isdisjoint(graph.inputs):
            return False
        copier = Copier()
        fixed = copier.graph(graph)
        for value in stored.keys() & graph.inputs:
            copier.value(value).resize(stored[value])
        try:
            settle_shapes(fixed)
        except ShapeError as error:
            raise MatchFailure(f"the sizes stored for the inputs do not fit: {error}") from None
        is_changed = False
        for value, sizes in stored.items():
            real = copier.value(value).static_shape
            if real is not None and real != sizes and len(real) == len(sizes):
                store_sizes(value, real)
                is_changed = graph.changed = True
        return is_changed


PASSES = [
    Pass(
        "lower_operator_versions",
        "Give each operator no higher version than it needs, and drop unused operator codes.",
        LowerVersions,
    ),
    Pass(
        "move_weights_inside",
        "Store weights that lie after the flatbuffer inside it.",
        WeightsInside,
    ),
    Pass(
        "correct_stored_sizes",
        "Store for each dynamic dimension the size that follows from the inputs' stored sizes.",
        StoredSizes,
    ),
]
