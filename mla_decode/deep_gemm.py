"""DeepGEMM's interface to the indexer's scores, on any GPU that `mla_decode.indexer` runs on.

The names in `__all__` are public. docs/indexer.md says how they differ from DeepGEMM's.
"""

import torch

from .core.scalars import whole_number
from .core.tensor_meta import meta_of, require_tensor, shape_error
from .formats.index import IndexCache
from .indexer.scoring import gather_operands, submit_scores
from .problem.addressing import BlockTable
from .problem.scoring import ScoreOperands, Spans

__all__ = ["fp8_mqa_logits", "fp8_paged_mqa_logits", "get_paged_mqa_logits_metadata"]

_ROW_ALIGNMENT = 256  # elements. The engines' top-k kernels were written for DeepGEMM's rows.
_FLAT_NAMES = ScoreOperands(
    "q", "weights", "kv[0]", "kv[1]", "", "cu_seq_len_k_start", "cu_seq_len_k_end", "logits"
)
_PAGED_NAMES = ScoreOperands(
    "q", "weights", "kv_cache", "scales", "block_table", "", "context_lens", "logits"
)


def _count(name: str, value: int) -> int:
    if not torch.compiler.is_compiling():  # where it may be symbolic
        value = whole_number(name, value)
    if value < 0:
        raise ValueError(f"{name} must not be negative, as {value} is")
    return value


def _empty_logits(q: torch.Tensor, columns: int) -> torch.Tensor:
    stride = (columns + _ROW_ALIGNMENT - 1) // _ROW_ALIGNMENT * _ROW_ALIGNMENT
    return torch.empty((q.shape[0], stride), dtype=torch.float32, device=q.device)[:, :columns]


def fp8_mqa_logits(
    q: torch.Tensor,
    kv: tuple[torch.Tensor, torch.Tensor],
    weights: torch.Tensor,
    cu_seq_len_k_start: torch.Tensor,
    cu_seq_len_k_end: torch.Tensor,
    clean_logits: bool = True,
    max_seqlen_k: int = 0,
) -> torch.Tensor:
    """Prefill: the fp32 scores of each row of q over its own span of flat keys.

    Args:
        q: (rows, heads, 128) fp8.
        kv: the (keys, 128) fp8 codes and their (keys,) scales, as `IndexCache` takes them.
        weights: (rows, heads).
        cu_seq_len_k_start, cu_seq_len_k_end: (rows,). Row r sees the keys from the first up to
            the second.
        clean_logits: whether the columns that a row does not see are -inf, or unset.
        max_seqlen_k: if 0, the result has a column for every key. Otherwise it has this many, and
            each row's span begins at column 0.
    """
    if not (isinstance(kv, (tuple, list)) and len(kv) == 2):
        raise TypeError("kv must be a pair of tensors: the codes and their scales")
    if require_tensor("q", q).dim() != 3:
        raise shape_error(meta_of("q", q), "(rows, heads, 128)")
    codes, scales = require_tensor("kv[0]", kv[0]), require_tensor("kv[1]", kv[1])
    if scales.dim() == 2 and scales.shape[1] == 1:
        scales = scales[:, 0]
    by_slot = bool(_count("max_seqlen_k", max_seqlen_k) == 0)
    out = _empty_logits(q, sum(codes.shape[:1]) if by_slot else max_seqlen_k)
    spans = Spans(
        require_tensor("cu_seq_len_k_start", cu_seq_len_k_start),
        require_tensor("cu_seq_len_k_end", cu_seq_len_k_end),
    )
    operands = gather_operands(q, weights, IndexCache(codes, scales), spans, out)
    return submit_scores(operands, None, clean_logits, by_slot, names=_FLAT_NAMES)


def get_paged_mqa_logits_metadata(
    context_lens: torch.Tensor, block_kv: int, num_sms: int, indices: torch.Tensor | None = None
) -> torch.Tensor:
    """An int32 tensor of DeepGEMM's shape, (num_sms + 1, 2). It is left unset: nothing reads it."""
    shape = _count("num_sms", num_sms) + 1, 2
    return require_tensor("context_lens", context_lens).new_empty(shape, dtype=torch.int32)


def fp8_paged_mqa_logits(
    q: torch.Tensor,
    kv_cache: torch.Tensor,
    weights: torch.Tensor,
    context_lens: torch.Tensor,
    block_table: torch.Tensor,
    schedule_meta: object,
    max_context_len: int,
    clean_logits: bool = False,
    indices: torch.Tensor | None = None,
    *,
    layout: str | None = None,
) -> torch.Tensor:
    """Decode: the (batch * n, max_context_len) fp32 scores of each sequence's n query tokens.

    Args:
        q: (batch, n, heads, 128) fp8.
        kv_cache: (pages, page_size, 1, 132) bytes.
        weights: (batch * n, heads).
        context_lens: (batch, n), the keys that each token sees; or (batch,), those of the last.
        block_table: (batch, pages per sequence).
        schedule_meta, indices: hints on how to divide the work, which are not read.
        clean_logits: whether the columns that a token does not see are -inf, or unset.
        layout: as for `IndexCache`. DeepGEMM has no such argument, and reads "rows".
    """
    if require_tensor("q", q).dim() != 4:
        raise shape_error(meta_of("q", q), "(batch, n, heads, 128)")
    if require_tensor("block_table", block_table).shape[:1] != q.shape[:1]:
        raise shape_error(meta_of("block_table", block_table), f"({len(q)}, pages per sequence)")
    tokens, cache = q.flatten(0, 1), IndexCache(require_tensor("kv_cache", kv_cache), None, layout)
    out = _empty_logits(tokens, _count("max_context_len", max_context_len))
    pages = BlockTable(block_table, require_tensor("context_lens", context_lens))
    operands = gather_operands(tokens, weights, cache, pages, out)
    return submit_scores(operands, layout, clean_logits, names=_PAGED_NAMES)
