"""The ways to say which slots of a cache a query attends to."""

from dataclasses import dataclass

import torch

from ..formats.catalog import Cache


@dataclass(frozen=True, eq=False)
class Contiguous:
    """Sequence b owns slots `kv_indptr[b]` up to `kv_indptr[b + 1]`, of (batch + 1,) `kv_indptr`.

    `equal_length` promises that `kv_indptr[b]` is `b * equal_length`. The aiter backend needs that
    promise, and answers a broken one with an error or NaN. The others read `kv_indptr` regardless.
    """

    kv_indptr: torch.Tensor
    equal_length: int | None = None


@dataclass(frozen=True, eq=False)
class TokenIndices:
    """Sequence b owns the slots in `kv_indices[kv_indptr[b] : kv_indptr[b + 1]]`.

    `kv_indptr` is (batch + 1,) and `kv_indices` is flat. A negative index is skipped. It still
    counts as a position under a causal mask.
    """

    kv_indptr: torch.Tensor
    kv_indices: torch.Tensor


@dataclass(frozen=True, eq=False)
class BlockTable:
    """Sequence b owns the first `lengths[b]` tokens of the pages in row b of `table`.

    `table` is (batch, pages per sequence) and `lengths` is (batch,).
    """

    table: torch.Tensor
    lengths: torch.Tensor


@dataclass(frozen=True, eq=False)
class TopK:
    """Each query token attends to the slots in its own row of `indices`, under no causal mask.

    `indices` is (total_q, k) or (batch, q_len, k). A negative index is skipped, and a repeated one
    counts each time. `lengths`, as long as the first dimension, says how many of the k to read.
    """

    indices: torch.Tensor
    lengths: torch.Tensor | None = None


@dataclass(frozen=True, eq=False)
class ExtraCache:
    """A second cache under the same softmax. The first must be addressed by `TopK` too."""

    cache: Cache
    addressing: TopK


@dataclass(frozen=True, eq=False)
class RoundRobin:
    """The cache is one of `ranks` shards, dealt each sequence `block` tokens at a time.

    Token p lies on rank `p // block % ranks`. The addressing gives this rank's tokens in order, and
    the (batch,) `total_lengths` give the whole sequences' lengths, for the causal mask.
    """

    rank: int
    ranks: int
    total_lengths: torch.Tensor
    block: int = 1


Addressing = Contiguous | TokenIndices | BlockTable | TopK


def addressing_parts(
    addressing: Addressing,
) -> tuple[str, torch.Tensor | None, torch.Tensor | None, int | None]:
    """Its kind, the tensor that gives extents, the one that gives slots, and any equal length."""
    if isinstance(addressing, BlockTable):
        return "paged", addressing.lengths, addressing.table, None
    if isinstance(addressing, TopK):
        return "topk", addressing.lengths, addressing.indices, None
    if isinstance(addressing, TokenIndices):
        return "indices", addressing.kv_indptr, addressing.kv_indices, None
    if isinstance(addressing, Contiguous):
        return "contiguous", addressing.kv_indptr, None, addressing.equal_length
    raise TypeError(
        "addressing must be a Contiguous, TokenIndices, BlockTable or TopK, "
        f"not {type(addressing).__name__}"
    )
