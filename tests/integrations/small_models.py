"""Small random transformers models with real attention widths, and ways to run them.

CI also runs this folder alone, on the installed wheel, so it imports nothing from other tests.
"""

import copy

import pytest
import torch
import transformers

from mla_decode.integrations.transformers import disable, enable

WARNINGS = [
    pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated"),  # 5.17 has no other name
    pytest.mark.filterwarnings("error:.*mla_decode"),  # falling back must not pass for working
]

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
PROMPT, STEPS = 20, 6
SMALL = dict(
    vocab_size=128,
    hidden_size=64,
    intermediate_size=64,
    moe_intermediate_size=16,
    num_hidden_layers=2,
    first_k_dense_replace=2,
    num_attention_heads=4,
    num_key_value_heads=4,
    q_lora_rank=64,
    initializer_range=0.1,  # the default leaves attention almost flat
    pad_token_id=0,
    bos_token_id=None,
    eos_token_id=None,
)
# One layer: rounding in a first would tip near ties in a second's indexer.
SPARSE = dict(index_topk=8, index_n_heads=16, num_hidden_layers=1)
EXPERTS = dict(n_routed_experts=4, num_experts_per_tok=4, n_group=1, topk_group=1)
HYBRID = ["linear_attention", "full_attention"]
IS_OLDEST = transformers.__version__.startswith("5.17.")
SPARSE_LAYER = "deepseek_sparse_attention" if IS_OLDEST else "indexed_attention"
MODELS = {
    "axk1": EXPERTS,
    "axk2": {**SPARSE, **EXPERTS},
    "bailing_hybrid": dict(layer_types=HYBRID, num_local_experts=4),
    "deepseek_v2": dict(q_lora_rank=None),
    "deepseek_v3": {},
    "deepseek_v32": SPARSE,
    "dots3_note_text": {
        **SPARSE,
        **EXPERTS,
        "num_hidden_layers": 2,
        "layer_types": ["indexed_attention", "sliding_attention"],
        "sliding_window": 8,
        "swa_num_attention_heads": 2,
        "swa_num_key_value_heads": 2,
        "swa_q_lora_rank": 64,
    },
    "glm4_moe_lite": EXPERTS,
    "glm5_next": {
        **SPARSE,
        **EXPERTS,
        "num_hidden_layers": 2,
        "layer_types": ["linear_attention", SPARSE_LAYER],
        "linear_num_heads": 2,
        "index_kpool": 4,
    },
    "glm_moe_dsa": {**SPARSE, "num_hidden_layers": 2, "indexer_types": ["full", "shared"]},
    "hy_v4": {**SPARSE, **EXPERTS},
    "hy_v4_vl": {**SPARSE, **EXPERTS},
    "kimi_k25": dict(model_type="deepseek_v3"),
    "kimi_linear": dict(layer_types=HYBRID, linear_num_heads=2, **EXPERTS),
    "longcat_flash": dict(
        num_layers=1, n_routed_experts=2, zero_expert_num=1, moe_topk=3, expert_ffn_hidden_size=16
    ),
    "minicpm3": {},
    "mistral4": {},
    # The second layer reads the first's cache. The third has no RoPE.
    "mistral_large4": {
        **SPARSE,
        "num_hidden_layers": 3,
        "first_k_dense_replace": 3,
        "indexer_types": ["full", "shared", "shared"],
        "kv_source_layers": [0, 0, 2],
        "no_rope_layers": [1, 1, 0],
    },
    "sarvam_mla": {},
    "youtu": {},
}
SMALL_VISION = dict(hidden_size=64, intermediate_size=64)
VISION = {
    "glm5_next": dict(depth=1, num_heads=2, out_hidden_size=64, projection_intermediate_size=64),
    "hy_v4_vl": dict(num_hidden_layers=1, out_hidden_size=64, max_image_size=64),
    "kimi_k25": dict(num_hidden_layers=1),
    "mistral_large4": dict(num_hidden_layers=1, model_type="pixtral"),
}


def build(kind="deepseek_v3", attention=None, **changes):
    torch.manual_seed(0)
    if kind not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no {kind}")
    settings = {**SMALL, **MODELS.get(kind, {}), **changes}
    create = transformers.AutoModelForCausalLM.from_config
    if kind == "mistral4":  # no automatic class takes it alone
        create = transformers.Mistral4ForCausalLM._from_config
    if kind in VISION:
        settings = dict(text_config=settings, vision_config={**SMALL_VISION, **VISION[kind]})
        create = transformers.AutoModelForImageTextToText.from_config
    config = transformers.AutoConfig.for_model(kind, **settings)
    model = create(config, attn_implementation=attention)
    return model.to(DEVICE).eval().requires_grad_(False)


def prompts(padding=(0, 7)):
    ids = torch.randint(1, 128, (len(padding), PROMPT), generator=torch.Generator().manual_seed(1))
    mask = torch.arange(PROMPT) >= torch.tensor(padding)[:, None]
    return dict(input_ids=(ids * mask).to(DEVICE), attention_mask=mask.long().to(DEVICE))


def generate(model, inputs, **options):
    torch.manual_seed(2)
    options = {"max_new_tokens": STEPS, "do_sample": False, **options}
    return model.generate(**inputs, output_logits=True, return_dict_in_generate=True, **options)


def error_of(model, inputs, result):
    """Relative L2 error of the decode steps' logits, against one stock pass over those tokens."""
    steps = len(result.logits)
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, steps), value=1)
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    logits = model(result.sequences, attention_mask=mask, position_ids=positions, use_cache=False)
    expected = logits.logits[:, -steps:-1].float()
    return float((torch.stack(result.logits[1:], 1) - expected).norm() / expected.norm())


def latent_layers(model):
    return [module for module in model.modules() if "kv_b_proj" in module._modules]


def tokens(seed, count=4, batch=2):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(1, 128, (batch, count), generator=generator).to(DEVICE)


def filled(model, *steps):
    cache = transformers.DynamicCache(config=model.config)
    for ids in steps:
        model(ids, past_key_values=cache)
    return cache


def relative_error(found, expected):
    return float((found.float() - expected.float()).norm() / expected.float().norm())


def step_error(model, cache, *history):
    """Of one more step on `cache`, against a stock pass over its `history` and that step."""
    step = tokens(99, 2, len(history[0]))
    expected = model(torch.cat([*history, step], 1), use_cache=False).logits[:, -2:]
    return relative_error(model(step, past_key_values=cache).logits, expected)


def error_against_stock(model, run, cache_format="fp16"):
    """`run` returns logits, and leaves the model as it found it."""
    with torch.no_grad():
        disable(model)
        expected = run()
        enable(model, cache_format=cache_format)
        return relative_error(run(), expected)


def shallow_copy(cache):
    other = copy.copy(cache)
    other.layers = [copy.copy(layer) for layer in cache.layers]
    return other
