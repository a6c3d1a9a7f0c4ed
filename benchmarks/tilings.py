"""The portable kernel's tilings for packed caches, raced by the method of `benchmarks.graph`.

A column is named by its tokens, rows and warps. "portable" is the default among them.
"""

import functools
from collections.abc import Callable, Sequence

from mla_decode import TuningTable
from mla_decode.kernels.interface import Config
from mla_decode.kernels.portable import PortableKernel
from mla_decode.kernels.triton_compat import Binary, compile_together
from mla_decode.runtime.tuning import Entry
from mla_decode.tools.workload import Case, Workload

from .graph import SUITES, race, workload_of
from .peers import Call
from .report import Figures, entrants, run_comparison


def tiling_entrants(work: Workload) -> dict[str, Callable[[Workload], Call]]:
    """One for each other tiling that has as many rows as the default, compiled side by side."""
    kernel, problem = PortableKernel(), work.problem("portable")
    default = kernel.default_tiling(problem.variant, problem.shape.rows)
    runners: dict[str, Callable[[Workload], Call]] = {}
    binaries: list[Binary] = []
    for tiling in kernel.usable_tilings(problem.variant):
        if tiling.block_m == default.block_m:
            config = Config(kernel.name, tiling, kernel.default_partitions(problem, tiling))
            binaries += kernel.prepare(problem, config).binaries
            table = TuningTable(problem.variant.device, [Entry(problem.shape, config, 1.0)])
            name = ", ".join(map(str, tiling[:3])) + ", non-temporal" * tiling.non_temporal
            if tiling != default:
                runners[name] = functools.partial(Workload.call, backend="portable", table=table)
    compile_together(binaries)
    return runners


def measure(case: Case, left_out: Sequence[str]) -> Figures:
    work = workload_of(case)
    return race(work, entrants(case, left_out) | tiling_entrants(work))


if __name__ == "__main__":
    packed = {name: cases for name, cases in SUITES.items() if cases[0].addressing == "topk"}
    run_comparison(__doc__, packed, measure)
