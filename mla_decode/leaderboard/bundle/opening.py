"""The single file's own text: its opening comment, settings and entry point, and its last lines."""

import json
from collections.abc import Sequence

from ...core.device import Device
from ...kernels.interface import Kernel
from .rows import row_source
from .settings import SplitRow

# The linker reads these to find what the text below uses. They are not written to the file.
OWN_IMPORTS = """\
from ...core.device import Device
from ..task import run_task
from .settings import SplitTable, check_settings
from .showing import preview_kernels, show_kernel
"""

_OPENING = '''\
#!POPCORN leaderboard amd-mixed-mla
#!POPCORN gpu MI355X

# The decode step of DeepSeek's multi-head latent attention. Written by `mla-decode bundle`.
# Edit the settings below. Running this file with `python` checks them, and lists each shape's
# kernel. That needs no GPU.
#
# Its kernels, the preferred first:
{kernels}

# ======== Settings ========

# The cache to read: "fp8", "bf16" or "mxfp4". None takes the first of those that the data holds.
KV_FORMAT = {kv_format}

# None allows every kernel, and a backend only its own.
# This file has {backends}.
BACKEND = {backend}

# A call takes the first row for its shape whose kernel is allowed, and can run it. With no such
# row, it takes the first kernel that can. More splits keep more CUs busy, and leave more to merge.
# aiter counts them for each sequence, the others for the whole batch. None is the kernel's default.
SPLITS = [
    # batch, kv_len, kernel, splits
{rows}]
{tuned_on}
# True writes each shape's kernel and splits to stderr, which the leaderboard's report shows.
SHOW_KERNEL = False


def custom_kernel(data, *, kv_format=KV_FORMAT, backend=BACKEND):
    """Attention for data = (q, kv_data, qo_indptr, kv_indptr, config), as (total_q, heads, 512)."""
    if SHOW_KERNEL:
        show_kernel(data, kv_format, backend, SPLIT_TABLE)
    return run_task(data, kv_format, backend, SPLIT_TABLE)


# ======== The rest is from mla_decode's modules, starting with `run_task` ========
'''

_TUNED_ON = """
# The rows are from a tuning table, and only a device of this name may run them. None allows any.
TUNED_ON = {!r}
"""

_ENDING = """\
check_settings(KV_FORMAT, BACKEND, SHOW_KERNEL)
SPLIT_TABLE = SplitTable(SPLITS, {device!r}{tuned_on})

if __name__ == "__main__":
    preview_kernels(KV_FORMAT, BACKEND, SPLIT_TABLE)
"""

_ABOUT_KERNELS = {
    "aiter": "AMD's assembly, for fp8. Not exact: it rounds Q and the softmax weights to fp8.",
    "gfx950": "Exact, in Triton's Gluon, for the MI350X and MI355X.",
    "portable": "Exact, in plain Triton, for any GPU.",
    "torch": "Exact and slow, in PyTorch, for any device.",
}


def _name_or_none(name: str | None) -> str:
    return "None" if name is None else json.dumps(name)


def opening(
    kv_format: str | None,
    backend: str | None,
    kernels: Sequence[Kernel],
    rows: Sequence[SplitRow],
    tuned_on: Device | None,
) -> str:
    """A device's name goes in by `repr`, so that a table's text stays text."""
    names = dict.fromkeys(kernel.name for kernel in kernels)
    backends = dict.fromkeys(backend for kernel in kernels for backend in kernel.backends)
    return _OPENING.format(
        kernels="\n".join(f"#   {name:<9} {_ABOUT_KERNELS[name]}" for name in names),
        kv_format=_name_or_none(kv_format),
        backends=", ".join(map(json.dumps, backends)),
        backend=_name_or_none(backend),
        rows="".join(f"    {row_source(row)},\n" for row in rows),
        tuned_on="" if tuned_on is None else _TUNED_ON.format(tuned_on.name),
    )


def ending(device: Device, is_tuned: bool) -> str:
    """What checks the settings when the file is imported. It needs all else to be defined."""
    return _ENDING.format(device=device, tuned_on=", TUNED_ON" * is_tuned)
