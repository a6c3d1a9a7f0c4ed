"""The public decode call."""

from typing import Any

import torch

from .addressing import Addressing, unpack_addressing
from .dispatch import run_decode
from .formats import Cache, unpack_cache
from .problem import Operands, Options
from .table import TuningTable


def decode(
    q: torch.Tensor,
    cache: Cache,
    addressing: Addressing,
    *,
    sm_scale: float,
    qo_indptr: torch.Tensor | None = None,
    causal: bool = True,
    out: torch.Tensor | None = None,
    return_lse: bool = False,
    batch_invariant: bool = False,
    check_indices: bool = False,
    backend: str | None = None,
    table: TuningTable | None = None,
) -> Any:
    """Exact attention of `q` over the cache. Keys are a token's 576 values; values, its first 512.

    Args:
        q: (total_q, heads, 576), bf16 or fp16, with the key projection absorbed.
        cache: a `DenseCache`, `Fp8Cache` or `Mxfp4Cache`.
        addressing: a `Contiguous`, `TokenIndices` or `BlockTable`, of int32 or int64 tensors.
        sm_scale: the model's factor on the scores.
        qo_indptr: (batch + 1,). Sequence b owns `q[qo_indptr[b] : qo_indptr[b + 1]]`. Without it,
            the sequences share `q` equally.
        causal: whether query token i of n sees only the first `length - n + i + 1` positions.
        out: a contiguous tensor to hold the result, apart from the inputs in memory.
        return_lse: also return the (total_q, heads) fp32 natural log of each softmax's denominator.
        batch_invariant: make a row's bits independent of the other sequences, by splitting none.
        check_indices: read the index values, waiting for the GPU, and report any out of range.
            Otherwise extents are clamped, and slots or pages outside the cache are skipped.
        backend: "triton", "torch", "aiter" or "aiter-dynamic"; by default the device's best.
        table: a `TuningTable` for this device.

    Returns:
        The (total_q, heads, 512) output in q's dtype, or `(out, lse)`. A row that sees no key, or
        belongs to no sequence, is 0 with an LSE of -inf.
    """
    cache_kind, kv, kv_scale = unpack_cache(cache)
    kind, extents, indices, equal_length = unpack_addressing(addressing)
    if not (equal_length is None or isinstance(equal_length, int)):
        raise TypeError(f"equal_length must be an int or None, not {type(equal_length).__name__}")
    if not (table is None or isinstance(table, TuningTable)):
        raise TypeError(f"table must come from TuningTable.load, not be a {type(table).__name__}")
    operands = Operands(q, kv, kv_scale, qo_indptr, extents, indices)
    flags = bool(causal), bool(return_lse), bool(batch_invariant)
    options = Options(cache_kind, kind, equal_length, *flags)
    if torch.compiler.is_compiling():  # eager calls skip the dispatcher, to save host time
        text = None if table is None else table._text
        result, lse = torch.ops.mla_decode.decode(
            *operands, *options, sm_scale, check_indices, backend, text
        )
        if out is not None and (out.shape, out.dtype) != (result.shape, result.dtype):
            raise ValueError("out must have shape (total_q, heads, 512) and the dtype of q")
        out = result if out is None else out.copy_(result)
    else:
        out, lse = run_decode(operands, options, sm_scale, out, check_indices, backend, table)
    return (out, lse) if return_lse else out
