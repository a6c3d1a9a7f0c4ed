"""The decode steps of transformers' DeepSeek-V3.2 attention layer, on what its indexer selects.

python docs/examples/sparse_layer.py  # with transformers 5.27, whose masks it follows
"""

import torch
from deepseek_layer import BATCH, PAGE_SIZE, PAGES_EACH, PROMPT, STEPS, generate
from transformers import DeepseekV32Config
from transformers.models.deepseek_v32 import modeling_deepseek_v32 as deepseek

from mla_decode import DenseCache, PackedCache, TopK, quantize_packed

TOP_K = 16  # the real model's 2,048 would select all of so short a context


def token_counts(length: int) -> torch.Tensor:
    """The layer's mask: how many real tokens lie before each position. There is no padding."""
    return torch.arange(length + 1).repeat(BATCH, 1)


@torch.no_grad()
def errors_by_run() -> dict[str, float]:
    """Relative L2 error of the decode steps against the layer's own output in fp32."""
    torch.manual_seed(0)
    config = DeepseekV32Config(index_topk=TOP_K, attn_implementation="sdpa")
    layer = deepseek.DeepseekV32Attention(config, layer_idx=0).eval()
    layer.q_b_proj.weight *= 6  # scores with a deviation near 2; random ones are almost flat
    total = PROMPT + STEPS
    hidden = torch.randn(BATCH, total, config.hidden_size)
    cos, sin = deepseek.DeepseekV32RotaryEmbedding(config)(hidden, torch.arange(total)[None])
    expected = layer(hidden, (cos, sin), token_counts(total))[0][:, PROMPT:]

    # The indexer is causal, so one call gives every step's positions: (batch, total, TOP_K).
    q_latent = layer.q_a_layernorm(layer.q_a_proj(hidden))
    positions = layer.indexer(hidden, q_latent, (cos, sin), token_counts(total))

    def select(slots: torch.Tensor) -> TopK:
        """The indexer names positions in a sequence, or -1. `TopK` takes slots of the cache."""
        picks = positions[:, slots.shape[1] - 1].long()
        return TopK(slots.gather(1, picks.clamp(min=0)).where(picks >= 0, -1))

    def error(cache: DenseCache | PackedCache, selects: bool) -> float:
        found = generate(layer, cache, hidden, cos, sin, select if selects else None)
        return float((found - expected).norm() / expected.norm())

    empty = torch.zeros(BATCH * PAGES_EACH, PAGE_SIZE, 576)
    return {
        "bf16": error(DenseCache(empty.bfloat16()), selects=True),
        "v3.2": error(quantize_packed(empty, "v3.2"), selects=True),
        "v3.2, selection ignored": error(quantize_packed(empty, "v3.2"), selects=False),
    }


if __name__ == "__main__":
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        for name, value in errors_by_run().items():
            print(f"{name:25}{value:.1e}")
