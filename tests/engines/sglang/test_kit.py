"""The attention test kit that SGLang ships, on our dense backend. It mocks the model runner."""

import argparse
import dataclasses
import logging
import subprocess
import sys
from pathlib import Path

import pytest
import sglang
import torch
from common import DEVICE, NAME, NeverSkip, decodes, relative_error
from sglang.srt.configs.model_config import AttentionArch
from sglang.srt.layers.attention.attention_registry import ATTENTION_BACKENDS
from sglang.srt.layers.attention.triton_backend import TritonAttnBackend
from sglang.srt.model_executor.forward_batch_info import ForwardMode
from sglang.srt.model_executor.forward_context import ForwardContext, forward_context
from sglang.srt.server_args import ServerArgs
from sglang.test.kits.attention_unittest.attention_methods import mla_attention as kit
from sglang.test.kits.attention_unittest.runner_modes import (
    cuda_graph_decode_runner,
    speculative_target_verify_runner,
)

import mla_decode
from mla_decode.integrations import announce

SHAPE = dict(kv_lora_rank=512, qk_rope_head_dim=64, device=DEVICE)
DECODE = kit.MLAAttentionCase("decode", NAME, ForwardMode.DECODE, 16, 16, (14, 15, 40))
VERIFY = kit.MLAAttentionCase("verify", NAME, ForwardMode.TARGET_VERIFY, 4, 16, (14, 33), (3, 3))


@pytest.mark.parametrize("case", kit.make_mla_cases(NAME), ids=lambda case: case.name)
def test_the_kits_cases(case, calls):
    kit.run_mla_attention_case(NeverSkip(), case, **SHAPE)
    assert len(decodes(calls)) == case.forward_mode.is_decode()  # prefill stays SGLang's


@pytest.mark.skipif(
    DEVICE == "cpu" and sglang.__version__ != "0.5.23", reason="later kits capture a real graph"
)
def test_the_kits_graph_replay(calls):
    cuda_graph_decode_runner.run_mla_cuda_graph_decode_case(NeverSkip(), DECODE, **SHAPE)
    assert decodes(calls)


@pytest.mark.parametrize("topk", [1, 2], ids=["chain", "tree"])
@pytest.mark.parametrize("run", ["eagle_verify_case", "eagle_verify_cuda_graph_case"])
def test_the_kits_verification(run, topk, calls, configure):
    configure(speculative_eagle_topk=topk)
    run = getattr(speculative_target_verify_runner, f"run_mla_{run}")
    run(NeverSkip(), VERIFY, topk=topk, **SHAPE)

    assert bool(decodes(calls)) == (topk == 1)  # a tree stays on SGLang's kernel
    assert calls[0].name == "warmup" and calls[0].options["max_q_len"] == (3 if topk == 1 else 1)
    assert len({call.options["qo_indptr"].dtype for call in calls}) == 1  # as warmed up


@pytest.mark.parametrize("page_size", [1, 16])
@pytest.mark.parametrize(
    ("options", "limit"),
    [({}, 2e-3), (dict(dtype=torch.bfloat16), 1e-2), (dict(fp8_kv_cache=True), 5e-2)],
    ids=["fp16", "bf16", "fp8"],
)
def test_cache_types(options, limit, page_size):
    case = dataclasses.replace(DECODE, page_size=page_size)
    fixture = kit.build_mla_attention_fixture(NeverSkip(), case, **SHAPE, **options)
    with torch.no_grad():
        expected = kit.expected_mla_fixture_output(fixture)
    assert relative_error(kit.run_mla_fixture_eager(fixture), expected) < limit


@pytest.mark.parametrize("fp8", [False, True], ids=["fp16", "fp8"])
def test_the_new_token_is_written_and_a_checkpoints_scale_applied(fp8):
    """The kit writes the cache itself, and sets no scale. Models leave both to the backend."""
    fixture = kit.build_mla_attention_fixture(NeverSkip(), DECODE, **SHAPE, fp8_kv_cache=fp8)
    batch, backend, layer = fixture.forward_batch, fixture.backend, fixture.actual_module.attn_mqa
    layer.k_scale, layer.k_scale_float = torch.tensor(0.25), 0.25
    q, k = (torch.randn(3, heads, 576, device=DEVICE).half() for heads in (16, 1))
    with forward_context(ForwardContext(attn_backend=backend)):
        backend.init_forward_metadata(batch)
        out = layer(q, k, k[..., :512], batch).view(3, 16, 512)

    pool = fixture.runner.token_to_kv_pool.get_key_buffer(0)[:, 0].double() * 0.25
    assert relative_error(pool[batch.out_cache_loc], k[:, 0]) < 0.04
    for request, length in enumerate(DECODE.seq_lens):
        keys = pool[fixture.runner.req_to_token_pool.req_to_token[request, :length]]
        expected = (q[request].double() @ keys.T * layer.scaling).softmax(1) @ keys[:, :512]
        assert relative_error(out[request], expected) < 5e-3


def test_deterministic_inference_is_batch_invariant(calls, configure):
    configure(enable_deterministic_inference=True)
    kit.run_mla_attention_case(NeverSkip(), DECODE, **SHAPE)
    assert [call.options["batch_invariant"] for call in calls] == [True, True]


def make_sparse(runner):
    vars(runner.model_config.hf_config).update(
        architectures=["DeepseekV32ForCausalLM"], index_topk=2048
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda runner: setattr(runner.model_config, "attention_arch", AttentionArch.MHA),
            "latent",
        ),
        (lambda runner: setattr(runner.model_config, "kv_lora_rank", 448), r"has 448\+64"),
        (lambda runner: setattr(runner, "kv_cache_dtype", torch.float8_e5m2), "float8_e5m2"),
        (make_sparse, "sparse attention"),
    ],
)
def test_what_is_unsupported_is_refused_at_start_up(change, message):
    runner = kit.build_mla_attention_fixture(NeverSkip(), DECODE, **SHAPE).runner
    change(runner)
    with pytest.raises(ValueError, match=message):
        ATTENTION_BACKENDS[NAME](runner)


def test_an_old_release_is_refused_only_when_selected(monkeypatch):
    monkeypatch.setattr(sglang, "__version__", "0.5.22")
    with pytest.raises(RuntimeError, match=r"SGLang 0\.5\.23 or later, and this is 0\.5\.22"):
        ATTENTION_BACKENDS[NAME](None)


def test_a_renamed_method_is_an_error(monkeypatch):
    kit.build_mla_attention_fixture(NeverSkip(), DECODE, **SHAPE)  # which loads our backend
    monkeypatch.delattr(TritonAttnBackend, "_update_target_verify_buffers")
    with pytest.raises(RuntimeError, match=r"override for Backend\._update_target_verify_buffers"):
        ATTENTION_BACKENDS[NAME](None)


def test_one_log_line_names_our_version_and_kernels(caplog, monkeypatch):
    monkeypatch.setattr(announce, "_announced", set())
    with caplog.at_level(logging.INFO):
        for _ in range(2):
            kit.build_mla_attention_fixture(NeverSkip(), DECODE, **SHAPE)
    [line] = [message for message in caplog.messages if message.startswith("mla_decode ")]
    assert line.startswith(f"mla_decode {mla_decode.__version__} decodes with kernels: ")
    assert ("torch" in line) == (DEVICE == "cpu")


@pytest.mark.parametrize("flag", ["--attention-backend", "--decode-attention-backend"])
def test_the_command_line_takes_our_name(flag):
    parser = argparse.ArgumentParser()
    ServerArgs.add_cli_args(parser)
    arguments = parser.parse_args(["--model-path", "model", flag, NAME])
    assert getattr(arguments, flag[2:].replace("-", "_")) == NAME


def test_loading_the_plugin_first_registers_it_and_loads_no_backend():
    script = """
import conftest, sys
from sglang.srt.plugins import load_plugins
load_plugins()
from sglang.srt.layers.attention.attention_registry import ATTENTION_BACKENDS
assert "mla_decode" in ATTENTION_BACKENDS
loaded = {name for name in sys.modules if name.startswith("mla_decode.integrations.sglang.")}
assert loaded == {"mla_decode.integrations.sglang.plugin"}, loaded
assert "sglang.srt.layers.attention.dsa_backend" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parent, check=True)
