"""`mla-decode bundle`: the package's own source, joined into the leaderboard's single file.

Modules are joined as text, so comments survive. That needs imports within the package to be
`from .module import name`, without aliases, and top-level names to be unique across modules.
"""

import ast
import collections
import pprint
from collections.abc import Iterator
from pathlib import Path

from ..table import TuningTable, table_to_dict

_PACKAGE = Path(__file__).parents[1]
_ROOT_MODULE = _PACKAGE / "leaderboard.py"
_LEFT_OUT = _PACKAGE / "backends" / "hopper_launch.py"  # and the NVIDIA kernel that it imports
_MOST_BYTES = 100_000
_BANNED_WORD = "stream"
_HEADER = '''\
#!POPCORN leaderboard amd-mixed-mla
#!POPCORN gpu MI355X
"""Exact MLA decode. Written by `mla-decode bundle` from the modules of mla_decode."""
'''


def _imported_path(node: ast.ImportFrom, importer: Path) -> Path:
    if node.module is None or any(name.asname for name in node.names):
        raise ValueError(f"{importer.name}: cannot bundle `{ast.unparse(node)}`")
    return importer.parents[node.level - 1].joinpath(*node.module.split(".")).with_suffix(".py")


def _own_imports(tree: ast.Module) -> list[ast.ImportFrom]:
    return [node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom) and node.level]


def _in_import_order(path: Path, seen: set[Path]) -> Iterator[tuple[Path, str, ast.Module]]:
    if path not in seen:
        seen.add(path)
        source = path.read_text(encoding="utf-8")
        tree = ast.parse(source)
        for node in _own_imports(tree):
            yield from _in_import_order(_imported_path(node, path), seen)
        yield path, source, tree


def _defined_names(tree: ast.Module) -> Iterator[str]:
    for node in tree.body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            yield from map(ast.unparse, targets)


def _without(source: str, nodes: list[ast.stmt]) -> str:
    """The source less these statements, and less the blank line after each."""
    lines = [*source.splitlines(), ""]
    dropped = set()
    for node in nodes:
        stop = node.end_lineno or node.lineno
        dropped |= set(range(node.lineno - 1, stop + (lines[stop] == "")))
    return "\n".join(line for at, line in enumerate(lines) if at not in dropped).strip()


def _settings(kv_format: str | None, backend: str | None, table: TuningTable | None) -> str:
    """Values go in by `repr`, so a table's text stays text."""
    lines = ["# ---- Settings ----", "", "HOPPER_KERNEL_PRESENT = False"]
    chosen = {"kv_format": kv_format, "backend": backend}
    keywords = [f"{name}={value!r}" for name, value in chosen.items() if value is not None]
    if table is not None:
        literal = pprint.pformat(table_to_dict(table), width=240, sort_dicts=False)
        lines.append(f"TUNING_TABLE = table_from_dict(\n{literal}\n)")
        keywords.append("table=TUNING_TABLE")
    if keywords:
        lines.append(f"custom_kernel = functools.partial(custom_kernel, {', '.join(keywords)})")
    return "\n".join(lines)


def bundle(kv_format: str | None, backend: str | None, table: TuningTable | None) -> str:
    if backend in ("aiter", "aiter-dynamic") and kv_format not in (None, "fp8"):
        raise ValueError(f"backend {backend!r} needs format fp8, not {kv_format}")
    sections, plain_imports = [], set()
    from_imports: dict[str | None, set[str]] = collections.defaultdict(set)
    names: collections.Counter[str] = collections.Counter()
    for path, source, tree in _in_import_order(_ROOT_MODULE, {_LEFT_OUT}):
        imports: list[ast.stmt] = [*_own_imports(tree)]
        for node in tree.body:
            if isinstance(node, ast.Import):
                plain_imports.add(ast.unparse(node))
                imports.append(node)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                from_imports[node.module].update(map(ast.unparse, node.names))
                imports.append(node)
        names.update(_defined_names(tree))
        banner = f"# ---- {path.relative_to(_PACKAGE).as_posix()} ----"
        sections.append(f"{banner}\n{_without(source, imports)}")
    if repeated := [name for name, count in names.items() if count > 1]:
        raise ValueError(f"cannot bundle: more than one module defines {repeated}")

    hoisted = sorted(plain_imports) + sorted(
        f"from {module} import {', '.join(sorted(used))}" for module, used in from_imports.items()
    )
    parts = [_HEADER + "\n" + "\n".join(hoisted), *sections, _settings(kv_format, backend, table)]
    text = "\n\n\n".join(parts) + "\n"
    if _BANNED_WORD in text.lower():
        raise ValueError(f"the bundle would hold {_BANNED_WORD!r}, which the leaderboard rejects")
    if (size := len(text.encode())) >= _MOST_BYTES:
        raise ValueError(
            f"the bundle would have {size} bytes, and must stay under {_MOST_BYTES}: "
            "use a table with fewer shapes"
        )
    return text
