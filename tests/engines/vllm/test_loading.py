"""What a worker's loading of its model changes in vLLM, and when. The model is made up."""

import logging
from types import SimpleNamespace

import pytest
from cpu_indexer import pretend, rocm_model, rocm_ops
from vllm.config import VllmConfig
from vllm.model_executor.layers import sparse_attn_indexer
from vllm.models.deepseek_v32.amd.model import DeepseekV32ForCausalLM
from vllm.plugins import load_general_plugins
from vllm.utils import deep_gemm
from vllm.v1.attention.backends.mla import indexer as indexer_metadata
from vllm.v1.attention.backends.registry import AttentionBackendEnum
from vllm.v1.worker.worker_base import WorkerWrapperBase

from mla_decode.integrations.vllm import loading, scoring, sparse

SPARSE = "MLA_DECODE_SPARSE"


@pytest.fixture
def worker_on(monkeypatch):
    """Gives a worker that is ready to load. Its one layer may ignore the flag."""
    load_general_plugins()
    monkeypatch.setattr(loading, "get_model_cls", lambda model_config: DeepseekV32ForCausalLM)

    def worker_on(gpu, has_kernel=False, flag=SPARSE, ignored=False, keys="auto", **extra):
        pretend(gpu, monkeypatch)
        monkeypatch.setattr(deep_gemm, "is_deep_gemm_supported", lambda: has_kernel)
        monkeypatch.setattr("vllm._aiter_ops.rocm_aiter_ops.is_enabled", lambda: has_kernel)
        config = VllmConfig(additional_config=extra)
        config.attention_config.backend = flag and AttentionBackendEnum[flag]
        config.attention_config.indexer_kv_dtype = keys
        layers = config.compilation_config.static_forward_context
        layer = SimpleNamespace(impl=None if ignored else object.__new__(sparse.SparseImpl))
        wrapper = WorkerWrapperBase()
        wrapper.vllm_config, wrapper._worker_extension_cls = config, None
        wrapper.worker = SimpleNamespace(
            init_device=lambda: None, load_model=lambda: layers.update(layer=layer)
        )
        wrapper.init_device()
        return wrapper

    return worker_on


@pytest.mark.parametrize("gpu", ["hopper", "rocm"])
@pytest.mark.parametrize(
    ("has_kernel", "choice", "ours"),
    [(False, None, True), (True, None, False), (True, True, True), (False, False, False)],
)
def test_who_scores(gpu, has_kernel, choice, ours, worker_on):
    worker_on(gpu, has_kernel, mla_decode_scores=choice).load_model()
    assert scoring.scores_are_ours() == ours


def test_mxfp4_keys_stay_with_vllm_and_cannot_be_asked_for(worker_on):
    worker_on("blackwell", keys="mxfp4").load_model()
    assert not scoring.scores_are_ours()
    with pytest.raises(ValueError, match="keys in fp8, not mxfp4"):
        worker_on("blackwell", keys="mxfp4", mla_decode_scores=True).load_model()


def test_on_rocm_another_model_keeps_vllms_scores(worker_on, monkeypatch):
    """Even though V3.2's module is imported, as it is by models that borrow its kernels."""
    monkeypatch.setattr(loading, "get_model_cls", lambda model_config: SimpleNamespace)
    worker_on("rocm").load_model()
    assert not scoring.scores_are_ours() and rocm_model.ROCMAiterMLASparseBackend is not None
    with pytest.raises(ValueError, match=r"on ROCm they serve only V3\.2 and GLM-5"):
        worker_on("rocm", mla_decode_scores=True).load_model()


def test_the_option_must_be_true_or_false(worker_on):
    with pytest.raises(ValueError, match=r"mla_decode_scores .* true or false, not 'no'"):
        worker_on("hopper", mla_decode_scores="no").load_model()


def test_a_request_that_no_worker_heard_is_an_error(worker_on):
    builder = SimpleNamespace(vllm_config=worker_on("hopper", mla_decode_scores=True).vllm_config)
    with pytest.raises(RuntimeError, match="did not load its model"):
        sparse.SparseBuilder.scorer(builder)


def test_deep_gemm_keeps_its_gemms(worker_on, monkeypatch):
    worker = worker_on("hopper", True, mla_decode_scores=True)
    for name in vars(deep_gemm):
        if name.endswith("_impl"):
            monkeypatch.setattr(deep_gemm, name, None)
    monkeypatch.setenv("DG_JIT_CACHE_DIR", "unused")
    monkeypatch.setattr(deep_gemm, "has_deep_gemm", lambda: True)
    monkeypatch.setattr(deep_gemm, "_import_deep_gemm", lambda: SimpleNamespace(fp8_gemm_nt=print))
    monkeypatch.setattr(deep_gemm.DeepGemmQuantScaleFMT, "init_oracle_cache", lambda: None)
    worker.load_model()
    assert scoring.scores_are_ours() and deep_gemm._fp8_gemm_nt_impl is print


@pytest.mark.parametrize("gpu", ["ada", "rocm"])
@pytest.mark.parametrize("flag", [None, "TRITON_MLA", "MLA_DECODE"])
def test_another_backend_changes_nothing(gpu, flag, worker_on):
    worker = worker_on(gpu, flag=flag, mla_decode_scores=True)
    modules = sparse_attn_indexer, indexer_metadata, deep_gemm, rocm_model, rocm_ops
    before = [dict(vars(module)) for module in modules]
    worker.load_model()
    assert [vars(module) for module in modules] == before


def test_a_model_that_ignores_the_flag_brings_a_warning(worker_on, monkeypatch, caplog):
    worker = worker_on("ada", ignored=True)
    monkeypatch.setattr(logging.getLogger("vllm.mla_decode"), "handle", caplog.handler.handle)
    worker.load_model()
    assert f"--attention-backend {SPARSE} is ignored" in caplog.text
    assert not scoring.scores_are_ours()


@pytest.mark.parametrize(
    ("gpu", "module", "name"),
    [
        ("ada", sparse_attn_indexer, "has_deep_gemm"),
        ("ada", indexer_metadata, "_supports_native_decode"),
        ("ada", deep_gemm, "_lazy_init"),
        ("ada", deep_gemm, "_fp8_fp4_paged_mqa_logits_impl"),
        ("rocm", rocm_model, "ROCMAiterMLASparseBackend"),
        ("rocm", rocm_ops, "rocm_fp8_mqa_logits"),
    ],
)
def test_a_renamed_hook_is_an_error(gpu, module, name, worker_on, monkeypatch):
    worker = worker_on(gpu)
    monkeypatch.delattr(module, name)
    with pytest.raises(RuntimeError, match=rf"{module.__name__} has no {name}\."):
        worker.load_model()
