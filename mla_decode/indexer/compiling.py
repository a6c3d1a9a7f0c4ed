"""`warmup`: compiling the indexer's kernels before it serves."""

import torch

from ..api.growing import flat_for_writing
from ..api.writing import check_write
from ..core.scalars import whole_number
from ..formats.index import IndexCache
from ..kernels.indexer.tilings import MOST_BLOCK_TOKENS
from ..problem.addressing import BlockTable
from ..problem.scoring import Spans
from .caches import index_parts
from .scoring import describe_operands, gather_operands, scores_in_triton


def warmup(
    q: torch.Tensor,
    weights: torch.Tensor,
    cache: IndexCache,
    addressing: BlockTable | Spans,
    *,
    max_q_len: int = 1,
    tokens: torch.Tensor | None = None,
    slots: torch.Tensor | None = None,
    backend: str | None = None,
) -> None:
    """Compile, in parallel, every kernel that calls like this example can need. Nothing is run.

    Later calls may differ in batch, in lengths, in their output and in their query tokens. They
    must have the same heads, dtypes and kind of addressing, and a cache of the same page size.

    Args:
        q, weights, cache, addressing, backend: as for `scores`. Their values are not read.
        max_q_len: the most query tokens that a sequence of a `BlockTable` will bring.
        tokens, slots: as for `write_cache`, to compile that too.
    """
    if (max_q_len := whole_number("max_q_len", max_q_len)) < 1:
        raise ValueError(f"max_q_len must be at least 1, not {max_q_len}")
    if (tokens is None) != (slots is None):
        raise ValueError("tokens and slots must be given together")
    example, _ = describe_operands(gather_operands(q, weights, cache, addressing), cache.layout)
    writes = []
    if tokens is not None and slots is not None:
        parts, slots = flat_for_writing(index_parts(cache.data, cache.scales, cache.layout), slots)
        writes.append(check_write(parts, tokens, None, slots)[0])
    if not scores_in_triton(example.device, backend):
        return
    from ..kernels.cache_write.kernel import write_binary
    from ..kernels.indexer.launch import scoring_binary
    from ..kernels.triton_compat import compile_together

    longest = MOST_BLOCK_TOKENS + 1  # more query tokens bring no other kernel
    if isinstance(addressing, BlockTable):
        longest = min(max(max_q_len, example.q_len), longest)
    binaries = [scoring_binary(example._replace(q_len=q_len + 1)) for q_len in range(longest)]
    with torch.cuda.device(q.get_device()):
        compile_together(dict.fromkeys([*binaries, *map(write_binary, writes)]))
