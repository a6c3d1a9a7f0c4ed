"""The `torch.library` ops through which `decode` and `write_cache` enter a compiled graph."""

import functools
import json
from typing import Any

import torch

from .dispatch import run_decode
from .formats import VALUE_WIDTH
from .problem import Operands, Options
from .table import TuningTable, table_from_dict
from .write import run_write


@functools.lru_cache(maxsize=16)
def _parse_table(text: str | None) -> TuningTable | None:
    return None if text is None else table_from_dict(json.loads(text))


@torch.library.custom_op("mla_decode::decode", mutates_args=())
def decode_op(
    q: torch.Tensor,
    kv: torch.Tensor,
    kv_scale: torch.Tensor | None,
    qo_indptr: torch.Tensor | None,
    kv_extents: torch.Tensor,
    indices: torch.Tensor | None,
    cache_kind: str,
    addressing: str,
    equal_length: int | None,
    causal: bool,
    with_lse: bool,
    batch_invariant: bool,
    sm_scale: float,
    check_indices: bool,
    backend: str | None,
    table: str | None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Without `with_lse`, the second result is empty."""
    operands = Operands(q, kv, kv_scale, qo_indptr, kv_extents, indices)
    options = Options(cache_kind, addressing, equal_length, causal, with_lse, batch_invariant)
    tuned = _parse_table(table)
    out, lse = run_decode(operands, options, sm_scale, None, check_indices, backend, tuned)
    return out, q.new_empty(0, dtype=torch.float32) if lse is None else lse


@decode_op.register_fake
def _decode_shapes(q: torch.Tensor, *rest: Any) -> tuple[torch.Tensor, torch.Tensor]:
    options = Options(*rest[5:11])
    lse = q.new_empty(q.shape[:2] if options.with_lse else 0, dtype=torch.float32)
    return q.new_empty((*q.shape[:2], VALUE_WIDTH)), lse


torch.library.custom_op("mla_decode::write_cache", run_write, mutates_args=("kv", "kv_scale"))
