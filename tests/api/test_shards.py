"""Results over parts of a context merge to the whole one's, or are refused."""

import pytest
import torch

from mla_decode import Contiguous, RoundRobin, TokenIndices, TopK, decode, merge_shards
from tests.support.cases import DEVICE, assert_exact, indptr, ints, make_case, normal


def _dealt(case, lengths, rank, ranks, block):
    """This rank's part of a contiguous case."""
    starts = case.addressing.kv_indptr.tolist()
    owned = [
        [start + at for at in range(length) if at // block % ranks == rank]
        for start, length in zip(starts, lengths, strict=False)
    ]
    where = TokenIndices(indptr(map(len, owned)), ints([slot for some in owned for slot in some]))
    shard = RoundRobin(rank, ranks, ints(lengths), block)
    return case.replace(addressing=where, options={**case.options, "shard": shard})


@pytest.mark.parametrize(("ranks", "block"), [(2, 1), (3, 16)])
def test_tokens_dealt_round_robin_under_a_causal_mask(engine, ranks, block):
    lengths = [100, 1, 195, 4]
    case = make_case(lengths, "fp8", q_lens=4, heads=4, q_gain=2)
    parts = [_dealt(case, lengths, rank, ranks, block) for rank in range(ranks)]
    results = [engine(part, check_indices=True) for part in parts]
    for result, part in zip(results, parts, strict=True):
        assert_exact(result, part)
    assert_exact(merge_shards(*zip(*results, strict=True)), case)


def test_a_sink_counts_once(engine):
    case, sink = (
        make_case([90], heads=4),
        torch.tensor([5, torch.inf, -torch.inf, 3], device=DEVICE),
    )
    spans = [0, 20], [20, 20], [20, 90]
    results = [engine(case.replace(addressing=Contiguous(ints(span)))) for span in spans]
    case.options["sink"] = sink
    assert_exact(merge_shards(*zip(*results, strict=True), sink=sink), case)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"shard": RoundRobin(2, 2, ints([9]))}, "cannot be rank 2 of 2"),
        ({"shard": RoundRobin(0, 2, ints([9, 9]))}, "total_lengths must have shape"),
        ({"shard": RoundRobin(1, 2, ints([9]))}, r"total_lengths\[0\] is 9, which deals rank 1"),
        ({"sink": torch.zeros(16, device=DEVICE)}, "pass it to merge_shards"),
        ({"addressing": TopK(ints([[0]]))}, "TopK has none"),
    ],
)
def test_shards_that_cannot_be(changes, message):
    case = make_case([5])
    arguments = {"addressing": case.addressing, "shard": RoundRobin(0, 2, ints([9])), **changes}
    with pytest.raises(ValueError, match=message):
        decode(case.q, case.cache, sm_scale=1.0, check_indices=True, **arguments)


def test_merging_ignores_empty_shards_of_either_convention():
    out, lse = normal(3, 2, 512), normal(3, 2)
    junk = torch.full_like(out, torch.nan)
    merged = merge_shards([junk, out, junk], [lse - torch.inf, lse, lse + torch.inf])
    torch.testing.assert_close(merged, (out, lse))
    out, lse = merge_shards(junk[None], lse[None] - torch.inf)
    assert not out.any() and lse.isneginf().all()


def test_merging_refuses_shapes_that_differ():
    with pytest.raises(ValueError, match=r"lses must have shape.*flash_mla\.merge_shards"):
        merge_shards([normal(3, 2, 512)], [normal(2, 3)])
    with pytest.raises(ValueError, match="outs is empty"):
        merge_shards([], [])
    with pytest.raises(ValueError, match="sink must have shape"):
        merge_shards([normal(3, 2, 512)], [normal(3, 2)], sink=normal(3))


def test_merging_warns_where_the_axes_could_be_either_way():
    with pytest.warns(UserWarning, match=r"flash_mla\.merge_shards"):
        merge_shards([normal(1, 8, 8, 512)], [normal(1, 8, 8)])
