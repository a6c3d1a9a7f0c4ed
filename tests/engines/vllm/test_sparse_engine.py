"""The whole engine with DeepSeek-V3.2 and our scores. `cpu_indexer.py` has the further mocks."""

import importlib
import logging
import statistics

import pytest
import transformers
from cpu_indexer import PICKS
from engines import engine, generate_and_score, save_model
from vllm import ModelRegistry

from mla_decode import indexer
from mla_decode.integrations import announce
from mla_decode.kernels.indexer.launch import scoring_binary

HEADS, TOP_K = 2, 128
# Of the median error. Rounding to fp8 changes a pick now and then, and that token errs far more.
LIMIT, WRONG = 0.04, 0.6
DRAFTS = dict(method="ngram", num_speculative_tokens=2, prompt_lookup_min=1, prompt_lookup_max=1)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """With one layer, a changed pick reaches no other token."""
    folder, sizes = str(tmp_path_factory.mktemp("model")), dict(index_topk=PICKS, index_n_heads=8)
    return save_model(transformers.DeepseekV32ForCausalLM, folder, HEADS, 1, 64, **sizes), folder


@pytest.fixture
def start(model, monkeypatch, caplog):
    """Starts an engine that believes that it has the named GPU, with vLLM's model for that GPU."""
    monkeypatch.setattr(announce, "_announced", set())
    monkeypatch.setattr(logging.getLogger("vllm.mla_decode"), "handle", caplog.handler.handle)
    monkeypatch.setattr(ModelRegistry, "models", dict(ModelRegistry.models))
    monkeypatch.setattr("vllm.model_executor.model_loader.utils._MODEL_ARCH_BY_HASH", {})

    def start(gpu, **options):
        monkeypatch.setenv("PRETEND_GPU", gpu)
        name, vendor = "DeepseekV32ForCausalLM", "amd" if gpu == "rocm" else "nvidia"
        module = importlib.import_module(f"vllm.models.deepseek_v32.{vendor}.model")
        ModelRegistry.register_model(name, getattr(module, name))
        return engine(
            model[1],
            attention_backend="MLA_DECODE_SPARSE",
            worker_cls="cpu_indexer.Worker",
            hf_overrides=dict(index_topk=TOP_K),
            **options,
        )

    return start


def compare(llm, reference, lengths, steps, sign=1):
    """The median error, and the first rank's calls for scores."""
    llm.collective_rpc("watch_scores", args=(sign,))
    errors, _ = generate_and_score(llm, reference, lengths, steps)
    print(f"median error {statistics.median(errors):.3f}")
    return statistics.median(errors), set(llm.collective_rpc("scoring_calls")[0])


def test_we_score_where_deep_gemm_cannot_run(model, start, caplog):
    with start("ada", speculative_config=DRAFTS) as llm:
        error, calls = compare(llm, model[0], lengths=(12, 30), steps=9)
        # Drafts follow a token that the prompt has, and this one has most of the vocabulary.
        drafted_error, drafted_calls = compare(llm, model[0], lengths=(100,), steps=9)
        wrong_error, _ = compare(llm, model[0], lengths=(14,), steps=5, sign=-1)
    assert max(error, drafted_error) < LIMIT and wrong_error > WRONG
    assert (42,) in calls
    assert (1, 3) in drafted_calls  # a token and its drafts share their keys
    [line] = [message for message in caplog.messages if "Warm-up took" in message]
    assert "The indexer's scores come from mla_decode." in line


@pytest.mark.parametrize(
    ("gpu", "cache_type", "limit"), [("blackwell", "auto", LIMIT), ("rocm", "fp8", 0.3)]
)
def test_each_gpus_keys_are_warmed_up_and_read(gpu, cache_type, limit, model, start, monkeypatch):
    def describe(operands, *rest):
        problem, operands = real_describe(operands, *rest)
        kinds.append(scoring_binary(problem._replace(q_len=1)))
        return problem, operands

    kinds, real_describe = [], indexer.scoring.describe_operands
    with start(gpu, kv_cache_dtype=cache_type) as llm:
        monkeypatch.setattr(indexer.compiling, "describe_operands", describe)
        error, calls = compare(llm, model[0], lengths=(20,), steps=9)
        warmed, kinds = set(kinds), []
        monkeypatch.setattr(indexer.scoring, "describe_operands", describe)
        compare(llm, model[0], lengths=(2,), steps=2)
    assert error < limit and calls == {(20,), (1, 1)}
    assert len(set(kinds)) == 2 and set(kinds) <= warmed
