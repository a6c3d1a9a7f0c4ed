"""The rows of SPLITS that a new file starts with: a tuning table's, then the package's defaults."""

import itertools
from collections.abc import Sequence

from ...core.device import Device
from ...kernels.interface import Kernel
from ...runtime.table_file import is_offered
from ...runtime.tuning import Tuning
from .settings import SplitRow
from .showing import benchmark_problems

# The formats, as tables name them, that each of the task's can turn out to be.
_TABLE_FORMATS = {"fp8": ("fp8", "fp8_fnuz"), "bf16": ("bf16", "fp16"), "mxfp4": ("mxfp4",)}


def tuned_rows(table: Tuning, kv_format: str | None, kernels: Sequence[Kernel]) -> list[SplitRow]:
    """Each shape's fastest entry; and the next after aiter's, since aiter refuses many calls."""
    formats = [
        n for key, names in _TABLE_FORMATS.items() if kv_format in (None, key) for n in names
    ]
    entries = [
        entry
        for entry in table._entries
        if entry.shape.kv_format in formats
        and (entry.shape.key_width, entry.shape.extra_format) == (576, None)
        and entry.shape.addressing in (None, "contiguous")
        and entry.config.kernel in [kernel.name for kernel in kernels]
        and is_offered(entry, table._device)
    ]
    # As in the package, an entry for this very addressing comes before one for any.
    entries.sort(key=lambda entry: entry.shape.addressing is None)
    entries.sort(key=lambda entry: (formats.index(entry.shape.kv_format), entry.shape[1:5]))
    rows = []
    for _, group in itertools.groupby(entries, key=lambda entry: entry.shape[:5]):
        fastest, *others = group
        exact = [entry for entry in others if entry.config.kernel != "aiter"]
        for shape, config, _ in [fastest, *exact[: fastest.config.kernel == "aiter"]]:
            first_four = shape.batch, shape.kv_len, config.kernel, config.partitions
            rest = shape.kv_format, shape.heads, shape.q_len, config.tiling
            rows.append(SplitRow(*first_four, *rest))
    return rows


def default_rows(
    kv_format: str, kernels: Sequence[Kernel], device: Device, tuned: Sequence[SplitRow]
) -> list[SplitRow]:
    """What the first kernel does on `device` with the leaderboard's shapes that are not `tuned`."""
    kernel = next(kernel for kernel in kernels if kv_format == "fp8" or kernel.name != "aiter")
    if kernel.name == "torch":  # it does not split
        return []
    listed = [(row.kv_format, row.heads, row.q_len, row.batch, row.kv_len) for row in tuned]
    return [
        SplitRow(p.shape.batch, p.shape.kv_len, kernel.name, kernel.default_config(p).partitions)
        for p in benchmark_problems(kv_format, device)
        if p.shape[:5] not in listed
    ]


def row_source(row: SplitRow) -> str:
    """The row as a person would type it."""
    fields = row._replace(tiling=row.tiling and tuple(row.tiling))._asdict()
    more = {key: fields[key] for key, usual in row._field_defaults.items() if fields[key] != usual}
    # These strings are names of kernels, formats and tilings, so none of them holds a quote.
    return repr((*row[:4], more) if more else row[:4]).replace("'", '"')
