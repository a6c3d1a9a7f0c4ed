"""Other MLA decoders, each prepared to run the task's input. Their planning is never timed."""

import importlib.util
from collections.abc import Callable

import torch

from mla_decode import quantize_fp8
from mla_decode.leaderboard import TaskInput

from .paging import into_pages

Call = Callable[[], torch.Tensor]
_PAGE_SIZE = 64


def flash_mla(data: TaskInput, kv_format: str) -> Call:
    """PyPI's `sgl-flash-mla`. For fp8 it also needs Q in fp8; that cast is not timed."""
    import flash_mla

    q, kv_data, _, kv_indptr, config = data
    kv, kv_scale = kv_data["fp8"] if kv_format == "fp8" else (kv_data["bf16"], None)
    pages, where = into_pages(kv, kv_indptr, _PAGE_SIZE)
    q = q.unflatten(0, (config["batch_size"], -1))
    plan = flash_mla.get_mla_metadata()[0]
    options = {"softmax_scale": config["sm_scale"], "causal": q.shape[1] > 1, "use_legacy": True}
    if kv_format == "fp8":
        rounded = quantize_fp8(q)
        q = rounded.data
        options |= {"is_fp8_kvcache": True, "descale_q": rounded.scale, "descale_k": kv_scale}
        plan.tile_scheduler_metadata, plan.num_splits = flash_mla.get_mla_decoding_metadata(
            where.lengths, q.shape[1] * q.shape[2], 1, is_fp8_kvcache=True, use_legacy=True
        )
    arguments = q, pages, where.table, where.lengths, 512, plan
    return lambda: flash_mla.flash_mla_with_kvcache(*arguments, **options)[0].flatten(0, 1)


def flashinfer(data: TaskInput, kv_format: str) -> Call:
    from flashinfer.mla import BatchMLAPagedAttentionWrapper

    q, kv_data, qo_indptr, kv_indptr, config = data
    pages, where = into_pages(kv_data[kv_format][:, 0], kv_indptr, _PAGE_SIZE)
    used = where.table >= 0
    page_indptr = torch.nn.functional.pad(used.sum(1).cumsum(0), (1, 0)).int()
    wrapper = BatchMLAPagedAttentionWrapper(q.new_empty(2**27, dtype=torch.uint8), backend="fa3")
    wrapper.plan(
        qo_indptr, page_indptr, where.table[used], where.lengths, config["num_heads"], 512, 64,
        _PAGE_SIZE, config["q_seq_len"] > 1, config["sm_scale"], q.dtype, pages.dtype,
    )  # fmt: skip
    return lambda: wrapper.run(q[..., :512], q[..., 512:], pages[..., :512], pages[..., 512:])


def aiter(data: TaskInput, kv_format: str) -> Call:
    """aiter's own entry point with its own choice of splits. The cast of Q is not timed."""
    from aiter.mla import mla_decode_fwd

    q, kv_data, qo_indptr, kv_indptr, config = data
    out = torch.empty_like(q[..., :512])
    kv, options = kv_data[kv_format], {"sm_scale": config["sm_scale"]}
    if kv_format == "fp8":
        rounded = quantize_fp8(q)
        options |= {"q_scale": rounded.scale, "kv_scale": kv[1]}
        q, kv = rounded.data, kv[0]
    indices = torch.arange(len(kv), dtype=torch.int32, device=q.device)
    arguments = q, kv[:, None], out, qo_indptr, kv_indptr, indices, torch.ones_like(kv_indptr[1:])

    def call() -> torch.Tensor:
        mla_decode_fwd(*arguments, config["q_seq_len"], **options)
        return out

    return call


def installed_peers(kv_format: str, rows: int) -> dict[str, Callable[[TaskInput, str], Call]]:
    """Those that can run this format, with this many (token, head) pairs for each sequence."""
    if torch.version.hip:
        peers = {"aiter": (aiter, kv_format != "mxfp4" and rows == 16)}
    else:
        hopper = torch.cuda.get_device_capability() == (9, 0)
        peers = {
            "FlashMLA": (flash_mla, hopper and kv_format != "mxfp4"),
            "FlashInfer": (flashinfer, hopper and kv_format == "bf16"),
        }
    return {
        name: prepare
        for name, (prepare, suits) in peers.items()
        if suits and importlib.util.find_spec(prepare.__name__)
    }
