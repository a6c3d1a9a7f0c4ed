"""Time per token and peak memory of transformers' `generate()`, with and without `enable`.

python -m benchmarks.generate

The model is a few dense layers of DeepSeek-V3's size, with random weights in bf16. With --sparse
they are DeepSeek-V3.2's, which add an indexer.
"""

import argparse
import itertools
import statistics
import time
from typing import Any, NamedTuple

import torch
import transformers

from mla_decode.integrations.transformers import disable, enable

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
SETTLING_STEPS = 4  # not timed
SPARSE_CHUNK = 256  # a stock indexer holds an fp32 product for each head, query and key of a prompt


class Run(NamedTuple):
    seconds_per_token: float
    prompt_peak: int  # bytes, weights included; 0 on a CPU
    decode_peak: int
    logits: torch.Tensor  # of the first decode step


class StepClock:
    """A logits processor that notes the time and memory of each step.

    It makes the first new token repeat the prompt's last. A prompt in chunks reads our cache, so
    runs could otherwise choose different tokens, whose logits would have nothing in common.
    """

    def __init__(self) -> None:
        self.times: list[float] = []
        self.peaks: list[int] = []
        self.logits: list[torch.Tensor] = []

    def __call__(self, tokens: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        if DEVICE.type == "cuda":
            torch.cuda.synchronize()
        self.times.append(time.perf_counter())
        if len(self.times) <= 2:
            self.logits.append(logits.clone())
        if len(self.times) == 1:
            self.note_peak()
            return torch.zeros_like(logits).scatter_(1, tokens[:, -1:], 1)
        return logits

    def note_peak(self) -> None:
        on_gpu = DEVICE.type == "cuda"
        self.peaks.append(torch.cuda.max_memory_allocated() if on_gpu else 0)
        if on_gpu:
            torch.cuda.reset_peak_memory_stats()


def measure(model: Any, prompt: torch.Tensor, steps: int) -> Run:
    clock = StepClock()
    clock.note_peak()
    model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        max_new_tokens=1 + SETTLING_STEPS + steps,
        do_sample=False,
        prefill_chunk_size=SPARSE_CHUNK if hasattr(model.config, "index_topk") else None,
        logits_processor=[clock],
    )
    clock.note_peak()
    gaps = [after - before for before, after in itertools.pairwise(clock.times[SETTLING_STEPS:])]
    return Run(statistics.median(gaps), clock.peaks[1], clock.peaks[2], clock.logits[1])


def build_model(layers: int, heads: int, sparse: bool) -> Any:
    """With fewer heads than the real 128, the other widths shrink in proportion."""
    kind = transformers.DeepseekV32Config if sparse else transformers.DeepseekV3Config
    real = kind()
    config = kind(
        num_hidden_layers=layers,
        first_k_dense_replace=layers,
        num_attention_heads=heads,
        num_key_value_heads=heads,
        hidden_size=real.hidden_size * heads // 128,
        intermediate_size=real.intermediate_size * heads // 128,
        max_position_embeddings=2**20,
        eos_token_id=None,
    )
    with DEVICE:
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--heads", type=int, default=128)
    parser.add_argument("--context", type=int, default=32768)
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--formats", nargs="+", default=["bf16", "fp8"])
    parser.add_argument("--steps", type=int, default=16)
    parser.add_argument("--no-cudnn", action="store_true", help="keep sdpa off cuDNN")
    parser.add_argument("--sparse", action="store_true", help="use DeepSeek-V3.2's layers")
    options = parser.parse_args()

    torch.backends.cuda.enable_cudnn_sdp(not options.no_cudnn)
    torch.manual_seed(0)
    model = build_model(options.layers, options.heads, options.sparse)
    name = torch.cuda.get_device_name() if DEVICE.type == "cuda" else "CPU"
    weights = sum(parameter.nbytes for parameter in model.parameters()) / 2**30
    print(f"{name}, torch {torch.__version__}, transformers {transformers.__version__}")
    print(f"{options.layers} layers, {weights:.1f} GiB of weights, {options.context} tokens\n")
    print("| Batch | Cache | ms/token | Speed-up | Decode GiB | Prompt GiB | Logits' error |")
    print("|---|---|---|---|---|---|---|")
    for batch in options.batches:
        prompt = torch.randint(model.config.vocab_size, (batch, options.context), device=DEVICE)
        disable(model)
        stock = measure(model, prompt, options.steps)
        for cache_format in (None, *options.formats):
            run = stock
            if cache_format is not None:
                enable(model, cache_format=cache_format)
                run = measure(model, prompt, options.steps)
            error = (run.logits - stock.logits).norm() / stock.logits.norm()
            print(
                f"| {batch} | {cache_format or 'stock'} | {run.seconds_per_token * 1e3:.1f} "
                f"| {stock.seconds_per_token / run.seconds_per_token:.1f} "
                f"| {run.decode_peak / 2**30:.1f} | {run.prompt_peak / 2**30:.1f} | {error:.1e} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
