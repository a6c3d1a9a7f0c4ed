"""An SGLang server on a GPU. transformers in fp32 scores its log-probabilities."""

import torch
from checkpoints import CANDIDATES
from processes import assert_announced
from servers import serving

LIMIT = 1.25  # our mean error, over that of the backend whose decode kernel we replace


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
    )


def test_a_server_is_as_accurate_as_with_sglangs_triton_backend(checkpoint_of, tmp_path):
    checkpoint = checkpoint_of("dense")

    def start(backend):
        command = ["-m", "sglang.launch_server", "--model-path", checkpoint.folder]
        command += ["--attention-backend", backend]
        command += ["--skip-tokenizer-init", "--sampling-backend", "pytorch"]
        command += ["--grammar-backend", "none", "--disable-prefill-cuda-graph"]
        command += ["--max-running-requests", 32, "--cuda-graph-max-bs-decode", 32]
        # The count of tokens sizes the cache, as the two servers share the GPU.
        command += ["--max-total-tokens", 65536, "--mem-fraction-static", 0.99]
        return serving(command, {"SGLANG_HOST_IP": "127.0.0.1"}, tmp_path / f"{backend}.log")

    with start("mla_decode") as ours, start("triton") as peer:
        answers = [server.answer_many(complete) for server in (ours, peer)]

    our_error, peer_error = (torch.cat(list(map(checkpoint.errors, a))).mean() for a in answers)
    print(f"\nSGLang: error {our_error:.4f}, and {peer_error:.4f} on its own backend")
    assert our_error < LIMIT * peer_error
    assert_announced(ours.log.read_text())
