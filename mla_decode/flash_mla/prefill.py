"""FlashMLA's sparse prefill. Each query token has its own keys, so it is one large decode."""

import math
from typing import Any

import torch

from ..api.decoding import flatten_call
from ..api.submit import submit
from ..core.tensor_meta import meta_of, require_tensor, shape_error
from ..formats.plain import DenseCache
from ..problem.addressing import TopK
from .shapes import check_sink, require_axes, widths_of


def flash_mla_sparse_fwd(
    q: torch.Tensor,
    kv: torch.Tensor,
    indices: torch.Tensor,
    sm_scale: float,
    d_v: int = 512,
    attn_sink: torch.Tensor | None = None,
    topk_length: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    *,
    use_legacy: bool = False,
    return_log2_lse: bool | None = None,
) -> tuple[torch.Tensor, Any, Any]:
    """Attention of each query token over the keys that `indices` lists for it. Nothing is causal.

    Args:
        q: (tokens, heads, key width) in bf16 or fp16.
        kv: (slots, 1, key width) in bf16 or fp16.
        indices: (tokens, 1, topk) slots. One that is negative or beyond `kv` is skipped.
        sm_scale: the model's factor on the scores.
        d_v: 512 for keys of 576 or 512, 256 for keys of 320 or 288, 128 for keys of 160.
        attn_sink: (heads,) fp32. It scales the output by `sigmoid(lse - sink)`, and leaves the
            other two results.
        topk_length: (tokens,). How many of each token's indices to read.
        out: a tensor to hold the output.
        use_legacy: chooses among the kernels of SGLang's fork, and changes nothing here.
        return_log2_lse: as in SGLang's fork. True gives the largest scores and the LSE in base 2,
            and False gives None for both.

    Returns:
        The (tokens, heads, d_v) output; each row's largest scaled score; and its natural-log LSE.
        The last two are (tokens, heads) fp32. A row that sees no key gives 0, -inf and +inf.
    """
    tokens, heads, _ = require_axes("q", q, "tokens, heads, width").shape
    key_width, _ = widths_of(q, "d_v", d_v)
    if require_axes("kv", kv, "slots, 1, width").shape[1:] != (1, key_width):
        raise shape_error(meta_of("kv", kv), f"(slots, 1, {key_width})")
    if kv.dtype not in (torch.bfloat16, torch.float16):
        raise ValueError(f"kv must be bf16 or fp16, not {kv.dtype}")
    if require_axes("indices", indices, "tokens, 1, topk").shape[:2] != (tokens, 1):
        raise shape_error(meta_of("indices", indices), f"({tokens}, 1, topk)")
    if topk_length is not None and require_tensor("topk_length", topk_length).shape != (tokens,):
        raise shape_error(meta_of("topk_length", topk_length), (tokens,))
    if isinstance(out, bool):  # SGLang's fork has use_legacy in this place
        raise TypeError("out must be a tensor: pass use_legacy by keyword")
    check_sink(attn_sink, heads)

    operands, options, factors = flatten_call(
        q, DenseCache(kv), TopK(indices, topk_length), sm_scale, out=out, sink=attn_sink
    )
    if return_log2_lse is not None and not return_log2_lse:
        return submit(operands, options, factors)[0], None, None
    max_scores = q.new_empty((tokens, heads), dtype=torch.float32)
    out, lse = submit(
        operands._replace(max_scores=max_scores),
        options._replace(with_lse=True, flash_lse_tokens=1),
        factors,
    )
    assert lse is not None
    if return_log2_lse:
        return out, max_scores.mul_(math.log2(math.e)), lse.mul_(math.log2(math.e))
    return out, max_scores, lse
