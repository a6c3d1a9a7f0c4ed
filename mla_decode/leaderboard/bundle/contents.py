"""What of the package goes into the single file: its kernels, and what it does without."""

from collections.abc import Collection, Sequence
from pathlib import Path

from ...core.device import Device
from ...kernels.interface import Kernel
from ...runtime.registry import KERNELS

PACKAGE = Path(__file__).parents[2]
MI355X = Device("AMD Instinct MI355X", "gfx950", 256)
_BUNDLED_KERNELS = {"aiter", "gfx950", "portable", "torch"}

# Modules and folders in the order of a call. Where room is short, the last lose their prose first.
READING_ORDER = [
    PACKAGE / module
    for module in (
        "leaderboard/task.py",
        "kernels/aiter/launch.py",
        "kernels/aiter/plan.py",
        "kernels/aiter/quantize_q.py",
        "kernels/aiter/library.py",
        "kernels/aiter",
        "runtime/dispatch.py",
        "leaderboard/bundle/settings.py",
        "kernels/gfx950/kernel.py",
        "kernels/gfx950",
        "kernels/portable/kernel.py",
        "kernels/portable",
        "kernels/common",
    )
]

# Only the tools, `warmup` and kernels that the file lacks call these. `bundle` checks that.
UNUSED_METHODS = "candidates", "contenders", "is_exact", "compile_together"

# These serve arguments and caches that the task does not have. Each becomes a function that raises.
_UNUSED_FUNCTIONS = {
    "kernels/portable/tilings.py": (
        "_nvidia_packed_tilings",
        "_amd_packed_tilings",
        "nearest_tiling",
    ),
    "problem/describe.py": ("_check_out", "_check_shard", "_describe_extra", "_describe_topk"),
    "problem/index_check.py": ("check_index_values",),
    "problem/overlap.py": ("measure_reaches", "refuse_overlap"),
    "runtime/dispatch.py": ("_WithFlashLse",),
}
_STUB = 'def {}(*_):\n    raise NotImplementedError("left out, as the task never needs it")\n'

# Definitions that the file has in another form, by their modules.
_REPLACED = {
    "formats/catalog.py": "FORMATS = (*PLAIN_FORMATS, MXFP4)",
    "kernels/aiter/plan.py": "MI355X_SPLITS = {}  # this file has them in SPLITS",
    "kernels/portable/packed.py": (
        "fetch_tile = None  # the task has no packed cache\nload_factors = None\nwiden_panel = None"
    ),
    "runtime/tuning.py": "def tuned_configs(table, problem):\n    return table.configs(problem)",
}


def kernels_of_backend(backend: str | None) -> list[Kernel]:
    """All that a file with this backend could carry, the preferred first."""
    names = {k.name for k in KERNELS if backend in (None, *k.backends)} & _BUNDLED_KERNELS
    if not names:
        raise ValueError(f"backend {backend!r} has no kernel for the leaderboard's GPU, AMD's")
    return [kernel for kernel in KERNELS if kernel.name in names]  # aiter comes in both its forms


def choose_kernels(
    kv_format: str | None, allowed: Sequence[Kernel], device: Device, tuned: Collection[str]
) -> list[Kernel]:
    """For a file without a backend: what the package takes on `device`, and the `tuned` kernels."""
    has_gfx950 = device.arch == "gfx950" and any(kernel.name == "gfx950" for kernel in allowed)
    names = {"gfx950" if has_gfx950 else "portable", *tuned}
    if device.arch == "gfx950" and kv_format in (None, "fp8"):
        names.add("aiter")
    if "portable" not in names or not device.is_gpu:  # one kernel has to take any call
        names.add("torch")
    return [kernel for kernel in allowed if kernel.name in names]


def _registry(kernels: Sequence[Kernel]) -> str:
    imports, made = [], []
    for kernel in kernels:
        kind, dynamic = type(kernel), getattr(kernel, "dynamic", None)
        imports.append(f"from .{kind.__module__.removeprefix(PACKAGE.name)} import {kind.__name__}")
        made.append(f"    {kind.__name__}({'' if dynamic is None else f'dynamic={dynamic}'}),")
    return "\n".join([*imports, "KERNELS = (", *made, ")"])


def replacements(kernels: Sequence[Kernel]) -> dict[Path, str]:
    """For the linker: the source of each definition that differs from the package's."""
    stubs = {module: "".join(map(_STUB.format, n)) for module, n in _UNUSED_FUNCTIONS.items()}
    sources = {**stubs, **_REPLACED, "runtime/registry.py": _registry(kernels)}
    return {PACKAGE / module: source for module, source in sources.items()}
