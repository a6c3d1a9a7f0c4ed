"""The decode steps of transformers' DeepSeek-V3 attention layer, through a paged cache.

python docs/examples/deepseek_layer.py
"""

from collections.abc import Callable

import torch
from transformers import DeepseekV3Config
from transformers.models.deepseek_v3 import modeling_deepseek_v3 as deepseek

from mla_decode import (
    BlockTable,
    DenseCache,
    Fp8Cache,
    Mxfp4Cache,
    PackedCache,
    TopK,
    decode,
    quantize_fp8,
    quantize_mxfp4,
    write_cache,
)

BATCH, PROMPT, STEPS, PAGE_SIZE, PAGES_EACH = 2, 62, 4, 16, 5


def project(
    layer: deepseek.DeepseekV3Attention, hidden: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """(batch, n, heads, 576) queries with the key projection absorbed; (batch, n, 576) tokens."""
    q = layer.q_b_proj(layer.q_a_layernorm(layer.q_a_proj(hidden)))
    q_plain, q_rope = q.unflatten(2, (layer.num_heads, 192)).split([128, 64], 3)
    latent, k_rope = layer.kv_a_proj_with_mqa(hidden).split([512, 64], 2)
    q_rope, k_rope = deepseek.apply_rotary_pos_emb_interleave(
        q_rope, k_rope[:, :, None], cos, sin, unsqueeze_dim=2
    )
    key_weights = layer.kv_b_proj.weight.view(layer.num_heads, 256, 512)[:, :128]
    q = torch.cat([torch.einsum("bnhd,hdc->bnhc", q_plain, key_weights), q_rope], 3)
    return q, torch.cat([layer.kv_a_layernorm(latent), k_rope[:, :, 0]], 2)


def expand(layer: deepseek.DeepseekV3Attention, attended: torch.Tensor) -> torch.Tensor:
    """From (batch, heads, 512) to the layer's output."""
    value_weights = layer.kv_b_proj.weight.view(layer.num_heads, 256, 512)[:, 128:]
    return layer.o_proj(torch.einsum("bhc,hdc->bhd", attended, value_weights).flatten(1))


def generate(
    layer: deepseek.DeepseekV3Attention,
    cache: DenseCache | Fp8Cache | Mxfp4Cache | PackedCache,
    hidden: torch.Tensor,
    cos: torch.Tensor,
    sin: torch.Tensor,
    select: Callable[[torch.Tensor], TopK] | None = None,
) -> torch.Tensor:
    """A step attends to all tokens so far, or to what `select` picks from their slots."""
    table = torch.randperm(BATCH * PAGES_EACH).view(BATCH, PAGES_EACH)
    slots = (table[:, :, None] * PAGE_SIZE + torch.arange(PAGE_SIZE)).flatten(1)
    outputs, written = [], 0
    for length in range(PROMPT + 1, PROMPT + STEPS + 1):
        new = slice(written, length)  # the first step brings the prompt with it
        q, tokens = project(layer, hidden[:, new], cos[:, new], sin[:, new])
        write_cache(cache, tokens.flatten(0, 1), slots[:, new].flatten().contiguous())
        pages = BlockTable(table, torch.full((BATCH,), length))
        seen = pages if select is None else select(slots[:, :length])
        attended = decode(q[:, -1].bfloat16(), cache, seen, sm_scale=layer.scaling)
        outputs.append(expand(layer, attended.float()))
        written = length
    return torch.stack(outputs, 1)


@torch.no_grad()
def errors_by_format() -> dict[str, float]:
    """Relative L2 error of the decode steps against the layer's own output in fp32."""
    torch.manual_seed(0)
    config = DeepseekV3Config(attn_implementation="sdpa")  # the real model's dimensions
    layer = deepseek.DeepseekV3Attention(config, layer_idx=0).eval()
    layer.q_b_proj.weight *= 6  # scores with a deviation near 2; random ones are almost flat
    hidden = torch.randn(BATCH, PROMPT + STEPS, config.hidden_size)
    rope = deepseek.DeepseekV3RotaryEmbedding(config)(hidden, torch.arange(PROMPT + STEPS)[None])
    expected = layer(hidden, rope, attention_mask=None)[0][:, PROMPT:]

    empty = torch.zeros(BATCH * PAGES_EACH, PAGE_SIZE, 576)
    caches: dict[str, DenseCache | Fp8Cache | Mxfp4Cache] = {
        "bf16": DenseCache(empty.bfloat16()),
        "fp16": DenseCache(empty.half()),
        "fp8": quantize_fp8(empty, scale=torch.tensor([1 / 16])),
        "mxfp4": quantize_mxfp4(empty),
    }
    return {
        name: float((generate(layer, cache, hidden, *rope) - expected).norm() / expected.norm())
        for name, cache in caches.items()
    }


if __name__ == "__main__":
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        for name, error in errors_by_format().items():
            print(f"{name:6}{error:.1e}")
