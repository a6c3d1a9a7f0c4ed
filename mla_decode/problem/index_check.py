"""The opt-in check of index values. It reads them, so it waits for the GPU."""

import torch

from ..core.scalars import finite_number
from .call import Operands
from .describe import Problem, SourceSizes


def refuse_first(name: str, values: torch.Tensor, wrong: torch.Tensor, cause: str) -> None:
    if wrong.any():
        where = wrong.nonzero()[0].tolist()
        raise ValueError(f"{name}{where} is {values[tuple(where)].item()}, {cause}")


def check_range(name: str, values: torch.Tensor, limit: int, what: str) -> None:
    refuse_first(name, values, (values < 0) | (values > limit), f"outside the {limit} {what}")


def _check_indptr(name: str, indptr: torch.Tensor, limit: int, what: str) -> None:
    check_range(name, indptr, limit, what)
    falls = indptr.diff(prepend=indptr[:1]) < 0
    refuse_first(name, indptr, falls, "less than the value before it")


def _check_topk(
    name: str, lengths: torch.Tensor | None, indices: torch.Tensor, sizes: SourceSizes
) -> None:
    wrong = indices >= sizes.slots
    if lengths is not None:
        check_range(f"{name} lengths", lengths, sizes.capacity, "indices in a row")
        entries = torch.arange(sizes.capacity, device=indices.device)
        wrong &= entries < lengths.view(-1, *[1] * (indices.dim() - 1))
    refuse_first(f"{name} indices", indices, wrong, f"outside the cache's {sizes.slots} slots")


def _check_scales(problem: Problem, operands: Operands) -> None:
    scales = {
        "cache scale": (problem.variant.kv, operands.kv_scale),
        "extra cache scale": (problem.variant.extra, operands.extra_scale),
    }
    for name, (layout, scale) in scales.items():
        if scale is not None and layout is not None and layout.format.scale_place == "cache":
            finite_number(name, scale.item())


def check_index_values(problem: Problem, operands: Operands) -> None:
    _check_scales(problem, operands)
    sizes, extents, indices = problem.kv, operands.kv_extents, operands.kv_indices
    addressing, page_size = problem.variant.addressing, problem.variant.kv.page_size
    if operands.qo_indptr is not None:
        _check_indptr("qo_indptr", operands.qo_indptr, problem.total_q, "tokens of q")
    if addressing == "contiguous":
        _check_indptr("kv_indptr", extents, sizes.slots, "slots of the cache")
        if (length := problem.options.equal_length) is not None:
            promised = torch.arange(len(extents), device=extents.device) * length
            cause = f"but all sequences were said to have length {length}"
            refuse_first("kv_indptr", extents, extents != promised, cause)
    elif addressing == "indices":
        _check_indptr("kv_indptr", extents, sizes.capacity, "entries of kv_indices")
        entries = torch.arange(sizes.capacity, device=indices.device)
        wrong = (entries >= extents[0]) & (entries < extents[-1]) & (indices >= sizes.slots)
        refuse_first("kv_indices", indices, wrong, f"outside the cache's {sizes.slots} slots")
    elif addressing == "paged":
        check_range("lengths", extents, sizes.capacity, "tokens that a row of the table spans")
        firsts, pages = torch.arange(0, sizes.capacity, page_size), sizes.slots // page_size
        wrong = (firsts.to(extents.device) < extents[:, None]) & (
            (indices < 0) | (indices >= pages)
        )
        refuse_first("block table", indices, wrong, f"outside the cache's {pages} pages")
    else:
        _check_topk("top-k", extents, indices, sizes)
    if problem.extra is not None:
        _check_topk("extra top-k", operands.extra_extents, operands.extra_indices, problem.extra)
    if problem.options.shard is not None:
        rank, ranks, block = problem.options.shard
        totals = operands.total_lengths
        held = extents if addressing == "paged" else extents.diff()
        dealt = count_dealt(totals, rank, ranks, block)
        cause = f"which deals rank {rank} another number of tokens than the addressing gives it"
        refuse_first("total_lengths", totals, dealt != held, cause)


def count_dealt(tokens: torch.Tensor, rank: int, ranks: int, block: int) -> torch.Tensor:
    """How many of a sequence's first `tokens` a round-robin deal gives to `rank`."""
    tokens, period = tokens.clamp(min=0), block * ranks
    return tokens // period * block + (tokens % period - rank * block).clamp(0, block)
