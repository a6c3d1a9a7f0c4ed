"""A cache of (sequences, length, width) whose length changes needs no further kernel or memory."""

import pytest
import torch

import mla_decode as mla
from mla_decode.api import submit
from mla_decode.kernels.cache_write import kernel as write_kernel
from mla_decode.problem.describe import describe_call
from tests.support.cases import DEVICE, Case, assert_exact, indptr, ints, make_cache, normal

ADDRESSINGS = ["contiguous", "indices", "paged", "topk"]


def _grown(kv_format, sequences, length, sliced):
    """A slice of a longer buffer that is NaN beyond it, or a tensor of its own."""
    values = torch.full((sequences, 40 if sliced else length, 576), torch.nan)
    values[:, :length] = normal(sequences, length, 576)
    cache = make_cache(values, kv_format)
    if kv_format == "mxfp4":
        scales = cache.scales.view(sequences, -1, 18)[:, :length] if sliced else cache.scales
        return mla.Mxfp4Cache(cache.data[:, :length], scales)
    return type(cache)(cache.data[:, :length], *list(vars(cache).values())[1:])


def _case(cache, addressing):
    sequences, length = cache.data.shape[:2]
    slots = ints(range(sequences * length)).flip(0)
    slots[1] = -1
    where = {
        "contiguous": mla.Contiguous(indptr([length] * sequences)),
        "indices": mla.TokenIndices(indptr([length] * sequences), slots),
        "paged": mla.BlockTable(
            ints(range(sequences)).flip(0)[:, None], ints([length - b for b in range(sequences)])
        ),
        "topk": mla.TopK(slots.view(sequences, length)),
    }
    q = normal(sequences, 2, 576).to(DEVICE).bfloat16()
    return Case(q, cache, where[addressing], {"sm_scale": 0.05})


def _decode(case, **options):
    return mla.decode(case.q, case.cache, case.addressing, **case.options, **options)


@pytest.mark.parametrize("sliced", [False, True], ids=["concatenated", "sliced"])
@pytest.mark.parametrize("addressing", ADDRESSINGS)
@pytest.mark.parametrize(("kv_format", "sequences"), [("bf16", 1), ("fp8", 4), ("mxfp4", 3)])
def test_every_length_has_one_variant(kv_format, sequences, addressing, sliced, monkeypatch):
    variants, run = set(), submit.run_decode

    def record(operands, options, factors, *rest):
        variants.add(describe_call(operands, options, factors).variant)
        return run(operands, options, factors, *rest)

    monkeypatch.setattr(submit, "run_decode", record)
    for length in 17, 18, 19:
        case = _case(_grown(kv_format, sequences, length, sliced), addressing)
        assert_exact(_decode(case, return_lse=True), case)
    assert len(variants) == 1


def test_the_kernels_read_a_slice(kernel):
    case = _case(_grown("bf16", 2, 19, sliced=True), "paged")
    assert_exact(kernel(case), case)


def test_indices_outside_a_slice_are_skipped_or_reported_as_given():
    case = _case(_grown("bf16", 2, 19, sliced=True), "topk")
    inside = _decode(case.replace(addressing=mla.TopK(ints([[20], [3]]))))
    wild = case.replace(addressing=mla.TopK(ints([[20, 38, -20], [2**31 - 1, 3, -(2**31)]])))
    assert torch.equal(_decode(wild), inside)
    with pytest.raises(ValueError, match=r"indices\[0, 1\] is 38, outside the cache's 38 slots"):
        _decode(wild, check_indices=True)
    pages = mla.BlockTable(ints([[-1], [2]]), ints([19, 19]))
    assert not _decode(case.replace(addressing=pages)).any()


def test_writes_to_a_growing_slice_share_one_kernel(monkeypatch):
    variants, write = set(), write_kernel.write_in_triton
    monkeypatch.setattr(write_kernel, "write_in_triton", lambda *a: variants.add(a[0]) or write(*a))
    buffer = torch.zeros(2, 20, 160, dtype=torch.bfloat16, device=DEVICE)
    expected = buffer.clone()
    for length in 9, 10, 11:
        tokens = normal(4, 160, seed=length).to(DEVICE).bfloat16()
        slots = ints([length - 1, 2 * length - 1, 2 * length, -1])
        mla.write_cache(mla.DenseCache(buffer[:, :length]), tokens, slots, backend="triton")
        expected[:, length - 1] = tokens[:2]
    assert torch.equal(buffer, expected) and len(variants) == 1
