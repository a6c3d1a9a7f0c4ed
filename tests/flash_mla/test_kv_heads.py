"""More than two KV heads, so that a group's place is neither the first nor the last."""

import pytest
import torch

from mla_decode.flash_mla import FlashMLASchedMeta, flash_mla_with_kvcache
from tests.support.cases import DEVICE, SM_SCALE, assert_exact, make_case, normal


@pytest.mark.parametrize("kv_heads", [3, 4])
def test_each_group_of_heads_has_its_own_keys_sinks_and_results(kv_heads):
    cases = [
        make_case([70, 3], "bf16", "paged", page_size=64, q_lens=2, heads=5, seed=2 * group)
        for group in range(kv_heads)
    ]
    sinks, pages = normal(kv_heads, 5).to(DEVICE) + 3, cases[0].addressing
    q = torch.cat([case.q for case in cases], 1).unflatten(0, (2, 2))
    k_cache = torch.stack([case.cache.data for case in cases], 2)

    out, lse = flash_mla_with_kvcache(
        q, k_cache, pages.table, pages.lengths, 512, FlashMLASchedMeta(),
        softmax_scale=SM_SCALE, causal=True, attn_sink=sinks.flatten(),
    )  # fmt: skip

    outs, lses = out.flatten(0, 1).split(5, 1), lse.mT.flatten(0, 1).split(5, 1)
    for case, sink, *result in zip(cases, sinks, outs, lses, strict=True):
        case.options["sink"] = sink
        assert_exact(result, case)
