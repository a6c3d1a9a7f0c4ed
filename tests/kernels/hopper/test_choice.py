"""What the host chooses for a call on Hopper, where only a benchmark would show a wrong choice."""

import pytest
import torch

from mla_decode import BlockTable, Contiguous, DenseCache, TopK
from mla_decode.api.decoding import flatten_call
from mla_decode.kernels.hopper.arguments import Eviction, choose_eviction
from mla_decode.kernels.hopper.choice import COMPUTE_BOUND, PREFILL, default_choice
from mla_decode.problem.describe import describe_call
from tests.support.cases import DEVICE


def _repeated(*shape, dtype=torch.bfloat16):
    """It takes the memory of one row."""
    return torch.zeros(shape[-1], dtype=dtype, device=DEVICE).expand(shape)


def _problem(addressing, batch, heads, length, slots, q_len=1, with_max_scores=False):
    ints = {"dtype": torch.int32, "device": DEVICE}
    where = {
        "contiguous": Contiguous(torch.zeros(batch + 1, **ints)),
        "paged": BlockTable(torch.zeros(batch, length, **ints), torch.zeros(batch, **ints)),
        "topk": TopK(torch.zeros(batch, length, **ints)),
    }[addressing]
    q, cache = _repeated(batch * q_len, heads, 576), DenseCache(_repeated(slots, 1, 576))
    operands, options, factors = flatten_call(q, cache, where, 1.0, return_lse=True)
    if with_max_scores:
        operands = operands._replace(max_scores=q.new_empty(q.shape[:2], dtype=torch.float32))
    return describe_call(operands, options, factors)


@pytest.mark.parametrize(("heads", "expected"), [(16, (PREFILL, 132)), (128, (COMPUTE_BOUND, 66))])
def test_a_sparse_prefill_takes_every_sm(pretend, heads, expected):
    pretend("sm_90", 132)
    problem = _problem("topk", 4096, heads, 2048, 32768, with_max_scores=True)
    assert default_choice(problem) == expected


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        (("contiguous", 64, 16, 1024, 2**16), Eviction.FIRST),
        (("contiguous", 64, 16, 8192, 2**19), Eviction.NORMAL),
        (("paged", 64, 16, 8192, 2**19), Eviction.NORMAL),
        (("paged", 64, 128, 2**17, 2**22), Eviction.FIRST),  # an engine's wide table and large pool
        (("paged", 16, 16, 8192, 2**22, 256), Eviction.NORMAL),  # several passes over each sequence
        (("topk", 64, 16, 2048, 2**22), Eviction.FIRST),
        (("topk", 4096, 16, 2048, 2**22), Eviction.NORMAL),  # a prefill in an engine's pool
        (("topk", 4096, 16, 2048, 2**15), Eviction.LAST),
    ],
    ids=str,
)
def test_keys_leave_l2_first_only_if_nobody_needs_them_later(pretend, call, expected):
    pretend("sm_90", 132)
    problem = _problem(*call)
    assert choose_eviction(problem, default_choice(problem).tiling) == expected
