"""Attention in float64, one sequence at a time. It shares no code with the backends."""

import torch

from .addressing import Addressing, BlockTable, Contiguous
from .formats import Cache, Fp8Cache, Mxfp4Cache


def _slots_of(addressing: Addressing, sequence: int, page_size: int) -> torch.Tensor:
    if isinstance(addressing, BlockTable):
        positions = torch.arange(int(addressing.lengths[sequence]), device=addressing.table.device)
        pages = addressing.table[sequence, positions // page_size].long()
        return pages * page_size + positions % page_size
    start, stop = addressing.kv_indptr[sequence : sequence + 2].tolist()
    if isinstance(addressing, Contiguous):
        return torch.arange(start, stop, device=addressing.kv_indptr.device)
    return addressing.kv_indices[start:stop].long()


def _values_at(cache: Cache, slots: torch.Tensor, page_size: int) -> torch.Tensor:
    def pick(tensor: torch.Tensor) -> torch.Tensor:
        raw = tensor.view(torch.uint8)
        return (
            raw[slots] if raw.dim() == 2 else raw[slots // page_size, slots % page_size]
        ).flatten(1)

    raw = pick(cache.data)
    if not isinstance(cache, Mxfp4Cache):
        values = raw.view(cache.data.dtype).double()
        return values * cache.scale.item() if isinstance(cache, Fp8Cache) else values
    codes = torch.stack([raw % 16, raw // 16], dim=2).flatten(1).double()
    sign, exponent, mantissa = codes // 8, codes // 2 % 4, codes % 2
    magnitude = torch.where(exponent == 0, mantissa / 2, (1 + mantissa / 2) * 2 ** (exponent - 1))
    powers = pick(cache.scales)[:, :18].double()
    scales = torch.where(powers == 255, torch.nan, 2 ** (powers - 127))
    return (1 - 2 * sign) * magnitude * scales.repeat_interleave(32, dim=1)


def reference_decode(
    q: torch.Tensor,
    cache: Cache,
    addressing: Addressing,
    *,
    sm_scale: float,
    qo_indptr: torch.Tensor | None = None,
    causal: bool = True,
) -> tuple[torch.Tensor, torch.Tensor]:
    """`decode`'s output and LSE in float64, on the dequantized cache. It checks no argument."""
    paged = isinstance(addressing, BlockTable)
    batch = len(addressing.lengths) if paged else len(addressing.kv_indptr) - 1  # type: ignore[union-attr]
    page_size = cache.data.shape[1] if cache.data.dim() > 2 else 1
    if qo_indptr is None:
        bounds = [b * len(q) // max(batch, 1) for b in range(batch + 1)]
    else:
        bounds = qo_indptr.tolist()

    out = q.new_zeros((*q.shape[:2], 512), dtype=torch.float64)
    lse = q.new_full(q.shape[:2], -torch.inf, dtype=torch.float64)
    for sequence in range(batch):
        slots = _slots_of(addressing, sequence, page_size)
        positions = (slots >= 0).nonzero()[:, 0]
        keys = _values_at(cache, slots[positions], page_size)  # (tokens, 576)
        for token in range(bounds[sequence], bounds[sequence + 1]):
            later_queries = bounds[sequence + 1] - 1 - token
            seen = keys[positions < len(slots) - later_queries] if causal else keys
            scores = q[token].double() @ seen.T * sm_scale  # (heads, tokens)
            out[token] = scores.softmax(dim=1) @ seen[:, :512]
            lse[token] = scores.logsumexp(dim=1)
    return out, lse


def relative_error(result: torch.Tensor, expected: torch.Tensor) -> float:
    """The L2 norm of the difference over that of `expected`. NaN fails any `<=`."""
    return ((result.double() - expected).norm() / expected.norm().clamp(min=1e-300)).item()
