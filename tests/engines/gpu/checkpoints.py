"""Seeded random checkpoints of DeepSeek-V3, V3.2 and GLM-5, and transformers' scores for them."""

import json
from typing import NamedTuple

import tokenizers
import torch
from safetensors.torch import save_file

MLP, LATENT, ROPE = 2304, 512, 64
INDEX_WIDTH, TOP_K = 128, 2048
EXPERTS, EXPERT_MLP = 8, 256
LAYERS, VOCABULARY = 2, 4096
CANDIDATES = 8  # the log-probabilities that an engine gives with each token
MODELS = {
    "dense": {},
    "128-heads": dict(heads=128),
    "sparse": dict(sparse=True),
    "mtp-experts": dict(sparse=True, mtp_experts=True),  # SGLang's MTP layer always has experts
    # At V3's own rank, vLLM has a GEMM for 16 tokens or fewer that is not batch-invariant.
    "lower-rank": dict(q_rank=1024),
    "glm-5": dict(
        glm=True, sparse=True, mtp_experts=True,
        hidden=6144, q_rank=2048, key=192, value=256, index_heads=32,
    ),
}  # fmt: skip
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Model(NamedTuple):
    """By default DeepSeek-V3's widths. 16 heads and `MLP` are the share of one of eight ranks."""

    heads: int = 16
    hidden: int = 7168
    q_rank: int = 1536
    key: int = 128  # of one head, without RoPE
    value: int = 128
    index_heads: int = 64
    sparse: bool = False
    glm: bool = False
    mtp_experts: bool = False


def _architecture(model):
    if model.glm:  # transformers always interleaves its indexer's RoPE, the engines only if told
        names = dict(architectures=["GlmMoeDsaForCausalLM"], model_type="glm_moe_dsa")
        return names | dict(indexer_rope_interleave=True)
    if model.sparse:
        return dict(architectures=["DeepseekV32ForCausalLM"], model_type="deepseek_v32")
    return dict(architectures=["DeepseekV3ForCausalLM"], model_type="deepseek_v3")


def _config(model):
    indexer = dict(index_topk=TOP_K, index_n_heads=model.index_heads, index_head_dim=INDEX_WIDTH)
    experts = dict(n_routed_experts=EXPERTS, n_shared_experts=MLP // EXPERT_MLP, n_group=1)
    experts.update(num_experts_per_tok=2, topk_group=1, moe_intermediate_size=EXPERT_MLP)
    experts.update(moe_layer_freq=1, topk_method="noaux_tc", scoring_func="sigmoid")
    return dict(
        **_architecture(model),
        dtype="bfloat16",
        vocab_size=VOCABULARY,
        hidden_size=model.hidden,
        intermediate_size=MLP,
        hidden_act="silu",
        rms_norm_eps=1e-6,
        num_hidden_layers=LAYERS,
        num_nextn_predict_layers=1,
        first_k_dense_replace=LAYERS + 1,
        num_attention_heads=model.heads,
        num_key_value_heads=model.heads,
        q_lora_rank=model.q_rank,
        kv_lora_rank=LATENT,
        qk_rope_head_dim=ROPE,
        qk_nope_head_dim=model.key,
        v_head_dim=model.value,
        max_position_embeddings=8192,
        rope_theta=10000.0,
        tie_word_embeddings=False,
        bos_token_id=None,
        eos_token_id=None,
        **experts,
        **(indexer if model.sparse else {}),
    )


def _linear(rows, columns, gain=1.0):
    return (torch.randn(rows, columns, device=DEVICE) * gain / columns**0.5).bfloat16().cpu()


def _norm(width):
    return torch.ones(width, dtype=torch.bfloat16)


def _layer(model):
    heads, hidden, q_rank = model.heads, model.hidden, model.q_rank
    weights = {
        "input_layernorm.weight": _norm(hidden),
        "self_attn.q_a_proj.weight": _linear(q_rank, hidden),
        "self_attn.q_a_layernorm.weight": _norm(q_rank),
        # Scores have this deviation. Nearly flat attention would hide a wrong mask or scale.
        "self_attn.q_b_proj.weight": _linear(heads * (model.key + ROPE), q_rank, gain=2.5),
        "self_attn.kv_a_proj_with_mqa.weight": _linear(LATENT + ROPE, hidden),
        "self_attn.kv_a_layernorm.weight": _norm(LATENT),
        "self_attn.kv_b_proj.weight": _linear(heads * (model.key + model.value), LATENT),
        "self_attn.o_proj.weight": _linear(hidden, heads * model.value),
        "post_attention_layernorm.weight": _norm(hidden),
        "mlp.gate_proj.weight": _linear(MLP, hidden),
        "mlp.up_proj.weight": _linear(MLP, hidden),
        "mlp.down_proj.weight": _linear(hidden, MLP, gain=0.5),
    }
    if model.sparse:
        weights |= {
            "self_attn.indexer.wq_b.weight": _linear(model.index_heads * INDEX_WIDTH, q_rank),
            "self_attn.indexer.wk.weight": _linear(INDEX_WIDTH, hidden),
            "self_attn.indexer.weights_proj.weight": _linear(model.index_heads, hidden),
            "self_attn.indexer.k_norm.weight": _norm(INDEX_WIDTH),
            "self_attn.indexer.k_norm.bias": torch.zeros(INDEX_WIDTH, dtype=torch.bfloat16),
        }
    return weights


def _with_experts(layer, hidden):
    """The same function: the MLP becomes the shared experts, and the routed ones add nothing."""
    weights = {name.replace("mlp.", "mlp.shared_experts."): value for name, value in layer.items()}
    weights["mlp.gate.weight"] = _linear(EXPERTS, hidden)
    weights["mlp.gate.e_score_correction_bias"] = torch.zeros(EXPERTS)
    zeros = torch.zeros(EXPERT_MLP, hidden, dtype=torch.bfloat16)
    expert = dict(gate_proj=zeros, up_proj=zeros, down_proj=zeros.view(hidden, EXPERT_MLP))
    for n in range(EXPERTS):
        weights |= {f"mlp.experts.{n}.{name}.weight": value for name, value in expert.items()}
    return weights


def _weights(model):
    torch.manual_seed(0)
    hidden = model.hidden
    embedding = _linear(VOCABULARY, hidden, gain=hidden**0.5)
    head = _linear(VOCABULARY, hidden, gain=2.0)
    layers = [_layer(model) for _ in range(LAYERS)]
    # The MTP layer is the first layer again, on the embedding alone. So it often guesses right.
    mtp = (_with_experts(layers[0], hidden) if model.mtp_experts else layers[0]) | {
        "embed_tokens.weight": embedding,
        "enorm.weight": _norm(hidden),
        "hnorm.weight": _norm(hidden),
        "eh_proj.weight": torch.eye(hidden, 2 * hidden, dtype=torch.bfloat16),
        "shared_head.norm.weight": _norm(hidden),
        "shared_head.head.weight": head,
    }
    layers.append({name: weight.clone() for name, weight in mtp.items()})
    weights = {"model.embed_tokens.weight": embedding, "lm_head.weight": head}
    weights["model.norm.weight"] = _norm(hidden)
    for n, layer in enumerate(layers):
        weights |= {f"model.layers.{n}.{name}": weight for name, weight in layer.items()}
    return weights


class Checkpoint:
    """A model saved in `folder`. Its token n is spelled "n". `settings` are a `Model`'s."""

    def __init__(self, folder, **settings):
        self.folder, self._reference, model = folder, None, Model(**settings)
        (folder / "config.json").write_text(json.dumps(_config(model)))
        save_file(_weights(model), folder / "model.safetensors", {"format": "pt"})
        words = tokenizers.models.WordLevel({str(n): n for n in range(VOCABULARY)}, unk_token="0")
        tokenizers.Tokenizer(words).save(str(folder / "tokenizer.json"))
        (folder / "tokenizer_config.json").write_text(
            json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"})
        )

    def errors(self, request):
        """For each generated token, the mean error of the log-probabilities given with it.

        transformers, in fp32, is fed the engine's own tokens: the greedy sequences of a random
        model soon part between any two kernels.
        """
        if self._reference is None:
            from transformers import AutoModelForCausalLM

            model = AutoModelForCausalLM.from_pretrained(
                self.folder, dtype=torch.float32, use_kernels=False
            )
            self._reference = model.to(DEVICE)
        tokens = torch.tensor([request["prompt"] + request["tokens"][:-1]], device=DEVICE)
        with torch.no_grad():
            output = self._reference(tokens, use_cache=False, logits_to_keep=len(request["tokens"]))
        errors = []
        for given, row in zip(
            request["logprobs"], output.logits[0].log_softmax(1).cpu(), strict=True
        ):
            expected = row[[int(token) for token in given]]
            errors.append((torch.tensor(list(given.values())) - expected).abs().mean())
        return torch.stack(errors)
