"""GPU MODE's `amd-mixed-mla` task, as a layer over `decode`."""

import operator
from collections.abc import Mapping
from typing import Any

import torch

from .addressing import Contiguous
from .api import decode
from .formats import KEY_WIDTH, VALUE_WIDTH, Cache, DenseCache, Fp8Cache, Mxfp4Cache
from .forms import require_tensor
from .table import TuningTable

TASK_FORMATS = ("fp8", "bf16", "mxfp4")  # in order of preference
TASK_DIMENSIONS = {
    "num_kv_heads": 1,
    "qk_head_dim": KEY_WIDTH,
    "kv_lora_rank": VALUE_WIDTH,
    "qk_rope_head_dim": KEY_WIDTH - VALUE_WIDTH,
    "v_head_dim": VALUE_WIDTH,
}
_CONFIG_KEYS = {"batch_size", "num_heads", "q_seq_len", "kv_seq_len", "sm_scale", *TASK_DIMENSIONS}

TaskInput = tuple[torch.Tensor, Mapping[str, Any], torch.Tensor, torch.Tensor, Mapping[str, Any]]


def task_cache(kv_data: Mapping[str, Any], kv_format: str | None) -> Cache:
    if not isinstance(kv_data, (dict, Mapping)):  # `dict` first: `Mapping` is slow to check
        raise TypeError(f"kv_data must be a dict, not {type(kv_data).__name__}")
    if kv_format is None:
        kv_format = next(filter(kv_data.__contains__, TASK_FORMATS), None)
        if kv_format is None:
            raise ValueError(f"kv_data must hold one of {TASK_FORMATS}, but holds {list(kv_data)}")
    elif kv_format not in TASK_FORMATS:
        raise ValueError(f"kv_format must be one of {TASK_FORMATS} or None, not {kv_format!r}")
    elif kv_format not in kv_data:
        raise ValueError(f"kv_format is {kv_format!r}, but kv_data holds only {list(kv_data)}")

    held = kv_data[kv_format]
    if kv_format == "bf16":
        cache: Cache = DenseCache(held)
    elif isinstance(held, (tuple, list)) and len(held) == 2:
        cache = Fp8Cache(*held) if kv_format == "fp8" else Mxfp4Cache(*held)
    else:
        raise TypeError(f"kv_data[{kv_format!r}] must be a pair of cache and scale")
    shape = require_tensor("the cache in kv_data", cache.data).shape
    if len(shape) != 3 or shape[1] != 1:
        raise ValueError(
            f"kv_data[{kv_format!r}] must have shape (total_kv, 1, width), not {tuple(shape)}"
        )
    return cache


def task_addressing(data: TaskInput, cache: Cache) -> Contiguous:
    """Checks the config against the tensors' shapes."""
    q, _, qo_indptr, kv_indptr, config = data
    if not isinstance(config, (dict, Mapping)):
        raise TypeError(f"config must be a dict, not {type(config).__name__}")
    if missing := _CONFIG_KEYS.difference(config):
        raise ValueError(f"config lacks {sorted(missing)}")
    if require_tensor("q", q).dim() != 3:
        raise ValueError(f"q must have shape (total_q, heads, {KEY_WIDTH}), not {tuple(q.shape)}")
    require_tensor("qo_indptr", qo_indptr)
    batch = require_tensor("kv_indptr", kv_indptr).numel() - 1
    total_q, heads, _ = q.shape
    for key, value in (("batch_size", batch), ("num_heads", heads), *TASK_DIMENSIONS.items()):
        if config[key] != value:
            raise ValueError(f"config[{key!r}] is {config[key]!r}, but the tensors need {value}")
    try:
        q_len, kv_len = operator.index(config["q_seq_len"]), operator.index(config["kv_seq_len"])
    except TypeError:
        raise TypeError("config['q_seq_len'] and config['kv_seq_len'] must be integers") from None
    total_kv = cache.data.shape[0]
    if batch and not q_len <= total_q <= batch * q_len:
        raise ValueError(
            f"config['q_seq_len'] is {q_len}, but q has {total_q} tokens for {batch} sequences"
        )
    if batch and not 0 <= kv_len <= total_kv:
        raise ValueError(f"config['kv_seq_len'] is {kv_len}, but the cache has {total_kv} tokens")
    # kv_seq_len is the longest length, so only equal lengths can fill a cache of this size.
    return Contiguous(kv_indptr, kv_len if batch * kv_len == total_kv else None)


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
    "bf16" and "mxfp4" that `kv_data` holds. The other arguments are those of `decode`.
    """
    if not isinstance(data, (tuple, list)) or len(data) != 5:
        raise TypeError("data must be the tuple (q, kv_data, qo_indptr, kv_indptr, config)")
    q, kv_data, qo_indptr, _, config = data
    cache = task_cache(kv_data, kv_format)
    return decode(
        q,
        cache,
        task_addressing(data, cache),
        sm_scale=config["sm_scale"],
        qo_indptr=qo_indptr,
        check_indices=check_indices,
        backend=backend,
        table=table,
    )
