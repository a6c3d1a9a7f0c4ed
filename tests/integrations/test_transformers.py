"""`enable` on small random models with real attention widths, against the same model without it."""

import copy
import functools
import math
import pickle
import random
import re
import sys
import weakref
from pathlib import Path

import pytest
import torch
import transformers
from torch.nn.utils import prune
from torch.utils._python_dispatch import TorchDispatchMode

import mla_decode
from mla_decode.integrations.requirements import release_of
from mla_decode.integrations.transformers import disable, enable, measure_cache_format
from mla_decode.integrations.transformers.projection import Projection

from .small_models import (
    DEVICE,
    EXPERTS,
    IS_OLDEST,
    MODELS,
    PROMPT,
    STEPS,
    WARNINGS,
    build,
    error_against_stock,
    error_of,
    filled,
    generate,
    latent_layers,
    prompts,
    relative_error,
    shallow_copy,
    step_error,
    tokens,
)

pytestmark = WARNINGS


@pytest.fixture
def decodes(monkeypatch):
    """The cache and addressing of each call of `decode`, but for the checked steps'."""
    calls, decode = [], mla_decode.decode

    def record(q, cache, addressing, **options):
        if options["backend"] is None:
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

    layers = [layer for layer in latent_layers(model) if not getattr(layer, "sliding_window", 0)]
    assert len(decodes) == len(layers) * (STEPS - 1) > 0
    assert all(layer.forward.is_checked for layer in layers)
    assert error_of(model, inputs, result) < 3e-3


def test_the_table_has_every_model_with_latent_attention():
    sources = (Path(transformers.__file__).parent / "models").glob("*/modeling_*.py")
    kinds = {path.parent.name for path in sources if b"self.kv_b_proj" in path.read_bytes()}
    untested = kinds - {kind.removesuffix("_text") for kind in MODELS}
    if untested and release_of(transformers.__version__) >= (5, 28):
        pytest.skip(f"newer than this table: {sorted(untested)}")
    assert "deepseek_v3" in kinds and not untested


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_sparse_layers_read_only_what_the_indexer_selects(attention, decodes):
    model, inputs = build("deepseek_v32", attention), prompts(padding=(0, PROMPT - 3))
    enable(model, cache_format="fp16")
    result = generate(model, inputs)

    assert error_of(model, inputs, result) < 3e-3
    assert (decodes[0][1].indices >= 0).sum(1).tolist() == [8, 4]  # the second has only 4 tokens


@pytest.mark.parametrize(
    ("cache_format", "bytes_per_token", "limit"),
    [(None, 1152, 0.015), ("fp8", 577, 0.1), ("v3.2", 656, 0.1), ("mxfp4", 306, 0.4)],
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


@pytest.fixture
def cpu_draws(monkeypatch):
    """Every device samples the same text.

    A GPU's generator would give another, in which rounding may tip a near tie in the indexer.
    """
    draw = torch.multinomial
    monkeypatch.setattr(torch, "multinomial", lambda p, *a, **k: draw(p.cpu(), *a, **k).to(DEVICE))


@pytest.mark.usefixtures("cpu_draws")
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


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_compiled_model(decodes):
    model, inputs = build(num_hidden_layers=1), prompts()
    enable(model, cache_format="fp16")
    model.model.layers[0].compile(backend="eager")
    result = generate(model, inputs, max_new_tokens=3)
    with torch.compiler.set_stance("force_eager"):
        assert error_of(model, inputs, result) < 3e-3 and len(decodes) == 2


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
        (dict(kind="minicpm3"), "mxfp4", "cache_format 'mxfp4' holds 512.64 .* has 256.32"),
        (dict(kind="mistral4"), "mxfp4", "cache_format 'mxfp4' holds 512.64 .* has 256.64"),
        (dict(kind="glm5_next"), "mxfp4", "cache_format 'mxfp4' holds 512.64 .* has 512.0"),
        (dict(kind="deepseek_v4", **EXPERTS), None, "a sliding window and a compressed cache"),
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
    enable(model)
    with pytest.raises(ValueError, match="needs the default DynamicCache, not StaticCache"):
        generate(model, inputs, cache_implementation="static", disable_compile=True)
    with pytest.raises(ValueError, match="output_attentions"):
        generate(model, inputs, output_attentions=True)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        (dict(attention_mask=torch.ones(2, 1, 1, 5)), "not add to their scores"),
        (dict(attention_mask=torch.zeros(2, 4, 1, 5)), "shared by all heads"),
        (dict(position_bias=torch.ones(2, 4, 1, 5)), "position_bias"),
        (dict(output_attentions=True), "output_attentions"),
        (dict(input_ids=tokens(1, 1, batch=3)), "holds 2 sequences, but the input 3"),
    ],
)
def test_a_refused_step_leaves_the_cache_as_it_was(keywords, message):
    model = build()
    enable(model, cache_format="fp16")
    cache = filled(model, tokens(0))
    keywords = {k: v.to(DEVICE) if torch.is_tensor(v) else v for k, v in keywords.items()}
    with pytest.raises(ValueError, match=message):
        model(**{"input_ids": tokens(1, 1), **keywords}, past_key_values=cache)
    assert step_error(model, cache, tokens(0)) < 3e-3


def test_steps_refuse_what_the_model_was_switched_to():
    model = build(attention="eager")
    stock = filled(model, tokens(0))
    enable(model)
    cache = filled(model, tokens(0))

    with pytest.raises(ValueError, match="filled without mla_decode"):
        model(tokens(1), past_key_values=stock)
    with pytest.raises(ValueError, match="no gradient"):
        model.train()(tokens(1), past_key_values=cache)
    model.eval().config.output_attentions = True
    with pytest.raises(ValueError, match="output_attentions"):
        model(tokens(1), past_key_values=cache)


def test_a_prompt_is_the_stock_models_whatever_it_uses():
    model, bias = build(), torch.randn(2, 4, 4, 4, device=DEVICE)
    assert error_against_stock(model, lambda: model(tokens(0), bias, use_cache=True).logits) == 0


def test_a_backward_pass_through_a_step_is_refused():
    model = build()
    enable(model)
    weight = model.model.layers[1].self_attn.q_b_proj.weight.requires_grad_()
    model.lm_head.weight.requires_grad_()
    prompt = model(tokens(0), labels=tokens(0), use_cache=True)
    prompt.loss.backward()
    assert weight.grad.any()

    step = model(tokens(1), labels=tokens(1), past_key_values=prompt.past_key_values)
    with pytest.raises(RuntimeError, match="mla_decode has no gradient"):
        step.loss.backward()


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("mask", ["bidirectional", "one row for all", "tree"])
def test_masks_that_are_not_causal(attention, mask):
    model = build(attention=attention)
    keywords = dict(is_causal=False)
    if mask != "bidirectional":
        shape = (1, 1, 1, 8) if mask == "one row for all" else (2, 1, 4, 8)
        hidden = (torch.rand(shape) < 0.5) & (torch.arange(8) > 0)
        keywords = dict(attention_mask=torch.zeros(shape).masked_fill(hidden, -math.inf).to(DEVICE))

    def run():
        return model(tokens(1), past_key_values=filled(model, tokens(0)), **keywords).logits

    assert error_against_stock(model, run) < 3e-3


@pytest.mark.skipif(IS_OLDEST, reason="its continuous batching fails on latent attention")
def test_continuous_batching_runs_the_stock_attention_and_says_so():
    pytest.importorskip("psutil")
    model = build()
    options = dict(
        generation_config=transformers.GenerationConfig(max_new_tokens=4, eos_token_id=-1),
        continuous_batching_config=transformers.ContinuousBatchingConfig(
            num_blocks=8, max_batch_tokens=32, use_cuda_graph=False
        ),
    )
    expected = model.generate(tokens(0), max_new_tokens=4)[:, 4:].tolist()
    enable(model, cache_format="mxfp4")
    with pytest.warns(UserWarning, match="generate_batch and cache_implementation='paged'"):
        results = model.generate_batch(tokens(0).tolist(), **options)
        paged = model.generate(tokens(0)[:1], cache_implementation="paged", **options)
    assert [result.generated_tokens for result in results.values()] == expected
    assert paged.flatten()[4:].tolist() == expected[0]


# Layers that we have never seen.


def retyped(model, **methods):
    for layer in latent_layers(model):
        layer.__class__ = type("NewAttention", (type(layer),), methods)
    return model


def test_a_layer_is_taken_for_its_structure(decodes):
    model, inputs = build(), prompts()

    class NewAttention(type(latent_layers(model)[0])):
        def forward(self, *arguments, **keywords):
            output, weights = super().forward(*arguments, **keywords)
            return output.tanh(), weights

    for layer in latent_layers(model):
        layer.__class__ = NewAttention
    enable(model, cache_format="fp16")
    assert error_of(model, inputs, generate(model, inputs)) < 3e-3 and decodes


def test_a_layer_without_that_structure_is_refused():
    model = retyped(build(), __module__="transformers_modules.some_checkpoint")
    del latent_layers(model)[1].kv_lora_rank
    with pytest.raises(ValueError, match="no kv_lora_rank; load it without trust_remote_code"):
        enable(model)
    assert not any("forward" in vars(module) for module in model.modules())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("expansion", "its expand_kv does more than apply kv_b_proj"),
        ("scores", "a checked step was off by"),
        ("cached latents", "in a checked step, .*Context"),
    ],
)
def test_the_checked_step_refuses_other_attention(change, message, dtype, monkeypatch):
    model = build(attention="eager").to(dtype)
    stock_class = type(latent_layers(model)[0])

    def expand_kv(self, latent, rope):
        keys, values = stock_class.expand_kv(self, latent, rope)
        return keys * 1.01, values

    def forward(self, *arguments, past_key_values=None, cache=None, **keywords):
        cache = cache if past_key_values is None else past_key_values
        doubling = copy.copy(cache)
        doubling.update = lambda *new, **more: [2 * part for part in cache.update(*new, **more)]
        return stock_class.forward(self, *arguments, past_key_values=doubling, **keywords)

    if change == "scores":
        module = sys.modules[stock_class.__module__]
        eager = module.eager_attention_forward
        monkeypatch.setattr(
            module, "eager_attention_forward", lambda s, q, *a, **k: eager(s, q * 2, *a, **k)
        )
    retyped(
        model,
        **{"expansion": dict(expand_kv=expand_kv), "scores": {}}.get(change, dict(forward=forward)),
    )
    enable(model)
    with pytest.raises(
        ValueError, match=f"not implement the attention of NewAttention: .*{message}"
    ):
        generate(model, prompts())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_checked_step_allows_for_the_rounding_of_large_scores(dtype):
    """Tokens that are nearly alike have near ties among scores of hundreds of nats."""
    model = build(attention="eager", num_hidden_layers=1)
    [layer] = latent_layers(model)
    layer.q_b_proj.weight.view(4, 192, 64)[:, :128] *= 1000
    layer.kv_a_proj_with_mqa.register_forward_hook(lambda _, x, out: out / 500 + 1)
    value_weights = layer.kv_b_proj.weight.view(4, 256, 512)[:, 128:]
    value_weights -= value_weights.mean(2, keepdim=True)
    enable(model.to(dtype))
    filled(model, tokens(0, 16))
    assert layer.forward.is_checked


# A `kv_b_proj` that is not its `weight`.


def replace_forward(layer):
    projection = layer.kv_b_proj
    projection.forward = lambda latent: -torch.nn.Linear.forward(projection, latent)


def parametrize(layer):
    torch.nn.utils.parametrize.register_parametrization(layer.kv_b_proj, "weight", torch.nn.ReLU())


def wrap_and_update(layer):
    if not isinstance(layer.kv_b_proj, torch.nn.Sequential):
        layer.kv_b_proj = torch.nn.Sequential(layer.kv_b_proj)
    layer.kv_b_proj[0].weight.data[::2] *= -1


LINEAR_CHANGES = {
    "pruning": lambda layer: prune.random_unstructured(layer.kv_b_proj, "weight", 0.3),
    "forward": replace_forward,
    "parametrization": parametrize,
    "wrapped weight": wrap_and_update,
}


@pytest.mark.parametrize("change", LINEAR_CHANGES)
def test_a_linear_change_is_followed_from_the_next_step(change, decodes):
    model = build(num_hidden_layers=1)  # so that the cached latents do not depend on the change
    enable(model, cache_format="fp16")
    for _ in range(2):
        cache = filled(model, tokens(0), tokens(1))
        LINEAR_CHANGES[change](latent_layers(model)[0])
        assert step_error(model, cache, tokens(0), tokens(1)) < 3e-3
    assert len(decodes) == 4


def low_rank_hook(module, inputs, output):
    if getattr(module, "out_features", None) != 1024:  # as a global hook, it sees every module
        return output
    return output + inputs[0][..., :8].repeat_interleave(128, -1)


def test_a_hook_on_every_module_is_followed():
    model = build()
    enable(model, cache_format="fp16")
    hook = torch.nn.modules.module.register_module_forward_hook(low_rank_hook)
    with hook, pytest.warns(UserWarning, match="it has a hook"):
        assert step_error(model, filled(model, tokens(0)), tokens(0)) < 3e-3


def wrapped(before=lambda latent: latent, after=lambda output: output):
    def change(layer):
        forward = layer.kv_b_proj.forward
        layer.kv_b_proj.forward = lambda latent: after(forward(before(latent)))

    return change


def add_bias(layer):
    layer.kv_b_proj.bias = torch.nn.Parameter(torch.randn(1024, device=DEVICE) / 10, False)


def replace_expansion(layer):
    layer.expand_kv = lambda *tokens: [2 * part for part in type(layer).expand_kv(layer, *tokens)]


OTHER_CHANGES = {
    "bias": add_bias,
    "hook": lambda layer: layer.kv_b_proj.register_forward_hook(low_rank_hook),
    "pre-hook": lambda layer: layer.kv_b_proj.register_forward_pre_hook(lambda _, x: x[0].flip(-1)),
    "clamped output": wrapped(after=lambda out: out.clamp(-5, 5)),
    "clamped input": wrapped(before=lambda latent: latent.clamp(-2, 2)),
    "one sequence": wrapped(after=lambda out: torch.cat([out[:1], out[1:] * 1.05])),
    "one position": wrapped(after=lambda out: out.index_fill(2, torch.tensor(5).to(DEVICE), 0)),
    "expand_kv": replace_expansion,
}


@pytest.mark.parametrize("kind", ["deepseek_v3", "deepseek_v32"])
@pytest.mark.parametrize("change", OTHER_CHANGES)
def test_any_other_change_takes_the_stock_attention_and_says_so(kind, change, decodes):
    if (kind, change, IS_OLDEST) == ("deepseek_v32", "one position", True):
        pytest.skip("that layer expands only a step's own tokens, and has no position 5")
    model = build(kind)
    for layer in latent_layers(model):
        OTHER_CHANGES[change](layer)
    expected = ["kv_b_proj is not one matrix"]
    if filled(model, tokens(0, 12)).layers[0].keys.shape[1] > 1:  # the stock cache is expanded
        expected.append("would apply it only to new tokens")
    enable(model, cache_format="fp16")
    cache = filled(model, tokens(0, 12))
    with pytest.warns(UserWarning, match="|".join(expected)) as caught:
        assert step_error(model, cache, tokens(0, 12)) < 3e-3
    assert all(any(text in str(warning.message) for warning in caught) for text in expected)
    assert not decodes


@pytest.mark.parametrize("change", OTHER_CHANGES)
def test_such_a_change_is_noticed_between_steps(change, decodes):
    model = build(num_hidden_layers=1)
    wrapped()(latent_layers(model)[0])
    enable(model, cache_format="fp16")
    cache = filled(model, tokens(0, 12), tokens(1))
    OTHER_CHANGES[change](latent_layers(model)[0])
    with pytest.warns(UserWarning, match="kv_b_proj is not one matrix"):
        assert step_error(model, cache, tokens(0, 12), tokens(1)) < 3e-3
    assert len(decodes) == 1


class FatalIndices(TorchDispatchMode):
    """As on a GPU, where no `except` can undo an operator's index that was out of bounds."""

    def __torch_dispatch__(self, operator, classes, arguments=(), keywords=None):
        try:
            return operator(*arguments, **(keywords or {}))
        except (IndexError, RuntimeError) as error:
            pytest.fail(f"{operator} was run: {error}")


INDEXINGS = {  # of position `at` in (batch, 1, tokens, width)
    "index": lambda x, at: x[:, :, at],
    "index after a mask": lambda x, at: x[x.new_ones(x.shape[:2], dtype=torch.bool), at],
    "index_put": lambda x, at: x.clone().__setitem__((..., at, slice(None)), 0),
    "index_fill": lambda x, at: x.index_fill(2, at, 0),
    "index_select": lambda x, at: x.index_select(dim=-2, index=at),
    "gather": lambda x, at: x.gather(2, at.view(1, 1, 1, 1)),
    "scatter": lambda x, at: x.clone().scatter_(2, at.view(1, 1, 1, 1), 0),
    "embedding": lambda x, at: torch.nn.functional.embedding(at, x[0, 0]),
    "take": lambda x, at: x[0, 0, :, 0].take(at),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("indexing", INDEXINGS)
def test_a_projection_is_stopped_before_it_indexes_beyond_a_probe(indexing, mode):
    class Indexing(torch.nn.Module):
        def forward(self, latent):
            INDEXINGS[indexing](latent, torch.tensor([position], device=DEVICE))
            return latent

    for position in 1, 2:
        with mode(), FatalIndices():
            matrix = Projection().matrix(Indexing(), torch.ones(2, 1, 2, 8, device=DEVICE))
        assert (matrix is None) == (position == 2)


def test_an_expansion_is_stopped_before_it_indexes_beyond_the_checked_tokens():
    model = build(num_hidden_layers=1)
    stock = type(latent_layers(model)[0]).expand_kv

    def expand_kv(self, latent, rope):
        return stock(self, latent.index_fill(2, torch.tensor(10, device=DEVICE), 0), rope)

    enable(retyped(model, expand_kv=expand_kv))
    with pytest.raises(ValueError, match=r"in a checked step, .* out of bounds"), FatalIndices():
        filled(model, tokens(0, 12))


class Fp8Linear(torch.nn.Module):
    """Rounds its input too, as fp8 checkpoints do: by each token's scale, or by a fixed one."""

    def __init__(self, weight, input_scale):
        super().__init__()
        self.weight = torch.nn.Parameter(weight.to(torch.float8_e4m3fn), False)
        self.input_scale = input_scale

    def forward(self, latent):
        scale = self.input_scale or latent.abs().amax(-1, keepdim=True).clamp(min=1e-9) / 448
        rounded = (latent / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale
        return rounded @ self.weight.float().T


@pytest.mark.parametrize("input_scale", [None, 1 / 33.9])  # the second rounds a 1 down by 6%
def test_a_projection_that_rounds_its_input_is_applied_without_that(input_scale, decodes):
    model, exact = build(), build()
    for layer, other in zip(latent_layers(model), latent_layers(exact), strict=True):
        layer.kv_b_proj = Fp8Linear(layer.kv_b_proj.weight, input_scale)
        other.kv_b_proj.weight.copy_(layer.kv_b_proj.weight.float())
    enable(exact, cache_format="fp16")
    enable(model, cache_format="fp16")
    expected = exact(tokens(1), past_key_values=filled(exact, tokens(0))).logits
    with pytest.warns(UserWarning, match="kv_b_proj rounds its input"):
        found = model(tokens(1), past_key_values=filled(exact, tokens(0))).logits
        assert relative_error(found, expected) < 5e-3 and len(decodes) == 4
        filled(model, tokens(0))
    assert all(layer.forward.is_checked for layer in latent_layers(model))


@pytest.fixture
def adapted():
    """A model with the LoRA adapters "a", which is active, and "b"."""
    peft = pytest.importorskip("peft")
    lora = dict(r=4, lora_alpha=16, target_modules=["kv_b_proj"], init_lora_weights=False)
    model = peft.get_peft_model(build(), peft.LoraConfig(task_type="CAUSAL_LM", **lora), "a")
    model.add_adapter("b", peft.LoraConfig(task_type="CAUSAL_LM", **lora))
    return model.eval()


def test_adapters_switched_between_steps(adapted, decodes):
    def run():
        cache = filled(adapted, tokens(0))
        logits = [adapted(tokens(1), past_key_values=cache).logits]
        adapted.set_adapter("b")
        logits.append(adapted(tokens(2), past_key_values=cache).logits)
        with adapted.disable_adapter():
            logits.append(adapted(tokens(3), past_key_values=cache).logits)
        adapted.set_adapter("a")
        adapted.merge_adapter()
        logits.append(adapted(tokens(4), past_key_values=cache).logits)
        adapted.unmerge_adapter()
        return torch.cat(logits)

    assert error_against_stock(adapted, run) < 3e-3 and len(decodes) == 8


def test_an_adapter_named_for_each_sequence(adapted):
    def run():
        return torch.cat(generate(adapted, prompts(), adapter_names=["a", "b"]).logits)

    with pytest.warns(UserWarning, match="adapter_names"):
        assert error_against_stock(adapted, run) < 3e-3


@pytest.mark.parametrize(
    ("config", "limit"),
    [("Int8WeightOnlyConfig", 3e-3), ("Int8DynamicActivationInt8WeightConfig", 0.03)],
)
def test_a_projection_quantized_by_torchao(config, limit, decodes, recwarn):
    quantization = pytest.importorskip("torchao.quantization")
    model, inputs = build(), prompts()
    quantization.quantize_(
        model, getattr(quantization, config)(), lambda _, name: name.endswith("kv_b_proj")
    )
    enable(model, cache_format="fp16")
    assert error_of(model, inputs, generate(model, inputs)) < limit and decodes
    assert any("rounds its input" in str(w.message) for w in recwarn) == ("Activation" in config)


def test_an_adapted_layer_whose_stock_cache_is_expanded_says_so(recwarn):
    model = build("deepseek_v32")
    is_expanded = filled(model, tokens(0)).layers[0].keys.shape[1] > 1
    for layer in latent_layers(model):
        layer.kv_b_proj = torch.nn.Sequential(layer.kv_b_proj)
    enable(model)
    generate(model, prompts())
    assert any("only to new tokens" in str(w.message) for w in recwarn) == is_expanded


def test_autocast(decodes):
    model, inputs = build(), prompts()
    enable(model)
    with torch.autocast(DEVICE, torch.bfloat16):
        result = generate(model, inputs)
    assert error_of(model, inputs, result) < 0.05 and decodes


# What users do to a cache.

LIMITS = {"fp16": 3e-3, "fp8": 0.1, "mxfp4": 0.4}


def rebuilt(*caches):
    """From the tensors alone. Several caches become one batch."""
    joined = transformers.DynamicCache()
    for index, layers in enumerate(zip(*(cache.layers for cache in caches), strict=True)):
        keys = torch.cat([layer.keys for layer in layers])
        joined.update(keys, torch.cat([layer.values for layer in layers]), index)
    return joined


COPIES = {
    "shallow": shallow_copy,
    "deep": copy.deepcopy,
    "pickled": lambda cache: pickle.loads(pickle.dumps(cache)),
    "rebuilt": rebuilt,
}


@pytest.mark.parametrize("cache_format", LIMITS)
@pytest.mark.parametrize("how", COPIES)
def test_copies_of_a_cache_do_not_disturb_each_other(how, cache_format):
    model = build()
    enable(model, cache_format=cache_format)
    prefix = filled(model, tokens(0))
    first, second = COPIES[how](prefix), COPIES[how](prefix)
    for seed, cache in enumerate([first, second, prefix], 1):
        model(tokens(seed), past_key_values=cache)

    for seed, cache in enumerate([first, second, prefix], 1):
        alone = filled(model, tokens(0), tokens(seed))
        found, expected = (model(tokens(9), past_key_values=c).logits for c in (cache, alone))
        assert torch.equal(found, expected)


def test_cropped_tokens_survive_in_a_copy():
    model = build()
    enable(model, cache_format="fp16")
    cache = filled(model, tokens(0), tokens(1))
    kept = shallow_copy(cache)
    cache.crop(-4)

    assert step_error(model, cache, tokens(0)) < 3e-3
    assert step_error(model, kept, tokens(0), tokens(1)) < 3e-3


@pytest.mark.parametrize("seed", range(3))
def test_random_uses_of_a_cache(seed):
    """Each stock cache has a twin of ours, and all that is done to one is done to the other."""
    stock, ours, choose = (
        build(num_hidden_layers=1),
        build(num_hidden_layers=1),
        random.Random(seed),
    )
    enable(ours, cache_format="fp16")
    pairs = [(filled(stock, tokens(0, 12)), filled(ours, tokens(0, 12)))]

    def drop_first_token(cache):
        [layer] = cache.layers
        layer.keys, layer.values = layer.keys[:, :, 1:], layer.values[:, :, 1:]

    def keep_first_sequence(cache):
        [layer] = cache.layers
        layer.keys, layer.values = layer.keys[:1], layer.values[:1]
        cache.batch_repeat_interleave(2)

    swap = torch.tensor([1, 0], device=DEVICE)
    edits = [lambda c: c.crop(-2), lambda c: c.reorder_cache(swap), drop_first_token]
    edits += [keep_first_sequence, *[lambda c: None] * 3]
    for step in range(25):
        pair = choose.choice(pairs)
        if choose.random() < 0.4:
            how = choose.choice([shallow_copy, *COPIES.values()])
            pairs.append(pair := (how(pair[0]), how(pair[1])))
        edit, ids = choose.choice(edits), tokens(step, choose.randint(1, 3))
        edit(pair[0]), edit(pair[1])
        expected = stock(ids, past_key_values=pair[0]).logits
        assert relative_error(ours(ids, past_key_values=pair[1]).logits, expected) < 3e-3


def test_a_cache_holds_no_memory_but_its_tensors():
    model = build()
    enable(model)
    layer = filled(model, tokens(0), tokens(1)).layers[0]
    memory = weakref.ref(layer.keys.untyped_storage())
    assert memory() is not None
    layer.keys = layer.keys.clone()  # as moving it to another device would
    assert memory() is None


def test_a_cache_filled_in_inference_mode_continues_outside_it():
    model = build()
    enable(model, cache_format="fp8")
    with torch.inference_mode():
        cache = filled(model, tokens(0))
    assert step_error(model, cache, tokens(0)) < 0.1


def test_a_cache_keeps_its_format_when_the_model_changes_its_own():
    model = build()
    enable(model, cache_format="fp16")
    cache = filled(model, tokens(0))
    enable(model, cache_format="mxfp4")
    assert step_error(model, cache, tokens(0)) < 3e-3


@pytest.mark.parametrize("kind", ["deepseek_v3", "deepseek_v32"])
def test_a_disabled_model_refuses_our_cache(kind):
    model = build(kind)
    enable(model, cache_format="fp8")
    cache = filled(model, tokens(0))
    disable(model)
    for each in cache, shallow_copy(cache), COPIES["pickled"](cache):
        with pytest.raises(ValueError, match="filled by mla_decode, and this model is not enabled"):
            model(tokens(1), past_key_values=each)

    cache.crop(-4)  # an empty one is anyone's
    model(tokens(1), past_key_values=cache)
    assert step_error(model, cache, tokens(1)) < 1e-5


def test_a_pickled_model_works_where_enable_never_ran(monkeypatch, decodes):
    model, inputs = build(), prompts()
    enable(model, cache_format="fp16")
    saved = pickle.dumps(model)
    monkeypatch.delitem(transformers.AttentionInterface._global_mapping, "mla_decode")
    loaded = pickle.loads(saved)
    assert error_of(model, inputs, generate(loaded, inputs)) < 3e-3 and decodes


def test_a_copied_model_uses_its_own_weights():
    model, inputs = build(), prompts()
    enable(model, cache_format="fp16")
    other = copy.deepcopy(model)
    latent_layers(other)[0].kv_b_proj.weight.neg_()
    assert error_of(other, inputs, generate(other, inputs)) < 3e-3


# fp8's scale.


def test_fp8_after_a_first_chunk_of_padding():
    model, inputs = build(), prompts(padding=(8,))
    assert not model.get_input_embeddings().weight[0].any()
    enable(model, cache_format="fp8")
    assert error_of(model, inputs, generate(model, inputs, prefill_chunk_size=8)) < 0.1


def scaled_steps(model, factors):
    """A cache, and the last step's logits. Each step's latents are multiplied by its factor."""
    cache, norm = transformers.DynamicCache(), latent_layers(model)[0].kv_a_layernorm
    for seed, factor in enumerate(factors):
        with norm.register_forward_hook(lambda _, x, out, factor=factor: out * factor):
            logits = model(tokens(seed, 1), past_key_values=cache).logits
    return cache, logits


@pytest.fixture
def value_only_model():
    """Its scores do not depend on the latents, so that large ones do not make them peaked."""
    model = build(num_hidden_layers=1)
    latent_layers(model)[0].kv_b_proj.weight.view(4, 256, 512)[:, :128] = 0
    return model


@pytest.mark.parametrize("factors", [(1, 1, 2, 2), (1, 1, 30, 1), (1, 1e4, 1e4), (1e3, 1, 1)])
def test_fp8_follows_tokens_that_grow(factors, value_only_model):
    model = value_only_model
    assert error_against_stock(model, lambda: scaled_steps(model, factors)[1], "fp8") < 0.06


def test_fp8_caches_of_different_scales_join_into_a_batch(value_only_model):
    model = value_only_model

    def run():
        cache = rebuilt(*(scaled_steps(model, [factor] * 3)[0] for factor in (1, 16)))
        return model(tokens(9, 1, batch=4), past_key_values=cache).logits

    assert error_against_stock(model, run, "fp8") < 0.06


# What a format costs.


def test_the_cost_of_a_format_is_that_of_decoding_token_by_token():
    model, ids = build(num_hidden_layers=1), tokens(0, 70)
    cost = measure_cache_format(model, ids, cache_format="mxfp4")

    stock = model(ids, labels=ids)
    enable(model, cache_format="mxfp4")
    cache = transformers.DynamicCache()
    steps = ids[:, :-1].split([2] + [1] * 67, 1)
    logits = torch.cat([model(step, past_key_values=cache).logits for step in steps], 1)
    loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten())
    same = logits.argmax(2) == stock.logits[:, :-1].argmax(2)
    assert cost.stock_perplexity == pytest.approx(float(stock.loss.exp()), rel=1e-5)
    assert cost.perplexity == pytest.approx(float(loss.exp()), rel=2e-4)
    assert cost.perplexity != pytest.approx(cost.stock_perplexity, rel=1e-3)
    assert cost.agreement == pytest.approx(float(same.float().mean()), abs=0.01)
    assert cost.agreement < 0.9


@pytest.mark.parametrize("kind", ["deepseek_v32", "kimi_linear", "mistral_large4"])
def test_a_16_bit_cache_costs_almost_nothing(kind):
    model, ids = build(kind), tokens(0, 24, batch=1)
    cost = measure_cache_format(model, ids.cpu().int(), cache_format="fp16")
    assert cost.stock_perplexity == pytest.approx(
        float(model(ids, labels=ids).loss.exp()), rel=1e-4
    )
    assert (
        cost.perplexity == pytest.approx(cost.stock_perplexity, rel=1e-3) and cost.agreement > 0.9
    )


def test_measuring_leaves_the_model_as_it_was():
    model = build()
    fresh = measure_cache_format(model, tokens(0, 8), cache_format="mxfp4")
    assert not any("forward" in vars(module) for module in model.modules())

    enable(model, cache_format="fp8")
    assert measure_cache_format(model, tokens(0, 8), cache_format="mxfp4") == fresh
    assert filled(model, tokens(0)).layers[0].keys[0, 0, 0].nbytes == 576


@pytest.mark.parametrize(
    ("ids", "error", "message"),
    [
        ("some text", TypeError, "input_ids must be a tensor of token ids, as in tokenizer("),
        (torch.ones(1, 9), TypeError, "not torch.float32"),
        (torch.ones(9).long(), ValueError, "must be (sequences, 4 or more tokens), not (9,)"),
        (torch.ones(1, 3).long(), ValueError, "not (1, 3)"),
        (torch.full((1, 9), 128), ValueError, "within the model's vocabulary of 128"),
    ],
)
def test_measuring_refuses(ids, error, message):
    with pytest.raises(error, match=re.escape(message)):
        measure_cache_format(build(num_hidden_layers=1), ids, cache_format="fp8")
