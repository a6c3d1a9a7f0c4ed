"""The leaderboard's shapes on cold caches, beside the installed peers and a pure read."""

from collections.abc import Sequence

from mla_decode.core.device import default_device
from mla_decode.leaderboard.inputs import BENCHMARK_SHAPES
from mla_decode.leaderboard.task import TASK_FORMATS
from mla_decode.reference import relative_error
from mla_decode.tools.timing import microseconds, read_microseconds
from mla_decode.tools.workload import Case, Workload

from .report import Figures, entrants, run_comparison

SUITES = {name: [Case(*shape, name) for shape in BENCHMARK_SHAPES] for name in TASK_FORMATS}


def measure(case: Case, left_out: Sequence[str]) -> Figures:
    """Ours take the task's own input. The peers need pages, so ours is timed on those too."""
    device, figures = default_device(), {}
    task, paged = Workload(case, device), Workload(case._replace(addressing="paged"), device)
    runs = entrants(paged.case, left_out)
    works = {name: task if name in ("mla_decode", "portable") else paged for name in runs}
    runs["mla_decode, paged"], works["mla_decode, paged"] = Workload.call, paged
    for name, prepare in runs.items():
        call = prepare(works[name])
        figures[name] = microseconds(call, device), relative_error(call(), works[name].expected)
    return {**figures, "Read": (read_microseconds(task.bytes_read(), device), None)}


if __name__ == "__main__":
    run_comparison(__doc__, SUITES, measure)
