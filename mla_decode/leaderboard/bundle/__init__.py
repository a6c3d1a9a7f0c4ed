"""`mla-decode bundle`: writes the one file that the leaderboard takes.

- `opening` and `rows` write its settings.
- `settings` and `showing` run inside it: they read those, and say which kernel a shape takes.
- `contents` says what else it holds, and `linker` finds that in the package.
- `trimming` shortens the text, and `upload` holds it to the server's rules.
"""

import ast
import bisect
import warnings
from collections.abc import Sequence
from pathlib import Path

from ...kernels.interface import Kernel
from ...runtime.tuning import Tuning
from . import contents
from .linker import Linker, Section, check_names
from .opening import OWN_IMPORTS, ending, opening
from .rows import default_rows, tuned_rows
from .trimming import with_short_prose, without_methods, without_prose, without_type_hints
from .upload import BANNED_WORD, MOST_PACKED_CHARACTERS, check_upload, packed_size

ROOM_FOR_EDITS = 3_000  # packed characters, which is about 150 lines of code
ROOM_FOR_ROWS = 500  # all that is kept free where more would cost a kernel
_ROOT = Path(__file__).with_name(
    "submission.py"
)  # where the linker takes the file's own text to be
_PROSE_ENDS = (
    "# ======== To fit the server's limit, the rest has no docstrings or comments ========"
)


def _has_room(text: str, room: int = ROOM_FOR_EDITS) -> bool:
    return packed_size(text) + room <= MOST_PACKED_CHARACTERS


def _fit(start: str, sections: Sequence[Section], end: str) -> str:
    """The whole file, in which as many sections keep their prose as there is room for."""
    described, bare = [], []
    for path, summary, text in sections:
        title = f"# ---- {path.relative_to(contents.PACKAGE).as_posix()} ----"
        described.append(with_short_prose(f"{title}\n{_summary_line(summary)}\n{text}"))
        bare.append(f"{title}\n\n{without_prose(text)}")

    def with_bare(count: int) -> str:
        cut = len(sections) - count
        parts = [start, *described[:cut], *[_PROSE_ENDS] * bool(count), *bare[cut:], end]
        return "\n\n\n".join(parts)

    counts = range(len(sections))
    return with_bare(bisect.bisect_left(counts, True, key=lambda n: _has_room(with_bare(n))))


def _summary_line(summary: str) -> str:
    return "" if not summary or BANNED_WORD in summary.lower() else f"# {summary}\n"


def _check_methods(text: str) -> None:
    used = {node.attr for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Attribute)}
    if needed := sorted(used.intersection(contents.UNUSED_METHODS)):
        raise ValueError(f"cannot bundle: the file uses {needed}, which UNUSED_METHODS leaves out")


def _write(
    kv_format: str | None, backend: str | None, table: Tuning | None, allowed: Sequence[Kernel]
) -> str:
    """The text of a file that has no kernels but the `allowed` ones. It may be too large."""
    tuned_on = None if table is None else table._device
    device, kernels = tuned_on or contents.MI355X, allowed
    rows = [] if table is None else tuned_rows(table, kv_format, allowed)
    if backend is None:
        kernels = contents.choose_kernels(kv_format, allowed, device, [row.kernel for row in rows])
    if device.arch == "gfx950":
        rows += default_rows(kv_format or "fp8", kernels, device, rows)
    start = opening(kv_format, backend, kernels, rows, tuned_on)
    end = ending(device, is_tuned=table is not None)

    def read(path: Path) -> str:
        if path == _ROOT:
            return OWN_IMPORTS + start + end
        source = path.read_text(encoding="utf-8")
        return without_type_hints(without_methods(source, contents.UNUSED_METHODS))

    linker = Linker(read, contents.replacements(kernels))
    imports, sections = linker.link(_ROOT, contents.READING_ORDER)
    return _fit(f"{start}\n{imports}", sections, f"# ---- The settings take effect ----\n\n{end}")


def bundle(kv_format: str | None, backend: str | None, table: Tuning | None) -> str:
    """The text of the file. The arguments are its first settings, and decide its kernels."""
    allowed = contents.kernels_of_backend(backend)
    if {kernel.name for kernel in allowed} == {"aiter"} and kv_format not in (None, "fp8"):
        raise ValueError(f"backend {backend!r} needs format fp8, not {kv_format}")
    text = _write(kv_format, backend, table, allowed)
    named = [] if table is None else [row.kernel for row in tuned_rows(table, kv_format, allowed)]
    if backend is None and "portable" in named and not _has_room(text, ROOM_FOR_ROWS):
        spare = min("portable", "gfx950", key=named.count)
        warnings.warn(
            f"The leaderboard has no room for both exact kernels, so the file lacks {spare!r}. "
            "Any shape that it won takes its next fastest kernel.",
            stacklevel=2,
        )
        text = _write(kv_format, backend, table, [k for k in allowed if k.name != spare])
    check_names(text)
    _check_methods(text)
    check_upload(text)
    return text
