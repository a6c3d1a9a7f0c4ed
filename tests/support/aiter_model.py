"""A strict model of the four aiter functions that the backend calls, written from their contract.

It plans, computes only from the plan and the scratch that it is handed, and poisons what it does
not write. Where aiter would overrun a buffer, abort or return garbage, it raises `Violation`.
"""

import itertools
import types
import weakref

import torch

PIECE_COST = 16  # blocks that the planner charges for starting a piece
TILE = 128  # tokens in each step of the first stage
POISON = -(2**30)


class Violation(Exception):
    pass


def require(condition, message):
    if not condition:
        raise Violation(message)


def _plan_rows(kv_indptr, cores, splits, granularity):
    """Each CU's rows of (sequence, slot, kv_start, kv_end), as the fast planner divides them."""
    spans = list(itertools.pairwise(kv_indptr))
    blocks = [-(-(stop - start) // granularity) for start, stop in spans]
    shares = cores if splits < 0 else min(cores, splits * len(spans))
    full = -(-(sum(blocks) + PIECE_COST * len(spans)) // shares) + PIECE_COST
    rows, budget, slot = [[]], full, 0
    for sequence, ((start, stop), left) in enumerate(zip(spans, blocks, strict=True)):
        split = False
        while left + PIECE_COST > budget:
            if (taken := budget - PIECE_COST) > 0:
                end = min(start + taken * granularity, stop)
                rows[-1].append((sequence, slot, start, end))
                start, left, slot, split = end, left - taken, slot + 1, True
            rows.append([])
            budget = full
        rows[-1].append((sequence, slot if split else -1, start, stop))
        slot, budget = slot + split, budget - left - PIECE_COST
    require(len(rows) <= cores, "the plan needs more CUs than there are")
    return rows + [[] for _ in range(cores - len(rows))]


def _fill(name, buffer, values):
    require(buffer.dtype == torch.int32 and buffer.is_contiguous(), f"{name} is not plain int32")
    require(len(values) <= len(buffer), f"overrun of {name}")
    buffer.fill_(POISON)
    if values:
        buffer[: len(values)] = torch.tensor(values)


def _attend(q, cache, slots, factor):
    """One piece's output and LSE. Weights are rounded to fp8 against the running maximum.

    The rest of a last tile is read from slot 0, with weights of zero, which do not hide a NaN.
    """
    row_max, total, sums = q.new_full((len(q), 1), -torch.inf), 0.0, 0.0
    for tile in slots.split(TILE):
        padded = torch.nn.functional.pad(tile, (0, TILE - len(tile)))
        keys = cache.view(torch.uint8)[padded].view(cache.dtype).float()
        scores = q @ keys.T * factor
        scores[:, len(tile) :] = -torch.inf
        new_max = torch.maximum(row_max, scores.amax(1, keepdim=True))
        weights, decay = (scores - new_max).exp(), (row_max - new_max).exp()
        sums = sums * decay + weights.to(cache.dtype).float() @ keys[:, :512]
        row_max, total = new_max, total * decay + weights.sum(1, keepdim=True)
    return sums / total, (row_max + total.log())[:, 0]


class Model:
    def __init__(self, cores=256, fp8=torch.float8_e4m3fn):
        self.cores, self.fp8 = cores, fp8
        self.calls = []
        self._planned = weakref.WeakValueDictionary()  # address: tensor, while it lives

    def info(
        self, batch_size, max_seqlen_qo, num_head_qo, q_dtype, kv_dtype, is_sparse,
        fast_mode=True, num_kv_splits=32, intra_batch_mode=False,
    ):  # fmt: skip
        require((max_seqlen_qo, num_head_qo, is_sparse) == (1, 16, False), "not modelled")
        require(q_dtype == kv_dtype == self.fp8, "wrong fp8 dtype")
        rows = batch_size + self.cores - 1
        partials = min(rows, 2 * (self.cores - 1))
        if intra_batch_mode:  # here this flag wins, and in the planner the other does
            rows = partials = batch_size * num_kv_splits
        sizes = self.cores + 1, (rows, 8), batch_size + 1, (batch_size, 2), partials
        return (2, torch.uint64), *((size, torch.int32) for size in sizes)

    def plan(
        self, qo_indptr, kv_indptr, last_page_lens, heads, kv_heads, is_causal, pointers, work_info,
        work_indptr, reduce_indptr, final_map, partial_map, page_size=1, kv_granularity=16,
        max_seqlen_qo=-1, uni_seqlen_qo=-1, fast_mode=True, topk=-1, max_split_per_batch=-1,
        intra_batch_mode=False, *, dtype_q=None, dtype_kv=None,
    ):  # fmt: skip
        self.calls.append("plan")
        require((heads, kv_heads, max_seqlen_qo, uni_seqlen_qo) == (16, 1, 1, 1), "not modelled")
        require(fast_mode and max_split_per_batch != 0, "not modelled")
        require(max_split_per_batch * len(last_page_lens) < 2**31, "the split budget overflows")
        require(page_size == 1, "the kernels ignore a page size above 1")
        require(dtype_q == dtype_kv == self.fp8, "wrong fp8 dtype")
        require(work_info.shape[1:] == (8,) and work_indptr.dim() == 1, "swapped buffers")
        for tensor in (qo_indptr, kv_indptr, last_page_lens):
            require(tensor.dtype == torch.int32 and tensor.is_contiguous(), "not plain int32")
        bounds = kv_indptr.tolist()
        require(bounds[0] == 0 and len(bounds) == len(qo_indptr), "bad kv_indptr")
        by_core = _plan_rows(bounds, self.cores, max_split_per_batch, kv_granularity)
        rows = [row for core in by_core for row in core]
        work = [[b, slot, b, b + 1, *span, bounds[b + 1] - span[1], 0] for b, slot, *span in rows]
        partial = [row[0] for row in rows if row[1] >= 0]
        counts = torch.tensor(partial, dtype=torch.int64).bincount(minlength=len(bounds) - 1)
        finals = [[b, b + 1] if count else [POISON] * 2 for b, count in enumerate(counts)]
        _fill("work_info_set", work_info, work)
        _fill("work_indptr", work_indptr, torch.tensor([0, *map(len, by_core)]).cumsum(0).tolist())
        _fill("reduce_indptr", reduce_indptr, [0, *counts.cumsum(0).tolist()])
        _fill("reduce_final_map", final_map, finals)
        _fill("reduce_partial_map", partial_map, list(range(len(partial))))
        addresses = [work_indptr.data_ptr(), work_info.data_ptr()]
        pointers.view(torch.int64).copy_(torch.tensor(addresses))
        self._planned.update(zip(addresses, (work_indptr, work_info), strict=True))

    def stage1(
        self, Q, KV, qo_indptr, kv_indptr, kv_page_indices, kv_last_page_lens, num_kv_splits_indptr,
        work_meta_data, work_indptr, work_info_set, max_seqlen_q, page_size, nhead_kv,
        softmax_scale, splitData, splitLse, output, q_scale=None, kv_scale=None,
    ):  # fmt: skip
        self.calls.append("stage1")
        require(num_kv_splits_indptr is None and (max_seqlen_q, nhead_kv) == (1, 1), "not modelled")
        require(page_size == 1, "the kernels ignore a page size above 1")
        require(Q.dtype == KV.dtype == self.fp8, "wrong fp8 dtype")
        require(Q.shape[1:] == (16, 576) and Q.is_contiguous(), "no kernel for this Q")
        require(KV.shape[1:] == (1, 1, 576) and KV.is_contiguous(), "no kernel for this KV")
        require(output.dtype == torch.bfloat16 and output.is_contiguous(), "bad output")
        require(kv_page_indices.dtype == torch.int32, "indices are not int32")
        require(splitData.dtype == splitLse.dtype == torch.float32, "scratch is not fp32")
        require(splitData.shape[1:] == (1, 16, 512) and splitLse.shape[1:] == (1, 16, 1), "scratch")
        for scale in (q_scale, kv_scale):
            require(scale is not None, "missing scale")
            require(scale.dtype == torch.float32 and scale.numel() == 1, "bad scale")
        factor = q_scale * kv_scale * softmax_scale
        require(not factor <= 0, "masked scores are scaled, so the scale must be positive")
        followed = [self._planned.get(at) for at in work_meta_data.view(torch.int64).tolist()]
        require(all(tensor is not None for tensor in followed), "the plan was freed or copied")
        require(followed[0] is work_indptr and followed[1] is work_info_set, "swapped buffers")

        rows, bounds = work_info_set[: work_indptr[-1]].tolist(), kv_indptr.tolist()
        require(rows[-1][0] == len(Q) - 1 == len(output) - 1, "stale plan")
        for tensor in (splitData, splitLse, output):
            tensor.fill_(torch.nan)
        for sequence, slot, _, _, start, end, behind, _ in rows:
            require(end + behind == bounds[sequence + 1], "stale plan")
            require(end > start, "an empty sequence stops its CU")
            require(slot < min(len(splitData), len(splitLse)), "overrun of scratch")
            require(end <= len(kv_page_indices), "overrun of the indices")
            slots = kv_page_indices[start:end]
            require(slots.max() < min(len(KV), 2**32 // 576), "overrun of the cache")
            values, lse = _attend(Q[sequence].float(), KV[:, 0, 0], slots, factor)
            if slot < 0:
                output[sequence] = values * kv_scale
            else:
                splitData[slot, 0], splitLse[slot, 0, :, 0] = values * kv_scale, lse

    def reduce(self, partial_output, partial_lse, indptr, final_map, partial_map, q_len, output):
        self.calls.append("reduce")
        require(q_len == 1 and final_map.dim() == 2 and len(indptr) == len(output) + 1, "bad maps")
        bounds = indptr.tolist()
        for sequence, (start, stop) in enumerate(itertools.pairwise(bounds)):
            if stop - start > 1:
                slots = partial_map[start:stop]
                merged = (partial_lse[slots].softmax(0) * partial_output[slots]).sum(0)
                output[final_map[sequence, 0]] = merged[0]


def as_module(model, generation):
    """`aiter` and `torch.ops.aiter`, with the signatures of the "pinned" or the "newest" commit."""

    def newest_stage1(*arguments, lse=None, q_scale=None, kv_scale=None):
        tail = dict(zip(("lse", "q_scale", "kv_scale"), arguments[17:], strict=False))
        scales = tail.get("q_scale", q_scale), tail.get("kv_scale", kv_scale)
        model.stage1(*arguments[:17], *scales)

    def pinned_reduce(out, lse, indptr, finals, partials, q_len, final_output, final_lse=None):
        model.reduce(out, lse, indptr, finals, partials, q_len, final_output)

    def newest_reduce(out, lse, indptr, finals, partials, q_len, num_kv_splits, final_output):
        require(isinstance(num_kv_splits, int), "num_kv_splits is not an int")
        model.reduce(out, lse, indptr, finals, partials, q_len, final_output)

    newest = generation == "newest"
    reducer = newest_reduce if newest else pinned_reduce
    module = types.ModuleType("aiter")
    module.get_mla_metadata_info_v1, module.get_mla_metadata_v1 = model.info, model.plan
    module.mla_decode_stage1_asm_fwd = newest_stage1 if newest else model.stage1
    module.mla_reduce_v1 = lambda *args, **kwargs: reducer(*args, **kwargs)  # as opaque as aiter's
    splits = "int num_kv_splits, " * newest
    schema = torch._C.parse_schema(f"reduce(int max_seqlen_q, {splits}Tensor final_output) -> ()")
    op = types.SimpleNamespace(default=types.SimpleNamespace(_schema=schema))
    return module, types.SimpleNamespace(mla_reduce_v1=op)
