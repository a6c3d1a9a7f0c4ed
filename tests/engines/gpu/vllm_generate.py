"""Run one engine, or one rank of it, and save what it generates.

python vllm_generate.py CHECKPOINT SETTINGS_AS_JSON RESULT_FILE
"""

import collections
import json
import random
import sys
from pathlib import Path

import torch
from checkpoints import CANDIDATES, VOCABULARY

# The longer ones are prefilled in chunks, and hold more than a sparse model's top-k.
PROMPT_LENGTHS = (1, 2, 15, 16, 17, 63, 64, 300, 1000, 2047, 2500, 5000)
# (cached tokens, new tokens). There are more than run at once, so some join a decoding batch.
FOLLOW_UPS = (
    (2496, 1), (2496, 2), (2496, 8), (2496, 64), (1024, 256), (4992, 90),
    (256, 600), (64, 5), (1024, 8), (256, 33), (2496, 256), (64, 130),
)  # fmt: skip


def start(folder, options):
    import vllm

    return vllm.LLM(
        folder,
        skip_tokenizer_init=True,
        max_model_len=5200,
        max_num_seqs=8,
        max_num_batched_tokens=2048,
        kv_cache_memory_bytes=2**27,
        gpu_memory_utilization=0.02,  # only that this much is free: engines share the GPU
        disable_log_stats=False,
        compilation_config=dict(mode=0, cudagraph_capture_sizes=[1, 2, 4, 8, 16, 32]),
        **options,
    )


def generate(llm, prompts):
    import vllm

    sampling = [  # of different lengths, so that requests end at different steps
        vllm.SamplingParams(
            temperature=0, max_tokens=12 + 2 * n, logprobs=CANDIDATES, detokenize=False
        )
        for n in range(len(prompts))
    ]
    results = llm.generate([{"prompt_token_ids": p} for p in prompts], sampling, use_tqdm=False)
    return [
        dict(
            prompt=prompt,
            cached=result.num_cached_tokens,
            tokens=list(result.outputs[0].token_ids),
            logprobs=[
                {token: entry.logprob for token, entry in step.items()}
                for step in result.outputs[0].logprobs
            ],
        )
        for prompt, result in zip(prompts, results, strict=True)
    ]


def random_tokens(count):
    return random.choices(range(VOCABULARY), k=count)


def conversations(llm):
    prompts = [random_tokens(length) for length in PROMPT_LENGTHS]
    turns = [prompts[-1][:cached] + random_tokens(new) for cached, new in FOLLOW_UPS]
    return dict(first=generate(llm, prompts), follow_ups=generate(llm, turns))


def repeats(llm):
    """The same prompts in one batch, each alone, and each again from the prefix cache."""
    prompts = [random_tokens(length) for length in (1, 17, 100, 700, 1000)]
    together = generate(llm, prompts)
    llm.reset_prefix_cache()
    alone, cached = ([generate(llm, [prompt])[0] for prompt in prompts] for _ in range(2))
    return dict(together=together, alone=alone, cached=cached)


def backends_in(model):
    layers = [module for module in model.modules() if hasattr(module, "kv_lora_rank")]
    return sorted({layer.attn_backend.get_name() for layer in layers if hasattr(layer, "impl")})


def plant_fault(factor):
    import mla_decode

    def decode(*arguments, sm_scale, **options):
        return real_decode(*arguments, sm_scale=sm_scale * factor, **options)

    real_decode, mla_decode.decode = mla_decode.decode, decode


def watch_scores(weight_factor):
    """Counts the launches of our scoring kernel, and those that had to compile it first."""
    from mla_decode.kernels.indexer.launch import ScoreLaunch

    def launch(self, operands):
        counts["prefill" if operands.table is None else "decode"] += 1
        counts["in a graph"] += torch.cuda.is_current_stream_capturing()
        counts["not warmed up"] += self.binary.compiled is None
        if weight_factor != 1:
            operands = operands._replace(weights=operands.weights * weight_factor)
        real_launch(self, operands)

    counts = collections.Counter({"prefill": 0, "decode": 0, "in a graph": 0, "not warmed up": 0})
    real_launch, ScoreLaunch.__call__ = ScoreLaunch.__call__, launch
    return counts


def watch_heads():
    """Collects the numbers of heads that `decode` is called with."""
    import mla_decode

    def decode(q, *arguments, **options):
        heads.add((q if isinstance(q, torch.Tensor) else q[0]).shape[1])
        return real_decode(q, *arguments, **options)

    heads, real_decode, mla_decode.decode = set(), mla_decode.decode, decode
    return heads


def main(folder, settings, result_file):
    if settings["hides_deep_gemm"]:
        sys.modules["deep_gemm"] = sys.modules["vllm.third_party.deep_gemm"] = None
    if settings["options"].get("tensor_parallel_size", 1) > torch.cuda.device_count():
        from vllm.v1.attention.ops import cp_common

        cp_common.symm_mem_available = False  # it needs a GPU for each rank
    launches, heads = watch_scores(settings["weight_factor"]), watch_heads()
    if settings["scale_factor"] != 1:
        plant_fault(settings["scale_factor"])
    llm = start(folder, settings["options"])
    random.seed(1)
    result = {"conversations": conversations, "repeats": repeats}[settings["work"]](llm)
    result["backends"] = llm.apply_model(backends_in)[0]
    result["score_launches"], result["heads"] = launches, sorted(heads)
    counters = {metric.name: getattr(metric, "value", None) for metric in llm.get_metrics()}
    result["drafts"] = counters.get("vllm:spec_decode_num_draft_tokens", 0)
    result["accepted"] = counters.get("vllm:spec_decode_num_accepted_tokens", 0)
    unfinished = Path(result_file).with_suffix(
        ".part"
    )  # the test acts as soon as the file is there
    unfinished.write_text(json.dumps(result))
    unfinished.rename(result_file)


if __name__ == "__main__":
    main(sys.argv[1], json.loads(sys.argv[2]), sys.argv[3])
