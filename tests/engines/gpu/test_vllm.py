"""vLLM generates on a GPU, and transformers in fp32 scores its log-probabilities.

A bf16 engine has an error of its own, whatever its attention. So ours is held to the error of
vLLM's default backend on the same model and prompts, and a planted fault must exceed that.
"""

import concurrent.futures
import functools
import importlib.metadata
import os

import pytest
import torch
from checkpoints import CANDIDATES, MODELS
from processes import Scenario, assert_announced, run_scenario
from servers import serving

from mla_decode.integrations.requirements import release_of

DENSE, SPARSE = dict(attention_backend="MLA_DECODE"), dict(attention_backend="MLA_DECODE_SPARSE")
FP8, PACKED = dict(kv_cache_dtype="fp8"), dict(kv_cache_dtype="fp8_ds_mla")
MTP = dict(speculative_config=dict(method="mtp", num_speculative_tokens=3))
TWO_DRAFTS = dict(speculative_config=dict(method="mtp", num_speculative_tokens=2))
OUR_SCORES = dict(additional_config=dict(mla_decode_scores=True))
TENSOR_PARALLEL = dict(
    tensor_parallel_size=2,
    distributed_executor_backend="external_launcher",
    disable_custom_all_reduce=True,
)
TWO_RANKS = TENSOR_PARALLEL | dict(decode_context_parallel_size=2)
ENGINES = {
    "vllm-bf16": Scenario("dense", {}),
    "vllm-fp8": Scenario("dense", FP8),
    "vllm-128-heads": Scenario("128-heads", {}),
    "vllm-sparse-bf16": Scenario("sparse", {}),
    "vllm-sparse-656": Scenario("sparse", PACKED),
    "vllm-glm-5-656": Scenario("glm-5", PACKED),
    "bf16": Scenario("dense", DENSE),
    "fp8": Scenario("dense", DENSE | FP8),
    "128-heads": Scenario("128-heads", DENSE),
    "sparse-bf16": Scenario("sparse", SPARSE),
    "sparse-656": Scenario("sparse", SPARSE | PACKED),
    "glm-5-656": Scenario("glm-5", SPARSE | PACKED),
    "mtp": Scenario("dense", DENSE | MTP),
    "sparse-mtp": Scenario("sparse", SPARSE | PACKED | MTP),
    "scores-deep-gemm-off": Scenario(
        "sparse", SPARSE | PACKED, environment={"VLLM_USE_DEEP_GEMM": "0"}
    ),
    "scores-deep-gemm-absent": Scenario(
        "sparse", SPARSE | PACKED | TWO_DRAFTS, hides_deep_gemm=True
    ),
    "scores-on-request": Scenario("sparse", SPARSE | PACKED | OUR_SCORES),
    "scores-negated": Scenario("sparse", SPARSE | PACKED | OUR_SCORES, weight_factor=-1),
    "shared-prefill": Scenario("sparse", SPARSE | PACKED | OUR_SCORES | TENSOR_PARALLEL),
    "two-ranks": Scenario("dense", DENSE | TWO_RANKS),
    "two-ranks-mtp": Scenario("dense", DENSE | TWO_RANKS | MTP),
    "wrong-scale": Scenario("dense", DENSE, scale_factor=0.9),
    "sparse-wrong-scale": Scenario("sparse", SPARSE | PACKED, scale_factor=0.9),
    "invariant": Scenario(
        "lower-rank", DENSE, "repeats", environment={"VLLM_BATCH_INVARIANT": "1"}
    ),
}
# The most that our mean error may be, over the default backend's: for all tokens, and for the
# first tokens of follow-up turns. Those are few, so their mean is less steady.
LIMITS = torch.tensor([1.25, 1.75])
GIB_FOR_AN_ENGINE = 4
LONGEST_DECODE = 288  # as the docs state it


def needs(*cases):
    """Parametrize a test by the engines that it reads, so that only those are started."""
    return pytest.mark.parametrize("names", cases, ids=[names[0] for names in cases])


@pytest.fixture(scope="module")
def engines(request, checkpoint_of, tmp_path_factory):
    """Run the selected tests' engines, as many at once as fit. Gives each one's future."""
    wanted = {
        name: None
        for item in request.session.items
        if hasattr(item, "callspec")
        for name in item.callspec.params.get("names", ())
    }
    at_once = min(torch.cuda.mem_get_info()[0] // (GIB_FOR_AN_ENGINE << 30), 2 * os.cpu_count())
    with concurrent.futures.ThreadPoolExecutor(max(at_once, 1)) as pool:
        return {
            name: pool.submit(
                run_scenario,
                ENGINES[name],
                checkpoint_of(ENGINES[name].model),
                tmp_path_factory.mktemp(f"engine-{name}-"),
            )
            for name in wanted
        }


@pytest.fixture(scope="module")
def errors_of(engines, checkpoint_of):
    @functools.cache
    def mean_errors(name):
        """In the order of LIMITS."""
        result, score = engines[name].result(), checkpoint_of(ENGINES[name].model).errors
        first, follow_ups = ([score(r) for r in result[part]] for part in ("first", "follow_ups"))
        every = torch.cat(first + follow_ups).mean()
        answers = torch.stack([errors[0] for errors in follow_ups]).mean()
        print(f"\n{name} on {result['backends']}: error {every:.4f}, in follow-ups {answers:.4f}")
        return torch.stack([every, answers])

    return mean_errors


@needs(
    ("bf16", "vllm-bf16"),
    ("fp8", "vllm-fp8"),
    ("128-heads", "vllm-128-heads"),
    ("sparse-bf16", "vllm-sparse-bf16"),
    ("sparse-656", "vllm-sparse-656"),
    ("glm-5-656", "vllm-glm-5-656"),
    ("mtp", "vllm-bf16"),
    ("sparse-mtp", "vllm-sparse-656"),
    ("two-ranks", "vllm-bf16"),
    ("two-ranks-mtp", "vllm-bf16"),
)
def test_it_is_as_accurate_as_vllms_default(names, engines, errors_of):
    ours, default = names
    result, options = engines[ours].result(), ENGINES[ours].options
    assert (errors_of(ours) < LIMITS * errors_of(default)).all()

    assert result["backends"] == [options["attention_backend"]]
    line = assert_announced(result["log"])
    assert ("scores come from vLLM" in line) == ("sparse" in MODELS[ENGINES[ours].model])
    assert not any(result["score_launches"].values())
    assert sum(request["cached"] >= 256 for request in result["follow_ups"]) >= 8
    if "speculative_config" in options:
        print(f"{result['accepted']} of {result['drafts']} drafts were accepted")
        assert 0.03 * result["drafts"] < result["accepted"] < result["drafts"]


@needs(("wrong-scale", "vllm-bf16"), ("sparse-wrong-scale", "vllm-sparse-656"))
def test_a_scale_that_is_wrong_by_a_tenth_is_caught(names, errors_of):
    faulty, default = names
    assert (errors_of(faulty) > LIMITS * errors_of(default)).all()


@needs(
    ("scores-deep-gemm-off", "vllm-sparse-656"),
    ("scores-deep-gemm-absent", "vllm-sparse-656"),
    ("scores-on-request", "vllm-sparse-656"),
    ("shared-prefill", "vllm-sparse-656"),
)
def test_our_scores_serve_as_well_as_deep_gemms(names, engines, errors_of):
    ours, default = names
    result = engines[ours].result()
    assert (errors_of(ours) < LIMITS * errors_of(default)).all()

    print(launches := result["score_launches"])
    assert launches["prefill"] and launches["decode"] and launches["in a graph"]
    assert not launches["not warmed up"]
    assert "scores come from mla_decode" in assert_announced(result["log"])
    if ours == "shared-prefill" and release_of(importlib.metadata.version("vllm")) >= (0, 36):
        assert result["heads"] == [8, 16]  # a rank's own to decode, and all for its share


@needs(("scores-negated", "vllm-sparse-656"))
def test_wrong_scores_are_caught(names, errors_of):
    """So it is our scores that decide which tokens are selected."""
    faulty, default = names
    assert (errors_of(faulty) > LIMITS * errors_of(default)).all()


@needs(("invariant",))
def test_batch_invariance(names, engines):
    result = engines["invariant"].result()
    for together, alone, cached in zip(
        result["together"], result["alone"], result["cached"], strict=True
    ):
        assert together["logprobs"][: len(alone["logprobs"])] == alone["logprobs"]
        # A hit moves a long prompt's last tokens from vLLM's prefill to our kernel.
        same = cached["logprobs"] == alone["logprobs"]
        print(f"{len(alone['prompt'])} tokens, {cached['cached']} of them cached: {same=}")
        assert same or len(alone["prompt"]) > LONGEST_DECODE


def complete(server, prompt, max_tokens):
    body = dict(prompt=prompt, max_tokens=max_tokens, temperature=0, logprobs=CANDIDATES)
    answer = server.post("/v1/completions", body | {"return_tokens_as_token_ids": True})
    given = answer["choices"][0]["logprobs"]
    return dict(
        prompt=prompt,
        tokens=[int(token.removeprefix("token_id:")) for token in given["tokens"]],
        logprobs=[
            {token.removeprefix("token_id:"): value for token, value in step.items()}
            for step in given["top_logprobs"]
        ],
    )


@needs(("vllm-bf16",))
def test_vllm_serve_answers_a_hundred_requests_at_once(names, errors_of, checkpoint_of, tmp_path):
    """With vLLM's own processes, compilation and graphs. It measures memory, so it runs alone."""
    torch.cuda.empty_cache()
    checkpoint = checkpoint_of("dense")
    command = ["-m", "vllm.entrypoints.cli.main", "serve", checkpoint.folder]
    command += ["--attention-backend", "MLA_DECODE", "--max-num-seqs", 64]
    command += ["--gpu-memory-utilization", 0.3]
    with serving(
        command, {"VLLM_ENABLE_V1_MULTIPROCESSING": "1"}, tmp_path / "serve.log"
    ) as server:
        answers = server.answer_many(complete)

    error = torch.cat([checkpoint.errors(answer) for answer in answers]).mean()
    print(f"\nvllm serve: error {error:.4f}")
    assert error < LIMITS[0] * errors_of("vllm-bf16")[0]
    assert "Available KV cache memory" in server.log.read_text()  # the memory profile ran
    assert_announced(server.log.read_text())
