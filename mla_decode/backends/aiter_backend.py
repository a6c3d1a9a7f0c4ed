"""AMD's assembly kernels: quantize Q, run aiter's first stage, and reduce if the plan splits."""

import functools
from types import ModuleType

import torch

from ..formats import KEY_WIDTH, VALUE_WIDTH
from ..hardware import Hardware
from ..problem import Operands, Problem
from .aiter_plan import AITER_HEADS, AITER_PLANS, PlanKey


@functools.cache
def _import_aiter() -> ModuleType | str:
    """The module, or why there is none."""
    try:
        import aiter
    except Exception as error:  # RuntimeError without ROCm, and others from a broken build
        return f"aiter does not import ({error})"
    if not hasattr(aiter, "mla_reduce_v1"):
        return "the installed `aiter` is not AMD's; PyPI's package of that name is another project"
    return aiter


@functools.cache
def _reducer_keywords() -> dict[str, int]:
    """Newer reducers require a split count, where 0 means automatic. Only the schema tells."""
    names = [argument.name for argument in torch.ops.aiter.mla_reduce_v1.default._schema.arguments]
    return {"num_kv_splits": 0} if "num_kv_splits" in names else {}


def aiter_refusal(problem: Problem, hardware: Hardware) -> str | None:
    """Why aiter cannot take this. Asking aiter itself would kill the process or give garbage."""
    shape, options, cache = problem.shape, problem.options, problem.cache
    native = "fp8_fnuz" if hardware.arch == "gfx942" else "fp8"
    if hardware.arch not in ("gfx950", "gfx942"):
        return f"it needs a gfx950 or gfx942 GPU, not {hardware.arch}"
    if shape.kv_format != native:
        return f"it needs a cache in {hardware.fp8_dtype}, not {shape.kv_format}"
    if problem.q.dtype != torch.bfloat16:
        return f"it needs q in bfloat16, not {problem.q.dtype}"
    if shape.heads != AITER_HEADS:
        return f"it needs {AITER_HEADS} heads, not {shape.heads}"
    if problem.q.shape[0] != shape.batch:
        return "it needs one query token for each sequence"
    if not options.equal_length:
        return "it needs contiguous sequences, none empty, that are known to have equal lengths"
    if cache.strides != (cache.page_size * KEY_WIDTH, KEY_WIDTH) or not problem.aligned:
        return "it needs a contiguous cache, and rows that start on multiples of 16 bytes"
    if shape.batch * shape.kv_len * KEY_WIDTH >= 2**32:
        return "its offsets wrap at 4 GiB of cache"
    if options.with_lse or options.batch_invariant:
        return "it offers neither an LSE nor batch invariance"
    aiter = _import_aiter()
    return aiter if isinstance(aiter, str) else None


class AiterLaunch:
    def __init__(self, problem: Problem, hardware: Hardware, splits: int, dynamic: bool) -> None:
        from ..kernels.quantize_q import quantize_q

        shape = problem.shape
        self._key = PlanKey(shape.batch, shape.kv_len, splits, hardware, problem.q.device)
        self._quantize_q = functools.partial(
            quantize_q, kv_len=shape.kv_len, dtype=hardware.fp8_dtype, dynamic=dynamic
        )

    def __call__(
        self, operands: Operands, sm_scale: float, out: torch.Tensor, lse: torch.Tensor | None
    ) -> None:
        aiter = _import_aiter()
        assert not isinstance(aiter, str) and operands.kv_scale is not None
        plan, needs_reducer = AITER_PLANS.plan_for(aiter, self._key)
        qo_indptr = plan.qo_indptr if operands.qo_indptr is None else operands.qo_indptr
        # aiter masks scores before it scales them, so its scale must be positive.
        sign = float((sm_scale > 0) - (sm_scale < 0))
        q, q_scale = self._quantize_q(operands.q, sign, qo_indptr, operands.kv_extents)
        partials = (len(plan.reduce_partial_map), 1, AITER_HEADS)
        partial_out = out.new_empty((*partials, VALUE_WIDTH), dtype=torch.float32)
        partial_lse = out.new_empty((*partials, 1), dtype=torch.float32)
        # Later versions insert parameters before those that are named here.
        aiter.mla_decode_stage1_asm_fwd(
            q, operands.kv.view(-1, 1, 1, KEY_WIDTH), plan.qo_indptr, plan.kv_indptr,
            plan.kv_indices, plan.last_page_lengths, None,
            plan.work_pointers, plan.work_indptr, plan.work_info,
            1, 1, 1,  # query tokens, page size, KV heads
            abs(sm_scale) or 1.0, partial_out, partial_lse, out,
            q_scale=q_scale, kv_scale=operands.kv_scale.reshape(1),
        )  # fmt: skip
        if needs_reducer:
            aiter.mla_reduce_v1(
                partial_out, partial_lse,
                plan.reduce_indptr, plan.reduce_final_map, plan.reduce_partial_map, 1,
                final_output=out, **_reducer_keywords(),
            )  # fmt: skip
