"""An SGLang server on a GPU. transformers in fp32 scores its log-probabilities."""

import re

import pytest
import torch
from checkpoints import CANDIDATES
from processes import assert_announced
from servers import serving

LIMIT = 1.25  # our mean error, over that of the backend whose decode kernel we replace
OURS = ["--attention-backend", "mla_decode"]
FP8 = ["--kv-cache-dtype", "fp8_e4m3"]
MTP = ["--speculative-algorithm", "EAGLE"]
# With these the sparse path needs neither DeepGEMM nor FlashAttention's dense prefill.
OUR_KERNELS_ALONE = dict(
    SGLANG_ENABLE_JIT_DEEPGEMM="0", SGLANG_DSA_PREFILL_DENSE_ATTN_KV_LEN_THRESHOLD="0"
)
# In vLLM, the sparse checkpoint errs by 0.05 with an fp8 cache, and by 0.13 with a planted fault.
SPARSE_FP8_LIMIT = 0.07


def complete(server, prompt, max_tokens):
    sampling = dict(temperature=0, max_new_tokens=max_tokens, ignore_eos=True)
    body = dict(input_ids=prompt, return_logprob=True, top_logprobs_num=CANDIDATES)
    given = server.post("/generate", body | {"sampling_params": sampling})["meta_info"]
    return dict(
        prompt=prompt,
        tokens=[token for _, token, _ in given["output_token_logprobs"]],
        logprobs=[
            {token: value for value, token, _ in step} for step in given["output_top_logprobs"]
        ],
        accepted=given.get("spec_num_correct_drafts", 0),
        drafts=given.get("spec_num_proposed_drafts", 0),
    )


def start(checkpoint, flags, log, **environment):
    command = ["-m", "sglang.launch_server", "--model-path", checkpoint.folder, *flags]
    command += ["--skip-tokenizer-init", "--sampling-backend", "pytorch"]
    command += ["--grammar-backend", "none", "--disable-prefill-cuda-graph"]
    command += ["--max-running-requests", 32, "--cuda-graph-max-bs-decode", 32]
    # The count of tokens sizes the cache, as two servers may share the GPU.
    command += ["--max-total-tokens", 65536, "--mem-fraction-static", 0.99]
    return serving(command, {"SGLANG_HOST_IP": "127.0.0.1", **environment}, log)


def mean_error(checkpoint, answers):
    return torch.cat(list(map(checkpoint.errors, answers))).mean()


def assert_drafts_were_accepted(answers):
    """Otherwise only the first token of each verification would have been compared."""
    accepted, drafts = (sum(answer[key] for answer in answers) for key in ("accepted", "drafts"))
    print(f"{accepted} of {drafts} drafts were accepted")
    assert 0.03 * drafts < accepted < drafts


@pytest.mark.parametrize(
    ("model", "peers_backend", "flags"),
    [
        pytest.param("dense", "triton", [], id="dense"),
        pytest.param("mtp-experts", "dsa", [], id="sparse-bf16"),
        pytest.param("mtp-experts", "dsa", FP8 + MTP, id="sparse-fp8-mtp"),
        pytest.param("glm-5", "dsa", [], id="glm-5-bf16"),
        pytest.param("glm-5", "dsa", FP8 + MTP, id="glm-5-fp8-mtp"),
    ],
)
def test_a_server_is_as_accurate_as_with_sglangs_backend(
    model, peers_backend, flags, checkpoint_of, tmp_path
):
    checkpoint, peers_flags = checkpoint_of(model), ["--attention-backend", peers_backend]
    with (
        start(checkpoint, OURS + flags, tmp_path / "ours.log") as ours,
        start(checkpoint, peers_flags + flags, tmp_path / "peer.log") as peer,
    ):
        answers = [server.answer_many(complete) for server in (ours, peer)]

    our_error, peer_error = (mean_error(checkpoint, given) for given in answers)
    print(f"\nSGLang: error {our_error:.4f}, and {peer_error:.4f} on its own backend")
    assert our_error < LIMIT * peer_error
    assert_announced(ours.log.read_text())
    assert "decodes with kernels" not in peer.log.read_text()
    if MTP[0] in flags:
        assert_drafts_were_accepted(answers[0])


@pytest.mark.parametrize("flags", [FP8, FP8 + MTP], ids=["fp8", "fp8-mtp"])
def test_a_sparse_server_does_without_deep_gemm(flags, checkpoint_of, tmp_path):
    checkpoint = checkpoint_of("mtp-experts")
    with start(checkpoint, OURS + flags, tmp_path / "ours.log", **OUR_KERNELS_ALONE) as server:
        answers = server.answer_many(complete)

    error, log = mean_error(checkpoint, answers), server.log.read_text()
    print(f"\nSGLang without DeepGEMM: error {error:.4f}")
    assert error < SPARSE_FP8_LIMIT
    assert_announced(log)
    assert re.search("decodes with kernels: .*indexer", log)
    if MTP[0] in flags:
        assert_drafts_were_accepted(answers)
