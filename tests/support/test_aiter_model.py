"""The model of aiter does what its real first stage was seen to do under emulation."""

import pytest
import torch

from tests.support import aiter_model

FP8 = torch.float8_e4m3fn


def first_stage(q, cache, lengths):
    """The output for sequences that lie end to end. On one CU, none of them is split."""
    model, batch = aiter_model.Model(cores=1), len(lengths)
    sizes = model.info(batch, 1, 16, FP8, FP8, False)
    pointers, work_indptr, work, *maps = (torch.empty(size, dtype=dtype) for size, dtype in sizes)
    qo_indptr, ones = torch.arange(batch + 1).int(), torch.ones(batch).int()
    kv_indptr = torch.tensor([0, *lengths]).cumsum(0).int()
    model.plan(
        qo_indptr, kv_indptr, ones, 16, 1, False, pointers, work, work_indptr, *maps,
        max_seqlen_qo=1, uni_seqlen_qo=1, dtype_q=FP8, dtype_kv=FP8,
    )  # fmt: skip
    out, scale = torch.empty(batch, 16, 512, dtype=torch.bfloat16), torch.ones(1)
    model.stage1(
        q.to(FP8), cache.to(FP8)[:, None, None], qo_indptr, kv_indptr,
        torch.arange(len(cache)).int(), ones, None, pointers, work_indptr, work, 1, 1, 1, 1.0,
        torch.empty(0, 1, 16, 512), torch.empty(0, 1, 16, 1), out, scale, scale,
    )  # fmt: skip
    return out.double()


@pytest.mark.parametrize(("peak", "surviving"), [(0, 0), (127, 0), (128, 128), (300, 256)])
def test_only_tiles_before_a_peak_keep_their_small_weights(peak, surviving):
    q, cache = torch.zeros(1, 16, 576), torch.zeros(384, 576)
    q[..., 512], cache[:, :512] = 1, 1
    cache[peak, :512], cache[peak, 512] = 0, 8  # exp(-8) rounds to zero in e4m3
    small = torch.tensor(-8.0, dtype=torch.float64).exp()
    expected = (surviving * small / (1 + 383 * small)).expand(1, 16, 512)
    torch.testing.assert_close(first_stage(q, cache, [384]), expected, rtol=5e-3, atol=0)


def test_a_nan_in_slot_0_spoils_pieces_that_end_inside_a_tile():
    lengths = [128, 256, 100]
    cache = torch.ones(sum(lengths), 576)
    cache[0] = torch.nan
    out = first_stage(torch.zeros(3, 16, 576), cache, lengths)
    assert out[0].isnan().all() and (out[1] == 1).all() and out[2].isnan().all()
