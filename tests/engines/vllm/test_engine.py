"""The whole engine on a CPU, against transformers in fp32. `cpu_worker.py` has the mocks."""

import pytest
import transformers
from engines import engine, generate_and_score, save_model

from mla_decode.integrations.vllm.common import LONGEST_DECODE

HEADS, LAYERS, STEPS = 16, 2, 12
LOGPROB_LIMIT = 0.1


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """The reference, and the folder that it is saved in."""
    folder = str(tmp_path_factory.mktemp("model"))
    return save_model(transformers.DeepseekV3ForCausalLM, folder, HEADS, LAYERS, 512), folder


def compare(llm, reference, scale_factor=1.0, lengths=(5, 16, 31, 70, LONGEST_DECODE + 9)):
    """The largest error, the largest shortfall, and each rank's calls of `decode`."""
    llm.collective_rpc("watch_decode", args=(scale_factor,))
    errors, shortfalls = generate_and_score(llm, reference, lengths, STEPS)
    calls = llm.collective_rpc("stop_watching")
    print(f"same token {shortfalls.count(0)}/{len(shortfalls)}, largest error {max(errors):.3f}")
    return max(errors), max(shortfalls), calls


def test_it_generates_what_transformers_does_and_a_wrong_scale_does_not(model):
    reference, folder = model
    with engine(folder) as llm:
        error, shortfall, [calls] = compare(llm, reference)
        wrong_error, wrong_shortfall, _ = compare(llm, reference, scale_factor=(192 / 576) ** 0.5)

    assert calls.count((HEADS, 1)) >= LAYERS * STEPS
    assert max(calls) == (HEADS, 70)  # the longest prompt alone is left to vLLM's prefill
    assert error < LOGPROB_LIMIT and shortfall < LOGPROB_LIMIT  # another token only in a near tie
    assert wrong_error > 3 * LOGPROB_LIMIT and wrong_shortfall > LOGPROB_LIMIT


@pytest.mark.parametrize(
    ("options", "limit"),
    [
        (dict(dtype="float16"), 0.02),
        (dict(kv_cache_dtype="fp8"), 0.3),
        (dict(kv_cache_dtype="fp8_ds_mla"), 0.3),
    ],
    ids=["fp16", "fp8", "fp8_ds_mla"],
)
def test_cache_types(model, options, limit):
    reference, folder = model
    with engine(folder, **options) as llm:
        error, shortfall, [calls] = compare(llm, reference)
    assert calls and error < limit and shortfall < limit


def test_speculative_tokens_are_verified_by_decode(model):
    reference, folder = model
    drafts = dict(
        method="ngram", num_speculative_tokens=3, prompt_lookup_min=1, prompt_lookup_max=2
    )
    with engine(folder, speculative_config=drafts) as llm:
        error, shortfall, [calls] = compare(llm, reference, lengths=(200, 120, 20))
    assert (HEADS, 4) in calls and error < LOGPROB_LIMIT and shortfall < LOGPROB_LIMIT


def test_two_ranks_of_tensor_parallelism(model):
    reference, folder = model
    with engine(folder, tensor_parallel_size=2, distributed_executor_backend="mp") as llm:
        error, shortfall, calls = compare(llm, reference)
    assert [{heads for heads, _ in rank} for rank in calls] == [{HEADS // 2}] * 2
    assert error < LOGPROB_LIMIT and shortfall < LOGPROB_LIMIT
