"""A call of aiter: quantize Q, run its first stage, and reduce if the plan splits a sequence."""

from typing import Any

import torch

from ...problem.call import Factors, Operands
from ...problem.describe import Problem
from .library import import_aiter, reducer_keywords
from .plan import AITER_HEADS, AITER_PLANS, PlanKey
from .quantize_q import quantize_q, quantize_q_binary


class AiterLaunch:
    """Runs the calls of one shape. It holds no tensor from one call to the next."""

    def __init__(self, problem: Problem, splits: int, dynamic: bool) -> None:
        """Notes the plan's key, and which form of the quantizer the shape needs."""
        shape, variant = problem.shape, problem.variant
        self._key = PlanKey(shape.batch, shape.kv_len, splits, variant.device, variant.torch_device)
        dtypes, self._fp8 = variant.dtypes, variant.device.fp8_dtype
        index_dtypes = dtypes.qo_indptr, dtypes.kv_extents
        self.binaries = (
            quantize_q_binary(variant.torch_device, *index_dtypes, self._fp8, dynamic),
        )

    def __call__(self, operands: Operands, factors: Factors, out: torch.Tensor, lse: Any) -> None:
        """Quantizes Q, finds the plan, runs the first stage, and merges the splits into `out`."""
        aiter, sm_scale, kv_len = import_aiter(), factors.sm_scale, self._key.kv_len
        assert not isinstance(aiter, str)
        # aiter masks scores before it scales them, so its scale must be positive.
        sign = float((sm_scale > 0) - (sm_scale < 0))
        indptrs = operands.qo_indptr, operands.kv_extents
        q, q_scale = quantize_q(self.binaries[0], operands.q, sign, *indptrs, kv_len)
        plan, needs_reducer = AITER_PLANS.plan_for(aiter, self._key, q_scale)
        # Every call writes these, so calls that overlap on the GPU could not share them.
        partials = (len(plan.reduce_partial_map), 1, AITER_HEADS)
        partial_out = out.new_empty((*partials, 512), dtype=torch.float32)
        partial_lse = out.new_empty((*partials, 1), dtype=torch.float32)
        # A sequence in one piece goes straight to `out`, and a split one to the partial results.
        # The scales go by name, because later versions of aiter insert a parameter before them.
        aiter.mla_decode_stage1_asm_fwd(
            q.view(self._fp8), operands.kv.view(self._fp8).view(-1, 1, 1, 576),
            plan.qo_indptr, plan.kv_indptr, plan.kv_indices, plan.last_page_lengths, None,
            plan.work_pointers, plan.work_indptr, plan.work_info,
            1, 1, 1,  # query tokens, page size, KV heads
            abs(sm_scale) or 1.0, partial_out, partial_lse, out,
            q_scale=q_scale, kv_scale=operands.kv_scale.reshape(1),
        )  # fmt: skip
        if needs_reducer:
            aiter.mla_reduce_v1(
                partial_out, partial_lse,
                plan.reduce_indptr, plan.reduce_final_map, plan.reduce_partial_map, 1,
                final_output=out, **reducer_keywords(),
            )  # fmt: skip
