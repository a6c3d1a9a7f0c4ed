"""The scores in float64, one query token at a time.

It shares no code with the kernels, and spells out the formats again, so that it can check theirs.
"""

from typing import Any

import torch

from ..core.device import describe_device
from ..core.graph_op import graph_op
from ..formats.index import IndexCache
from ..problem.addressing import BlockTable
from ..problem.scoring import Spans
from ..reference import e8m0_values
from .scoring import empty_scores, gather_operands


def _codes_and_scales(
    data: torch.Tensor, scales: Any, layout: str | None, slots: torch.Tensor
) -> tuple[Any, Any]:
    fp8 = describe_device(data.device).fp8_dtype if data.dtype == torch.uint8 else data.dtype
    if scales is not None:
        scales = e8m0_values(scales[slots] & 255) if scales.dtype == torch.int32 else scales[slots]
        return data.view(torch.uint8)[slots].view(fp8).double(), scales.double()
    page_size = data.shape[1] if data.dim() > 2 else 1
    pages, offsets = slots // page_size, slots % page_size
    if data.itemsize == 2:
        return (data[slots] if data.dim() == 2 else data[pages, offsets]).flatten(1).double(), 1.0
    page_bytes, places = data.view(torch.uint8).flatten(1), torch.arange(128).to(slots)
    key = offsets[:, None]
    at = 128 * key + places
    if layout == "tiled":
        at = 2048 * (key // 16) + 256 * (places // 16) + 16 * (key % 16) + places % 16
    codes = page_bytes[pages[:, None], at].view(fp8).double()
    scales = page_bytes[pages[:, None], 128 * page_size + 4 * key + places[:4]]
    if layout == "rows-e8m0":
        return codes, e8m0_values(scales[:, 0])
    return codes, scales.view(torch.float32).flatten().double()


def _score(written: list[torch.Tensor], *inputs: Any) -> None:
    (out,), (q, weights, data, scales, table, starts, ends, layout) = written, inputs
    page_size = data.shape[1] if data.dim() > 2 else 1
    for row in range(len(q)):
        if table is None:
            start = int(starts[row])
            slots = torch.arange(start, max(int(ends[row]), start), device=q.device)
        else:
            sequence, token = divmod(row, q_len := len(q) // len(table))
            seen = ends[sequence, token] if ends.dim() == 2 else ends[sequence] - q_len + token + 1
            positions = torch.arange(max(int(seen), 0), device=q.device)
            pages = table[sequence, positions // page_size].long()
            slots = pages * page_size + positions % page_size
        codes, key_scales = _codes_and_scales(data, scales, layout, slots)
        products = q[row].detach().double() @ codes.detach().T  # (heads, keys)
        out[row, : len(slots)] = weights[row].detach().double() @ products.relu() * key_scales


_reference_op = graph_op("reference_index_scores", _score)


def reference_scores(
    q: torch.Tensor, weights: torch.Tensor, cache: IndexCache, addressing: BlockTable | Spans
) -> torch.Tensor:
    """What `scores` returns by default, in float64. It checks no shape and no index."""
    operands = gather_operands(q, weights, cache, addressing)
    out = empty_scores(operands, torch.float64).fill_(-torch.inf)
    (_reference_op if torch.compiler.is_compiling() else _score)(
        [out], *operands[:-1], cache.layout
    )
    return out
