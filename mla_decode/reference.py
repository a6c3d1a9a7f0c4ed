"""Attention in float64, one query token at a time.

It shares no code with the kernels, and spells out each format again, so that it can check theirs.
"""

from collections.abc import Sequence
from typing import Any

import torch

from .core.device import describe_device
from .core.graph_op import graph_op
from .formats.catalog import Cache
from .formats.mxfp4 import Mxfp4Cache
from .formats.packed import PackedCache
from .formats.plain import DenseCache, Fp8Cache
from .problem.addressing import (
    Addressing,
    BlockTable,
    Contiguous,
    ExtraCache,
    RoundRobin,
    TokenIndices,
    TopK,
)

_VALUE_WIDTHS = (576, 512), (512, 512), (320, 256), (288, 256), (160, 128)  # by the key's


def _power_of_two(exponent: torch.Tensor) -> torch.Tensor:
    """From its bits, as a GPU's `pow` is not exact."""
    return (exponent.long() + 1023 << 52).view(torch.float64)


def _e2m1(raw: torch.Tensor) -> torch.Tensor:
    codes = torch.stack([raw % 16, raw // 16], dim=2).flatten(1).double()
    sign, exponent, mantissa = codes // 8, codes // 2 % 4, codes % 2
    normal = (1 + mantissa / 2) * _power_of_two(exponent - 1)
    magnitude = torch.where(exponent == 0, mantissa / 2, normal)
    return (1 - 2 * sign) * magnitude


def e8m0_values(raw: torch.Tensor) -> torch.Tensor:
    return torch.where(raw == 255, torch.nan, _power_of_two(raw.long() - 127))


def _as(dtype: torch.dtype, raw: torch.Tensor) -> torch.Tensor:
    return raw.clone(memory_format=torch.contiguous_format).view(dtype).double()


def _scaled(codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    return codes * scales.repeat_interleave(codes.shape[1] // scales.shape[1], dim=1)


def _page_size(cache: Cache) -> int:
    return cache.data.shape[1] if cache.data.dim() > 2 else 1


def _packed_code_type(cache: PackedCache) -> torch.dtype:
    fnuz = torch.float8_e4m3fnuz
    return fnuz if fnuz in (cache.dtype, cache.data.dtype) else torch.float8_e4m3fn


def _keys_at(cache: Cache, slots: torch.Tensor) -> torch.Tensor:
    page_size = _page_size(cache)
    pages, offsets = slots // page_size, slots % page_size

    def pick(tensor: torch.Tensor) -> torch.Tensor:
        raw = tensor.view(torch.uint8)
        return (raw[slots] if raw.dim() == 2 else raw[pages, offsets]).flatten(1)

    raw = pick(cache.data)
    match cache:
        case DenseCache():
            return _as(cache.data.dtype, raw)
        case Fp8Cache():
            own = cache.dtype or describe_device(raw.device).fp8_dtype
            return _as(own if cache.data.dtype == torch.uint8 else cache.data.dtype, raw) * float(
                cache.scale
            )
        case Mxfp4Cache():
            return _scaled(_e2m1(raw), e8m0_values(pick(cache.scales)[:, :18]))
        case PackedCache(layout="v3.2" | "v3.2-no-rope"):
            codes = _as(_packed_code_type(cache), raw[:, :512])
            latent = _scaled(codes, _as(torch.float32, raw[:, 512:528]))
            return (
                torch.cat([latent, _as(torch.bfloat16, raw[:, 528:])], 1)
                if raw.shape[1] > 528
                else latent
            )
        case PackedCache(layout="v4"):
            page_bytes, places = (
                cache.data.view(torch.uint8).flatten(1),
                torch.arange(576).to(slots),
            )
            raw = page_bytes[pages[:, None], 576 * offsets[:, None] + places]
            scales = page_bytes[pages[:, None], 576 * page_size + 8 * offsets[:, None] + places[:7]]
            latent = _scaled(_as(_packed_code_type(cache), raw[:, :448]), e8m0_values(scales))
            return torch.cat([latent, _as(torch.bfloat16, raw[:, 448:])], 1)
        case PackedCache(layout="v4.1-fp8"):
            return _scaled(_as(_packed_code_type(cache), raw[:, :512]), e8m0_values(raw[:, 512:]))
        case PackedCache(layout="v4.1-fp4"):
            return _scaled(_e2m1(raw[:, :256]), _as(torch.float8_e4m3fn, raw[:, 256:]))
        case PackedCache(layout="mxfp4-no-rope"):
            return _scaled(_e2m1(raw[:, :256]), e8m0_values(raw[:, 256:]))
        case PackedCache(layout="mxfp4-bf16-rope"):
            latent = _scaled(_e2m1(raw[:, :256]), e8m0_values(raw[:, 256:272]))
            return torch.cat([latent, _as(torch.bfloat16, raw[:, 272:])], 1)
    raise ValueError(f"the reference does not know the format of {cache}")


def _slots_of(addressing: Addressing, sequence: int, page_size: int) -> torch.Tensor:
    """Under top-k, each query token is a sequence."""
    if isinstance(addressing, TopK):
        rows, lengths = addressing.indices.flatten(0, -2), addressing.lengths
        count = None if lengths is None else int(lengths[sequence * len(lengths) // len(rows)])
        return rows[sequence, :count].long()
    if isinstance(addressing, BlockTable):
        positions = torch.arange(int(addressing.lengths[sequence]), device=addressing.table.device)
        pages = addressing.table[sequence, positions // page_size].long()
        return pages * page_size + positions % page_size
    start, stop = addressing.kv_indptr[sequence : sequence + 2].tolist()
    if isinstance(addressing, Contiguous):
        return torch.arange(start, max(start, stop), device=addressing.kv_indptr.device)
    return addressing.kv_indices[start:stop].long()


def _query_bounds(
    total_q: int, addressing: Addressing, qo_indptr: torch.Tensor | None
) -> list[int]:
    if qo_indptr is not None:
        bounds = qo_indptr.tolist()
        falls = [at for at in range(1, len(bounds)) if bounds[at] < bounds[at - 1]]
        return bounds[: min(falls, default=None)]
    if isinstance(addressing, TopK):
        return list(range(total_q + 1))
    batch = (
        len(addressing.lengths)
        if isinstance(addressing, BlockTable)
        else len(addressing.kv_indptr) - 1
    )
    return [sequence * total_q // max(batch, 1) for sequence in range(batch + 1)]


def _attend(
    written: list[torch.Tensor], q: torch.Tensor, cache: Cache, addressing: Addressing,
    sm_scale: float, qo_indptr: torch.Tensor | None, causal: bool, sink: torch.Tensor | None,
    extra: ExtraCache | None, shard: RoundRobin | None,
) -> None:  # fmt: skip
    (out, lse), bounds = written, _query_bounds(len(q), addressing, qo_indptr)
    for sequence in range(len(bounds) - 1):
        slots = _slots_of(addressing, sequence, _page_size(cache))
        positions, length = (slots >= 0).nonzero()[:, 0], len(slots)
        keys = _keys_at(cache, slots[positions])
        if extra is not None:
            more = _slots_of(extra.addressing, sequence, 1)
            keys = torch.cat([keys, _keys_at(extra.cache, more[more >= 0])])
        if shard is not None:
            blocks = positions // shard.block * shard.ranks + shard.rank
            positions = blocks * shard.block + positions % shard.block
            length = int(shard.total_lengths[sequence])
        for token in range(bounds[sequence], bounds[sequence + 1]):
            seen = keys
            if causal and not isinstance(addressing, TopK):
                seen = keys[positions < length - (bounds[sequence + 1] - 1 - token)]
            scores = q[token].double() @ seen.T * sm_scale  # (heads, tokens)
            out[token] = scores.softmax(dim=1) @ seen[:, : out.shape[2]]
            lse[token] = scores.logsumexp(dim=1)
            if sink is not None and len(seen):
                out[token] /= 1 + (sink.double() - lse[token]).exp()[:, None]


_RECORDS: dict[str, Any] = {
    kind.__name__: kind
    for kind in (
        DenseCache, Fp8Cache, Mxfp4Cache, PackedCache, Contiguous, TokenIndices, BlockTable, TopK,
        ExtraCache, RoundRobin,
    )
}  # fmt: skip
_FP8_DTYPES = {str(dtype): dtype for dtype in (torch.float8_e4m3fn, torch.float8_e4m3fnuz)}


def _flatten(values: Sequence[Any]) -> list[Any]:
    """For the op. A record becomes its type's name, and then its fields."""
    flat = []
    for value in values:
        if isinstance(value, tuple(_RECORDS.values())):
            fields = [
                getattr(value, name) for name in _RECORDS[type(value).__name__].__match_args__
            ]
            flat += [type(value).__name__, *_flatten(fields)]
        else:
            flat.append(str(value) if isinstance(value, torch.dtype) else value)
    return flat


def _attend_flat(written: list[torch.Tensor], *flat: Any) -> None:
    rest = list(flat)

    def take() -> Any:
        value = rest.pop(0)
        if isinstance(value, str) and value in _RECORDS:
            return _RECORDS[value](*(take() for _ in _RECORDS[value].__match_args__))
        return _FP8_DTYPES.get(value, value) if isinstance(value, str) else value

    _attend(written, *(take() for _ in range(9)))


_reference_op = graph_op("reference_decode", _attend_flat)


def reference_decode(
    q: torch.Tensor | Sequence[torch.Tensor],
    cache: Cache,
    addressing: Addressing,
    *,
    sm_scale: float,
    qo_indptr: torch.Tensor | None = None,
    causal: bool = True,
    sink: torch.Tensor | None = None,
    extra: ExtraCache | None = None,
    shard: RoundRobin | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """`decode`'s output and LSE in float64, on the dequantized cache. It checks no argument."""
    q = q if isinstance(q, torch.Tensor) else torch.cat(tuple(q), 2)
    width = sum(value for key, value in _VALUE_WIDTHS if key == q.shape[2])
    out = q.new_zeros((*q.shape[:2], width), dtype=torch.float64)
    lse = q.new_full(q.shape[:2], -torch.inf, dtype=torch.float64)
    arguments = q, cache, addressing, sm_scale, qo_indptr, causal, sink, extra, shard
    if torch.compiler.is_compiling():
        _reference_op([out, lse], *_flatten(arguments))
    else:
        _attend([out, lse], *arguments)
    return out, lse


def relative_error(result: torch.Tensor, expected: torch.Tensor) -> float:
    """The L2 norm of the difference over that of `expected`. NaN fails any `<=`."""
    return ((result.double() - expected).norm() / expected.norm().clamp(min=1e-300)).item()
