"""The whole engine on a CPU, against transformers in fp32. `cpu_worker.py` has the mocks."""

import contextlib

import pytest
import torch
import transformers
import vllm
from vllm.distributed import cleanup_dist_env_and_memory

from mla_decode.integrations.vllm.common import LONGEST_DECODE

HEADS, LAYERS, STEPS = 16, 2, 12
LOGPROB_LIMIT = 0.1


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A random model with DeepSeek-V3's attention widths, and the folder that it is saved in."""
    torch.manual_seed(0)
    config = transformers.DeepseekV3Config(
        vocab_size=512,
        hidden_size=256,
        intermediate_size=512,
        num_hidden_layers=LAYERS,
        first_k_dense_replace=LAYERS,
        num_attention_heads=HEADS,
        num_key_value_heads=HEADS,
        q_lora_rank=192,
        initializer_range=0.06,  # the default leaves attention almost flat
        bos_token_id=None,
        eos_token_id=None,
    )
    reference = transformers.DeepseekV3ForCausalLM(config).bfloat16().eval()
    folder = tmp_path_factory.mktemp("model")
    reference.save_pretrained(folder)
    reference = type(reference).from_pretrained(folder, dtype=torch.float32, use_kernels=False)
    return reference, str(folder)


@contextlib.contextmanager
def engine(folder, **options):
    llm = vllm.LLM(
        folder,
        **{"attention_backend": "MLA_DECODE", "distributed_executor_backend": "uni", **options},
        worker_cls="cpu_worker.Worker",
        skip_tokenizer_init=True,
        enforce_eager=True,
        max_model_len=384,
        max_num_seqs=3,  # fewer than the prompts, so that prefill and decode share a batch
        kv_cache_memory_bytes=2**24,
        gpu_memory_utilization=0.01,
        compilation_config={"mode": 0, "custom_ops": ["none"]},
    )
    try:
        yield llm
    finally:
        llm.llm_engine.engine_core.shutdown()
        cleanup_dist_env_and_memory()


def compare(llm, reference, scale_factor=1.0, lengths=(5, 16, 31, 70, LONGEST_DECODE + 9)):
    """Generate, and have transformers score the same tokens.

    Returns the largest error of a token's log-probability, the most by which a token falls short
    of transformers' best, and each rank's calls of `decode`.
    """
    generator = torch.Generator().manual_seed(1)
    prompts = [torch.randint(512, (n,), generator=generator).tolist() for n in lengths]
    sampling = [
        vllm.SamplingParams(temperature=0, max_tokens=STEPS + n, logprobs=0, detokenize=False)
        for n in range(len(prompts))
    ]
    llm.collective_rpc("watch_decode", args=(scale_factor,))
    results = llm.generate([{"prompt_token_ids": p} for p in prompts], sampling, use_tqdm=False)
    calls = llm.collective_rpc("stop_watching")

    errors, shortfalls = [], []
    for prompt, result in zip(prompts, results, strict=True):
        tokens, logprobs = list(result.outputs[0].token_ids), result.outputs[0].logprobs
        with torch.no_grad():
            logits = reference(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1]
        for token, given, expected in zip(tokens, logprobs, logits.log_softmax(1), strict=True):
            errors.append(abs(given[token].logprob - float(expected[token])))
            shortfalls.append(float(expected.max() - expected[token]))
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
