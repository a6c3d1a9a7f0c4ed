"""`mla-decode bundle`: the leaderboard's single file, with only what its settings can reach."""

from collections.abc import Sequence
from pathlib import Path

from ..kernels.interface import Kernel
from ..runtime.registry import KERNELS
from ..runtime.table_file import is_offered
from ..runtime.tuning import Entry, Tuning
from .linker import link
from .task import TASK_FORMATS
from .upload import check_upload

_PACKAGE = Path(__file__).parents[1]
_HEADER = '''\
#!POPCORN leaderboard amd-mixed-mla
#!POPCORN gpu MI355X
"""MLA decode. Written by `mla-decode bundle` from mla_decode's modules, which have the docs."""

'''
_BUNDLED_KERNELS = "aiter", "gfx950", "portable", "torch"

_UNUSED_METHODS = (
    "candidates", "contenders", "launch_on", "is_exact", "__getnewargs__", "token_bytes",
)  # fmt: skip


def _reachable_entries(table: Tuning, formats: Sequence[str], backend: str | None) -> list[Entry]:
    """Each shape's fastest; and if that is aiter's, which refuses many calls, the next too."""
    names = {kernel.name for kernel in KERNELS if not backend or backend in kernel.backends}
    kept, settled = [], set()
    for entry in table._entries:
        shape, kernel = entry.shape._replace(addressing=None), entry.config.kernel
        is_task = entry.shape[5:] in ((576, None, None), (576, "contiguous", None))
        if is_task and shape.kv_format in formats and shape not in settled:
            if kernel in names and kernel in _BUNDLED_KERNELS and is_offered(entry, table._device):
                kept.append(entry)
                settled |= set() if kernel == "aiter" else {shape}
    return kept


def _choose_kernels(
    kv_format: str | None, backend: str | None, table: Tuning | None
) -> list[Kernel]:
    """Those that the table names, and as few others as leave no call of the task unserved."""
    kernels = [
        k for k in KERNELS if k.name in _BUNDLED_KERNELS and (not backend or backend in k.backends)
    ]
    if not kernels:
        raise ValueError(f"backend {backend!r} is for NVIDIA, and the leaderboard's GPU is AMD's")
    if kernels[0].name == "aiter" and backend is not None and kv_format not in (None, "fp8"):
        raise ValueError(f"backend {backend!r} needs format fp8, not {kv_format}")
    if backend is not None:
        return kernels
    names = {"portable", "aiter" if kv_format in (None, "fp8") else "gfx950"}
    if table is None or not table._device.is_gpu:
        names.add("torch")
    names |= {entry.config.kernel for entry in table._entries} if table else set()
    return [k for k in kernels if k.name in names and "aiter-dynamic" not in k.backends]


def _registry_source(kernels: Sequence[Kernel]) -> str:
    lines = ['"""The kernels in this file, the preferred first."""']
    made = []
    for kernel in kernels:
        kind, dynamic = type(kernel), getattr(kernel, "dynamic", None)
        lines.append(f"from .{kind.__module__.removeprefix(_PACKAGE.name)} import {kind.__name__}")
        made.append(f"{kind.__name__}({'' if dynamic is None else f'dynamic={dynamic}'})")
    backends = tuple(sorted({backend for kernel in kernels for backend in kernel.backends}))
    return "\n".join([*lines, f"KERNELS = ({', '.join(made)},)", f"BACKENDS = {backends!r}"])


def _table_source(table: Tuning) -> str:
    """Values go in by `repr`, so a table's text stays text."""
    tilings = list(dict.fromkeys(entry.config.tiling for entry in table._entries))
    rows = (
        (*shape[:5], config.kernel, tilings.index(config.tiling), config.partitions, time)
        for shape, config, time in table._entries
    )
    return "\n".join([
        f"_TUNED_TILINGS = {tilings!r}",
        "# Format, heads, query tokens, batch, length; kernel, tiling, partitions; microseconds.",
        "_TUNED_ROWS = [", *(f" {row!r}," for row in rows), "]",
        f"TABLE = Tuning({table._device!r}, [",
        "    Entry(Shape(*row[:5]), Config(row[5], _TUNED_TILINGS[row[6]], row[7]), row[8])",
        "    for row in _TUNED_ROWS",
        "])",
    ])  # fmt: skip


_ENTRY_POINT = '''\
"""This file's settings, and the entry point."""
from ..core.device import Device
from ..kernels.interface import Config, Tiling
from ..problem.call import Shape
from ..runtime.tuning import Entry, Tuning
from .task import run_task
{table}
def custom_kernel(data, *, kv_format={kv_format!r}, backend={backend!r}):
    return run_task(data, kv_format, backend, TABLE)
'''


def bundle(kv_format: str | None, backend: str | None, table: Tuning | None) -> str:
    formats = TASK_FORMATS + ("fp16", "fp8_fnuz")
    wanted = [name for name in formats if kv_format is None or name[:3] == kv_format[:3]]
    if table is not None:
        table = Tuning(table._device, _reachable_entries(table, wanted, backend))
    kernels = _choose_kernels(kv_format, backend, table)
    settings = {"kv_format": kv_format, "backend": backend, "table": "TABLE = None"}
    if table is not None:
        settings["table"] = _table_source(table)

    root, catalog = _PACKAGE / "leaderboard" / "settings.py", _PACKAGE / "formats" / "catalog.py"
    sources = {
        root: _ENTRY_POINT.format_map(settings),
        _PACKAGE / "runtime" / "registry.py": _registry_source(kernels),
        catalog: catalog.read_text(encoding="utf-8").replace(", *PACKED_FORMATS)", ")"),
    }
    unused = _UNUSED_METHODS + ("takes",) * (table is None)
    text = _HEADER + link(root, "custom_kernel", sources, unused)
    check_upload(text)
    return text
