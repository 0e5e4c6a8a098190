"""The order in which a streaming model reads and writes its variables."""

from circlepass.ir import Graph, Model, Node
from circlepass.rewrite import ModelPass


class ReadVariablesFirst(ModelPass):
    """Read variables before others are written, so that a delegate gets all the work between.

    LiteRT keeps the order of operators with side effects. A read that follows any write therefore
    cuts the graph in two, and a GPU takes only one part.
    """

    name = "read_variables_first"
    waits = True

    def apply(self, model: Model) -> bool:
        return sum(map(_hoist_reads, model.graphs)) > 0


def _hoist_reads(graph: Graph) -> bool:
    is_changed = False
    # This holds the first write to each variable since the last operator that may touch any.
    writes: dict[object, Node] = {}
    for node in graph.nodes:
        if node.is_pure or node.op == "VAR_HANDLE":
            continue
        if (variable := _variable(node)) is None:
            writes.clear()
        elif node.op == "ASSIGN_VARIABLE":
            writes.setdefault(variable, node)
        elif writes and variable not in writes:
            graph.remove(node)
            graph.add(node, next(iter(writes.values())).position - 1)
            is_changed = True
    return is_changed


def _variable(node: Node) -> object:
    """The name of the variable that `node` reads or writes, if it does and that is known."""
    is_access = node.op in ("ASSIGN_VARIABLE", "READ_VARIABLE")
    handle = node.input(0).made_by("VAR_HANDLE") if is_access else None
    return handle and (handle.option("container") or "", handle.option("shared_name") or "")
