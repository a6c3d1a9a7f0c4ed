"""SGLang loads the sparse checkpoints of the GPU's tests, made narrower, and their MTP layers."""

import importlib.util
import types
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.layers.attention.dsa import dsa_indexer
from sglang.srt.models import deepseek_nextn, deepseek_v2, glm4_moe
from sglang.srt.runtime_context import get_context, get_parallel


@pytest.fixture(scope="module", params=["mtp-experts", "glm-5"])
def folder(request, tmp_path_factory):
    path = Path(__file__).parents[1] / "gpu" / "checkpoints.py"
    spec = importlib.util.spec_from_file_location(path.stem, path)
    spec.loader.exec_module(checkpoints := importlib.util.module_from_spec(spec))
    checkpoints.MLP = 2 * checkpoints.EXPERT_MLP
    settings = checkpoints.MODELS[request.param] | dict(heads=2, hidden=128, q_rank=128)
    return checkpoints.Checkpoint(tmp_path_factory.mktemp("model"), **settings).folder


@pytest.fixture
def one_rank(monkeypatch):
    for module in deepseek_v2, dsa_indexer:  # on a CPU, SGLang's RoPE needs vLLM
        monkeypatch.setattr(module, "get_rope_wrapper", lambda *_, **__: torch.nn.Identity())
    monkeypatch.setenv("SGLANG_FP8_PAGED_MQA_LOGITS_TORCH", "1")  # no DeepGEMM
    group = types.SimpleNamespace(
        world_size=1, rank_in_group=0, is_first_rank=True, is_last_rank=True
    )
    ranks = {f"{kind}_rank": 0 for kind in ("tp", "attn_tp", "attn_cp", "pp", "moe_ep", "moe_tp")}
    groups = {f"{kind}_group": group for kind in ("tp", "attn_tp", "pp")}
    with get_context().override_server_args(), get_parallel().override(**ranks, **groups):
        yield


@pytest.mark.parametrize("is_draft", [False, True], ids=["target", "draft"])
def test_every_weight_is_loaded(is_draft, folder, one_rank):
    config = ModelConfig(str(folder), is_draft_model=is_draft).hf_config
    classes = vars(glm4_moe) | vars(deepseek_nextn) | vars(deepseek_v2)
    model = classes[config.architectures[0]](config)
    for weight in model.parameters():
        weight.data.fill_(torch.nan)
    model.load_weights(load_file(folder / "model.safetensors").items())

    unset = {name for name, weight in model.named_parameters() if weight.isnan().any()}
    from_the_target = {"model.embed_tokens.weight", "lm_head.weight"}
    assert unset == (from_the_target if is_draft else set())
