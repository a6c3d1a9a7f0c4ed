"""`warmup`: compiling a deployment's kernels before it serves."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from ..core.scalars import whole_number
from ..formats.catalog import Cache, cache_parts
from ..kernels.common.split_kv import MOST_Q_BLOCKS
from ..kernels.interface import Config, Kernel
from ..problem.addressing import Addressing
from ..problem.describe import Problem, describe_call
from ..runtime.dispatch import choose
from ..runtime.table_file import TuningTable
from ..runtime.tuning import entries_for
from .decoding import Keys, flatten_call, split_pair
from .growing import flat_for_writing, on_flat_cache
from .submit import check_numbers, check_table
from .writing import check_write, runs_in_triton

_MOST_ROWS = 64 * (MOST_Q_BLOCKS + 1)  # more rows than this bring no other kernel


def _problems_like(
    example: Problem, max_q_len: int, table: TuningTable | None
) -> Iterator[Problem]:
    """A kernel is chosen by the rows of a sequence, or else by an entry of the table."""
    shape = example.shape
    longest = 1 if shape.addressing == "topk" else min(max_q_len, -(-_MOST_ROWS // shape.heads))
    shapes = [shape._replace(q_len=q_len, batch=1) for q_len in range(1, longest + 1)]
    for tuned, *_ in () if table is None else entries_for(table, example.variant.device):
        if tuned.q_len <= max_q_len:
            shapes.append(shape._replace(q_len=tuned.q_len, batch=tuned.batch, kv_len=tuned.kv_len))
    for shape in shapes:
        yield dataclasses.replace(example, shape=shape, total_q=shape.batch * shape.q_len)


def _choices_like(
    example: Problem, max_q_len: int, table: TuningTable | None
) -> Iterator[tuple[Problem, Kernel, Config]]:
    for problem in _problems_like(example, max_q_len, table):
        kernel, config = choose(problem, table)
        yield problem, kernel, config
        # A table's entry serves only its own shape, so the default choices are needed too.
        kernel, config = choose(problem, None)
        yield problem, kernel, config
        for tiling in kernel.contenders(problem):
            yield problem, kernel, config._replace(tiling=tiling)


def _binaries_of(choices: Iterable[tuple[Problem, Kernel, Config]]) -> dict[Any, None]:
    binaries: dict[Any, None] = {}
    for problem, kernel, config in choices:
        binaries |= dict.fromkeys(kernel.prepare(problem, config).binaries)
    return binaries


def warmup(
    q: Keys,
    cache: Cache,
    addressing: Addressing,
    *,
    max_q_len: int = 1,
    tokens: Keys | None = None,
    slots: torch.Tensor | None = None,
    **keywords: Any,
) -> tuple[str, ...]:
    """Compile, in parallel, every kernel that calls like this example can need. Nothing is run.

    Later calls may differ in batch, in lengths, in query tokens up to `max_q_len` for a sequence,
    and in where their tensors start. They must pass the same operands, in the same dtypes, and a
    cache with the same page size and strides: on AMD, of about the same size.

    A (sequences, length, width) cache may also grow, by `torch.cat` or as a slice. Once its length
    exceeds its sequences, all lengths but powers of two share one kernel, at the price of up to
    four small launches. This excludes "v4", and a `BlockTable` of several columns.

    Args:
        q, cache, addressing, keywords: as for `decode`. Their values are not read.
        max_q_len: the most query tokens that a sequence will bring.
        tokens, slots: as for `write_cache`, to compile that too.

    Returns:
        The sorted names of the decode kernels that such calls can run, such as
        `("hopper",)`. They are for logs: a later release may have others.
    """
    if (max_q_len := whole_number("max_q_len", max_q_len)) < 1:
        raise ValueError(f"max_q_len must be at least 1, not {max_q_len}")
    if (tokens is None) != (slots is None):
        raise ValueError("tokens and slots must be given together")
    table = check_table(keywords.pop("table", None))
    keywords.pop("check_indices", None)
    operands, options, factors = flatten_call(q, cache, addressing, **{"sm_scale": 1.0, **keywords})
    options, factors = check_numbers(options, factors)
    describe_call(operands, options, factors)  # for its errors
    example = describe_call(*on_flat_cache(operands, options), factors)

    choices = list(_choices_like(example, max_q_len, table))
    binaries = _binaries_of(choices)
    if tokens is not None and slots is not None:
        parts, slots = flat_for_writing(cache_parts("cache", cache), slots)
        variant, _ = check_write(parts, *split_pair("tokens", tokens), slots)
        if runs_in_triton(variant.device, "torch" if options.backend == "torch" else None):
            from ..kernels.cache_write.kernel import write_binary

            binaries[write_binary(variant)] = None
    for kind in dict.fromkeys(type(binary) for binary in binaries):
        with torch.cuda.device(operands.q.get_device()):
            kind.compile_together([binary for binary in binaries if type(binary) is kind])
    return tuple(sorted({kernel.name for _, kernel, _ in choices}))
