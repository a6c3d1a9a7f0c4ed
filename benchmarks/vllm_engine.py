"""A whole vLLM engine with our backend, beside the same engine with vLLM's default.

The model is one rank's share of DeepSeek-V3 with random weights, and a dense MLP in place of the
experts. Both engines stay on the GPU, each in its own process, and take turns.
"""

import argparse
import concurrent.futures
import contextlib
import functools
import itertools
import json
import multiprocessing
import os
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch

VOCABULARY = 4096
SHAPES = ((1, 32768), (64, 2048), (16, 8192))  # (requests, cached tokens of each)
NEW_TOKENS = (8, 64, 256)  # of a follow-up turn, behind the last of those
STEPS, ROUNDS = 20, 7
MOST_GENERATED = 128
CACHED_TOKENS = max(batch * (length + max(NEW_TOKENS)) for batch, length in SHAPES) + 8192


def model_config(heads: int, layers: int) -> dict[str, Any]:
    return dict(
        architectures=["DeepseekV3ForCausalLM"], model_type="deepseek_v3", dtype="bfloat16",
        vocab_size=VOCABULARY, hidden_size=7168, intermediate_size=2304,
        num_hidden_layers=layers, first_k_dense_replace=layers, n_routed_experts=8, n_group=1,
        num_attention_heads=heads, num_key_value_heads=heads, q_lora_rank=1536, kv_lora_rank=512,
        qk_nope_head_dim=128, qk_rope_head_dim=64, v_head_dim=128,
        max_position_embeddings=65536, bos_token_id=None, eos_token_id=None,
    )  # fmt: skip


def _randomize(model: torch.nn.Module) -> str:
    """vLLM's dummy weights leave every activation near zero. Returns the backend's name."""
    torch.manual_seed(0)
    for weight in model.parameters():
        if weight.dim() == 1:
            weight.data.fill_(1)
        elif weight.dim() > 1:  # with three, it is kv_b_proj's part for each head
            weight.data.normal_(std=(weight.shape[1] if weight.dim() == 2 else 512) ** -0.5)
    layer: Any = next(module for module in model.modules() if hasattr(module, "impl"))
    return layer.attn_backend.get_name()


class Engine:
    """It is stepped in this process, as vLLM's own engine core is. Times are in seconds."""

    def __init__(self, folder: str, backend: str | None, cache_type: str, layers: int) -> None:
        import vllm

        token_bytes = layers * 576 * (1 if cache_type == "fp8" else 2)
        self.llm = vllm.LLM(
            folder,
            attention_backend=backend,
            kv_cache_dtype=cache_type,
            load_format="dummy",
            skip_tokenizer_init=True,
            max_model_len=34000,
            max_num_seqs=64,
            max_num_batched_tokens=8192,
            kv_cache_memory_bytes=CACHED_TOKENS * token_bytes,
            gpu_memory_utilization=0.1,  # only that this much is free
            compilation_config=dict(cudagraph_capture_sizes=[1, 8, 16, 32, 64, 128, 288, 512]),
        )
        self.core = self.llm.llm_engine
        self.backend = self.llm.apply_model(_randomize)[0]
        self.draw, self.ids = random.Random(0), map(str, itertools.count())
        self.contexts: list[list[int]] = []

    def name(self) -> str:
        return self.backend

    def _random_tokens(self, count: int) -> list[int]:
        return self.draw.choices(range(VOCABULARY), k=count)

    def _submit(self, prompts: list[list[int]], max_tokens: int) -> set[str]:
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        ids = list(itertools.islice(self.ids, len(prompts)))
        sampling = SamplingParams(
            temperature=0,
            max_tokens=max_tokens,
            detokenize=False,
            output_kind=RequestOutputKind.DELTA,
        )
        for request, prompt in zip(ids, prompts, strict=True):
            self.core.add_request(request, {"prompt_token_ids": prompt}, sampling)
        return set(ids)

    def _await_first_tokens(self, ids: set[str]) -> None:
        while ids:
            ids = ids - {output.request_id for output in self.core.step()}

    def _drain(self) -> None:
        while self.core.has_unfinished_requests():
            self.core.step()
        torch.cuda.synchronize()

    @contextlib.contextmanager
    def _generating(self, contexts: list[list[int]]) -> Iterator[None]:
        ids = self._submit(contexts, MOST_GENERATED)
        self._await_first_tokens(ids)
        for _ in range(3):
            self.core.step()
        yield
        self.core.abort_request(list(ids))
        self._drain()

    def fill_cache(self, batch: int, length: int) -> None:
        """With the contexts that the other methods continue."""
        self.contexts = [self._random_tokens(length) for _ in range(batch)]
        self.llm.reset_prefix_cache()
        self._submit(self.contexts, 1)
        self._drain()

    def step_time(self) -> float:
        with self._generating(self.contexts):
            began = time.perf_counter()
            tokens = sum(len(self.core.step()) for _ in range(STEPS))
            elapsed = time.perf_counter() - began
        if tokens != STEPS * len(self.contexts):
            raise RuntimeError(f"{tokens} tokens in {STEPS} steps: not every request was running")
        return elapsed / STEPS

    def gpu_time(self) -> float:
        """Of a step's CUDA graph alone. If that is most of the step, the GPU sets the pace."""
        replay, graphs = torch.cuda.CUDAGraph.replay, []

        def remember(graph: torch.cuda.CUDAGraph) -> None:
            graphs.append(graph)
            replay(graph)

        with self._generating(self.contexts), mock.patch("torch.cuda.CUDAGraph.replay", remember):
            self.core.step()
            torch.cuda.synchronize()
            began = time.perf_counter()
            for _ in range(STEPS):
                replay(graphs[-1])
            torch.cuda.synchronize()
            return (time.perf_counter() - began) / STEPS

    def first_token_time(self, new_tokens: int, turns: int) -> float:
        """Until each of `turns` follow-up turns has a token. The other contexts are generating."""
        prompts = [context + self._random_tokens(new_tokens) for context in self.contexts[:turns]]
        others = self.contexts[turns:]
        with self._generating(others) if others else contextlib.nullcontext():
            ids = self._submit(prompts, 1)
            torch.cuda.synchronize()
            began = time.perf_counter()
            self._await_first_tokens(ids)
            elapsed = time.perf_counter() - began
        self._drain()
        return elapsed

    def first_token_gpu_time(self, new_tokens: int) -> float:
        """How long the GPU is busy, when all contexts get a turn. The rest waits for the host."""
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            self.first_token_time(new_tokens, len(self.contexts))
        on_gpu = [e for e in profile.events() if e.device_type == torch.autograd.DeviceType.CUDA]
        busy = reached = 0.0
        for start, end in sorted((e.time_range.start, e.time_range.end) for e in on_gpu):
            busy += max(end - max(start, reached), 0)  # kernels may overlap
            reached = max(reached, end)
        return busy / 1e6


_engine: Engine  # of a worker process


def _start(*arguments: Any) -> None:
    global _engine
    os.dup2(2, 1)  # vLLM logs to the standard output, which is for the table
    _engine = Engine(*arguments)


def _call(method: str, *arguments: Any) -> Any:
    return getattr(_engine, method)(*arguments)


def _compare(workers: list[Any], method: str, *arguments: Any) -> list[float]:
    """Each engine's median, over rounds in which they take turns. The first round warms up."""
    rounds = [
        [worker.submit(_call, method, *arguments).result() for worker in workers]
        for _ in range(1 + ROUNDS)
    ]
    return [statistics.median(times) for times in zip(*rounds[1:], strict=True)]


def _print_row(title: str, times: list[float], figure: Callable[[float], str]) -> None:
    ours, default = times
    print(f"| {title} | {figure(ours)} | {figure(default)} | {ours / default:.2f} |", flush=True)


def _milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:.2f}"


def _tokens_a_second(batch: int, seconds: float) -> str:
    return f"{batch / seconds:,.0f}"


def measure(workers: list[Any], title: str, turns_only: bool) -> None:
    ours, default = (worker.submit(_call, "name").result() for worker in workers)
    print(f"| {title} | {ours} | {default} | Our time over its |\n|---|---|---|---|")
    for batch, length in SHAPES[-1:] if turns_only else SHAPES:
        for filling in [worker.submit(_call, "fill_cache", batch, length) for worker in workers]:
            filling.result()
        shape, rate = f"{batch} x {length:,}", functools.partial(_tokens_a_second, batch)
        _print_row(f"{shape}: tokens a second", _compare(workers, "step_time"), rate)
        _print_row(f"{shape}: the same, by the GPU's time", _compare(workers, "gpu_time"), rate)
    for turns, new_tokens in itertools.product((batch, 1), NEW_TOKENS):
        who = f"{turns} turns" if turns == batch else f"1 turn among {batch - 1} generating"
        times = _compare(workers, "first_token_time", new_tokens, turns)
        _print_row(f"{who}, {length:,} + {new_tokens}: ms to the first token", times, _milliseconds)
    for new_tokens in NEW_TOKENS:  # last, as a profiler slows later launches
        times = _compare(workers, "first_token_gpu_time", new_tokens)
        _print_row(f"{batch} turns, + {new_tokens}: ms that the GPU is busy", times, _milliseconds)


@contextlib.contextmanager
def engines(heads: int, layers: int, cache_type: str) -> Iterator[list[Any]]:
    """Ours and the default, each as an executor of one process."""
    os.environ.update(
        VLLM_ENABLE_V1_MULTIPROCESSING="0",
        VLLM_HOST_IP="127.0.0.1",
        VLLM_NO_USAGE_STATS="1",
        HF_HUB_OFFLINE="1",
    )
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        Path(folder, "config.json").write_text(json.dumps(model_config(heads, layers)))
        workers, starts = [], []
        for backend in "MLA_DECODE", None:
            workers.append(stack.enter_context(concurrent.futures.ProcessPoolExecutor(1, spawn)))
            starts.append(workers[-1].submit(_start, folder, backend, cache_type, layers))
        for start in starts:
            start.result()
        yield workers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--heads", type=int, default=16)
    parser.add_argument("--layers", type=int, default=61, help="the defaults take 50 GB")
    parser.add_argument("--kv-cache-dtype", choices=["auto", "fp8"], default="auto")
    parser.add_argument("--turns-only", action="store_true", help="only the follow-up turns' shape")
    options = parser.parse_args()
    with engines(options.heads, options.layers, options.kv_cache_dtype) as workers:
        gpu = torch.cuda.get_device_name()
        title = f"{gpu}, {options.layers} layers of {options.heads} heads"
        measure(workers, title, options.turns_only)


if __name__ == "__main__":
    main()
