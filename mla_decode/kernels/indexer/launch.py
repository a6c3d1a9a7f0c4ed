"""From a scoring problem to the kernel's binary, grid and arguments."""

import functools
from typing import Any

import torch

from ...core.device import Device, describe_device
from ...formats.decoding import TORCH_DTYPES
from ...problem.scoring import ScoreOperands, ScoreProblem
from ..triton_compat import (
    ANY_INT32,
    ANY_INT64,
    INTERPRETED,
    Binary,
    Constants,
    Pointer,
    addressing_for,
)
from .kernel import (
    GROUP_ITEMS,
    MOST_GROUP_PROGRAMS,
    ScoreBounds,
    ScoreKeys,
    ScoreQueries,
    ScoreSpec,
    scoring_kernel,
)
from .tilings import ScoreTiling, choose_tiling

_ENCODINGS = {dtype: encoding for encoding, dtype in TORCH_DTYPES.items()}


def has_fp8_products(problem: ScoreProblem, device: Device) -> bool:
    has_instruction = device.capability >= 89 or device.arch in ("gfx942", "gfx950")
    key_dtype = problem.layout.format.dtypes[0]
    return has_instruction and problem.dtypes.q == key_dtype == device.fp8_dtype


def default_tiling(problem: ScoreProblem, device: Device) -> ScoreTiling:
    fp8_products, paged = has_fp8_products(problem, device), problem.dtypes.table is not None
    return choose_tiling(device, problem.heads, problem.q_len, fp8_products, paged)


def _specify(problem: ScoreProblem, device: Device, tiling: ScoreTiling) -> ScoreSpec:
    layout, size = problem.layout, problem.layout.page_size
    section = layout.format.sections[0]
    step = 0 if size == 1 else 1  # pages of one key are a page's stride apart
    nvidia = device.capability > 0
    return ScoreSpec(
        encoding=section.encoding,
        scale_encoding=section.scale_encoding,
        tile=section.tile,
        q_encoding=_ENCODINGS[problem.dtypes.q],
        fp8_products=has_fp8_products(problem, device),
        page_size=0 if size & (size - 1) else size,  # so that a growing page needs one kernel
        token_stride=layout.strides[step],
        scale_token_stride=layout.scale_strides[step],
        keys_aligned=layout.aligned,
        q_aligned=problem.q_aligned,
        heads=problem.heads,
        one_block=problem.dtypes.table is not None and problem.q_len <= tiling.block_tokens,
        block_n=tiling.block_n,
        block_tokens=tiling.block_tokens,
        block_heads=tiling.block_heads,
        run=8 // tiling.block_tokens if nvidia else tiling.block_heads // tiling.products,
        products=tiling.products,
        stages=tiling.stages,
        early_launch=bool(tiling.early_launch) and not INTERPRETED,
        arch="cpu" if INTERPRETED else device.arch,
        nvidia=nvidia and not INTERPRETED,
    )


def _arrange(at: ScoreOperands, sizes: tuple[Any, ...]) -> tuple[Any, ...]:
    """The one place that orders the arguments. `at` holds pointers."""
    q_strides, key_sizes, bound_sizes, out_stride = sizes
    return (
        ScoreQueries(at.q, at.weights, *q_strides),
        ScoreKeys(at.keys, at.keys if at.scales is None else at.scales, at.table, *key_sizes),
        ScoreBounds(at.starts, at.ends, *bound_sizes),
        at.out,
        out_stride,
    )


@functools.lru_cache(maxsize=1024)
def _binary(spec: ScoreSpec, dtypes: ScoreOperands, tiling: ScoreTiling) -> Binary:
    def stand_in(dtype: torch.dtype, aligned: bool = False) -> Pointer:
        return Pointer(torch.uint8 if dtype.itemsize == 1 else dtype, aligned)

    at = ScoreOperands._make(dtype and stand_in(dtype) for dtype in dtypes)._replace(
        q=stand_in(dtypes.q, spec.q_aligned), keys=stand_in(dtypes.keys, spec.keys_aligned)
    )
    key_sizes = (ANY_INT32,) * 2 + (ANY_INT64,) * 4
    sizes = (ANY_INT64,) * 3, key_sizes, (ANY_INT64,) * 2 + (ANY_INT32,) * 6, ANY_INT64
    options: dict[str, Any] = {"num_warps": tiling.warps}
    if spec.early_launch:
        options["launch_pdl"] = True
    if spec.nvidia:  # an SM has 2^16 registers, which are dealt in eights
        threads = 32 * tiling.warps * tiling.programs_per_sm
        options["maxnreg"] = min(2**16 // threads // 8 * 8, 255)
    elif spec.arch in ("gfx942", "gfx950"):  # so that each wave can have 16 keys of its own
        options["matrix_instr_nonkdim"] = 16
    return Binary(scoring_kernel, (*_arrange(at, sizes), Constants(spec)), **options)


def scoring_binary(problem: ScoreProblem, tiling: ScoreTiling | None = None) -> Binary:
    device = describe_device(problem.device)
    tiling = tiling or default_tiling(problem, device)
    dtypes = problem.dtypes._replace(out=torch.float32)
    return _binary(_specify(problem, device, tiling), dtypes, tiling)


def _grid(problem: ScoreProblem, device: Device, tiling: ScoreTiling) -> tuple[int, int, int]:
    """Whole waves of programs, at least two for each item, so that long items can get more."""
    items = problem.sequences * -(-problem.q_len // tiling.block_tokens)
    wave, groups = device.sms * tiling.programs_per_sm, -(-items // GROUP_ITEMS)
    programs = min(-(-2 * items // wave) * wave, items * -(-problem.capacity // tiling.block_n))
    return max(min(programs // groups, MOST_GROUP_PROGRAMS), -(-items // groups)), groups, 1


class ScoreLaunch:
    """All about a call that follows from its problem, worked out once. It needs work to do."""

    def __init__(
        self, problem: ScoreProblem, by_slot: bool = False, tiling: ScoreTiling | None = None
    ) -> None:
        device, layout = describe_device(problem.device), problem.layout
        tiling = tiling or default_tiling(problem, device)
        self.binary = scoring_binary(problem, tiling)
        self._grid, self._address = _grid(problem, device, tiling), addressing_for(problem.device)
        page_strides = layout.strides[0], layout.scale_strides[0]
        self._sizes = (
            (*problem.q_strides, problem.weight_stride),
            (problem.pages, layout.page_size, *page_strides, layout.scale_start,
             problem.table_stride),
            (*problem.end_strides, int(problem.causal), int(by_slot), problem.sequences,
             problem.q_len, problem.capacity, problem.width),
            problem.out_stride,
        )  # fmt: skip

    def __call__(self, operands: ScoreOperands) -> None:
        at = ScoreOperands._make(None if t is None else self._address(t) for t in operands)
        self.binary.launcher(self._grid)(*_arrange(at, self._sizes), self.binary.stand_ins[-1])
