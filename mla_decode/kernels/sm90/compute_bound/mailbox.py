"""How the scorer hands its results to the two accumulating warpgroups.

There is a message for each tile, with its weights, and one at a split's end, with the factors that
finish its rows. Two slots take turns. A slot is free once the stage of two steps ago is empty.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from ..pipeline import Pipeline, allocate_barriers
from ..planes import is_narrow, swizzled, value_type

FLAT = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
ONE_EACH = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))
P_SCALE_LOG2 = gl.constexpr(7)  # weights come 2^7 too large, which keeps small ones alive in fp16


# The kinds of message. The last two have factors.
TILE, TILE_AFTER_RESCALE, FINISH = gl.constexpr(0), gl.constexpr(1), gl.constexpr(2)


class Destination(NamedTuple):
    """Of a split's rows. The accumulating warps have no registers to spare for the schedule."""

    first_row: gl.tensor
    rows: gl.tensor
    is_partial: gl.tensor
    more: gl.tensor  # whether other splits follow. If not, the notes go on with the range's ends.


class Mailbox(NamedTuple):
    weights: gl.shared_memory_descriptor  # (2, ...): shaped like the scores
    factors: gl.shared_memory_descriptor  # (2, block_m), on the accumulator
    kinds: gl.shared_memory_descriptor  # (2, 1)
    notes: gl.shared_memory_descriptor  # (2, 16), of a split's last message: see `Destination`
    ready: gl.shared_memory_descriptor  # an mbarrier for each slot


@gluon.constexpr_function
def tokens_axis(spec: gl.constexpr) -> int:
    """Of the scores. What must be unpacked has to be a product's left operand, in registers."""
    return 0 if is_narrow(spec) else 1


@gluon.constexpr_function
def warpgroup_layout(columns: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@gluon.jit
def allocate_mailbox(S: gl.constexpr) -> Mailbox:
    gl.static_assert(S.block_m == 64 and S.block_n == (64 if is_narrow(S) else 32))
    return Mailbox(
        gl.allocate_shared_memory(value_type(S.kv.latent), [2, 64, S.block_n], swizzled(S.block_n)),
        gl.allocate_shared_memory(gl.float32, [2, S.block_m], FLAT),
        gl.allocate_shared_memory(gl.int32, [2, 1], FLAT),
        gl.allocate_shared_memory(gl.int32, [2, 16], FLAT),
        allocate_barriers(2, 1),
    )


@gluon.jit
def await_slot(pipeline: Pipeline, step: gl.tensor, S: gl.constexpr) -> None:
    """Every split starts with two stages of Q or more, so this holds across splits too."""
    mbarrier.wait(pipeline.empty.index((step - 2) % S.stages), ((step - 2) // S.stages) & 1)


@gluon.jit
def post(mailbox: Mailbox, message: gl.tensor, wanted: gl.tensor) -> None:
    """All of the scorer's warps must have passed a barrier since they wrote it."""
    mbarrier.arrive(mailbox.ready.index(message & 1), pred=wanted)


@gluon.jit
def set_kind(mailbox: Mailbox, slot: gl.tensor, kind: gl.tensor) -> None:
    mailbox.kinds.index(slot).store(gl.zeros([1], gl.int32, ONE_EACH) + kind)


@gluon.jit
def receive(mailbox: Mailbox, message: gl.tensor) -> gl.tensor:
    """Wait for a message, and return its kind."""
    mbarrier.wait(mailbox.ready.index(message & 1), (message >> 1) & 1)
    return gl.max(mailbox.kinds.index(message & 1).load(ONE_EACH), 0)
