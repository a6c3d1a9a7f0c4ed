"""Four warpgroups: a producer, a scorer, and two that accumulate and at the end combine."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...common.arguments import Batch, Queries, Results
from ..pipeline import PRODUCER_WARPS, allocate_pipeline
from ..planes import is_narrow
from ..producer import prefetch_extents, produce
from .accumulator import accumulate
from .mailbox import allocate_mailbox
from .scorer import score


@gluon.jit
def compute_bound_kernel(queries: Queries, batch: Batch, results: Results, S: gl.constexpr) -> None:
    prefetch_extents(batch, S)
    pipeline, mailbox = allocate_pipeline(3, S), allocate_mailbox(S)
    # The scorer has the rest of 512. If any is short of them, ptxas serializes all products.
    gl.warp_specialize(
        [
            (score, (queries, batch, results, pipeline, mailbox, S)),
            (accumulate, (batch, results, pipeline, mailbox, gl.constexpr(0), S)),
            (accumulate, (batch, results, pipeline, mailbox, gl.constexpr(1), S)),
            (produce, (queries, batch, results, pipeline, S)),
        ],
        [4, 4, PRODUCER_WARPS],
        [168, 168, 40] if is_narrow(S) else [160, 160, 40],
    )
