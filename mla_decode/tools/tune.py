"""`mla-decode tune`: time every candidate that passes the accuracy check, and keep the fastest."""

import os
from collections.abc import Collection, Iterator
from pathlib import Path

import torch

from ..core.device import Device, describe_device
from ..kernels.common.split_kv import triton_refusal
from ..kernels.interface import Config, Kernel
from ..problem.describe import Problem
from ..runtime.dispatch import Choice, choose
from ..runtime.registry import KERNELS
from ..runtime.table_file import TuningTable
from ..runtime.tuning import Entry, entries_for
from .info import describe_config
from .timing import microseconds
from .workload import SCORE_KINDS, Case, Workload, progress, within_limits


def _kernels_of(backend: str | None) -> list[Kernel]:
    """A table's entry for aiter serves both of its backends."""
    named = [kernel for kernel in KERNELS if backend is None or backend in kernel.backends]
    return [kernel for kernel in named if "aiter-dynamic" not in kernel.backends]


def candidates(problem: Problem, allowed: Collection[str]) -> Iterator[Choice]:
    for kernel in _kernels_of(problem.options.backend):
        for config in kernel.candidates(problem) if kernel.refusal(problem) is None else ():
            if config.tiling is None or config.tiling.arithmetic in ("exact", *allowed):
                yield Choice(kernel, config)


def _label(config: Config) -> str:
    return f"{config.kernel}, {describe_config(config)}"


def _tune_case(
    case: Case, device: torch.device, backend: str | None, allowed: Collection[str]
) -> list[Entry]:
    """The best of each kernel, so that the table also serves calls that its winner cannot."""
    works = {scores: Workload(case, device, scores) for scores in SCORE_KINDS}
    problem = works["flat"].problem(backend)
    choose(problem, None)  # says why, if the backend cannot run it
    # An entry from contiguous sequences serves every addressing but top-k.
    shape = (
        problem.shape._replace(addressing=None)
        if case.addressing == "contiguous"
        else problem.shape
    )
    best: dict[str, tuple[Entry, str]] = {}
    choices = list(candidates(problem, allowed))
    offered = {config.tiling.arithmetic for _, config in choices if config.tiling is not None}
    for name in sorted(set(allowed) - offered):
        progress(f"  Ignoring --allow {name}: no kernel offers it for this GPU, call and backend.")
    for kernel, config in choices:
        trial = TuningTable(problem.variant.device, [Entry(shape, config, 1.0)])
        errors = {scores: work.error(table=trial) for scores, work in works.items()}
        listed = "errors " + ", ".join(f"{error:.1e} {scores}" for scores, error in errors.items())
        if not within_limits(errors, kernel.is_exact(config)):
            progress(f"  {_label(config)}: dropped, {listed}")
            continue
        time = round(microseconds(works["flat"].call(table=trial), device), 2)
        progress(f"  {_label(config)}: {time:.1f} µs")
        if kernel.name not in best or time < best[kernel.name][0].microseconds:
            caveat = "" if kernel.is_exact(config) else f". It is not exact: {listed}"
            best[kernel.name] = Entry(shape, config, time), caveat
    if best:
        (_, config, time), caveat = min(best.values(), key=lambda found: found[0].microseconds)
        print(
            f"{case.batch}x{case.kv_len}: {time:.1f} µs with {_label(config)}{caveat}", flush=True
        )
    return [entry for entry, _ in best.values()]


def _save(path: Path, gpu: Device, entries: list[Entry]) -> None:
    """In one step, so that an interruption leaves the earlier table whole. A link is followed."""
    path = path.resolve()
    draft = path.with_name(f"{path.name}.{os.getpid()}.tmp")
    try:
        draft.write_text(TuningTable(gpu, entries)._text, encoding="utf-8")
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def tune(
    cases: list[Case],
    device: torch.device,
    backend: str | None,
    allowed: Collection[str],
    path: Path,
) -> int:
    gpu = describe_device(device)
    if refusal := triton_refusal(device, gpu.is_gpu):
        raise ValueError(f"there is nothing to tune without the Triton backend: {refusal}")
    entries = list(entries_for(TuningTable.load(path), gpu)) if path.exists() else []
    retuned, saved = {kernel.name for kernel in _kernels_of(backend)}, 0
    try:
        for case in cases:
            progress(f"[{saved + 1}/{len(cases)}] batch {case.batch}, length {case.kv_len}")
            if not (found := _tune_case(case, device, backend, allowed)):
                progress("No candidate passed the accuracy check.")
                return 1
            stale = [
                e
                for e in entries
                if e.shape == found[0].shape and (not backend or e.config.kernel in retuned)
            ]
            entries = [entry for entry in entries if entry not in stale] + found
            _save(path, gpu, entries)
            saved += 1
    finally:
        print(f"Saved {saved} of {len(cases)} shapes to {path}, for {gpu.name}.")
    return 0
