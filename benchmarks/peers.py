"""Other MLA decoders, each prepared to run a `Workload`. Their planning is never timed."""

import functools
import importlib.util
from collections.abc import Callable
from typing import Any

import torch

from mla_decode import quantize_fp8
from mla_decode.tools.workload import Case, Workload

Call = Callable[[], torch.Tensor]


def _by_sequence(work: Workload) -> torch.Tensor:
    return work.q.unflatten(0, (work.case.batch, -1))


def flash_mla(work: Workload) -> Call:
    """PyPI's `sgl-flash-mla`, in its legacy kernels. Its cast of Q to fp8 is not timed."""
    import flash_mla

    q, pages, plan = _by_sequence(work), work.addressing, flash_mla.get_mla_metadata()[0]
    options = {"softmax_scale": work.keywords["sm_scale"], "causal": q.shape[1] > 1}
    if work.format == "fp8":
        rounded = quantize_fp8(q)
        q, scales = (
            rounded.data,
            {"descale_q": rounded.scale, "descale_k": vars(work.cache)["scale"]},
        )
        options |= {"is_fp8_kvcache": True, **scales}
        plan.tile_scheduler_metadata, plan.num_splits = flash_mla.get_mla_decoding_metadata(
            pages.lengths, q.shape[1] * q.shape[2], 1, is_fp8_kvcache=True, use_legacy=True
        )
    arguments = q, work.cache.data[:, :, None], pages.table, pages.lengths, 512, plan
    call = functools.partial(
        flash_mla.flash_mla_with_kvcache, *arguments, **options, use_legacy=True
    )
    return lambda: call()[0].flatten(0, 1)


def sparse_decode(module: Any, work: Workload, spare: int = 0, **options: Any) -> Call:
    """Through FlashMLA's interface, which is ours too. Adding `spare` heads is not timed."""

    def as_bytes(cache: Any) -> torch.Tensor:
        return cache.data[:, :, None].view(torch.float8_e4m3fn)

    heads, q = work.case.heads, torch.nn.functional.pad(_by_sequence(work), (0, 0, 0, spare))
    options |= {
        "softmax_scale": work.keywords["sm_scale"], "is_fp8_kvcache": True,
        "indices": work.addressing.indices,
    }  # fmt: skip
    if (extra := work.keywords.get("extra")) is not None:
        options["extra_k_cache"] = as_bytes(extra.cache)
        options["extra_indices_in_kvcache"] = extra.addressing.indices
    if "sink" in work.keywords:
        options["attn_sink"] = torch.nn.functional.pad(work.keywords["sink"], (0, spare))
    arguments = q, as_bytes(work.cache), None, None, 512, module.get_mla_metadata()[0]
    call = functools.partial(module.flash_mla_with_kvcache, *arguments, **options)
    return lambda: call()[0].flatten(0, 1)[:, :heads]


def flash_mla_sparse(work: Workload) -> Call:
    """It takes 64 or 128 heads."""
    import flash_mla

    kv_format = {"v3.2": "V32", "v4": "V4"}[work.format]
    spare = -work.case.heads % 64
    return sparse_decode(flash_mla, work, spare, use_legacy=True, kv_format=kv_format)


def flash_attention_3(work: Workload) -> Call:
    """PyPI's `fa3-fwd`, a third party's build. It has no paging, so each sequence gets a row."""
    import fa3_fwd_interface as fa3

    q, (batch, _, _, heads, q_len, *_), lengths = _by_sequence(work), work.case, work.lengths
    used = work.addressing.table[:, : -(-int(lengths.max()) // work.case.page_size)]
    rows = work.cache.data[used].flatten(1, 2)[:, :, None]
    plan = fa3.get_scheduler_metadata(
        batch, q_len, rows.shape[1], heads, 1, 64, lengths, headdim_v=512, causal=True
    )
    options = {
        "softmax_scale": work.keywords["sm_scale"],
        "causal": True,
        "scheduler_metadata": plan,
    }
    return lambda: fa3.flash_attn_with_kvcache(
        q[..., 512:],
        rows[..., 512:],
        rows[..., :512],
        qv=q[..., :512],
        cache_seqlens=lengths,
        **options,
    ).flatten(0, 1)


@functools.cache
def _workspace(device: torch.device) -> torch.Tensor:
    return torch.empty(2**27, dtype=torch.uint8, device=device)


def flashinfer(work: Workload) -> Call:
    from flashinfer.mla import BatchMLAPagedAttentionWrapper

    q, pages, table, case = work.q, work.cache.data, work.addressing.table, work.case
    used = torch.arange(table.shape[1], device=q.device) * case.page_size < work.lengths[:, None]
    wrapper = BatchMLAPagedAttentionWrapper(_workspace(q.device), backend="fa3")
    wrapper.plan(
        torch.arange(case.batch + 1, device=q.device).int() * case.q_len,
        torch.nn.functional.pad(used.sum(1).cumsum(0), (1, 0)).int(), table[used], work.lengths,
        case.heads, 512, 64, case.page_size, case.q_len > 1, work.keywords["sm_scale"],
        q.dtype, pages.dtype,
    )  # fmt: skip
    return lambda: wrapper.run(q[..., :512], q[..., 512:], pages[..., :512], pages[..., 512:])


def vllm_triton(work: Workload) -> Call:
    """With the number of splits that vLLM's backend gives the longest sequence."""
    from vllm.v1.attention.ops.triton_decode_attention import decode_attention_fwd

    q, pages = work.q, work.cache.data[:, :, None]
    splits = 1 << (max(1, int(work.lengths.max()) // 512) - 1).bit_length()
    out, lse = torch.empty_like(q[..., :512]), q.new_empty(q.shape[:2], dtype=torch.float32)
    scratch, scale = (
        lse.new_empty((*q.shape[:2], splits, 513)),
        vars(work.cache).get("scale", lse.new_ones(1)),
    )

    def call() -> torch.Tensor:
        decode_attention_fwd(
            q, pages, pages[..., :512], out, lse, work.addressing.table, work.lengths,
            scratch, splits, work.keywords["sm_scale"], work.case.page_size,
            k_scale=scale, v_scale=scale, is_mla=True,
        )  # fmt: skip
        return out

    return call


def aiter(work: Workload) -> Call:
    """Its own entry point, its own choice of splits, and an index for each token.

    The cast of Q is not timed.
    """
    from aiter.mla import mla_decode_fwd

    q, case, lengths = work.q, work.case, work.lengths
    out, options = torch.empty_like(q[..., :512]), {"sm_scale": work.keywords["sm_scale"]}
    if work.format != "bf16":
        rounded = quantize_fp8(q)
        q, options = (
            rounded.data,
            options | {"q_scale": rounded.scale, "kv_scale": vars(work.cache)["scale"]},
        )
    offsets = torch.arange(case.page_size, device=q.device)
    slots = (work.addressing.table[..., None] * case.page_size + offsets).flatten(1).int()
    indices = slots[torch.arange(slots.shape[1], device=q.device) < lengths[:, None]]
    qo_indptr = torch.arange(case.batch + 1, device=q.device).int() * case.q_len
    kv_indptr = torch.nn.functional.pad(lengths.cumsum(0), (1, 0)).int()
    arguments = q, work.cache.data.view(-1, 1, 1, 576), out, qo_indptr, kv_indptr, indices

    def call(last_page_lengths: torch.Tensor = torch.ones_like(lengths)) -> torch.Tensor:  # noqa: B008
        mla_decode_fwd(*arguments, last_page_lengths, case.q_len, **options)
        return out

    return call


def installed_peers(case: Case) -> dict[str, Callable[[Workload], Call]]:
    """Those that can run this case, which has pages of 64 or top-k."""
    hopper = not torch.version.hip and torch.cuda.get_device_capability() == (9, 0)
    dense = case.addressing == "paged" and case.kv_format in ("bf16", "fp8")
    bf16, sparse = dense and case.kv_format == "bf16", case.kv_format in ("v3.2", "v4")
    peers = [
        ("FlashMLA", "flash_mla", flash_mla, hopper and dense),
        ("FlashMLA", "flash_mla", flash_mla_sparse, hopper and sparse),
        ("FA3", "fa3_fwd_interface", flash_attention_3, hopper and bf16),
        ("FlashInfer", "flashinfer", flashinfer, hopper and bf16),
        ("vLLM Triton", "vllm", vllm_triton, dense and case.q_len == 1),
        ("aiter", "aiter", aiter, torch.version.hip and dense and case.heads * case.q_len == 16),
    ]
    return {
        name: run
        for name, module, run, suits in peers
        if suits and importlib.util.find_spec(module)
    }
