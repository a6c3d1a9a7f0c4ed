"""mla_decode beside the installed peers and a pure read, on cold caches. Prints Markdown."""

import argparse
import collections
import functools
import json
import statistics
from pathlib import Path
from typing import NamedTuple

import torch
import triton

from mla_decode import custom_kernel, generate_input
from mla_decode.inputs import BENCHMARK_SHAPES
from mla_decode.reference import relative_error
from mla_decode.tools.timing import BYTES_PER_TOKEN, microseconds, read_microseconds
from mla_decode.tools.workload import progress, task_answer

from .peers import installed_peers


class Job(NamedTuple):
    batch: int
    kv_len: int
    heads: int = 16
    q_len: int = 1

    def label(self) -> str:
        length = self.kv_len if self.kv_len % 1024 else f"{self.kv_len // 1024}k"
        rows = "" if self[2:] == (16, 1) else f", {self.heads} heads x {self.q_len}"
        return f"{self.batch}/{length}{rows}"


SUITES = {
    "leaderboard": (("fp8", "bf16", "mxfp4"), [Job(*shape) for shape in BENCHMARK_SHAPES]),
    "other-shapes": (
        ("fp8",),
        [Job(batch, kv_len) for batch in (1, 7, 100, 133, 300) for kv_len in (300, 3000, 20000)],
    ),
    "more-rows": (
        ("fp8", "bf16"),
        [Job(64, 4096, *rows) for rows in ((32, 1), (16, 2), (128, 1), (128, 2))],
    ),
}


def run_suite(suite: str) -> dict[str, list[tuple[float, float | None]]]:
    """For each decoder and format, each job's time and error."""
    formats, jobs = SUITES[suite]
    results: dict[str, list[tuple[float, float | None]]] = collections.defaultdict(list)
    for kv_format in formats:
        for job in jobs:
            progress(f"{kv_format} {job.label()}")
            data = generate_input(
                job.batch, job.q_len, job.kv_len, heads=job.heads, formats=[kv_format]
            )
            expected, device = task_answer(data, kv_format), data[0].device
            peers = installed_peers(kv_format, job.heads * job.q_len)
            calls = {"mla_decode": functools.partial(custom_kernel, data)} | {
                name: prepare(data, kv_format) for name, prepare in peers.items()
            }
            for name, call in calls.items():
                error = relative_error(call(), expected)
                results[f"{name}, {kv_format}"].append((microseconds(call, device), error))
            size = job.batch * job.kv_len * BYTES_PER_TOKEN[kv_format]
            results[f"Read, {kv_format}"].append((read_microseconds(size, device), None))
    return {name: row for name, row in results.items() if len(row) == len(jobs)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suite", nargs="+", choices=SUITES, default=["leaderboard"])
    parser.add_argument("--json", type=Path, metavar="FILE", help="for `benchmarks.chart`")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this needs a GPU")
    device = (
        f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton {triton.__version__}"
    )
    print(device)
    saved: dict[str, object] = {"device": device}
    for suite in options.suite:
        labels, results = [job.label() for job in SUITES[suite][1]], run_suite(suite)
        print(f"\n| µs | {' | '.join(labels)} | Geomean | Error |\n{'|---' * (len(labels) + 3)}|")
        times = {name: [time for time, _ in row] for name, row in results.items()}
        for name, row in results.items():
            cells = [f"{t:.1f}" for t in (*times[name], statistics.geometric_mean(times[name]))]
            errors = torch.tensor([error for _, error in row if error is not None])
            worst = f"{errors.max():.1e}" if len(errors) else ""
            print(f"| {name} | {' | '.join(cells)} | {worst} |", flush=True)
        saved[suite] = {"shapes": labels, "microseconds": times}
        if options.json is not None:
            options.json.write_text(json.dumps(saved, indent=1))


if __name__ == "__main__":
    main()
