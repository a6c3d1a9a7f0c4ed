"""Joins what a piece of code can reach in the package into one text, comments included.

The modules that it reaches must import from each other as `from .module import name`, and what it
takes from them must have names that differ.
"""

import ast
import builtins
import collections
import functools
import re
import symtable
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from .pruning import prune_definitions

_FOR_LINTERS = re.compile(r"  # (fmt|noqa|type): .*")


class _Definition(NamedTuple):
    text: str  # with the comments above it
    uses: frozenset[str]
    is_block: bool


def _bound_names(node: ast.stmt) -> list[str]:
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        return [node.name]
    targets = getattr(node, "targets", [getattr(node, "target", None)])
    return [n.id for t in targets if t for n in ast.walk(t) if isinstance(n, ast.Name)]


class _Module:
    def __init__(self, path: Path, source: str) -> None:
        tree, lines = ast.parse(source), source.splitlines()
        self.origins: dict[str, Path] = {}  # of names from the package
        self.imports: dict[str, tuple[str | None, str]] = {}  # of others: module, clause
        self.eager: list[Path] = []  # modules that must come first
        self.definitions: dict[str, _Definition] = {}
        dropped: set[int] = set()
        for node in ast.walk(tree):
            if isinstance(node, ast.ImportFrom) and node.level:
                self._add_own_import(path, node, node in tree.body)
                stop = node.end_lineno or node.lineno
                dropped |= set(range(node.lineno - 1, stop + (lines[stop : stop + 1] == [""])))
        start = 0
        for node in tree.body:
            stop = node.end_lineno or node.lineno
            if isinstance(node, ast.Import | ast.ImportFrom) and not getattr(node, "level", 0):
                for alias in node.names:
                    name = alias.asname or alias.name.split(".")[0]
                    self.imports[name] = getattr(node, "module", None), ast.unparse(alias)
            text = "\n".join(lines[at] for at in range(start, stop) if at not in dropped)
            uses = frozenset(n.id for n in ast.walk(node) if isinstance(n, ast.Name))
            is_block = isinstance(node, ast.FunctionDef | ast.ClassDef)
            definition = _Definition(_FOR_LINTERS.sub("", text).strip(), uses, is_block)
            self.definitions |= dict.fromkeys(_bound_names(node), definition)
            start = stop

    def _add_own_import(self, path: Path, node: ast.ImportFrom, eager: bool) -> None:
        if any(alias.asname for alias in node.names):
            raise ValueError(f"{path.name}: cannot bundle `{ast.unparse(node)}`")
        target = path.parents[node.level - 1].joinpath(*(node.module or "").split("."))
        target = target / "__init__.py" if target.is_dir() else target.with_suffix(".py")
        self.origins |= {alias.name: target for alias in node.names}
        self.eager += [target] * eager


def _undefined_names(text: str) -> set[str]:
    def scopes(table: symtable.SymbolTable) -> Iterator[symtable.SymbolTable]:
        yield table
        for child in table.get_children():
            yield from scopes(child)

    top = symtable.symtable(text, "bundle", "exec")
    bound = {s.get_name() for s in top.get_symbols() if s.is_assigned() or s.is_imported()}
    used = {s.get_name() for t in scopes(top) for s in t.get_symbols() if s.is_global()}
    return {name for name in used - bound - vars(builtins).keys() if not name.startswith("__")}


def link(
    root: Path,
    name: str,
    sources: Mapping[Path, str],
    unused_methods: Collection[str],
) -> str:
    """The definition of `name` in the module `root`, after all that it needs.

    `sources` take the place of files. `unused_methods` are left out.
    """

    @functools.cache
    def module_at(path: Path) -> _Module:
        source = sources.get(path) or path.read_text(encoding="utf-8")
        return _Module(path, prune_definitions(source, unused_methods))

    kept: dict[Path, set[str]] = collections.defaultdict(set)
    imports: dict[str | None, set[str]] = collections.defaultdict(set)
    owners: dict[str, set[object]] = collections.defaultdict(set)

    def reach(path: Path, wanted: str) -> None:
        module = module_at(path)
        if wanted in module.definitions and wanted not in kept[path]:
            kept[path].add(wanted)
            owners[wanted].add(path)
            for used in sorted(module.definitions[wanted].uses):
                reach(path, used)
        elif wanted in module.origins:
            reach(module.origins[wanted], wanted)
        elif wanted in module.imports:
            source, clause = module.imports[wanted]
            imports[source].add(clause)
            owners[wanted].add(source)

    def in_order(path: Path, seen: set[Path]) -> Iterator[Path]:
        if path not in seen:
            seen.add(path)
            for earlier in module_at(path).eager:
                yield from in_order(earlier, seen)
            yield path

    reach(root, name)
    if clashes := sorted(name for name, places in owners.items() if len(places) > 1):
        raise ValueError(f"cannot bundle: {clashes} mean different things in different modules")
    lines = sorted(f"import {clause}" for clause in imports.pop(None, ()))
    lines += sorted(f"from {m} import {', '.join(sorted(used))}" for m, used in imports.items())
    text, seen = "\n".join(lines), set[Path]()
    for path in [p for start in [*list(kept)[1:], root] for p in in_order(start, seen)]:
        module, after_block = module_at(path), False
        if taken := dict.fromkeys(d for n, d in module.definitions.items() if n in kept[path]):
            text += f"\n\n# == {path.relative_to(root.parents[1]).as_posix()}"
        for definition in taken:
            text += "\n" * (2 if definition.is_block or after_block else 1) + definition.text
            after_block = definition.is_block
    if undefined := _undefined_names(text):
        raise ValueError(f"cannot bundle: nothing defines {sorted(undefined)}")
    return text + "\n"
