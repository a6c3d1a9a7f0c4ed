"""`mla-decode validate`: check and race every kernel on this GPU, each in a child process."""

import functools
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from ..kernels.fallback import Missing
from ..leaderboard.inputs import BENCHMARK_SHAPES
from ..leaderboard.task import TASK_FORMATS
from ..runtime.dispatch import choose
from ..runtime.registry import BACKENDS, KERNELS
from .info import describe_setup
from .isolation import Crash, Worker
from .report import Outcome, Report
from .timing import microseconds, read_microseconds
from .values import STDOUT, write_output
from .workload import SCORE_KINDS, Case, Workload, check_size, progress, within_limits

_SPARSE_CASES = [
    Case(8, 8192, "v3.2", 16, 1, "topk"),
    Case(64, 8192, "v3.2", 16, 2, "topk"),
    Case(32, 8192, "v3.2", 64, 1, "topk"),
    Case(64, 8192, "v3.2", 128, 2, "topk"),
    Case(64, 8192, "v4", 16, 2, "topk", topk=128, extra_format="v4", extra_topk=1024, sink=True),
    Case(64, 8192, "v4", 64, 2, "topk", topk=128, extra_format="v4", extra_topk=512, sink=True),
    Case(64, 8192, "v4", 128, 2, "topk", topk=128, extra_format="v4", extra_topk=1024, sink=True),
    Case(
        64, 8192, "v4.1-fp8", 16, 2, "topk", topk=128, extra_format="v4.1-fp4", extra_topk=1024,
        sink=True,
    ),
]  # fmt: skip
# What the others leave out: pages, lengths that differ, causal masks, many heads, other formats.
_OTHER_CASES = [
    Case(9, 1500, "bf16", 128, 1, "paged", ragged=True),
    Case(9, 1500, "fp8", 16, 4, "paged", page_size=16, ragged=True, sink=True),
    Case(9, 1500, "mxfp4", 8, 3, "indices", ragged=True),
    Case(9, 1500, "fp16", 20, 1, "paged", ragged=True),
    Case(9, 1500, "v3.2-no-rope", 16, 1, "topk", ragged=True),
    Case(9, 1500, "mxfp4-no-rope", 16, 1, "topk", ragged=True),
    Case(9, 1500, "v4-fnuz", 16, 1, "topk", topk=128, extra_format="v4", sink=True),
]


def _resized(case: Case, batch: int, kv_len: int) -> Case:
    topk, extra_topk = min(case.topk, kv_len), min(case.extra_topk, kv_len)
    return case._replace(batch=batch, kv_len=kv_len, topk=topk, extra_topk=extra_topk)


def suites(shapes: Sequence[tuple[int, int]]) -> dict[str, list[Case]]:
    """The calls, by title. Any `shapes` replace the leaderboard's, and the first all others'."""
    found = {
        f"The leaderboard, {name}": [Case(*shape, name) for shape in shapes or BENCHMARK_SHAPES]
        for name in TASK_FORMATS
    }
    for title, cases in ("Sparse models", _SPARSE_CASES), ("Other calls", _OTHER_CASES):
        found[title] = [_resized(case, *shapes[0]) if shapes else case for case in cases]
    return {title: list(dict.fromkeys(cases)) for title, cases in found.items()}


@functools.lru_cache(maxsize=1)  # backends follow each other on one case
def _workloads(case: Case, device: torch.device) -> dict[str, Workload]:
    _workloads.cache_clear()  # frees the last case's memory before this one's is taken
    return {scores: Workload(case, device, scores) for scores in SCORE_KINDS}


def measure(case: Case, device: torch.device, backend: str, timed: bool) -> Outcome:
    """This is what runs in the child process."""
    works = _workloads(case, device)
    problem = works["flat"].problem(backend)
    try:
        kernel, config = choose(problem, None)
    except ValueError as error:
        causes = [kernel.refusal(problem) for kernel in KERNELS if backend in kernel.backends]
        missing = [cause for cause in causes if isinstance(cause, Missing)]
        cause = missing[0] if missing else str(error).partition(": ")[2]
        return Outcome(case, backend, "refused", detail=cause)
    errors = {scores: work.error(backend=backend) for scores, work in works.items()}
    exact = kernel.is_exact(config)
    if not within_limits(errors, exact):
        return Outcome(case, backend, "WRONG", kernel.name, errors)
    times = None
    if timed:
        time = microseconds(works["flat"].call(backend=backend), device)
        times = time, read_microseconds(works["flat"].bytes_read(), device)
    return Outcome(case, backend, "ok" if exact else "inexact", kernel.name, errors, times)


def _outcomes(
    case: Case, device: torch.device, backends: Sequence[str], worker: Worker
) -> Iterator[Outcome]:
    try:
        check_size(case, device)
    except ValueError as error:
        yield from (Outcome(case, backend, "refused", detail=str(error)) for backend in backends)
        return
    for backend in backends:
        timed = device.type == "cuda" and backend != "torch"
        try:
            yield worker.run(measure, case, device, backend, timed)
        except Crash as crash:
            ending, printed = crash.args
            yield Outcome(case, backend, "CRASHED", detail=f"It ended with {ending}.\n{printed}")


def validate(
    cases: dict[str, list[Case]],
    device: torch.device,
    backend: str | None,
    timeout: float,
    path: Path,
) -> int:
    # Every kernel of "triton" also has a backend of its own.
    backends = [backend] if backend else [name for name in BACKENDS if name != "triton"]
    report = Report(describe_setup(device), sum(map(len, cases.values())) * len(backends))
    # A file is rewritten after each result, in case the machine goes down. A pipe cannot be.
    keeps_drafts = path != STDOUT and (path.is_file() or not path.exists())
    try:
        with Worker(timeout) as worker:
            for title, suite in cases.items():
                for case in suite:
                    progress(f"[{report.done}/{report.planned}] {case.label}")
                    for outcome in _outcomes(case, device, backends, worker):
                        report.add(title, outcome)
                        if outcome.verdict != "refused":
                            progress(f"  {outcome.backend}: {outcome.verdict}")
                        if keeps_drafts:
                            write_output(path, report.markdown())
    finally:
        write_output(path, report.markdown())
        progress(f"{report.summary()} The report is in {path}.")
    return 0 if report.passed else 1
