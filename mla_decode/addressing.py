"""The three ways to say which slots of a cache a sequence owns."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True, eq=False)
class Contiguous:
    """Sequence b owns slots `kv_indptr[b]` up to `kv_indptr[b + 1]`.

    `equal_length` promises that `kv_indptr[b]` is `b * equal_length`. The aiter backend needs that
    promise, and answers a broken one with NaN. The others read `kv_indptr` regardless.
    """

    kv_indptr: torch.Tensor
    equal_length: int | None = None


@dataclass(frozen=True, eq=False)
class TokenIndices:
    """Sequence b owns the slots in `kv_indices[kv_indptr[b] : kv_indptr[b + 1]]`.

    A negative index is skipped. It still counts as a position under a causal mask.
    """

    kv_indptr: torch.Tensor
    kv_indices: torch.Tensor


@dataclass(frozen=True, eq=False)
class BlockTable:
    """Sequence b owns the first `lengths[b]` tokens of the pages in row b of `table`."""

    table: torch.Tensor
    lengths: torch.Tensor


Addressing = Contiguous | TokenIndices | BlockTable


def unpack_addressing(
    addressing: Addressing,
) -> tuple[str, torch.Tensor, torch.Tensor | None, int | None]:
    """Its kind, the tensor that gives extents, the one that gives slots, and any equal length."""
    if isinstance(addressing, Contiguous):
        return "contiguous", addressing.kv_indptr, None, addressing.equal_length
    if isinstance(addressing, BlockTable):
        return "paged", addressing.lengths, addressing.table, None
    if isinstance(addressing, TokenIndices):
        return "indices", addressing.kv_indptr, addressing.kv_indices, None
    raise TypeError(
        "addressing must be a Contiguous, TokenIndices or BlockTable, "
        f"not {type(addressing).__name__}"
    )
