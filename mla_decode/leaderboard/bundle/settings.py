"""Checks the settings at the top of the single file, and gives the dispatcher their rows."""

import warnings
from typing import Any, NamedTuple

from ...core.device import Device
from ...formats.catalog import FORMATS
from ...kernels.fallback import Missing
from ...kernels.interface import Config, Kernel
from ...problem.describe import Problem
from ...runtime.registry import BACKENDS, KERNELS
from ..inputs import BENCHMARK_SHAPES
from ..task import TASK_FORMATS


class SplitRow(NamedTuple):
    """A row of SPLITS. The fields that have defaults come from a dict at the row's end."""

    batch: int
    kv_len: int
    kernel: str
    splits: int | None  # None leaves the count to the kernel
    kv_format: str | None = None  # None matches any
    heads: int = 16
    q_len: int = 1
    tiling: Any = None  # None leaves it to the kernel


def _require_choice(setting: str, value: Any, choices: tuple[Any, ...]) -> None:
    """Raises an error that names the setting, unless its value is one of the choices."""
    if value not in choices:
        raise ValueError(f"{setting} must be one of {choices} in this file, not {value!r}")


def check_settings(kv_format: Any, backend: Any, show_kernel: Any) -> None:
    """Raises an error that names the first of these settings that is wrong."""
    _require_choice("KV_FORMAT", kv_format, (None, *TASK_FORMATS))
    _require_choice("BACKEND", backend, (None, *BACKENDS))
    _require_choice("SHOW_KERNEL", show_kernel, (False, True))
    only_aiter = all(k.name == "aiter" for k in KERNELS if backend in (None, *k.backends))
    if only_aiter and kv_format not in (None, "fp8"):
        raise ValueError(f"KV_FORMAT is {kv_format!r}, but BACKEND leaves only aiter, for 'fp8'")


def _read_row(given: Any, device: Device) -> SplitRow:
    """Checks one row of SPLITS, as it was typed."""
    where, optional = f"SPLITS, row {given!r}", tuple(SplitRow._field_defaults)
    if not isinstance(given, (tuple, list)) or len(given) not in (4, 5):
        raise ValueError(f"{where}: a row must be (batch, kv_len, kernel, splits)")
    more = given[4] if len(given) == 5 else {}
    if not isinstance(more, dict) or not more.keys() <= set(optional):
        raise ValueError(f"{where}: a fifth item must be a dict with keys among {optional}")
    row = SplitRow._make([*given[:4], *(SplitRow._field_defaults | more).values()])
    for field in "batch", "kv_len", "splits", "heads", "q_len":
        count = getattr(row, field)
        if (type(count) is not int or count < 1) and (field, count) != ("splits", None):
            raise ValueError(f"{where}: {field} must be a whole number above 0, not {count!r}")
    kernels, formats = {k.name: k for k in KERNELS}, tuple({f.name: f for f in FORMATS})
    _require_choice(f"{where}: the kernel", row.kernel, tuple(kernels))
    _require_choice(f"{where}: kv_format", row.kv_format, (None, *formats))
    if not more and row[:2] not in BENCHMARK_SHAPES:
        warnings.warn(f"{where}: the leaderboard has no such shape", stacklevel=2)
    if row.tiling is None:
        return row
    offered = kernels[row.kernel].tilings(row.kv_format or "fp8", device)
    _require_choice(f"{where}: tiling", row.tiling, (None, *map(tuple, offered)))
    return row._replace(tiling=offered[offered.index(row.tiling)])


def runs_if_installed(kernel: Kernel, problem: Problem) -> bool:
    """Whether the kernel can run this call, or could but for missing software."""
    # aiter's `refusal` would import it, which is slow and can start a build.
    refusal = getattr(kernel, "call_refusal", kernel.refusal)(problem)
    return refusal is None or isinstance(refusal, Missing)


class SplitTable:
    """SPLITS, in the place of the package's tuning table."""

    def __init__(self, rows: Any, device: Device, tuned_on: Any = None) -> None:
        """`device` is the one that the rows were written for."""
        if not isinstance(rows, (list, tuple)):
            raise ValueError(f"SPLITS must be a list of rows, not a {type(rows).__name__}")
        if not (tuned_on is None or (tuned_on and isinstance(tuned_on, str))):
            raise ValueError(f"TUNED_ON must be a device's name or None, not {tuned_on!r}")
        self.device, self.tuned_on = device._replace(name=tuned_on or device.name), tuned_on
        self.rows = [_read_row(row, device) for row in rows]
        cases = [row._replace(splits=None, tiling=None) for row in self.rows]
        for at, case in enumerate(cases):
            if case in cases[:at]:
                raise ValueError(f"SPLITS, row {rows[at]!r}: an earlier row always wins over it")

    def configs(self, problem: Problem) -> list[Config]:
        """What the rows for this call's shape ask for, in their order."""
        shape, here, configs = problem.shape, problem.variant.device.name, []
        if self.tuned_on not in (None, here):
            raise ValueError(f"TUNED_ON is {self.tuned_on!r}, but this device is {here!r}")
        for row in self.rows:
            sizes = {name: getattr(row, name) for name in ("batch", "kv_len", "heads", "q_len")}
            if shape == shape._replace(**sizes) and row.kv_format in (None, shape.kv_format):
                kernel = next(kernel for kernel in KERNELS if kernel.name == row.kernel)
                if runs_if_installed(kernel, problem):  # the dispatcher warns of what is missing
                    usual = kernel.default_config(problem)
                    splits = row.splits or usual.partitions
                    configs.append(Config(row.kernel, row.tiling or usual.tiling, splits))
        return configs
