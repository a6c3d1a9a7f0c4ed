"""FlashMLA's decode calls, translated to ours."""

from typing import Any

import torch

from ..api.decoding import flatten_call
from ..api.submit import submit
from ..core.tensor_meta import meta_of, require_tensor, shape_error
from ..formats.plain import FP8_NAMES
from ..problem.addressing import BlockTable, ExtraCache, TopK
from .caches import Hints, first_cache, second_cache
from .metadata import forbids_splitting
from .shapes import check_sink, require_axes, widths_of


def _descale(name: str, value: torch.Tensor | None) -> torch.Tensor | None:
    if value is None:
        return None
    if require_tensor(name, value).dtype != torch.float32 or value.numel() != 1:
        raise ValueError(f"{name} must be one float32, not {tuple(value.shape)} of {value.dtype}")
    return value if value.dim() == 1 else value.reshape(1)


def _sixteen_bit(q: torch.Tensor, descale_q: torch.Tensor | None) -> torch.Tensor:
    """bf16 holds every e4m3 value. The scale goes to the scores, where it rounds nothing."""
    if q.dtype not in FP8_NAMES:
        if descale_q is not None:
            raise ValueError(f"descale_q is only for q in e4m3, not in {q.dtype}")
        return q
    if descale_q is None:
        raise ValueError("descale_q must be given with q in fp8")
    return q.to(torch.bfloat16, memory_format=torch.contiguous_format)


def _selection(name: str, indices: Any, lengths: torch.Tensor | None, q: torch.Tensor) -> TopK:
    if require_tensor(name, indices).dim() != 3 or indices.shape[:2] != q.shape[:2]:
        raise shape_error(meta_of(name, indices), f"({q.shape[0]}, {q.shape[1]}, topk)")
    return TopK(indices, lengths)


def _pages(block_table: Any, cache_seqlens: Any, batch: int) -> BlockTable:
    if require_tensor("cache_seqlens", cache_seqlens).shape != (batch,):
        raise shape_error(meta_of("cache_seqlens", cache_seqlens), (batch,))
    return BlockTable(require_tensor("block_table", block_table), cache_seqlens)


def _refuse_without(needed: str, **arguments: object) -> None:
    for name, value in arguments.items():
        if value is not None:
            raise ValueError(f"{name} has no meaning without {needed}")


def _token_rows(out: torch.Tensor, shape: tuple[int, int, int, int]) -> torch.Tensor:
    """A view, where `flatten` might copy."""
    if require_tensor("out", out).shape != shape:
        raise shape_error(meta_of("out", out), shape)
    batch, q_len, heads, width = shape
    if batch > 1 and q_len > 1 and out.stride(0) != q_len * out.stride(1):
        raise ValueError(f"out must space its tokens evenly, but has strides {out.stride()}")
    return out.view(batch * q_len, heads, width)


def _split_heads(tensor: Any, kv_heads: int, axis: int) -> Any:
    if tensor is None or kv_heads == 1:
        return (tensor,) * kv_heads
    each = tensor.shape[axis] // kv_heads
    return [tensor.narrow(axis, group * each, each) for group in range(kv_heads)]


def flash_mla_with_kvcache(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    block_table: torch.Tensor | None,
    cache_seqlens: torch.Tensor | None,
    head_dim_v: int,
    tile_scheduler_metadata: object,
    num_splits: object = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    is_fp8_kvcache: bool | None = False,
    indices: torch.Tensor | None = None,
    attn_sink: torch.Tensor | None = None,
    extra_k_cache: torch.Tensor | None = None,
    extra_indices_in_kvcache: torch.Tensor | None = None,
    topk_length: torch.Tensor | None = None,
    extra_topk_length: torch.Tensor | None = None,
    *,  # from here on the forks differ in their order
    out: torch.Tensor | None = None,
    enable_batch_invariant: bool = False,
    use_legacy: bool = False,
    kv_format: str | None = None,
    descale_q: torch.Tensor | None = None,
    descale_k: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Dense attention over each sequence's pages or, given `indices`, sparse attention.

    It never waits for the GPU or copies a cache. Beyond `decode`, it takes one small launch for a q
    that is fp8 or unevenly spaced, and one for the LSE unless Hopper's CUDA kernels run.

    Args:
        q: (batch, q_len, heads, key width) in bf16 or fp16; or in e4m3, with `descale_q`.
        k_cache: (pages, page_size, kv_heads, width). As wide as q, it is bf16, fp16, or e4m3 with
            `descale_k`. Bytes of another width are packed: 656 is "V32", 584 "V4", 528 "V41",
            288 "V41_FP4", 272 "MXFP4_NO_ROPE" and 400 "MXFP4_BF16_ROPE". Only dense attention
            takes several KV heads, at a launch for each.
        block_table, cache_seqlens: (batch, pages per sequence) and (batch,). Sparse attention
            ignores them.
        head_dim_v: 512 for keys of 576 or 512, 256 for keys of 320 or 288, 128 for keys of 160.
        tile_scheduler_metadata, num_splits: no value in them is read. A schedule of one row means
            `enable_batch_invariant`.
        softmax_scale: by default the key width to the power of -0.5.
        causal: for dense attention only.
        is_fp8_kvcache: if True, `k_cache` must be of bytes. Its dtype decides in any case.
        indices: (batch, q_len, topk) slots. One that is negative or beyond the cache is skipped.
        attn_sink: (heads,) fp32. It scales the output by `sigmoid(lse - sink)`, and leaves the LSE.
        extra_k_cache, extra_indices_in_kvcache: a second cache under the same softmax.
        topk_length, extra_topk_length: (batch,). How many of each row's indices to read.
        out: a tensor to hold the output.
        enable_batch_invariant: make a row's bits depend only on its query and its keys.
        use_legacy: says that V4.1 caches keep their scales at the end of each page, which is
            refused. For all other caches it changes nothing.
        kv_format: `k_cache`'s packed format. Only "V32_NO_ROPE", also of 528 bytes, needs it.
        descale_q, descale_k: one fp32 element each, by which the fp8 values are multiplied.

    Returns:
        The (batch, q_len, heads, head_dim_v) output, which is bf16 for fp8 q, and the (batch,
        heads, q_len) natural-log LSE. A row that sees no key is 0 with an LSE of +inf.
    """
    batch, q_len, heads, _ = require_axes("q", q, "batch, q_len, heads, width").shape
    cache_axes = "pages, page_size, kv_heads, width"
    kv_heads = require_axes("k_cache", k_cache, cache_axes).shape[2]
    if kv_heads == 0 or heads % kv_heads:
        raise ValueError(f"q has {heads} heads, which k_cache's {kv_heads} cannot share equally")
    if isinstance(is_fp8_kvcache, torch.Tensor):  # SGLang's wrapper has descale_q in this place
        raise TypeError("is_fp8_kvcache must be a bool: pass descale_q and descale_k by keyword")
    check_sink(attn_sink, heads)
    key_width, value_width = widths_of(q, "head_dim_v", head_dim_v)
    hints = Hints(key_width, kv_format, use_legacy, num_splits is not None)
    descale_q, descale_k = _descale("descale_q", descale_q), _descale("descale_k", descale_k)

    addressing: BlockTable | TopK
    if indices is None:
        _refuse_without("indices", extra_k_cache=extra_k_cache, topk_length=topk_length)
        addressing = _pages(block_table, cache_seqlens, batch)
    elif causal:
        raise ValueError("causal must be False with indices, which alone say what a query sees")
    elif kv_heads != 1:
        raise ValueError(f"k_cache must have 1 KV head with indices, not {kv_heads}")
    else:
        addressing = _selection("indices", indices, topk_length, q)
    extra = None
    if extra_k_cache is None:
        _refuse_without(
            "extra_k_cache",
            extra_indices_in_kvcache=extra_indices_in_kvcache,
            extra_topk_length=extra_topk_length,
        )
    else:
        extra = ExtraCache(
            second_cache(require_axes("extra_k_cache", extra_k_cache, cache_axes), hints),
            _selection("extra_indices_in_kvcache", extra_indices_in_kvcache, extra_topk_length, q),
        )

    tokens = _sixteen_bit(q, descale_q).flatten(0, 1)
    shape = batch, q_len, heads, value_width
    if out is None and kv_heads > 1:
        out = tokens.new_empty(shape)
    rows = None if out is None else _token_rows(out, shape)
    scale = key_width**-0.5 if softmax_scale is None else softmax_scale
    invariant = enable_batch_invariant or forbids_splitting(tile_scheduler_metadata)
    lses: list[Any] = []
    for group, data, sink, group_rows in zip(
        _split_heads(tokens, kv_heads, 1), _split_heads(k_cache, kv_heads, 2),
        _split_heads(attn_sink, kv_heads, 0), _split_heads(rows, kv_heads, 1), strict=True,
    ):  # fmt: skip
        operands, options, factors = flatten_call(
            group, first_cache(data, hints, is_fp8_kvcache, descale_k), addressing, scale,
            causal=causal, out=group_rows, return_lse=True, batch_invariant=invariant, sink=sink,
            extra=extra,
        )  # fmt: skip
        options = options._replace(flash_lse_tokens=q_len)
        result, lse = submit(operands._replace(q_scale=descale_q), options, factors)
        assert lse is not None
        lses.append(lse.view(batch, heads // kv_heads, q_len))
    joined = lses[0] if kv_heads == 1 else torch.cat(lses, 1)
    return result.view(shape) if out is None else out, joined


def flash_mla_with_kvcache_fp8(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    block_table: torch.Tensor,
    cache_seqlens: torch.Tensor,
    head_dim_v: int,
    tile_scheduler_metadata: object,
    num_splits: object,
    softmax_scale: float | None = None,
    causal: bool = False,
    descale_q: torch.Tensor | None = None,
    descale_k: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """vLLM's name for `flash_mla_with_kvcache` on a dense fp8 cache."""
    return flash_mla_with_kvcache(
        q, k_cache, block_table, cache_seqlens, head_dim_v, tile_scheduler_metadata, num_splits,
        softmax_scale, causal, True, descale_q=descale_q, descale_k=descale_k,
    )  # fmt: skip
