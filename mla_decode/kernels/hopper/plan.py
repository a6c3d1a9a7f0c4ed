"""All about a call's launches that follows from its problem and config."""

import torch

from ...problem.describe import Problem
from ..common.split_kv import count_q_blocks, usable_sms
from ..interface import Config
from .arguments import ArgumentPacker, Grid, variant_header
from .choice import COMPUTE_BOUND, MXFP4, has_equal_lengths
from .compiler import Source

_KERNEL_FILES = {COMPUTE_BOUND: "compute_bound", MXFP4: "mxfp4"}


class LaunchPlan:
    """A kernel, and then the combine in a second launch, unless no item can be shared.

    `custom_kernel` has the GPU to itself, so it combines in the first launch, after a grid barrier.
    """

    def __init__(self, problem: Problem, config: Config, may_use_barrier: bool = True) -> None:
        tiling, variant, sms = config.tiling, problem.variant, usable_sms(problem)
        assert tiling is not None
        q_blocks = count_q_blocks(problem.shape.rows, tiling, sms)
        partitions = min(config.partitions, sms // q_blocks)
        cuts_between = has_equal_lengths(problem) and problem.shape.batch % partitions == 0
        whole_items = variant.batch_invariant or partitions == 1 or cuts_between
        self.grid = grid = Grid(partitions, q_blocks, whole_items)
        self.threads = 32 * tiling.warps
        self.pack = ArgumentPacker(problem, tiling, grid)

        is_wide = tiling == COMPUTE_BOUND
        has_barrier = may_use_barrier and problem.options.prefer_aiter and not is_wide
        header = variant_header(variant, tiling, has_barrier)
        self.source = Source(_KERNEL_FILES.get(tiling, "memory_bound"), header)
        self.cooperative = has_barrier and not whole_items
        self.combine_grid: tuple[int, int, int] | None = None
        if not (whole_items or has_barrier):
            helpers = (1, 1) if problem.options.max_sms else (2, 4 if is_wide else 1)
            self.combine_grid = grid.programs, *helpers

        self.scratch_bytes = 0
        if variant.batch_invariant:  # for the sums that softmax.cuh sets aside
            self.scratch_bytes = grid.programs * self.threads * (128 if is_wide else 64) * 4
        elif not whole_items:  # as output.cuh lays it out
            row_bytes = 512 * (2 if variant.dtypes.out == torch.bfloat16 else 4) + 8
            self.scratch_bytes = 2 * grid.programs * (tiling.block_m * row_bytes + 16)
