"""`decode`, and the way from its arguments to the dispatcher."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, TypedDict, overload

import torch

from ..formats.catalog import Cache, cache_parts
from ..problem.addressing import Addressing, ExtraCache, RoundRobin, TopK, addressing_parts
from ..problem.call import Factors, Operands, Options
from ..runtime.table_file import TuningTable
from .submit import run_eagerly, submit

if TYPE_CHECKING:
    from typing_extensions import Unpack

Keys = torch.Tensor | Sequence[torch.Tensor]  # whole, or as (latent, rope)


def split_pair(name: str, keys: Keys) -> tuple[Any, Any]:
    """A RoPE part of width 0 counts as none."""
    if not isinstance(keys, (tuple, list)):
        return keys, None
    if len(keys) != 2 or not all(isinstance(part, torch.Tensor) for part in keys):
        raise TypeError(f"{name} must be a tensor, or a (latent, rope) pair of them")
    return keys[0], None if keys[1].shape[-1:] == (0,) else keys[1]


def flatten_call(
    q: Keys,
    cache: Cache,
    addressing: Addressing,
    sm_scale: float,
    qo_indptr: torch.Tensor | None = None,
    causal: bool = True,
    out: torch.Tensor | None = None,
    return_lse: bool = False,
    batch_invariant: bool = False,
    backend: str | None = None,
    sink: torch.Tensor | None = None,
    extra: ExtraCache | None = None,
    shard: RoundRobin | None = None,
    max_sms: int | None = None,
) -> tuple[Operands, Options, Factors]:
    cache_kind, kv, kv_scale, factor = cache_parts("cache", cache)
    kind, extents, indices, equal_length = addressing_parts(addressing)
    q, q_rope = (q, None) if type(q) is torch.Tensor else split_pair("q", q)
    extra_kind = extra_factor = dealing = total_lengths = None
    extra_data = extra_scale = extra_lengths = extra_indices = None
    if extra is not None:
        if not (isinstance(extra, ExtraCache) and isinstance(extra.addressing, TopK)):
            raise TypeError("extra must be an ExtraCache of a cache and a TopK")
        extra_kind, extra_data, extra_scale, extra_factor = cache_parts("extra cache", extra.cache)
        extra_lengths, extra_indices = extra.addressing.lengths, extra.addressing.indices
    if shard is not None:
        if not isinstance(shard, RoundRobin):
            raise TypeError(f"shard must be a RoundRobin, not {type(shard).__name__}")
        dealing, total_lengths = (shard.rank, shard.ranks, shard.block), shard.total_lengths
    if not (backend is None or isinstance(backend, str)):
        raise TypeError(f"backend must be a str or None, not {type(backend).__name__}")
    new = tuple.__new__  # a third of the time of calling the class
    tensors = (
        q, kv, kv_scale, extents, indices, qo_indptr, q_rope, None,
        extra_data, extra_scale, extra_lengths, extra_indices, total_lengths, sink, None, out,
    )  # fmt: skip
    options = (
        cache_kind, kind, equal_length, bool(causal), bool(return_lse), bool(batch_invariant),
        backend, False, max_sms, extra_kind, None, dealing,
    )  # fmt: skip
    factors = sm_scale, factor, extra_factor
    return new(Operands, tensors), new(Options, options), new(Factors, factors)


class _Keywords(TypedDict, total=False):
    qo_indptr: torch.Tensor | None
    causal: bool
    out: torch.Tensor | None
    batch_invariant: bool
    check_indices: bool
    backend: str | None
    table: TuningTable | None
    sink: torch.Tensor | None
    extra: ExtraCache | None
    shard: RoundRobin | None
    max_sms: int | None


@overload
def decode(
    q: Keys, cache: Cache, addressing: Addressing, *, sm_scale: float,
    return_lse: Literal[False] = False, **keywords: "Unpack[_Keywords]",
) -> torch.Tensor: ...  # fmt: skip
@overload
def decode(
    q: Keys, cache: Cache, addressing: Addressing, *, sm_scale: float,
    return_lse: Literal[True], **keywords: "Unpack[_Keywords]",
) -> tuple[torch.Tensor, torch.Tensor]: ...  # fmt: skip
@overload
def decode(
    q: Keys, cache: Cache, addressing: Addressing, *, sm_scale: float,
    return_lse: bool, **keywords: "Unpack[_Keywords]",
) -> Any: ...  # fmt: skip
def decode(  # type: ignore[misc]
    q: Keys,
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
    sink: torch.Tensor | None = None,
    extra: ExtraCache | None = None,
    shard: RoundRobin | None = None,
    max_sms: int | None = None,
) -> Any:
    """Exact attention of `q` over the cache. A token's row is its key, and begins with its value.

    Args:
        q: (total_q, heads, key width), bf16 or fp16, with the key projection absorbed; or its
            latent and RoPE parts, as a pair.
        cache: a `DenseCache`, `Fp8Cache`, `Mxfp4Cache` or `PackedCache`.
        addressing: a `Contiguous`, `TokenIndices`, `BlockTable` or `TopK`, of int32 or int64.
        sm_scale: the model's factor on the scores.
        qo_indptr: (batch + 1,). Sequence b owns `q[qo_indptr[b] : qo_indptr[b + 1]]`, and the batch
            ends where it first falls. Without it, the sequences share `q` equally.
        causal: whether query token i of n sees only the first `length - n + i + 1` positions.
            `TopK` has no positions, and ignores it.
        out: a tensor to hold the result, in q's dtype or fp32, apart from the inputs in memory.
            Its rows may have any strides.
        return_lse: also return the (total_q, heads) fp32 natural log of each softmax's
            denominator, less any sink.
        batch_invariant: make a row's bits depend only on its query and the keys that it sees,
            whether it is verified among other tokens or decoded alone. No sequence is then split,
            so small batches are slower.
        check_indices: wait for the GPU, and report an index out of range or an fp8 scale that is
            not finite. Otherwise extents are clamped, and slots outside the cache are skipped.
        backend: "triton" for the device's best kernel, "portable", "hopper", "gfx950" or "torch",
            which are exact; or "aiter" or "aiter-dynamic", which are not.
        table: a `TuningTable` for this device.
        sink: (heads,) fp32. Each head's softmax gets one more score, whose value is zero.
        extra: a second cache under the same softmax.
        shard: where this cache's tokens lie in their sequences, if it holds only some of them.
        max_sms: leave all but this many SMs free. A green context needs no such argument.

    Returns:
        The (total_q, heads, value width) output, or `(out, lse)`. A row that sees no key, or
        belongs to no sequence, is 0 with an LSE of -inf.
    """
    operands, options, factors = flatten_call(
        q, cache, addressing, sm_scale, qo_indptr, causal, out, return_lse, batch_invariant,
        backend, sink, extra, shard, max_sms,
    )  # fmt: skip
    run = submit if torch.compiler.is_compiling() else run_eagerly  # one call fewer
    result = run(operands, options, factors, table, check_indices)
    return result if return_lse else result[0]
