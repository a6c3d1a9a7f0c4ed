"""A decode call as flat records, which is how every layer below the public one sees it."""

from typing import Any, NamedTuple

import torch


class Operands(NamedTuple):
    """The tensors. The same record also carries their metadata, their dtypes or their addresses."""

    q: Any  # whole rows, or their latent part
    kv: Any
    kv_scale: Any
    kv_extents: Any  # kv_indptr, or lengths
    kv_indices: Any = None  # token indices, a block table, or top-k indices
    qo_indptr: Any = None
    q_rope: Any = None
    q_scale: Any = None  # one more factor on the scores
    extra: Any = None
    extra_scale: Any = None
    extra_extents: Any = None
    extra_indices: Any = None
    total_lengths: Any = None
    sink: Any = None
    max_scores: Any = (
        None  # (total_q, heads) fp32, for each row's largest score. 16-bit caches only.
    )
    out: Any = None


class Factors(NamedTuple):
    sm_scale: float
    kv: float | None = None  # a cache's scale, if it was given as a number
    extra: float | None = None


class Options(NamedTuple):
    cache_kind: str
    addressing: str  # "contiguous", "indices", "paged" or "topk"
    equal_length: int | None = None
    causal: bool = True
    with_lse: bool = False
    batch_invariant: bool = False
    backend: str | None = None
    prefer_aiter: bool = False  # as `custom_kernel` does, which also has the GPU to itself
    max_sms: int | None = None
    extra_kind: str | None = None
    # If set, the LSE is in FlashMLA's form: (batch, heads, this many tokens), and +inf if empty.
    flash_lse_tokens: int | None = None
    shard: tuple[int, int, int] | None = None  # rank, ranks, block


class Shape(NamedTuple):
    """What settings are chosen by."""

    kv_format: str
    heads: int
    q_len: int  # the mean, rounded up. Under top-k, each query token is a sequence.
    batch: int
    kv_len: int  # the most that the mean length can be, given the sizes of the tensors
    key_width: int = 576
    addressing: str | None = None  # in a table, None stands for all but top-k
    extra_format: str | None = None

    @property
    def rows(self) -> int:
        return self.heads * self.q_len


Result = tuple[torch.Tensor, torch.Tensor | None]  # the output and the LSE
