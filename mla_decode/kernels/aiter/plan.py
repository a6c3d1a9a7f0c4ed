"""aiter's persistent-mode plans, for batches of equal lengths and one query token each."""

from types import ModuleType
from typing import NamedTuple

import torch

from ...core.device import Device

AITER_HEADS = 16
_MOST_PLAN_BYTES = 256 * 2**20

# (batch, kv_len): max_split_per_batch, as published leaderboard entries set it for 256 CUs.
MI355X_SPLITS = {
    (4, 1024): 16, (4, 8192): 24, (32, 1024): 8, (32, 8192): 8,
    (64, 1024): 4, (64, 8192): 4, (256, 1024): 1, (256, 8192): 1,
}  # fmt: skip


class PlanKey(NamedTuple):
    """All that a plan depends on. The values of Q and of the cache play no part."""

    batch: int
    kv_len: int
    splits: int
    gpu: Device
    device: torch.device


class AiterPlan(NamedTuple):
    """Which tokens each CU reads, and which partial results make up each sequence."""

    qo_indptr: torch.Tensor
    kv_indptr: torch.Tensor
    kv_indices: torch.Tensor
    last_page_lengths: torch.Tensor
    work_pointers: torch.Tensor  # the addresses of the next two, so neither may be moved or copied
    work_indptr: torch.Tensor
    work_info: torch.Tensor
    reduce_indptr: torch.Tensor
    reduce_final_map: torch.Tensor
    reduce_partial_map: torch.Tensor


def default_splits(batch: int, kv_len: int, cus: int) -> int:
    """aiter's max_split_per_batch. It divides the batch among this many CUs for each sequence."""
    if cus == 256 and (batch, kv_len) in MI355X_SPLITS:
        return MI355X_SPLITS[batch, kv_len]
    # Enough to fill the CUs, until merging, which grows with the splits, outweighs reading.
    return max(1, min(-(-cus // batch), round(kv_len**0.5 / 3.5)))


def _make_plan(aiter: ModuleType, key: PlanKey) -> AiterPlan:
    """Allocates a plan's buffers, and has aiter's planner fill them on the GPU."""
    batch, kv_len, splits, gpu, device = key
    dtype = gpu.fp8_dtype
    # With both flags set, aiter runs one planner in buffers sized for another.
    planner = {"fast_mode": True, "intra_batch_mode": False}
    buffers = aiter.get_mla_metadata_info_v1(
        batch, 1, AITER_HEADS, dtype, dtype, is_sparse=False, **planner
    )
    counting = torch.arange(batch + 1, dtype=torch.int32, device=device)
    plan = AiterPlan(
        counting,
        counting * kv_len,
        torch.arange(batch * kv_len, dtype=torch.int32, device=device),
        torch.ones(batch, dtype=torch.int32, device=device),
        *(torch.empty(size, dtype=kind, device=device) for size, kind in buffers),
    )
    if (counted := len(plan.work_indptr) - 1) != gpu.sms:
        raise ValueError(f"aiter counts {counted} CUs, but this GPU has {gpu.sms}: unset CU_NUM")
    aiter.get_mla_metadata_v1(
        plan.qo_indptr, plan.kv_indptr, plan.last_page_lengths, AITER_HEADS, 1, True,
        plan.work_pointers, plan.work_info, plan.work_indptr,  # not the order they were sized in
        plan.reduce_indptr, plan.reduce_final_map, plan.reduce_partial_map,
        page_size=1, kv_granularity=16, max_seqlen_qo=1, uni_seqlen_qo=1,
        max_split_per_batch=splits, dtype_q=dtype, dtype_kv=dtype, **planner,
    )  # fmt: skip
    return plan


class PlanStore:
    """Keeps plans until it is full, and never drops one: a graph or queued work may point at it."""

    def __init__(self) -> None:
        self._plans: dict[PlanKey, tuple[AiterPlan, bool]] = {}
        self._bytes = 0

    def plan_for(
        self, aiter: ModuleType, key: PlanKey, q_scale: torch.Tensor
    ) -> tuple[AiterPlan, bool]:
        """The plan, and whether it needs the reducer. A NaN `q_scale` means unequal lengths."""
        if key in self._plans:
            return self._plans[key]
        plan = _make_plan(aiter, key)
        size = sum(tensor.nbytes for tensor in plan)
        if self._bytes + size > _MOST_PLAN_BYTES:
            return plan, True  # it lives for this call alone, like any temporary
        splits_any = bool(plan.reduce_indptr[key.batch].item())  # only a shape's first call waits
        if q_scale.isnan().item():
            raise ValueError(
                f"aiter needs every sequence to have one query token and {key.kv_len} keys, but "
                "qo_indptr or kv_indptr says otherwise. equal_length promises that, and so does a "
                "task whose cache has batch_size * kv_seq_len rows: pass backend='triton'"
            )
        self._bytes += size
        return self._plans.setdefault(key, (plan, splits_any))


AITER_PLANS = PlanStore()
