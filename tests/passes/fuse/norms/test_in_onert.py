"""The kernels differ from the operators' definitions, so what is emitted runs in onert itself."""

import numpy as np

from tests.passes.fuse.norms.spellings import layernorm, rmsnorm
from tests.passes.fuse.norms.test_fuse_rope import ROW, ROWS, SHAPE, rope
from tests.support import build, ops_of, run, run_passes, weights
from tests.support.runtimes import run_all

CASES = [
    (layernorm, (2, 3, 8), "RMS_NORM"),
    (layernorm, (2, 2, 3, 8), "RMS_NORM"),
    (layernorm, (3, 8), "RMS_NORM"),
    (lambda op, x: layernorm(op, x, g=weights(1, 1, 8)), (2, 3, 8), "RMS_NORM"),
    (lambda op, x: layernorm(op, x, axes=[1, 2], g=weights(3, 8)), (2, 3, 8), "RMS_NORM"),
    (lambda op, x: rmsnorm(op, op.MUL(x, 1e-4), eps=0), (2, 3, 8), "RMS_NORM"),
    (lambda op, x: rope(op, x, ROW), SHAPE, "ROPE"),
    (lambda op, x: rope(op, x, (8,)), SHAPE, "ROPE"),
    (lambda op, x: rope(op, x, ROWS), SHAPE, "SPLIT"),
    (lambda op, x: rope(op, x, ROW), (-1, 2, 4, 8), "SPLIT"),
    (layernorm, (-1, -1, 8), "RSQRT"),
]


def test_onert_computes_what_the_chains_did():
    jobs, wanted = [], []
    for body, shape, kind in CASES:
        data, inputs = (
            build(body, shape, format="circle"),
            [weights(*(3 if size < 0 else size for size in shape))],
        )
        after, _ = run_passes(data, ["fuse_layernorm", "fuse_rmsnorm", "fuse_rope"], "onert")
        assert kind in ops_of(after)
        jobs.append((after, inputs))
        wanted.append(run(data, inputs))
    for found, expected in zip(run_all("onert", jobs), wanted, strict=True):
        np.testing.assert_allclose(found[0].ravel(), expected[0].ravel(), atol=1e-5)
