"""From the task's `data` to a decode call."""

from collections.abc import Mapping
from typing import Any

import torch

from ..core.scalars import finite_number, whole_number
from ..core.tensor_meta import require_tensor
from ..problem.call import Factors, Operands, Options
from ..runtime.dispatch import run_decode
from ..runtime.tuning import Tuning

TASK_FORMATS = ("fp8", "bf16", "mxfp4")  # in order of preference
TASK_DIMENSIONS = {
    "num_kv_heads": 1,
    "qk_head_dim": 576,
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "v_head_dim": 512,
}
CONFIG_KEYS = ("batch_size", "num_heads", "q_seq_len", "kv_seq_len", "sm_scale", *TASK_DIMENSIONS)
_REQUIRED_KEYS = set(CONFIG_KEYS)
_FIXED_VALUES = tuple(TASK_DIMENSIONS.items())
_KINDS = {"fp8": "e4m3", "bf16": "dense", "mxfp4": "mxfp4"}

TaskInput = tuple[torch.Tensor, Mapping[str, Any], torch.Tensor, torch.Tensor, Mapping[str, Any]]


def run_task(
    data: TaskInput,
    kv_format: str | None,
    backend: str | None,
    table: Tuning | None,
    check_indices: bool = False,
) -> torch.Tensor:
    """Has the dispatcher choose a kernel for `data` and run it, into a new output."""
    operands, options, factors = flatten_task(data, kv_format, backend, check_indices)
    return run_decode(operands, options, factors, table, check_indices)[0]


def flatten_task(
    data: TaskInput, kv_format: str | None, backend: str | None, read_lengths: bool = False
) -> tuple[Operands, Options, Factors]:
    """The task's `data` as the records of a decode call."""
    kv_format, kv, scale = pick_cache(data, kv_format)
    q, _, qo_indptr, kv_indptr, config = data
    if len(shape := require_tensor("the cache in kv_data", kv).shape) != 3 or shape[1] != 1:
        raise ValueError(
            f"kv_data[{kv_format!r}] must have shape (total_kv, 1, width), not {tuple(shape)}"
        )
    length = _find_equal_length(data, shape[0])
    if read_lengths:  # this waits for the GPU, but then nothing needs to be inferred
        equal = kv_indptr.tolist() == [(length or 0) * b for b in range(len(kv_indptr))]
        length = length if equal and qo_indptr.diff().unique().numel() == 1 else None
    operands = Operands(q=q, kv=kv, kv_scale=scale, kv_extents=kv_indptr, qo_indptr=qo_indptr)
    options = Options(
        cache_kind=_KINDS[kv_format],
        addressing="contiguous",
        equal_length=length,
        backend=backend,
        prefer_aiter=True,
    )
    return operands, options, Factors(finite_number("sm_scale", config["sm_scale"]))


def pick_cache(data: TaskInput, kv_format: str | None) -> tuple[str, Any, Any]:
    """The format that is asked for, or else the best that `data` holds; its cache; its scale."""
    if not isinstance(data, (tuple, list)) or len(data) != 5:
        raise TypeError("data must be the tuple (q, kv_data, qo_indptr, kv_indptr, config)")
    _, kv_data, _, _, config = data
    for name, value in ("kv_data", kv_data), ("config", config):
        if not isinstance(value, (dict, Mapping)):  # `dict` first: `Mapping` is slow to check
            raise TypeError(f"{name} must be a dict, not {type(value).__name__}")
    if not config.keys() >= _REQUIRED_KEYS:
        raise ValueError(f"config lacks {sorted(_REQUIRED_KEYS - config.keys())}")
    if kv_format is None:
        for kv_format in TASK_FORMATS:
            if kv_format in kv_data:
                break
        else:
            raise ValueError(f"kv_data must hold one of {TASK_FORMATS}, but holds {list(kv_data)}")
    elif kv_format not in TASK_FORMATS:
        raise ValueError(f"kv_format must be one of {TASK_FORMATS} or None, not {kv_format!r}")
    elif kv_format not in kv_data:
        raise ValueError(f"kv_format is {kv_format!r}, but kv_data holds only {list(kv_data)}")
    pair = (kv_data[kv_format], None) if kv_format == "bf16" else kv_data[kv_format]
    if not isinstance(pair, (tuple, list)) or len(pair) != 2:
        raise TypeError(f"kv_data[{kv_format!r}] must be a pair of cache and scale")
    return kv_format, pair[0], pair[1]


def _find_equal_length(data: TaskInput, total_kv: int) -> int | None:
    """Checks the config, and gives the length of every sequence if the shapes show it to be one."""
    q, _, qo_indptr, kv_indptr, config = data
    if len(shape := require_tensor("q", q).shape) != 3 or shape[2] != 576:
        raise ValueError(f"q must have shape (total_q, heads, 576), not {tuple(shape)}")
    require_tensor("qo_indptr", qo_indptr)
    batch = require_tensor("kv_indptr", kv_indptr).numel() - 1
    for key, value in (("batch_size", batch), ("num_heads", shape[1])) + _FIXED_VALUES:
        if config[key] != value:
            raise ValueError(f"config[{key!r}] is {config[key]!r}, but the tensors need {value}")
    q_len = whole_number("config['q_seq_len']", config["q_seq_len"])
    kv_len = whole_number("config['kv_seq_len']", config["kv_seq_len"])
    if batch and not q_len <= shape[0] <= batch * q_len:
        raise ValueError(
            f"config['q_seq_len'] is {q_len}, but q has {shape[0]} tokens for {batch} sequences"
        )
    if batch and not 0 <= kv_len <= total_kv:
        raise ValueError(f"config['kv_seq_len'] is {kv_len}, but the cache has {total_kv} tokens")
    # Both are the longest length, and the task leaves no row of its cache unused. So only equal
    # lengths can make tensors of these sizes.
    return kv_len if (batch * q_len, batch * kv_len) == (shape[0], total_kv) else None
