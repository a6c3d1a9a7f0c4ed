"""Calls of the FlashMLA drop-in, each beside the case that says the same."""

import torch

from mla_decode import ExtraCache
from mla_decode.flash_mla import (
    FlashMLASchedMeta,
)
from mla_decode.formats.catalog import format_named
from tests.support.cases import DEVICE, GPU, Case, assert_exact, make_case, normal
from tests.support.selections import selection


def assert_flash_exact(result, case):
    out, lse = result
    batch, q_len, heads, _ = out.shape
    assert lse.shape == (batch, heads, q_len) and not lse.isneginf().any()
    assert out.is_contiguous() and lse.is_contiguous()
    assert_exact(
        (out.flatten(0, 1), lse.masked_fill(lse.isinf(), -torch.inf).mT.flatten(0, 1)), case
    )


def dense_call(lengths=(70, 0, 3), kv_format="bf16", q_len=2, **options):
    """A causal case, and the arguments that say the same. With an fp8 cache q is fp8 too."""
    if kv_format == "fp8" and GPU.fp8_dtype != torch.float8_e4m3fn:
        kv_format = "fp8_fnuz"
    case = make_case(list(lengths), kv_format, "paged", page_size=64, q_lens=q_len, **options)
    arguments = {
        "q": case.q.unflatten(0, (len(lengths), q_len)),
        "k_cache": case.cache.data[:, :, None],
        "block_table": case.addressing.table,
        "cache_seqlens": case.addressing.lengths,
        "head_dim_v": format_named(kv_format, case.q.shape[2]).value_width,
        "tile_scheduler_metadata": FlashMLASchedMeta(),
        "softmax_scale": case.options["sm_scale"],
        "causal": True,
    }
    if kv_format.startswith("fp8"):
        codes = (arguments["q"] * 16).to(GPU.fp8_dtype)
        descale_q = torch.tensor([0.3], device=DEVICE)
        arguments |= {"q": codes, "descale_q": descale_q, "descale_k": case.cache.scale}
        case.q = codes.flatten(0, 1).bfloat16()
        case.options["sm_scale"] *= descale_q.item()
    return case, arguments


def sparse_call(layout="v3.2", extra_layout=None, batch=3, q_len=2, heads=16):
    """With a second cache come lengths and a sink, as in V4. Entry 1 sees nothing."""
    width, counts = format_named(layout).key_width, [70, 0, 9, 33, 1][:batch]
    q = (normal(batch, q_len, heads, width, seed=7) * 4).to(DEVICE, torch.bfloat16)
    cache, picks = selection(layout, (batch, q_len, 70), counts if extra_layout else None)
    picks.indices[1:2] = -1
    case = Case(q.flatten(0, 1), cache, picks, {"sm_scale": width**-0.5})
    arguments = {
        "q": q,
        "k_cache": cache.data[:, :, None],
        "block_table": None,
        "cache_seqlens": None,
        "head_dim_v": 512,
        "tile_scheduler_metadata": FlashMLASchedMeta(),
        "indices": picks.indices,
    }
    if extra_layout:
        counts = [5, 0, 40, 0, 7][:batch]
        second, more = selection(extra_layout, (batch, q_len, 40), counts, page_size=2, seed=3)
        sink = (normal(heads) * 2 + 8).to(DEVICE)
        sink[0], sink[1] = torch.inf, -torch.inf
        case.options |= {"extra": ExtraCache(second, more), "sink": sink}
        arguments |= {
            "attn_sink": sink,
            "extra_k_cache": second.data[:, :, None],
            "extra_indices_in_kvcache": more.indices,
            "topk_length": picks.lengths,
            "extra_topk_length": more.lengths,
        }
    return case, arguments
