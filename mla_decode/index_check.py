"""The opt-in check of index values. It reads them, so it waits for the GPU."""

import torch

from .problem import Operands, Problem


def refuse_first(name: str, values: torch.Tensor, wrong: torch.Tensor, cause: str) -> None:
    if wrong.any():
        where = wrong.nonzero()[0].tolist()
        raise ValueError(f"{name}{where} is {values[tuple(where)].item()}, {cause}")


def _check_indptr(name: str, indptr: torch.Tensor, limit: int, what: str) -> None:
    refuse_first(name, indptr, (indptr < 0) | (indptr > limit), f"outside the {limit} {what}")
    falls = indptr.diff(prepend=indptr[:1]) < 0
    refuse_first(name, indptr, falls, "less than the value before it")


def check_index_values(problem: Problem, operands: Operands) -> None:
    cache, extents, indices = problem.cache, operands.kv_extents, operands.indices
    if operands.qo_indptr is not None:
        _check_indptr("qo_indptr", operands.qo_indptr, problem.q.shape[0], "tokens of q")
    if indices is None:
        _check_indptr("kv_indptr", extents, cache.slots, "slots of the cache")
        if (length := problem.options.equal_length) is not None:
            promised = torch.arange(len(extents), device=extents.device) * length
            cause = f"but all sequences were said to have length {length}"
            refuse_first("kv_indptr", extents, extents != promised, cause)
        return
    entries = torch.arange(indices.shape[-1], device=indices.device)
    if problem.options.addressing == "indices":
        _check_indptr("kv_indptr", extents, problem.capacity, "entries of kv_indices")
        wrong = (entries >= extents[0]) & (entries < extents[-1]) & (indices >= cache.slots)
        refuse_first("kv_indices", indices, wrong, f"outside the cache's {cache.slots} slots")
    else:
        wrong = (extents < 0) | (extents > problem.capacity)
        cause = f"outside the {problem.capacity} tokens that a row of the block table spans"
        refuse_first("lengths", extents, wrong, cause)
        used = entries * cache.page_size < extents[:, None]
        wrong = used & ((indices < 0) | (indices >= cache.pages))
        refuse_first("block table", indices, wrong, f"outside the cache's {cache.pages} pages")
