"""What else is mocked for a sparse model: vLLM's indexer is told that it is on a GPU.

It then takes that GPU's path. Its Triton kernels run in the interpreter, and PyTorch stands in for
its C++ ops, which gather keys and select. DeepGEMM and aiter are absent.
"""

import os
import sys
from types import SimpleNamespace
from typing import ClassVar

import cpu_worker
import pytest
import torch
from vllm import _custom_ops as ops
from vllm.model_executor.layers import sparse_attn_indexer
from vllm.models.deepseek_v32.amd import rocm as rocm_model
from vllm.platforms import current_platform
from vllm.utils import deep_gemm
from vllm.v1.attention.backends.mla import indexer as indexer_metadata
from vllm.v1.attention.ops import rocm_aiter_mla_sparse as rocm_ops
from vllm.v1.worker import workspace

import mla_decode.deep_gemm
from mla_decode.integrations.vllm import scoring

CAPABILITIES = {"ada": 89, "hopper": 90, "blackwell": 100, "rocm": 0}
PICKS = 4  # all that a top-k keeps. vLLM's own k cannot be so small, so the rest are -1.


class Gpu:
    def __init__(self, name):
        self.capability = CAPABILITIES[name]

    def is_cuda(self):
        return self.capability > 0

    def is_rocm(self):
        return not self.capability

    def is_device_capability_family(self, family):
        return self.capability // 10 == family // 10

    def __getattr__(self, name):
        return getattr(current_platform, name)


def _gather_keys(cache, codes, scales, table, starts):
    size = cache.shape[1]
    parts = cache.flatten(1).split([128 * size, 4 * size], 1)
    for pages, start, stop in zip(table.long(), starts, starts[1:], strict=False):
        for part, target in zip(parts, (codes, scales), strict=True):
            rows = part[pages].view(len(pages) * size, -1)
            target.view(torch.uint8)[start:stop] = rows[: stop - start]


def _top_k_in_prefill(scores, starts, ends, picks, *sizes):
    picks.fill_(-1)
    for row, start, end, picked in zip(scores, starts.tolist(), ends.tolist(), picks, strict=True):
        count = max(min(end - start, PICKS), 0)
        picked[:count] = row[start:end].topk(count).indices


def _top_k_in_decode(scores, next_n, lengths, picks, *sizes):
    ends = lengths.flatten()
    _top_k_in_prefill(scores, torch.zeros_like(ends), ends, picks)


def pretend(gpu, patch):
    """`patch` is a MonkeyPatch. It also undoes what our plugin replaces."""
    for module in sparse_attn_indexer, indexer_metadata, deep_gemm, scoring:
        patch.setattr(module, "current_platform", Gpu(gpu))
    for module in sparse_attn_indexer, indexer_metadata, deep_gemm:
        patch.setattr(module, "has_deep_gemm", lambda: False)
    for module in indexer_metadata, deep_gemm, rocm_ops:
        for name, value in list(vars(module).items()):
            if "mqa_logits" in name or name in ("_supports_native_decode", "get_num_sms"):
                patch.setattr(module, name, value)
    patch.setattr(rocm_model, "ROCMAiterMLASparseBackend", rocm_model.ROCMAiterMLASparseBackend)
    deep_gemm.mqa_logits_use_mx_scales.cache_clear()

    patch.setattr(workspace, "_manager", workspace.WorkspaceManager(torch.device("cpu")))
    patch.setattr(ops, "cp_gather_indexer_k_quant_cache", _gather_keys)
    for owner in ops, torch.ops._C:
        patch.setattr(owner, "top_k_per_row_prefill", _top_k_in_prefill, raising=False)
        patch.setattr(owner, "top_k_per_row_decode", _top_k_in_decode, raising=False)
    if gpu == "rocm":
        op = rocm_ops.rocm_aiter_sparse_attn_indexer
        patch.setattr(torch.ops.vllm, op.__name__, op, raising=False)
        gfx950 = SimpleNamespace(on_gfx950=lambda: True, on_gfx11=lambda: False)
        patch.setitem(sys.modules, "vllm.platforms.rocm", gfx950)


class Worker(cpu_worker.Worker):
    scorers: ClassVar = {
        name: getattr(mla_decode.deep_gemm, name)
        for name in ("fp8_paged_mqa_logits", "fp8_mqa_logits")
    }

    def init_device(self):
        self.patch = pytest.MonkeyPatch()
        pretend(os.environ["PRETEND_GPU"], self.patch)
        super().init_device()

    def shutdown(self):
        self.patch.undo()
        deep_gemm.mqa_logits_use_mx_scales.cache_clear()
        super().shutdown()

    def watch_scores(self, sign):
        """Record each call's (sequences, query tokens) or (rows,), and multiply its weights."""

        def watch(name):
            def score(q, keys, weights, *rest, **options):
                self.calls.append(tuple(q.shape[:-2]))
                return self.scorers[name](q, keys, sign * weights, *rest, **options)

            self.patch.setattr(mla_decode.deep_gemm, name, score)

        self.calls = []
        for name in self.scorers:
            watch(name)

    def scoring_calls(self):
        return self.calls
