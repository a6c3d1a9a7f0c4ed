"""Copies a contiguous cache into pages."""

import torch

from mla_decode import BlockTable


def into_pages(
    rows: torch.Tensor, kv_indptr: torch.Tensor, page_size: int, shuffled: bool = False
) -> tuple[torch.Tensor, BlockTable]:
    """(pages, page_size, ...) from (slots, ...), and a table whose unused entries are -1."""
    lengths, device = kv_indptr.diff(), rows.device
    starts = torch.arange(0, int(lengths.max()), page_size, device=device)
    used = starts < lengths[:, None]
    firsts = (kv_indptr[:-1, None] + starts)[used]
    order = torch.arange(len(firsts), device=device)
    if shuffled:
        order = torch.randperm(len(firsts), generator=torch.Generator().manual_seed(0)).to(device)
    slots = firsts[order, None] + torch.arange(page_size, device=device)
    table = torch.full_like(used, -1, dtype=torch.int32)
    table[used] = order.argsort().int()
    pages = rows.view(torch.uint8)[slots.clamp(max=len(rows) - 1)].view(rows.dtype)
    return pages, BlockTable(table, lengths)
