"""From a problem and its config to a decode kernel's arguments, real or standing in."""

from typing import Any

import torch

from ...core.device import Device
from ...formats.layout import CacheLayout
from ...problem.call import Factors, Operands
from ...problem.describe import Problem, Variant
from ..interface import Tiling
from ..triton_compat import ANY_FLOAT, ANY_INT32, ANY_INT64, Constants, Pointer, addressing_for
from .arguments import Batch, CacheSpec, Queries, Results, Shard, Source, Spec
from .split_kv import count_q_blocks, usable_sms

NOTE_FIELDS = 8  # int32 for each program, behind the partials


def specify_cache(layout: CacheLayout) -> CacheSpec:
    page_size, strides = layout.page_size, (*layout.strides, *layout.scale_strides)
    latent, rope = (*layout.format.sections, None)[:2]
    assert latent is not None
    return CacheSpec(
        latent, rope, layout.format.scale_place, page_size, *strides, layout.scale_start
    )


def specify(variant: Variant, tiling: Tiling, many_q_blocks: bool) -> Spec:
    return Spec(
        kv=specify_cache(variant.kv),
        extra=specify_cache(variant.extra) if variant.extra else None,
        value_width=variant.kv.format.value_width,
        addressing=variant.addressing,
        heads=variant.heads,
        cache_aligned=variant.kv.aligned and (variant.extra or variant.kv).aligned,
        q_alignment=8 if variant.q_aligned else 1,
        out_alignment=16 // variant.dtypes.out.itemsize if variant.out_aligned else 1,
        causal=variant.causal,
        shard=Shard(*variant.shard) if variant.shard else None,
        split=not variant.batch_invariant,
        many_q_blocks=many_q_blocks,
        **tiling._asdict(),
        arch=variant.device.arch,
    )


def compiler_options(spec: Spec) -> dict[str, Any]:
    # Only aligned loads are worth pipelining.
    stages = spec.stages if spec.cache_aligned else 1
    # A product that is fused on one path and not on another would break batch invariance.
    return {"num_warps": spec.warps, "num_stages": stages, "enable_fp_fusion": spec.split}


def _arrange(
    at: Operands, factors: Factors, out: Any, lse: Any, scratch: Any, sizes: tuple[Any, ...]
) -> tuple[Queries, Batch, Results]:
    """The one place that orders the arguments. `at` holds pointers."""
    q_strides, kv_sizes, extra_sizes, batch_sizes, out_strides = sizes
    new = tuple.__new__  # a third of the time of calling the class
    kv = new(Source, (at.kv, at.kv_scale, factors.kv, at.kv_extents, at.kv_indices) + kv_sizes)
    extra = None
    if at.extra is not None:
        pointers = at.extra, at.extra_scale, factors.extra, at.extra_extents, at.extra_indices
        extra = new(Source, pointers + extra_sizes)
    return (
        new(Queries, (at.q, at.q_rope, at.q_scale, factors.sm_scale) + q_strides),
        new(Batch, (kv, extra, at.qo_indptr, at.total_lengths) + batch_sizes),
        new(Results, (out, lse, at.max_scores, at.sink, scratch) + out_strides),
    )


def cache_stand_ins(
    layout: CacheLayout, scale_dtype: Any, device: Device
) -> tuple[Pointer, Any, float | None]:
    """The data, the scales and the factor.

    Kernels cast the data's pointer as they need. But AMD's buffer loads need one that was not cast.
    """
    own_fp8 = device.fp8_dtype if device.arch in ("gfx942", "gfx950") else None
    dtype = layout.format.dtypes[0]
    if dtype.itemsize == 1 and dtype != own_fp8:
        dtype = torch.int32 if layout.format.sections[0].encoding == "e2m1" else torch.uint8
    data = Pointer(dtype, layout.aligned, layout.under_2_gib)
    if scale_dtype is None:
        return data, None, ANY_FLOAT if layout.format.scale_place == "cache" else None
    dtype = torch.uint8 if scale_dtype.itemsize == 1 else scale_dtype
    return data, Pointer(dtype, layout.scales_aligned, layout.under_2_gib), None


def stand_in_arguments(variant: Variant, spec: Spec) -> tuple[Any, ...]:
    dtypes = variant.dtypes
    kv, kv_scale, kv_factor = cache_stand_ins(variant.kv, dtypes.kv_scale, variant.device)
    at = Operands._make(dtype and Pointer(dtype) for dtype in dtypes)._replace(
        q=Pointer(dtypes.q, variant.q_aligned),
        q_rope=dtypes.q_rope and Pointer(dtypes.q, variant.q_aligned),
        kv=kv,
        kv_scale=kv_scale,
    )
    factors = Factors(ANY_FLOAT, kv_factor)
    if variant.extra is not None:
        extra, extra_scale, extra_factor = cache_stand_ins(
            variant.extra, dtypes.extra_scale, variant.device
        )
        at = at._replace(extra=extra, extra_scale=extra_scale)
        factors = factors._replace(extra=extra_factor)
    out = Pointer(dtypes.out, variant.out_aligned)
    lse = Pointer(torch.float32) if variant.with_lse else None
    source = ANY_INT32, ANY_INT32, ANY_INT64, ANY_INT64, ANY_INT32
    sizes = (ANY_INT64,) * 4, source, source, (ANY_INT32,) * 4, (ANY_INT64,) * 2
    scratch = Pointer(torch.float32, True, True)
    return (*_arrange(at, factors, out, lse, scratch, sizes), Constants(spec))


class Plan:
    """The sizes of one problem's launch."""

    def __init__(self, problem: Problem, tiling: Tiling, partitions: int) -> None:
        shape, variant = problem.shape, problem.variant
        self.q_blocks = count_q_blocks(shape.rows, tiling, usable_sms(problem))
        self.partitions = partitions
        self.programs = self.partitions * self.q_blocks
        # The wider tilings always count their blocks, so that a deployment needs few kernels.
        self.many_q_blocks = self.q_blocks > 1 or tiling.block_m > 16
        rows = 2 * self.programs * tiling.block_m
        width = variant.kv.format.value_width
        self._scratch_size = rows * (width + 2) + NOTE_FIELDS * self.programs
        self._address = addressing_for(variant.torch_device)
        self._sizes = (
            problem.q_strides + problem.rope_strides, problem.kv, problem.extra,
            (shape.batch, problem.total_q, shape.q_len, self.q_blocks), problem.out_strides,
        )  # fmt: skip

    def new_scratch(self, out: torch.Tensor) -> torch.Tensor:
        """Scratch is fresh, so concurrent calls and captured graphs each have their own."""
        return out.new_empty(self._scratch_size, dtype=torch.float32)

    def arguments(
        self, operands: Operands, factors: Factors, out: Any, lse: Any, scratch: torch.Tensor
    ) -> tuple[Queries, Batch, Results]:
        address = self._address
        at = tuple.__new__(Operands, [None if t is None else address(t) for t in operands])
        lse = None if lse is None else address(lse)
        return _arrange(at, factors, address(out), lse, address(scratch), self._sizes)
