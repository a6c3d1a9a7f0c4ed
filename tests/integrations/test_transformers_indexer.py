"""A sparse model's indexer under `enable`.

Rounding may tip a near tie, so these tests compare scores, and never the indices that are picked.
"""

import copy
import functools
import math
import os
import pickle
import random
import types

import pytest
import torch
import transformers
from torch.overrides import TorchFunctionMode

from mla_decode import indexer
from mla_decode.api.writing import check_write
from mla_decode.indexer import caches, scoring
from mla_decode.integrations.transformers import disable, enable, measure_cache_format
from mla_decode.integrations.transformers.deferred import Trace
from mla_decode.integrations.transformers.index_storage import store_rows, stored_rows

from .small_models import (
    DEVICE,
    IS_OLDEST,
    MODELS,
    PROMPT,
    STEPS,
    WARNINGS,
    build,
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

SPARSE_KINDS = [kind for kind, settings in MODELS.items() if "index_topk" in settings]
LIMITS = {"fp16": 1e-3, "fp8": 0.08}  # of the scores' relative error


@pytest.fixture
def scored(monkeypatch):
    """The arguments of each call of `indexer.scores`."""
    calls, scores = [], indexer.scores

    def record(*arguments, **options):
        calls.append(arguments)
        return scores(*arguments, **options)

    monkeypatch.setattr(indexer, "scores", record)
    return calls


class Selections(TorchFunctionMode):
    """Records the scores from which indexers select, with -inf where they are masked."""

    def __init__(self):
        super().__init__()
        self.scores, self.picks = [], []

    def __torch_function__(self, function, classes, arguments=(), keywords=None):
        result = function(*arguments, **(keywords or {}))
        if function is torch.Tensor.topk and arguments[0].dim() == 3:  # a router's have two
            self.scores.append(arguments[0].masked_fill(arguments[0] < -1e30, -math.inf))
            self.picks.append(result.indices)
        return result


def first_selection(model, ids, cache, **inputs):
    """Of the first indexer, whose inputs no earlier attention has rounded."""
    with Selections() as selections:
        model(ids, past_key_values=cache, **inputs)
    return selections.scores[0], selections.picks[0]


def assert_selects_alike(ours, stock, limit):
    (scores, picks), (expected, best) = ours, stock
    seen = expected.isfinite()
    assert torch.equal(scores.isfinite(), seen)
    assert relative_error(scores[seen], expected[seen]) <= limit
    picked, highest = (expected.gather(2, each).sort().values for each in (picks, best))
    kept = highest.isfinite()
    assert relative_error(picked[kept], highest[kept]) <= limit


def twins(cache_format, kind="deepseek_v32", dtype=torch.float32, **changes):
    stock = build(kind, **changes).to(dtype)
    ours = copy.deepcopy(stock)
    enable(ours, cache_format=cache_format)
    return ours, stock


def index_rows(cache):
    return [rows for layer in cache.layers if (rows := stored_rows(layer)) is not None]


def padded_step(model):
    """Three tokens, after a prompt with padding at its start and in its middle."""
    inputs = prompts(padding=(0, 7))
    inputs["attention_mask"][0, 11:13] = 0
    cache = model(**inputs, use_cache=True).past_key_values
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 3), value=1)
    return first_selection(model, tokens(1, 3), cache, attention_mask=mask), cache


@pytest.mark.parametrize("cache_format", LIMITS)
@pytest.mark.parametrize("kind", SPARSE_KINDS)
def test_each_sparse_model_scores_through_the_op(kind, cache_format, scored):
    ours, stock = twins(cache_format, kind)
    (found, cache), (expected, _) = padded_step(ours), padded_step(stock)

    assert_selects_alike(found, expected, LIMITS[cache_format])
    [rows] = index_rows(cache)
    if IS_OLDEST and kind == "glm5_next":  # it caches gates too, and pools afresh in every step
        assert not scored and rows.dtype == torch.float32
    else:
        assert len(scored) == 1 and rows[0, 0].nbytes == {"fp16": 256, "fp8": 144}[cache_format]


@pytest.mark.parametrize("cache_format", [None, "bf16", "fp16"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_16_bit_format_does_not_round_a_16_bit_models_indexer(dtype, cache_format, scored):
    ours, stock = twins(cache_format, dtype=dtype)
    (found, cache), (expected, stock_cache) = padded_step(ours), padded_step(stock)

    assert scored and torch.equal(*index_rows(cache), *index_rows(stock_cache))
    assert_selects_alike(found, expected, 1e-6)


@pytest.mark.parametrize(
    ("cache_format", "dtype"),
    [(None, torch.bfloat16), ("v3.2", torch.uint8), ("mxfp4", torch.uint8)],
)
def test_the_keys_format_follows_the_caches_and_then_stays(cache_format, dtype, scored):
    model, _ = twins(cache_format)
    cache = filled(model, tokens(0))
    enable(model, cache_format="fp16")
    model(tokens(1), past_key_values=cache)
    assert scored and index_rows(cache)[0].dtype == dtype


def test_fp8_keys_follow_their_own_scales():
    ours, stock = twins("fp8")
    for model in ours, stock:  # tokens that differ a million times, and go beyond fp8's range
        sizes = torch.tensor([1e-2, 1, 1e4, 30], device=DEVICE)[:, None]
        norm = latent_layers(model)[0].indexer.k_norm
        norm.register_forward_hook(lambda _, x, out, sizes=sizes: out * sizes)
    (found, _), (expected, _) = (
        first_selection(model, tokens(1), filled(model, tokens(0))) for model in (ours, stock)
    )
    for key in range(4):
        assert relative_error(found[..., key], expected[..., key]) < 0.1


def test_a_prompt_selects_as_the_stock_model_does(scored):
    ours, stock = twins("fp8")
    found, expected = (model(**prompts(), use_cache=True).logits for model in (ours, stock))
    assert torch.equal(found, expected) and not scored


def test_an_assistant_that_is_enabled_too(scored):
    ours, stock = twins("fp16")
    assistant = build("deepseek_v32", index_n_heads=4)
    enable(assistant, cache_format="fp8")
    inputs = prompts(padding=(0,))
    result = generate(ours, inputs, assistant_model=assistant)
    assert torch.equal(result.sequences, generate(stock, inputs).sequences)
    assert {q.shape[1] for q, *_ in scored} == {4, 16}


def test_autocast(scored):
    ours, stock = twins("fp16")
    with torch.autocast(DEVICE, torch.bfloat16):
        assert_selects_alike(padded_step(ours)[0], padded_step(stock)[0], 0.02)
    assert scored


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("part", ["", "self_attn.indexer"])
@pytest.mark.slow
def test_a_compiled_layer_or_indexer(part, scored):
    model, _ = twins("fp16")
    model.model.layers[0].get_submodule(part).compile(backend="eager")
    result = generate(model, prompts(), max_new_tokens=3)
    with torch.compiler.set_stance("force_eager"):
        assert error_of(model, prompts(), result) < 3e-3 and len(scored) == 2


def test_the_cost_of_a_format_includes_its_index_keys(scored):
    model = build("deepseek_v32")
    measure_cache_format(model, tokens(0, 12), cache_format="v3.2")
    assert [cache.data.dtype for _, _, cache, _ in scored] == [torch.uint8] * 2


# What users do to a cache.


def rebuilt(cache):
    """From the tensors alone."""
    other = transformers.DynamicCache(config=build("deepseek_v32").config)
    [layer], [new] = cache.layers, other.layers
    new.update(layer.keys.clone(), layer.values.clone())
    store_rows(new, stored_rows(layer).clone())
    return other


@pytest.mark.parametrize("cache_format", LIMITS)
@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_random_uses_of_a_cache(seed, cache_format, scored):
    """Each stock cache has a twin of ours, and all that is done to one is done to the other."""
    models, choose = twins(cache_format), random.Random(seed)
    pairs = [[filled(model, tokens(0, 16)) for model in models]]
    swap = torch.tensor([1, 0], device=DEVICE)

    def keep_second_sequence(cache):
        cache.batch_select_indices(swap[:1])
        cache.batch_repeat_interleave(2)

    def shallow(cache):
        other = shallow_copy(cache)
        if hasattr(layer := other.layers[0], "compressed_states"):  # a stock cache needs this too
            layer.compressed_states = dict(layer.compressed_states)
        return other

    copies = [shallow, copy.deepcopy, lambda cache: pickle.loads(pickle.dumps(cache)), rebuilt]
    edits = [lambda c: c.crop(-2), lambda c: c.reorder_cache(swap), keep_second_sequence]
    for step in range(16):
        pair = choose.choice(pairs)
        if step % 2:
            pairs.append(pair := [copies[step // 2 % 4](cache) for cache in pair])
        edit, ids = choose.choice([*edits, lambda c: None]), tokens(step, choose.randint(1, 3))
        edit(pair[0]), edit(pair[1])
        found, expected = map(first_selection, models, (ids, ids), pair)
        assert_selects_alike(found, expected, LIMITS[cache_format])
    assert len(scored) == 16


@pytest.mark.parametrize("cache_format", ["fp16", None])
def test_an_emptied_cache_forgets_the_format_of_its_keys(cache_format):
    model, _ = twins("fp8")
    cache = filled(model, tokens(0))
    cache.crop(-4)
    enable(model, cache_format=cache_format) if cache_format else disable(model)
    model(tokens(1, 12), past_key_values=cache)

    assert index_rows(cache)[0].dtype == (torch.float16 if cache_format else torch.float32)
    assert step_error(model, cache, tokens(1, 12)) < 3e-3


# Indexers that we have never seen.


def stock_scores(q, keys, weights):
    products = q @ keys.transpose(-1, -2).float().unsqueeze(1)
    return weights @ torch.nn.functional.relu(products * 0.25)


def changed_in_place(q, keys, weights):
    products = q @ keys.transpose(-1, -2).float().unsqueeze(1)
    unchanged = products.relu()
    products.neg_()
    return weights @ unchanged + weights @ products.relu()


def turned(keys):
    return keys.transpose(1, 2).unsqueeze(1)


OURS = {
    "stock": stock_scores,
    "in another order": lambda q, k, w: w.matmul(3 * (2 * (q @ turned(k))).relu().float()),
    "with its shape read": lambda q, k, w: stock_scores(q, k, w) / k.shape[-1] / k.size(1),
    "changed afterwards": lambda q, k, w: stock_scores(q, k, w).tanh(),
}
NOT_OURS = {
    "no ReLU": lambda q, k, w: w @ (q @ turned(k)),
    "a negative scale": lambda q, k, w: w @ (q @ turned(k) * -1).relu(),
    "a scale for each head": lambda q, k, w: w @ (q @ turned(k) * w.mT).relu(),
    "a bias": lambda q, k, w: w @ (q @ turned(k) + 1).relu(),
    "squared": lambda q, k, w: w @ (q @ turned(k)).relu() ** 2,
    "the best head": lambda q, k, w: (q @ turned(k)).relu().amax(2, keepdim=True),
    "shared weights": lambda q, k, w: w[:, :1] @ (q @ turned(k)).relu(),
    "not transposed": lambda q, k, w: w @ (q @ k.unsqueeze(1)).relu(),
    "another sequence's": lambda q, k, w: w @ (q @ k.transpose(1, 2).unsqueeze(0)).relu(),
    "keys used twice": lambda q, k, w: stock_scores(q, k, w) * k.norm(dim=2)[:, None, None],
    "keys in a list": lambda q, k, w: stock_scores(q, torch.cat([k[:, 1:], k], 1), w),
    "changed in place": changed_in_place,
}


@pytest.mark.parametrize("name", OURS | NOT_OURS)
def test_deferred_keys_give_what_real_ones_do(name):
    """As many keys as their width, and as many tokens as sequences, so that no shape tells."""
    generator = torch.Generator().manual_seed(0)
    q, keys, weights = (
        torch.randn(shape, generator=generator) for shape in [(3, 3, 4, 8), (3, 8, 8), (3, 3, 1, 4)]
    )

    def score(q, weights):
        return torch.einsum("bsh,bsht->bst", weights, (q @ keys.mT[:, None]).relu())

    formula = (OURS | NOT_OURS)[name]
    for scorer in score, None:
        trace = Trace(keys.clone, keys.shape, keys.dtype, keys.device, scorer)
        found = formula(q, trace.deferred_keys(), weights)
        assert relative_error(found, formula(q, keys, weights)) < 1e-6
        assert (trace.was_scored and not trace.was_read) == (name in OURS)


def shift_products(monkeypatch, applies):
    """Gives every indexer an operation that is not ours, where `applies` to its products."""
    functional = types.SimpleNamespace(**vars(torch.nn.functional))
    functional.relu = lambda x: (x - 0.5 if applies(x) else x).relu()
    monkeypatch.setattr("transformers.models.deepseek_v32.modeling_deepseek_v32.F", functional)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_another_indexer_keeps_its_own_keys_and_scores(dtype, monkeypatch, scored):
    shift_products(monkeypatch, lambda products: True)
    ours, stock = twins("fp8", dtype=dtype)
    (found, cache), (expected, stock_cache) = padded_step(ours), padded_step(stock)

    assert not scored and torch.equal(*index_rows(cache), *index_rows(stock_cache))
    assert_selects_alike(found, expected, 0)


def test_an_indexer_that_differs_only_in_a_step_scores_the_stored_keys_itself(monkeypatch, scored):
    shift_products(monkeypatch, lambda products: products.shape[1] < PROMPT)
    ours, stock = twins("fp8")
    (found, cache), (expected, _) = padded_step(ours), padded_step(stock)

    assert not scored and index_rows(cache)[0].dtype == torch.uint8
    assert_selects_alike(found, expected, LIMITS["fp8"])


def test_keys_of_another_width_stay_as_they_are(scored):
    model, _ = twins("fp16", index_head_dim=96)
    result = generate(model, prompts())
    assert not scored and index_rows(result.past_key_values)[0].dtype == torch.float32
    assert error_of(model, prompts(), result) < 3e-3


# The kernels.


@pytest.mark.skipif(
    DEVICE == "cpu" and not os.environ.get("TRITON_INTERPRET"), reason="needs Triton to run"
)
@pytest.mark.parametrize("cache_format", LIMITS)
@pytest.mark.slow
def test_the_kernels_read_and_write_our_rows(cache_format, monkeypatch):
    ours, stock = twins(cache_format)
    for module, name in (indexer, "scores"), (caches, "write_cache"):
        in_triton = functools.partial(getattr(module, name), backend="triton")
        monkeypatch.setattr(module, name, in_triton)
    assert_selects_alike(padded_step(ours)[0], padded_step(stock)[0], LIMITS[cache_format])


@pytest.mark.parametrize("cache_format", LIMITS)
def test_enable_compiles_all_that_steps_of_one_token_launch(cache_format, monkeypatch, scored):
    launch = pytest.importorskip("mla_decode.kernels.indexer.launch")
    examples, writes, write_parts = [], set(), caches.write_parts

    def record_write(parts, tokens, rope, slots, *rest):
        writes.add(check_write(parts, tokens, rope, slots)[0])
        write_parts(parts, tokens, rope, slots, *rest)

    monkeypatch.setattr(indexer, "warmup", lambda *call: examples.append(call))
    monkeypatch.setattr(caches, "write_parts", record_write)
    model, _ = twins(cache_format)
    warmed_writes = set(writes)
    for batch in 1, 3:
        generate(model, dict(input_ids=tokens(0, 5, batch)))

    def binary(call):
        problem, _ = scoring.describe_operands(scoring.gather_operands(*call), call[2].layout)
        return launch.scoring_binary(problem)

    assert len(examples) == 1 and len(scored) == 2 * (STEPS - 1)
    assert {binary(call) for call in scored} == {binary(*examples)} and writes == warmed_writes
