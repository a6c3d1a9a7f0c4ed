"""`enable` on small random models with real attention widths, against the same model without it."""

import copy
import functools

import pytest
import torch
import transformers

import mla_decode
from mla_decode.integrations.transformers import disable, enable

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
MODELS = {
    "axk1": {},
    "axk2": {**SPARSE, **EXPERTS},
    "deepseek_v2": dict(q_lora_rank=None),
    "deepseek_v3": {},
    "deepseek_v32": SPARSE,
    "glm4_moe_lite": EXPERTS,
    "glm_moe_dsa": {**SPARSE, "num_hidden_layers": 2, "indexer_types": ["full", "shared"]},
    "hy_v4": {**SPARSE, **EXPERTS},
    "kimi_linear": dict(layer_types=["linear_attention", "full_attention"], **EXPERTS),
    "longcat_flash": dict(
        num_layers=1, n_routed_experts=2, zero_expert_num=1, moe_topk=3, expert_ffn_hidden_size=16
    ),
    "minicpm3": {},
    "mistral4": {},
    "youtu": {},
}


def build(kind="deepseek_v3", attention=None, **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **{**SMALL, **MODELS.get(kind, {}), **changes})
    model_class = getattr(transformers, type(config).__name__.replace("Config", "ForCausalLM"))
    model = model_class._from_config(config, attn_implementation=attention)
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


@pytest.fixture
def decodes(monkeypatch):
    """The cache and addressing of each call of `decode`."""
    calls, decode = [], mla_decode.decode

    def record(q, cache, addressing, **options):
        calls.append((cache, addressing))
        return decode(q, cache, addressing, **options)

    monkeypatch.setattr(mla_decode, "decode", record)
    return calls


@pytest.mark.parametrize("kind", MODELS)
def test_each_model_generates_its_own_logits(kind, decodes):
    model, inputs = build(kind), prompts()
    for name, parameter in model.named_parameters():
        if name.endswith("sinks"):
            parameter.copy_(torch.linspace(0, 4, len(parameter)))
    enable(model, cache_format="fp16")
    result = generate(model, inputs)

    layers = sum(hasattr(module, "kv_b_proj") for module in model.modules())
    assert len(decodes) == layers * (STEPS - 1)
    assert error_of(model, inputs, result) < 3e-3


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_sparse_layers_read_only_what_the_indexer_selects(attention, decodes):
    model, inputs = build("deepseek_v32", attention), prompts(padding=(0, PROMPT - 3))
    enable(model, cache_format="fp16")
    result = generate(model, inputs)

    assert error_of(model, inputs, result) < 3e-3
    assert (decodes[0][1].indices >= 0).sum(1).tolist() == [8, 4]  # the second has only 4 tokens


@pytest.mark.parametrize(
    ("cache_format", "bytes_per_token", "limit"),
    [(None, 1152, 0.015), ("fp8", 576, 0.1), ("v3.2", 656, 0.1), ("mxfp4", 306, 0.4)],
)
def test_cache_formats(cache_format, bytes_per_token, limit):
    model, inputs = build(), prompts()
    enable(model, cache_format=cache_format)
    result = generate(model, inputs)

    layer = result.past_key_values.layers[0]
    assert layer.keys[0, 0, 0].nbytes + layer.values[0, 0, 0].nbytes == bytes_per_token
    assert error_of(model, inputs, result) < limit


def test_fp8_takes_its_scale_from_the_prompt():
    model, inputs = build(), prompts()
    for layer in model.model.layers:  # the same model, with latents beyond fp8's range
        layer.self_attn.kv_a_layernorm.weight *= 1024
        layer.self_attn.kv_b_proj.weight /= 1024
    enable(model, cache_format="fp8")
    assert error_of(model, inputs, generate(model, inputs)) < 0.1


@pytest.mark.parametrize(("dtype", "limit"), [(torch.bfloat16, 0.05), (torch.float16, 0.01)])
def test_half_precision_models_without_padding(dtype, limit):
    model, inputs = build().to(dtype), prompts(padding=(0,))
    enable(model)
    result = generate(model, inputs)

    assert result.past_key_values.layers[0].keys.dtype == dtype
    assert error_of(model, inputs, result) < limit


@pytest.mark.parametrize("kind", ["deepseek_v3", "deepseek_v32"])
@pytest.mark.parametrize(
    "options",
    [
        dict(do_sample=True, top_k=20, num_return_sequences=2),
        dict(num_beams=3),
        dict(prompt_lookup_num_tokens=3),
        dict(prefill_chunk_size=8),
    ],
    ids=lambda options: next(iter(options)),
)
def test_ways_to_generate(kind, options, decodes):
    model, inputs = build(kind), prompts()
    if "prompt_lookup_num_tokens" in options:  # it takes one sequence, and drafts from its repeats
        inputs = dict(input_ids=torch.arange(1, 128, device=DEVICE).repeat(1, 2))
    expected = generate(model, inputs, **options)
    enable(model, cache_format="fp16")
    result = generate(model, inputs, **options)

    assert decodes and torch.equal(result.sequences, expected.sequences)
    logits, expected_logits = torch.cat(result.logits), torch.cat(expected.logits)
    assert (logits - expected_logits).norm() < 3e-3 * expected_logits.norm()


@pytest.mark.parametrize("cache_format", ["fp16", "mxfp4"])
def test_a_context_grows_in_place_until_it_must_move(cache_format):
    model, ids = build(num_hidden_layers=1), torch.randint(1, 128, (2, 520), device=DEVICE)
    enable(model, cache_format=cache_format)

    def last_logits(*stops):
        cache, addresses = transformers.DynamicCache(), []
        for start, stop in zip((0, *stops), stops, strict=False):
            logits = model(ids[:, start:stop], past_key_values=cache).logits[:, -1]
            addresses.append(cache.layers[0].keys.data_ptr())
        return logits, addresses

    grown, addresses = last_logits(250, 251, 512, 519, 520)
    expected, _ = last_logits(519, 520)
    assert addresses[0] == addresses[2] != addresses[3] == addresses[4]
    assert (grown - expected).norm() < 1e-3 * expected.norm()


def test_a_copied_cache_continues_on_its_own():
    model, inputs = build(), prompts()
    enable(model, cache_format="fp16")
    prefix = transformers.DynamicCache()
    mask = inputs["attention_mask"][:, :12]
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    model(inputs["input_ids"][:, :12], mask, positions, prefix)

    for _ in range(2):
        result = generate(model, inputs, past_key_values=copy.deepcopy(prefix))
        assert error_of(model, inputs, result) < 3e-3


def test_a_wrapped_projection_is_read_through_its_forward():
    model, inputs = build(), prompts()
    enable(model, cache_format="fp16")
    for _ in range(2):  # the second wrapping must not meet the first's matrix
        for layer in model.model.layers:
            adapter = torch.nn.Linear(512, 512, bias=False, device=DEVICE)
            adapter.weight.data *= 2
            layer.self_attn.kv_b_proj = torch.nn.Sequential(adapter, layer.self_attn.kv_b_proj)
        with torch.no_grad():
            assert error_of(model, inputs, generate(model, inputs)) < 3e-3


def test_a_model_under_a_device_map(tmp_path, decodes):
    pytest.importorskip("accelerate")
    model, inputs = build(), prompts()
    model.save_pretrained(tmp_path)
    parts = ["model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head"]
    places = {**dict.fromkeys(parts, DEVICE), "model.layers.1": "disk"}
    spread = type(model).from_pretrained(tmp_path, device_map=places, offload_folder=tmp_path)
    for switch in (functools.partial(enable, cache_format="fp16"), disable):
        switch(spread)
        assert error_of(model, inputs, generate(spread, inputs)) < 3e-3
        assert len(decodes) == 2 * (STEPS - 1)


def test_disable_restores_the_model(decodes):
    model, inputs = build(), prompts()
    before = generate(model, inputs)
    enable(model, cache_format="fp8")
    enable(model, cache_format="bf16")
    disable(model)
    after = generate(model, inputs)

    assert not decodes and torch.equal(torch.cat(after.logits), torch.cat(before.logits))


def test_enable_warms_up_the_calls_that_it_makes(monkeypatch):
    examples = []
    monkeypatch.setattr(mla_decode, "warmup", lambda *call, **options: examples.append(call))
    enable(build(), cache_format="fp8")

    [((latent, rope), cache, addressing)] = examples
    assert (latent.shape[1:], rope.shape[1:]) == ((4, 512), (4, 64))
    assert (type(cache), type(addressing)) == (mla_decode.Fp8Cache, mla_decode.TopK)


@pytest.mark.parametrize(
    ("changes", "cache_format", "message"),
    [
        ({}, "int4", "cache_format must be one of bf16, fp16, fp8, mxfp4, v3.2"),
        (dict(kind="llama"), None, "no multi-head latent attention: LlamaForCausalLM"),
        (dict(kv_lora_rank=96), None, r"this model has 96\+64"),
        (dict(kind="minicpm3"), "v3.2", "cache_format 'v3.2' holds 512.64 .* has 256.32"),
        (dict(attention="flex_attention"), None, "attn_implementation must be 'sdpa' or 'eager'"),
    ],
)
def test_enable_refuses(changes, cache_format, message):
    model = build(**changes)
    with pytest.raises(ValueError, match=message):
        enable(model, cache_format=cache_format)
    assert not any("forward" in vars(module) for module in model.modules())


def test_generate_refuses():
    model, inputs = build(attention="eager"), prompts(padding=(0,))
    stock = generate(model, inputs)
    enable(model)
    ours = generate(model, inputs)
    token, bias = ours.sequences[:, -1:], torch.ones(1, 1, 1, PROMPT + STEPS, device=DEVICE)

    with pytest.raises(ValueError, match="needs the default DynamicCache, not StaticCache"):
        generate(model, inputs, cache_implementation="static", disable_compile=True)
    with pytest.raises(ValueError, match="output_attentions"):
        generate(model, inputs, output_attentions=True)
    with pytest.raises(ValueError, match="filled without mla_decode"):
        model(token, past_key_values=stock.past_key_values)
    with pytest.raises(ValueError, match="not add to their scores"):
        model(token, bias, past_key_values=copy.deepcopy(ours.past_key_values))
    with pytest.raises(ValueError, match="no gradient"):
        model.train()(token, past_key_values=ours.past_key_values)
