"""Scratch, grids and launches for the Triton kernels."""

import functools
from typing import Any

import torch

from ..config import LaunchConfig, count_lanes, most_workers
from ..formats import VALUE_WIDTH
from ..hardware import Hardware
from ..kernels.merge import merge_kernel
from ..kernels.portable import portable_kernel
from ..kernels.spec import Spec
from ..problem import Operands, Problem

_shared_spec = functools.cache(Spec)  # Triton tells specs apart by identity


def _converts_natively(kv_format: str, arch: str) -> bool:
    if kv_format == "fp8_fnuz":
        return arch == "gfx942"
    return kv_format == "fp8" and (arch == "gfx950" or (arch[:3] == "sm_" and int(arch[3:]) >= 89))


def _specify(problem: Problem, config: LaunchConfig, hardware: Hardware) -> Spec:
    shape, options, cache, tiling = problem.shape, problem.options, problem.cache, config.tiling
    page_size, strides = cache.page_size, (*cache.strides, *cache.scale_strides)
    if options.addressing != "paged" and strides[::2] == tuple(
        page_size * s for s in strides[1::2]
    ):
        page_size, strides = 1, (strides[1], strides[1], strides[3], strides[3])  # pages are moot
    # Hopper reads bytes as 16-bit words, and the portable kernel reads MXFP4 as 32-bit ones.
    words = {"fp8": 2, "mxfp4": 2} if tiling.kernel == "hopper" else {"mxfp4": 4}
    per_word = words.get(shape.kv_format, 1)
    return _shared_spec(
        kv_format=shape.kv_format,
        addressing=options.addressing,
        page_size=page_size,
        page_stride=strides[0] // per_word,
        token_stride=strides[1] // per_word,
        scale_page_stride=strides[2],
        scale_token_stride=strides[3],
        heads=shape.heads,
        ragged=problem.ragged,
        causal=options.causal and (problem.ragged or shape.q_len > 1),
        with_lse=options.with_lse,
        tile=tiling.tile,
        rows=tiling.rows,
        lanes=count_lanes(shape, tiling, hardware.cores),
        warps=tiling.warps,
        stages=tiling.stages,
        split=not options.batch_invariant,
        arithmetic=tiling.arithmetic,
        nvidia=hardware.arch.startswith("sm_"),
        native_fp8=_converts_natively(shape.kv_format, hardware.arch),
    )


class PortableLaunch:
    """Everything about a launch that follows from shapes, worked out once."""

    kernel = portable_kernel

    def __init__(self, problem: Problem, config: LaunchConfig, hardware: Hardware) -> None:
        shape, tiling = problem.shape, config.tiling
        self.spec = spec = _specify(problem, config, hardware)
        self.workers = min(config.workers, most_workers(shape, tiling, hardware.cores))
        self.programs = self.workers * spec.lanes.value
        self.split = spec.split.value
        self.options: dict[str, Any] = {
            "num_warps": tiling.warps,
            "num_stages": tiling.stages,
            "enable_fp_fusion": True,  # Triton 3.10 is to turn it off by default
        }
        records = 2 * self.programs * tiling.rows if self.split else 0  # see `lay_out_results`
        self._scratch_size = records * (VALUE_WIDTH + 2) + 4 * self.programs
        self.q_strides = problem.q.strides[:2]
        self.sizes = (
            shape.batch, problem.q.shape[0], problem.cache.slots,
            problem.capacity, problem.table_stride,
        )  # fmt: skip
        self._as_bytes = problem.options.cache_kind != "dense" and not spec.native_fp8.value
        self._scales_as_bytes = shape.kv_format == "mxfp4"

    def new_scratch(self, out: torch.Tensor) -> torch.Tensor:
        """Scratch is fresh, so concurrent calls and captured graphs each have their own."""
        return out.new_empty(self._scratch_size, dtype=torch.float32)

    def arguments(
        self, operands: Operands, sm_scale: float, out: torch.Tensor, lse: torch.Tensor | None
    ) -> tuple[Any, ...]:
        q, kv, kv_scale, qo_indptr, extents, indices = operands
        scratch = self.new_scratch(out)
        if self._as_bytes:
            kv = kv.view(torch.uint8)
        if kv_scale is None:
            kv_scale = scratch  # an absent operand is never read, so any pointer stands in for it
        elif self._scales_as_bytes:
            kv_scale = kv_scale.view(torch.uint8)
        return (
            q, *self.q_strides, kv, kv_scale, sm_scale,
            extents if qo_indptr is None else qo_indptr, extents,
            extents if indices is None else indices, *self.sizes,
            out, scratch if lse is None else lse, scratch, self.spec,
        )  # fmt: skip

    def __call__(
        self, operands: Operands, sm_scale: float, out: torch.Tensor, lse: torch.Tensor | None
    ) -> None:
        arguments = self.arguments(operands, sm_scale, out, lse)
        self.kernel[(self.programs,)](*arguments, **self.options)
        if self.split and self.workers > 1:
            grid = (self.programs, self.spec.rows.value)
            merge_kernel[grid](*arguments[-4:-1], self.workers, self.spec)
