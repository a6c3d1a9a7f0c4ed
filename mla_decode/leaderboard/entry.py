"""`custom_kernel` as the package offers it: with keywords, and under `torch.compile`."""

from typing import Any

import torch

from ..api.submit import check_table, empty_output, table_from_text
from ..core.graph_op import graph_op
from ..runtime.table_file import TuningTable
from .task import CONFIG_KEYS, TaskInput, pick_cache, run_task


def _run_into(
    written: list[torch.Tensor], q: Any, qo_indptr: Any, kv_indptr: Any, kv_format: str, kv: Any,
    scale: Any, backend: Any, table: Any, check_indices: bool, *config: Any,
) -> None:  # fmt: skip
    kv_data = {kv_format: kv if scale is None else (kv, scale)}
    data = q, kv_data, qo_indptr, kv_indptr, dict(zip(CONFIG_KEYS, config, strict=True))
    written[0].copy_(run_task(data, kv_format, backend, table_from_text(table), check_indices))


_task_op = graph_op("custom_kernel", _run_into)


def custom_kernel(
    data: TaskInput,
    *,
    kv_format: str | None = None,
    backend: str | None = None,
    table: TuningTable | None = None,
    check_indices: bool = False,
) -> torch.Tensor:
    """Causal attention for `data = (q, kv_data, qo_indptr, kv_indptr, config)`.

    Returns a fresh (total_q, heads, 512) tensor. `kv_format` is by default the first of "fp8",
    "bf16" and "mxfp4" that `kv_data` holds. The other arguments are those of `decode`, but on an
    MI355X the default for an fp8 cache is aiter, which is not exact.

    `q` is (total_q, heads, 576) bf16. `kv_data["bf16"]` is (total_kv, 1, 576), `kv_data["fp8"]` is
    a pair of the same in fp8 and its scale, and `kv_data["mxfp4"]` a pair of (total_kv, 1, 288) and
    its scales. `config` holds the dimensions, `sm_scale`, and the longest lengths as `q_seq_len`
    and `kv_seq_len`.
    """
    table = check_table(table)
    if not torch.compiler.is_compiling():
        return run_task(data, kv_format, backend, table, check_indices)
    cache = pick_cache(data, kv_format)
    q, _, qo_indptr, kv_indptr, config = data
    out = empty_output(q, None, q.dtype)
    _task_op(
        [out], q, qo_indptr, kv_indptr, *cache, backend, None if table is None else table._text,
        bool(check_indices), *(config[key] for key in CONFIG_KEYS),
    )  # fmt: skip
    return out
