"""The indexer's scores in a CUDA graph over many layers, beside DeepGEMM and a pure read.

All entrants get the same fp8 inputs, and none cleans the columns that a token does not see.
The defaults are the cases for which we have a target on an H100. The last lines list any misses.
"""

import argparse
import functools
import importlib
import importlib.util
import itertools
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import torch
import triton

from mla_decode import BlockTable, indexer
from mla_decode.core.device import default_device, describe_device
from mla_decode.indexer.scoring import describe_operands, gather_operands
from mla_decode.kernels.indexer.launch import ScoreLaunch, default_tiling
from mla_decode.kernels.triton_compat import compile_together
from mla_decode.reference import relative_error
from mla_decode.tools.read_floor import readers
from mla_decode.tools.step_workload import SCORE_LIMIT
from mla_decode.tools.workload import progress

from .graph import replay_microseconds
from .report import mebibytes_beyond_results

_PAGE_SIZE, _KEY_BYTES = 64, 132
_PREFILL_ROWS, _PREFILL_KEYS = 4096, 32 * 1024
_DECODE_TARGET, _PREFILL_TARGET = 1.05, 1.3  # times DeepGEMM's time
Call = Callable[[], torch.Tensor]


class Layer(NamedTuple):
    """The arguments of `indexer.scores`."""

    q: torch.Tensor
    weights: torch.Tensor
    cache: indexer.IndexCache
    addressing: Any


def _normal(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device=default_device(), dtype=torch.bfloat16)


def _ints(*arguments: int) -> torch.Tensor:
    return torch.arange(*arguments, device=default_device(), dtype=torch.int32)


def _queries(total_q: int, heads: int) -> tuple[torch.Tensor, torch.Tensor]:
    q = _normal(total_q, heads, 128).to(describe_device(default_device()).fp8_dtype)
    return q, _normal(total_q, heads).float()


@functools.cache
def _pool() -> indexer.IndexCache:
    """2.2 GB of pages, which two layers of the largest case fill."""
    pages = indexer.quantize(_normal(2**10, _PAGE_SIZE, 1, 128), layout="rows")
    return indexer.IndexCache(pages.data.repeat(2**8, 1, 1, 1), layout="rows")


def decode_layers(batch: int, length: int, heads: int, q_len: int) -> list[Layer]:
    """Each has shuffled pages of its own. Together they read about 1 GB, if 61 layers can."""
    pages = len(_pool().data)
    count = min(max(10**9 // (batch * length * _KEY_BYTES), 2), 61)
    order = torch.randperm(pages, device=default_device(), dtype=torch.int32)
    tables = order[: count * batch * length // _PAGE_SIZE].view(count, batch, -1)
    lengths = _ints(length - q_len + 1, length + 1).repeat(batch, 1)
    queries = _queries(batch * q_len, heads)
    return [Layer(*queries, _pool(), BlockTable(table, lengths)) for table in tables]


def prefill_layers(heads: int) -> list[Layer]:
    """The last rows of a causal prompt."""
    ends = _ints(_PREFILL_KEYS - _PREFILL_ROWS + 1, _PREFILL_KEYS + 1)
    keys = indexer.quantize(_normal(_PREFILL_KEYS, 128))
    return [Layer(*_queries(_PREFILL_ROWS, heads), keys, indexer.Spans(ends * 0, ends))]


def _import_deep_gemm() -> ModuleType | None:
    """vLLM's copy comes first, as DeepSeek's own takes at most two query tokens on Hopper."""
    for package, name in ("vllm", "vllm.third_party.deep_gemm"), ("deep_gemm", "deep_gemm"):
        if importlib.util.find_spec(package) is not None:
            deep_gemm = importlib.import_module(name)
            deep_gemm.set_pdl(True)  # as vLLM runs it
            return deep_gemm
    return None


def _deep_gemm_call(deep_gemm: Any, layer: Layer) -> Call:
    """Its schedule is made once for a step, and so is not timed."""
    q, weights, cache, where = layer
    if isinstance(where, indexer.Spans):
        flat = (q, None), (cache.data, cache.scales), weights, where.starts, where.ends
        # The releases that have this name clean by default. Later ones never do.
        options = {"clean_logits": False} if hasattr(deep_gemm, "fp8_mqa_logits") else {}
        return lambda: deep_gemm.fp8_fp4_mqa_logits(*flat, max_seqlen_k=_PREFILL_KEYS, **options)
    q, device = q.unflatten(0, where.lengths.shape), describe_device(q.device)
    sms_per_task = 2 if (device.capability, q.shape[1]) == (90, 4) else 1
    tasks = device.sms // sms_per_task
    schedule = deep_gemm.get_paged_mqa_logits_metadata(where.lengths, _PAGE_SIZE, tasks)
    columns = where.table.shape[1] * _PAGE_SIZE
    paged = (q, None), cache.data, weights, where.lengths, where.table, schedule, columns
    return lambda: deep_gemm.fp8_fp4_paged_mqa_logits(*paged)


def _varied_launch(layer: Layer, changes: str) -> ScoreLaunch | None:
    """With some fields of the default tiling changed, unless it would then be sure to spill."""
    problem, _ = describe_operands(gather_operands(*layer), layer[2].layout)
    usual = default_tiling(problem, describe_device(problem.device))
    pairs = (change.split("=") for change in changes.split(","))
    fields: dict[str, Any] = {name: int(value) for name, value in pairs}
    tiling = usual._replace(**fields)
    tiling = tiling._replace(block_tokens=min(tiling.block_tokens, usual.block_tokens))
    threads, columns = 32 * tiling.warps, tiling.block_tokens * tiling.block_heads
    registers = columns * tiling.block_n // threads + columns // 4 + 30  # products, weights, rest
    room = min(2**16 // (threads * tiling.programs_per_sm), 255)
    if tiling == usual or registers > room:
        return None
    return ScoreLaunch(problem, tiling=tiling)


def _varied_call(launch: ScoreLaunch, layer: Layer) -> Call:
    problem, operands = describe_operands(gather_operands(*layer), layer[2].layout)

    def call() -> torch.Tensor:
        out = layer.weights.new_empty((len(layer.q), problem.width))
        launch(operands._replace(out=out))
        return out

    return call


def _error(call: Call, layer: Layer) -> float:
    """Of the last sequence's query tokens, or of the prompt's last eight."""
    q, weights, cache, where = layer
    if isinstance(where, BlockTable):
        rows = where.lengths.shape[1]
        last: Any = BlockTable(where.table[-1:], where.lengths[-1:])
    else:
        rows = 8
        last = indexer.Spans(where.starts[-rows:], where.ends[-rows:])
    expected = indexer.reference_scores(q[-rows:], weights[-rows:], cache, last)
    seen = expected > -torch.inf
    return relative_error(call()[-rows:][seen], expected[seen])


def measure(
    layers: list[Layer], deep_gemm: ModuleType | None, variations: Sequence[str]
) -> tuple[dict[str, float], dict[str, float]]:
    """Each entrant's microseconds for a layer, and its error."""
    calls: dict[str, list[Call]] = {
        "mla_decode": [functools.partial(indexer.scores, *layer, clean=False) for layer in layers]
    }
    if deep_gemm is not None:
        try:
            _deep_gemm_call(deep_gemm, layers[0])()
        except RuntimeError as error:  # it takes few counts of heads and of query tokens
            progress(f"DeepGEMM cannot run the next case: {error}")
        else:
            calls["DeepGEMM"] = [_deep_gemm_call(deep_gemm, layer) for layer in layers]
    for changes in variations:
        if (launch := _varied_launch(layers[0], changes)) is not None:
            calls[changes] = [_varied_call(launch, layer) for layer in layers]
    errors = {name: _error(calls[name][0], layers[0]) for name in calls}
    return replay_microseconds(calls), errors  # type: ignore[arg-type]


@functools.cache
def _read_microseconds(size: int, layers: int) -> float:
    words = _pool().data.view(-1)[: size * layers].view(torch.int32).view(layers, -1)
    sms = describe_device(words.device).sms
    kernels = zip(*(readers(row, sms) for row in words), strict=True)
    return min(replay_microseconds(dict(enumerate(kernels))).values())


def _compile_all(cases: dict[str, list[Layer]], variations: Sequence[str]) -> None:
    binaries = []
    for layer, *_ in cases.values():
        launches = [_varied_launch(layer, changes) for changes in variations]
        launches.append(ScoreLaunch(describe_operands(gather_operands(*layer), layer[2].layout)[0]))
        binaries += [launch.binary for launch in launches if launch is not None]
    compile_together(dict.fromkeys(binaries))


def _parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = functools.partial(parser.add_argument, nargs="+", type=int)
    add("--batch", default=[1, 16, 64], choices=range(1, 65), metavar="N")
    add("--length", default=[8, 32, 128], choices=range(1, 129), metavar="K", help="in 1024s")
    add("--heads", default=[32, 64])
    add("--q-len", default=[1, 2, 4])
    add(
        "--vary", type=str, default=[], metavar="FIELD=N,...",
        help="also time these changes to the default tiling, such as stages=7,programs_per_sm=2",
    )  # fmt: skip
    parser.add_argument("--without-deep-gemm", action="store_true", help="it compiles slowly")
    flags = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this needs a GPU")
    return flags


def main(flags: argparse.Namespace) -> None:
    name = describe_device(default_device()).name
    print(f"{name}, torch {torch.__version__}, Triton {triton.__version__}")
    cases = {}
    for heads, q_len, batch, k in itertools.product(
        flags.heads, flags.q_len, flags.batch, flags.length
    ):
        cases[f"{heads} x {q_len}, {batch}/{k}k"] = decode_layers(batch, 1024 * k, heads, q_len)
    cases |= {f"{heads} heads, prefill": prefill_layers(heads) for heads in flags.heads}
    _compile_all(cases, flags.vary)
    deep_gemm = None if flags.without_deep_gemm else _import_deep_gemm()

    names = ["mla_decode", "DeepGEMM", "Read", *flags.vary]
    print(f"\n| Heads x tokens, batch/length; µs | {' | '.join(names)} | Over DeepGEMM |")
    print("|---" * (len(names) + 2) + "|")
    worst: dict[str, torch.Tensor] = {}
    misses, unjudged = [], 0
    for label, layers in cases.items():
        times, errors = measure(layers, deep_gemm, flags.vary)
        target = _PREFILL_TARGET
        if isinstance(where := layers[0].addressing, BlockTable):
            target = _DECODE_TARGET
            size = where.table.numel() * _PAGE_SIZE * _KEY_BYTES
            times["Read"] = _read_microseconds(size, len(layers))
        for entrant, error in errors.items():  # torch's maximum keeps a NaN
            worst[entrant] = worst.get(entrant, torch.tensor(0.0)).maximum(torch.tensor(error))
        cells = [f"{times[n]:.1f}" if n in times else "" for n in names]
        peer = times.get("DeepGEMM")
        ratio = f"{times['mla_decode'] / peer:.2f}" if peer else ""
        unjudged += peer is None
        print(f"| {label} | {' | '.join(cells)} | {ratio} |", flush=True)
        if peer and times["mla_decode"] > target * peer:
            misses.append(f"{label}: {ratio} times DeepGEMM's time, over {target}")
        if not errors["mla_decode"] < SCORE_LIMIT:
            misses.append(f"{label}: an error of {errors['mla_decode']:.1e}, over {SCORE_LIMIT}")
    print(
        f"| Worst error | {' | '.join(f'{worst[n]:.1e}' if n in worst else '' for n in names)} | |"
    )
    calls = (functools.partial(indexer.scores, *layers[0]) for layers in cases.values())
    memory = max(map(mebibytes_beyond_results, calls))
    print(f"\nA call takes at most {memory:.1f} MiB beyond its output.")
    print(f"{len(cases)} cases; targets missed: {len(misses)}", *misses, sep="\n- ")
    if unjudged:
        print(f"DeepGEMM did not run in {unjudged} of them, where only the errors were judged.")


if __name__ == "__main__":
    main(_parse_flags())
