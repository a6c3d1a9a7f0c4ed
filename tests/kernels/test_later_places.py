"""Every feature where a small call never takes it.

That is beyond the first Q block, beyond the sequences that one scan of the lengths reads, and in a
program's later splits. Each test runs a few forms. Every feature is on in one of them, and off in
another.
"""

import pytest
import torch

from tests.support.calls import Batch, Call, Form
from tests.support.cases import GPU, INTERPRETED

# No Q block divides the heads, so each starts at another. A token's heads fill more than two.
HEADS = 136 if GPU.is_gpu else 40
# In which a kernel reads several tiles.
TOKENS = 300 if GPU.is_gpu else 40 if INTERPRETED else 135

FORMS = {
    "bare": Form("fp8", 576, "contiguous", causal=False, ragged=False, lse=False),
    "paged": Form(
        "fp8", 576, "paged", sink=True, q_pair=True, out=torch.float32, strides="aligned"
    ),
    "top-k": Form("mxfp4", 576, "topk", sink=True, index_dtype=torch.int64),
    "shard": Form("bf16", 576, "indices", shard=(1, 3, 2)),
    "two caches": Form("v4.1-fp8", 512, "topk", extra="v4.1-fp4", sink=True, strides="aligned"),
    "invariant": Form(
        "fp16",
        512,
        "contiguous",
        batch_invariant=True,
        sink=True,
        ragged=False,
        q_dtype=torch.float16,
    ),
}

on_gfx950_too = pytest.mark.also_emulated("gfx950")


@pytest.fixture(params=FORMS)
def form(request):
    return FORMS[request.param]._replace(heads=HEADS)


def _has_qo_indptr(form):
    return form.ragged and form.addressing != "topk"


@pytest.mark.parametrize("partitions", [1, pytest.param(3, marks=on_gfx950_too)])
def test_beyond_the_first_q_block(engine, form, partitions):
    """A sequence with more rows than all of a partition's programs hold takes several passes."""
    q_len = 4 if GPU.is_gpu else 2
    batch = Batch([TOKENS], [q_len], holes=0.1 * (form.addressing in ("indices", "topk")))
    if partitions == 1:
        batch = batch._replace(max_sms=2)
    elif _has_qo_indptr(form):  # so that the rows of the long sequence do not start at 0
        batch = batch._replace(lengths=[3, TOKENS], q_lens=[1, q_len], padding=(1, 0))
    Call(form, batch._replace(partitions=partitions)).check(engine)


@on_gfx950_too
def test_beyond_the_first_scan_of_the_lengths(engine, form):
    size = 1100 if GPU.is_gpu else 133 if INTERPRETED else 261
    lengths = [0] * size
    lengths[1], lengths[-5:] = 7, [3, 2 * TOKENS, 0, 9, 1]
    batch = Batch(lengths, [1] * size, partitions=3)
    if _has_qo_indptr(form):
        q_lens = [0, 1] + [0] * (size - 7) + [2, 1, 1, 0, 1]
        batch = batch._replace(q_lens=q_lens, padding=(1, 2), stale=3)
    # Few heads, or the interpreter would spend its time on the rows of empty sequences.
    Call(form._replace(heads=3) if INTERPRETED else form, batch).check(engine)


@pytest.mark.parametrize("partitions", [1, pytest.param(2, marks=on_gfx950_too)])
def test_in_a_programs_later_splits(engine, form, partitions):
    """What one split leaves behind is far from what the next needs, as its scores are."""
    lengths = [TOKENS, 1, 0, TOKENS + 30, 5]
    q_lens = [1, 2, 1, 2, 1] if _has_qo_indptr(form) else [2] * 5
    batch = Batch(lengths, q_lens, pattern=("step", 120), block_powers=2, partitions=partitions)
    Call(form._replace(heads=5) if INTERPRETED else form, batch).check(engine)
