import os

import pytest

import circlepass
from circlepass.formats import load
from circlepass.ir import DType, Value
from tests.support import build, run_passes, weights
from tests.support.models import graph_of

PASS, SHAPE = "read_variables_first", (1, 2, 2, 4)


def handle(op, name):
    return op.node("VAR_HANDLE", [], {"shared_name": name}, like=[Value(DType.RESOURCE, ())]).output


def streaming(*names, between=lambda op: None):
    """Each layer adds what it gave on the run before."""

    def start(op):
        for name in sorted({*names}):
            op.node("ASSIGN_VARIABLE", [handle(op, name), op.constant(weights(*SHAPE))], like=[])
        return []

    def body(op, x):
        op.node("CALL_ONCE", [], {"init_subgraph": graph_of(start)}, like=[])
        for name in names:
            state = handle(op, name)
            x = op.TANH(op.ADD(op.READ_VARIABLE(state, like=x), x))
            op.node("ASSIGN_VARIABLE", [state, x], like=[])
            between(op)
        return op.SIN(x)

    return build(body, SHAPE)


def accesses(data):
    nodes = load(run_passes(data, PASS)[0]).main.nodes
    return "".join(node.op[0] for node in nodes if node.op.endswith(("VARIABLE", "ONCE")))


def test_a_read_passes_only_writes_to_other_variables():
    assert accesses(streaming("a", "b", "c")) == "CRRRAAA"
    assert accesses(streaming("a", "b", "a")) == "CRRAARA"


def test_no_read_passes_an_operator_that_may_write_anything():
    def call(op):
        op.node("CALL_ONCE", [], {"init_subgraph": graph_of(lambda op: [])}, like=[])

    assert accesses(streaming("a", "b", between=call)) == "CRACRAC"


@pytest.mark.sweep
def test_the_gpu_then_takes_all_the_arithmetic(monkeypatch):
    driver = os.environ.get("CIRCLEPASS_TEST_VULKAN") or pytest.skip("there is no Vulkan driver")
    monkeypatch.setenv("VK_ICD_FILENAMES", driver)
    check = circlepass.optimize(streaming("a", "b", "c"), target="gpu").report.verification
    assert (check.status, check.runtime) == ("verified", "gpu")
    # These are the CALL_ONCE, and each variable's handle, read and write.
    assert "; the CPU keeps 10 operators" in " ".join(check.notes)
