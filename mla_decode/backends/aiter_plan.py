"""aiter's persistent-mode plans, for batches of equal lengths and one query token each."""

from types import ModuleType
from typing import NamedTuple

import torch

from ..hardware import Hardware

AITER_HEADS = 16
_MOST_PLAN_BYTES = 256 * 2**20

# (batch, kv_len): max_split_per_batch, as a leaderboard entry tuned it on an MI355X's 256 CUs.
_MI355X_SPLITS = {
    (4, 1024): 16, (4, 8192): 24, (32, 1024): 8, (32, 8192): 8,
    (64, 1024): 4, (64, 8192): 4, (256, 1024): 1, (256, 8192): 1,
}  # fmt: skip


class PlanKey(NamedTuple):
    batch: int
    kv_len: int
    splits: int
    hardware: Hardware
    device: torch.device


class AiterPlan(NamedTuple):
    """`work_pointers` holds the addresses of the next two, so none may be moved or copied."""

    qo_indptr: torch.Tensor
    kv_indptr: torch.Tensor
    kv_indices: torch.Tensor
    last_page_lengths: torch.Tensor
    work_pointers: torch.Tensor
    work_indptr: torch.Tensor
    work_info: torch.Tensor
    reduce_indptr: torch.Tensor
    reduce_final_map: torch.Tensor
    reduce_partial_map: torch.Tensor


def default_splits(batch: int, kv_len: int, cores: int) -> int:
    if cores == 256 and (batch, kv_len) in _MI355X_SPLITS:
        return _MI355X_SPLITS[batch, kv_len]
    # Enough to fill the CUs, until merging, which grows with the splits, outweighs reading.
    return max(1, min(-(-cores // batch), round(kv_len**0.5 / 3.5)))


def _make_plan(aiter: ModuleType, key: PlanKey) -> AiterPlan:
    batch, kv_len, splits, hardware, device = key
    dtype = hardware.fp8_dtype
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
    if len(plan.work_indptr) <= hardware.cores:
        raise ValueError(f"aiter counts fewer than this GPU's {hardware.cores} CUs: unset CU_NUM")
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

    def plan_for(self, aiter: ModuleType, key: PlanKey) -> tuple[AiterPlan, bool]:
        """The plan, and whether it needs the reducer."""
        if key in self._plans:
            return self._plans[key]
        plan = _make_plan(aiter, key)
        size = sum(tensor.nbytes for tensor in plan)
        if self._bytes + size > _MOST_PLAN_BYTES:
            return plan, True  # it lives for this call alone, like any temporary
        splits_any = bool(plan.reduce_indptr[key.batch].item())  # the one wait for this shape
        self._bytes += size
        return self._plans.setdefault(key, (plan, splits_any))


AITER_PLANS = PlanStore()
