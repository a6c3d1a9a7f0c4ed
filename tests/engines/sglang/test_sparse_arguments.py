"""SGLang's own resolution of a command line for a sparse model, on a GPU that is only described."""

import argparse
import contextlib
import json
import os
import pickle
from unittest import mock

import pytest
import sglang
import torch
from common import NAME
from sglang.srt.arg_groups import resolution_hooks
from sglang.srt.arg_groups.model_override_base import model_config_of
from sglang.srt.arg_groups.overrides import resolution_result
from sglang.srt.environ import envs
from sglang.srt.layers import deep_gemm_wrapper
from sglang.srt.mem_cache.kv_cache_configurator import calculate_mla_kv_cache_dim
from sglang.srt.runtime_context import (
    attention_backends,
    get_context,
    get_exec,
    override_platform,
    restore_context,
    snapshot_context,
)
from sglang.srt.server_args import ServerArgs

OURS = f"--attention-backend {NAME}"
MTP = "--speculative-algorithm EAGLE"
V32 = dict(
    architectures=["DeepseekV32ForCausalLM"],
    model_type="deepseek_v32",
    dtype="bfloat16",
    num_hidden_layers=2,
    num_nextn_predict_layers=1,
    index_topk=2048,
    index_n_heads=64,
    index_head_dim=128,
)
GLM5 = V32 | dict(architectures=["GlmMoeDsaForCausalLM"], model_type="glm_moe_dsa")
V3 = dict(architectures=["DeepseekV3ForCausalLM"], model_type="deepseek_v3", dtype="bfloat16")


@pytest.fixture(scope="module")
def parser():
    parser = argparse.ArgumentParser()
    ServerArgs.add_cli_args(parser)
    return parser


@pytest.fixture
def resolve(parser, tmp_path, monkeypatch):
    """From a command line to the server's arguments. Resolving them also sets variables."""

    def resolve(flags, config=V32, sm=90):
        (tmp_path / "config.json").write_text(json.dumps(config))
        capability = divmod(sm, 10)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: capability)
        facts = dict(is_cuda=True, is_hip=False, device_sm=sm, device_capability=capability)
        facts |= {f"is_sm{n}": sm == n for n in (90, 100, 120)}
        line = f"--model-path {tmp_path} --device cuda --random-seed 0 {flags}"
        with override_platform(**facts):
            server_args = ServerArgs.from_cli_args(parser.parse_args(line.split()))
            server_args.resolve_once()
        return server_args

    monkeypatch.setattr(deep_gemm_wrapper, "ENABLE_JIT_DEEPGEMM", True)
    with mock.patch.dict(os.environ):
        yield resolve


def settings_of(server_args):
    return {name: resolution_result(server_args, name) for name in server_args.__struct_fields__}


def differences(server_args, other):
    theirs = settings_of(other)
    return {
        name: value for name, value in settings_of(server_args).items() if value != theirs[name]
    }


@contextlib.contextmanager
def in_a_worker(server_args):
    before = snapshot_context()
    get_context().set_server_args(pickle.loads(pickle.dumps(server_args)))
    try:
        yield
    finally:
        restore_context(before)


@pytest.mark.parametrize("config", [V32, GLM5], ids=["v3.2", "glm-5"])
@pytest.mark.parametrize("flags", ["", MTP, "--kv-cache-dtype fp8_e4m3"])
@pytest.mark.parametrize("sm", [80, 90, 100, 120])
def test_all_but_the_kernels_is_as_sglang_would_set_it(resolve, config, flags, sm):
    """That includes the backend's name, the page size and the cache's dtype."""
    ours, default = resolve(f"{OURS} {flags}", config, sm), resolve(flags, config, sm)
    assert differences(ours, default) == dict(dsa_prefill_backend=NAME, dsa_decode_backend=NAME)


@pytest.mark.parametrize("sm", [90, 100])
def test_a_worker_finds_our_name_and_packs_an_fp8_cache(resolve, sm):
    """On sm_100, SGLang's own kernels would have unscaled rows of 576 bytes."""
    server_args = resolve(f"{OURS} --kv-cache-dtype fp8_e4m3", sm=sm)
    with in_a_worker(server_args):
        assert attention_backends() == ("dsa", "dsa")
        assert get_exec().kernel.dsa_decode_backend == NAME
        model = model_config_of(server_args)
        width = calculate_mla_kv_cache_dim(model_config=model, kv_cache_dtype=torch.float8_e4m3fn)
    assert width == 656


@pytest.mark.parametrize(
    ("flags", "prefill"),
    [
        (f"--decode-attention-backend {NAME}", "flashmla_sparse"),
        (f"--decode-attention-backend {NAME} --kv-cache-dtype fp8_e4m3", "flashmla_kv"),
        (f"{OURS} --prefill-attention-backend dsa", "flashmla_sparse"),
        (f"{OURS} --dsa-prefill-backend flashmla_auto", "flashmla_auto"),
        (f"--decode-attention-backend {NAME} --prefill-attention-backend {NAME}", NAME),
    ],
)
def test_prefill_can_stay_sglangs(resolve, flags, prefill):
    with in_a_worker(resolve(flags)):
        assert attention_backends() == ("dsa", "dsa")
        kernels = get_exec().kernel
        assert (kernels.dsa_prefill_backend, kernels.dsa_decode_backend) == (prefill, NAME)


def test_our_name_is_taken_for_the_draft_model_too(resolve):
    server_args = resolve(f"{OURS} {MTP} --speculative-draft-attention-backend {NAME}")
    assert settings_of(server_args)["speculative_draft_attention_backend"] == "dsa"


@pytest.mark.parametrize(
    ("flags", "config"),
    [("", V32), ("--attention-backend dsa", GLM5), ("", V3), (OURS, V3)],
    ids=["v3.2", "glm-5", "dense", "dense-and-ours"],
)
def test_other_command_lines_resolve_as_without_our_hook(resolve, flags, config, monkeypatch):
    monkeypatch.setattr(deep_gemm_wrapper, "ENABLE_JIT_DEEPGEMM", False)
    hooked = resolve(flags, config)
    assert not envs.SGLANG_FP8_PAGED_MQA_LOGITS_TORCH.is_set()
    monkeypatch.setattr(resolution_hooks, "_HOOKS", {})
    assert not differences(hooked, resolve(flags, config))


@pytest.mark.parametrize(
    ("has_deep_gemm", "given", "expected"),
    [(True, None, False), (False, None, True), (False, False, False), (True, True, True)],
)
def test_workers_are_told_to_do_without_deep_gemm(
    resolve, monkeypatch, has_deep_gemm, given, expected
):
    switch = envs.SGLANG_FP8_PAGED_MQA_LOGITS_TORCH
    monkeypatch.setattr(deep_gemm_wrapper, "ENABLE_JIT_DEEPGEMM", has_deep_gemm)
    if given is not None:
        switch.set(given)
    resolve(OURS)
    assert switch.get() == expected


def test_another_scoring_kernel_is_not_sent_to_pytorch_for_prefill(resolve, monkeypatch):
    monkeypatch.setattr(deep_gemm_wrapper, "ENABLE_JIT_DEEPGEMM", False)
    resolve(f"{OURS} --dsa-paged-mqa-logits-backend cutedsl", sm=100)
    assert not envs.SGLANG_FP8_PAGED_MQA_LOGITS_TORCH.is_set()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (f"--prefill-attention-backend {NAME}", "prefill alone"),
        (f"--attention-backend fa3 --decode-attention-backend {NAME}", "prefill by fa3"),
        (f"{OURS} --dsa-decode-backend fa3", "--dsa-decode-backend fa3"),
        (f"{OURS} --dsa-prefill-backend fa3", "prefill kernel fa3"),
        (f"{OURS} --dtype float16", "--dtype torch.float16"),
        (f"{OURS} --tp-size 2 --dcp-size 2", "--dcp-size"),
        (f"{OURS} --enable-prefill-cp --cp-strategy interleave", "--enable-prefill-cp"),
        (f"{OURS} --enable-deterministic-inference", "--enable-deterministic-inference"),
        (f"{OURS} --enable-hisparse", "--enable-hisparse"),
        (f"{OURS} --enable-unified-memory", "--enable-unified-memory"),
        (f"{OURS} --enable-nvidia-megakernel", "--enable-nvidia-megakernel"),
        (f"{OURS} --enable-amd-monokernel", "--enable-amd-monokernel"),
    ],
)
def test_what_is_unsupported_is_refused_by_name(resolve, flags, message):
    with pytest.raises(ValueError, match=f"{NAME} does not support .*{message}"):
        resolve(flags)


def test_a_default_prefill_that_would_change_the_caches_layout_is_refused(resolve):
    with pytest.raises(ValueError, match="prefill kernel trtllm"):
        resolve(f"--decode-attention-backend {NAME}", sm=100)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (dict(architectures=["MistralLarge3ForCausalLM"]), "does not support MistralLarge3"),
        (dict(kv_lora_rank=448), r"has 448\+64"),
    ],
)
def test_another_sparse_model_is_refused(resolve, change, message):
    with pytest.raises(ValueError, match=message):
        resolve(OURS, GLM5 | change)


def test_an_old_release_is_refused_only_when_selected(resolve, monkeypatch):
    monkeypatch.setattr(sglang, "__version__", "0.5.22")
    resolve("")
    with pytest.raises(RuntimeError, match=r"SGLang 0\.5\.23 or later"):
        resolve(OURS)
