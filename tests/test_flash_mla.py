import pytest
import torch
from cases import SM_SCALE, assert_exact, make_case

from mla_decode.flash_mla import flash_mla_with_kvcache, get_mla_metadata


@pytest.mark.parametrize(("kv_heads", "causal"), [(1, False), (2, True)])
def test_shapes_values_and_conventions(kv_heads, causal):
    lengths = [70, 0, 1]
    cases = [
        make_case(lengths, "bf16", "paged", page_size=64, q_lens=2, heads=8, causal=causal, seed=s)
        for s in range(kv_heads)
    ]
    q = torch.cat([case.q for case in cases], 1).unflatten(0, (3, 2))
    k_cache = torch.stack([case.cache.data for case in cases], 2)
    pages = cases[0].addressing
    metadata, splits = get_mla_metadata(pages.lengths, 16, kv_heads)
    options = {"softmax_scale": SM_SCALE, "causal": True} if causal else {}
    out, lse = flash_mla_with_kvcache(
        q, k_cache, pages.table, pages.lengths, 512, metadata, splits, **options
    )
    assert (out.shape, lse.shape) == ((3, 2, 8 * kv_heads, 512), (3, 8 * kv_heads, 2))
    assert lse[1].isposinf().all() and not lse.isneginf().any()
    lse = lse.masked_fill(lse.isinf(), -torch.inf).mT.flatten(0, 1)
    for case, *result in zip(cases, out.flatten(0, 1).split(8, 1), lse.split(8, 1), strict=True):
        assert_exact(result, case)


@pytest.mark.parametrize(
    ("argument", "value", "message"),
    [
        ("is_fp8_kvcache", True, "is_fp8_kvcache belongs to FlashMLA's sparse"),
        ("indices", torch.zeros(1), "indices belongs to FlashMLA's sparse"),
        ("attn_sink", torch.zeros(1), "attn_sink belongs to FlashMLA's sparse"),
        ("head_dim_v", 128, "head_dim_v must be 512"),
        ("k_cache", torch.zeros(1, 64, 576), "k_cache must have 4 dimensions"),
        ("k_cache", torch.zeros(1, 64, 3, 576), "cannot share equally"),
        ("cache_seqlens", torch.zeros(2), "cache_seqlens must have shape"),
    ],
)
def test_refusals(argument, value, message):
    case = make_case([5], "bf16", "paged")
    arguments = {
        "q": case.q[None],
        "k_cache": case.cache.data[:, :, None],
        "block_table": case.addressing.table,
        "cache_seqlens": case.addressing.lengths,
        "head_dim_v": 512,
        "tile_scheduler_metadata": get_mla_metadata()[0],
    }
    with pytest.raises(ValueError, match=message):
        flash_mla_with_kvcache(**{**arguments, argument: value})
