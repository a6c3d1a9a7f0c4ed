"""The installed entry point: what it changes, and what it says when it cannot serve."""

import pickle
import subprocess
import sys

import pytest
import torch
import vllm
from vllm.engine.arg_utils import EngineArgs
from vllm.platforms.interface import DeviceCapability
from vllm.plugins import load_general_plugins
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.attention.backends import registry
from vllm.v1.attention.selector import AttentionSelectorConfig

from mla_decode.integrations.vllm import plugin


def backend(name):
    load_general_plugins()
    return registry.AttentionBackendEnum[name]


@pytest.mark.parametrize("name", ["MLA_DECODE", "MLA_DECODE_SPARSE"])
def test_the_flag_selects_our_backend(name):
    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
    flag = parser.parse_args(["--attention-backend", name]).attention_backend
    assert vllm.config.AttentionConfig(backend=flag).backend.get_class().get_name() == name


def test_a_new_process_can_unpickle_the_choice_and_loads_no_backend():
    script = """
import pickle, sys
assert pickle.load(sys.stdin.buffer).name == "MLA_DECODE"
from vllm.plugins import load_general_plugins
load_general_plugins()
from vllm.v1.attention.backends.registry import AttentionBackendEnum
changed = [member.name for member in AttentionBackendEnum if member.is_overridden()]
assert changed == ["MLA_DECODE", "MLA_DECODE_SPARSE"], changed
assert "mla_decode.integrations.vllm.common" not in sys.modules
assert "mla_decode.integrations.vllm.scoring" not in sys.modules
"""
    choice = pickle.dumps(backend("MLA_DECODE"))
    subprocess.run([sys.executable, "-c", script], input=choice, check=True)


@pytest.mark.parametrize(
    ("name", "changes", "reason"),
    [
        ("MLA_DECODE", {}, None),
        ("MLA_DECODE_SPARSE", dict(use_sparse=True, kv_cache_dtype="fp8_ds_mla"), None),
        ("MLA_DECODE", dict(use_batch_invariant=True, use_dcp=True, use_non_causal=True), None),
        ("MLA_DECODE", dict(use_sparse=True), "needs --attention-backend MLA_DECODE_SPARSE"),
        ("MLA_DECODE_SPARSE", {}, "needs --attention-backend MLA_DECODE"),
        ("MLA_DECODE", dict(use_mla=False), "non-MLA not supported"),
        ("MLA_DECODE", dict(kv_cache_dtype="fp8_e5m2"), "kv_cache_dtype not supported"),
        ("MLA_DECODE", dict(kv_cache_dtype="fp8_ds_mla", dtype=torch.float16), "--dtype bfloat16"),
        ("MLA_DECODE", dict(kv_cache_dtype="fp8_ds_mla", head_size=320), "320 values a token"),
        ("MLA_DECODE_SPARSE", dict(use_sparse=True, kv_cache_dtype="mxfp4_mla"), "without RoPE"),
    ],
)
def test_vllm_is_told_why_a_configuration_is_refused(name, changes, reason):
    config = dict(head_size=576, dtype=torch.bfloat16, kv_cache_dtype="auto", block_size=None)
    config = AttentionSelectorConfig(**{**config, "use_mla": True, **changes})._asdict()
    validate = backend(name).get_class().validate_configuration
    reasons = validate(device_capability=DeviceCapability(9, 0), **config)
    assert reasons[-1].endswith(reason) if reason else not reasons


def test_the_installed_release_brings_no_warning(caplog):
    backend("MLA_DECODE").get_class()
    assert vllm.__version__ not in caplog.text


def test_an_old_release_is_refused_only_when_selected(monkeypatch):
    monkeypatch.setattr(vllm, "__version__", "0.32.1")
    plugin.register()
    with pytest.raises(RuntimeError, match=r"needs vLLM 0\.33 or later, and this is 0\.32\.1"):
        backend("MLA_DECODE").get_class()


def test_a_newer_release_is_served_with_a_warning(monkeypatch, caplog):
    monkeypatch.setattr(vllm, "__version__", "0.99.0")
    assert backend("MLA_DECODE").get_class().get_name() == "MLA_DECODE"
    assert "tested with vLLM 0.33 to 0.36, and this is 0.99.0" in caplog.text


@pytest.mark.parametrize(
    ("name", "get_class", "method"),
    [
        ("MLA_DECODE", "get_builder_cls", "_build_decode"),
        ("MLA_DECODE", "get_impl_cls", "do_kv_cache_update"),
        ("MLA_DECODE_SPARSE", "get_impl_cls", "_forward_mqa_kernel"),
    ],
)
def test_a_renamed_method_is_an_error(name, get_class, method, monkeypatch):
    ours = getattr(backend(name).get_class(), get_class)()
    for base in ours.__mro__:
        if base.__module__.startswith("vllm.") and method in vars(base):
            monkeypatch.delattr(base, method)
    with pytest.raises(RuntimeError, match=rf"nothing to override for {ours.__name__}\.{method}\."):
        backend(name).get_class()


def test_a_changed_registry_does_not_stop_vllm(monkeypatch, caplog):
    monkeypatch.delattr(registry, "register_backend")
    plugin.register()
    assert "could not be registered" in caplog.text
