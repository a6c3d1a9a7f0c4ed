"""Finds the top-level definitions that some names can reach, in an order that Python can run.

A definition is taken whole or not at all. The modules that are reached must import from each other
as `from .module import name`, and the public names that are taken from them must differ.
"""

import ast
import builtins
import collections
import dis
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from types import CodeType
from typing import NamedTuple

_BLOCKS = ast.FunctionDef, ast.ClassDef


class Section(NamedTuple):
    """What is taken from one module."""

    path: Path
    summary: str  # the first line of the module's docstring
    text: str


class _Statement(NamedTuple):
    text: str  # with the comments above it
    binds: frozenset[str]  # none for a statement that is run for its effect
    uses: frozenset[str]
    uses_on_import: frozenset[str]  # those outside the bodies of functions
    is_block: bool


def _walk_outside(node: ast.AST, scopes: tuple[type, ...]) -> Iterator[ast.AST]:
    """As `ast.walk`, but without the bodies of these kinds of node."""
    yield node
    body = getattr(node, "body", []) if isinstance(node, scopes) else []
    for child in ast.iter_child_nodes(node):
        if child not in body:
            yield from _walk_outside(child, scopes)


def _names_in(nodes: Iterable[ast.AST]) -> frozenset[str]:
    return frozenset(node.id for node in nodes if isinstance(node, ast.Name))


def _bound_names(statement: ast.stmt) -> frozenset[str]:
    """The module's names that this statement gives a value."""
    nodes, names = list(_walk_outside(statement, _BLOCKS)), set()
    counters = [node.target for node in nodes if isinstance(node, ast.comprehension)]
    local = [name for counter in counters for name in ast.walk(counter)]
    for node in nodes:
        if isinstance(node, _BLOCKS):
            names.add(node.name)
        elif isinstance(node, ast.alias):
            names.add(node.asname or node.name.split(".")[0])
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store) and node not in local:
            names.add(node.id)
    return frozenset(names)


class _Module:
    def __init__(self, path: Path, source: str) -> None:
        tree, lines = ast.parse(source), source.splitlines()
        self.path = path
        self.summary = (ast.get_docstring(tree) or "").partition("\n")[0]
        self.origins: dict[str, Path] = {}  # where its names from the package are defined
        self.imports: dict[str, tuple[str | None, str]] = {}  # other names: module and clause
        self.statements: list[_Statement] = []

        own_import_lines: set[int] = set()
        for node in ast.walk(tree):
            if isinstance(node, ast.ImportFrom) and node.level:
                self._add_own_import(path, node)
                stop = node.end_lineno or node.lineno
                stop += lines[stop : stop + 1] == [""]
                own_import_lines |= set(range(node.lineno - 1, stop))
        stop = 0
        for node in tree.body:
            start, stop = stop, node.end_lineno or node.lineno
            if isinstance(node, ast.Import | ast.ImportFrom):
                for alias in () if getattr(node, "level", 0) else node.names:
                    name = alias.asname or alias.name.split(".")[0]
                    self.imports[name] = getattr(node, "module", None), ast.unparse(alias)
            elif not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):
                kept = (lines[at] for at in range(start, stop) if at not in own_import_lines)
                statement = _Statement(
                    text="\n".join(kept).strip(),
                    binds=_bound_names(node),
                    uses=_names_in(ast.walk(node)),
                    uses_on_import=_names_in(_walk_outside(node, (ast.FunctionDef,))),
                    is_block=isinstance(node, _BLOCKS),
                )
                self.statements.append(statement)

    def _add_own_import(self, path: Path, node: ast.ImportFrom) -> None:
        target = path.parents[node.level - 1].joinpath(*(node.module or "").split("."))
        target = target / "__init__.py" if target.is_dir() else target.with_suffix(".py")
        if any(alias.asname for alias in node.names):
            raise ValueError(f"{path.name}: cannot bundle `{ast.unparse(node)}`")
        self.origins |= {alias.name: target for alias in node.names}

    def replace(self, new: "_Module") -> None:
        """Each of the new definitions takes the place of the one that has its name."""
        for statement in new.statements:
            places = [at for at, old in enumerate(self.statements) if old.binds == statement.binds]
            if not places:
                names = sorted(statement.binds)
                raise ValueError(f"cannot bundle: {self.path.name} has no {names} to replace")
            self.statements[places[-1]] = statement
        self.origins |= new.origins
        self.imports |= new.imports


class Linker:
    def __init__(self, read: Callable[[Path], str], replacements: Mapping[Path, str]) -> None:
        """`read` gives a module's source. `replacements` redefine some of a module's names."""
        self._read, self._replacements = read, replacements
        self._modules: dict[Path, _Module] = {}

    def _module(self, path: Path) -> _Module:
        if path not in self._modules:
            module = self._modules[path] = _Module(path, self._read(path))
            module.replace(_Module(path, self._replacements.get(path, "")))
        return self._modules[path]

    def _reach(self, path: Path, names: Iterable[str], reached: dict[Path, set[str]]) -> None:
        """Adds these names of a module to `reached`, with every name that they use."""
        module = self._module(path)
        if path not in reached:
            reached[path] = set()
            for effect in (statement for statement in module.statements if not statement.binds):
                self._reach(path, effect.uses, reached)
        for name in sorted(names):
            if name in module.origins:
                self._reach(module.origins[name], [name], reached)
            elif name not in reached[path]:
                reached[path].add(name)
                for statement in module.statements:
                    if name in statement.binds:
                        self._reach(path, statement.uses, reached)

    def link(self, root: Path, first: Iterable[Path] = ()) -> tuple[str, list[Section]]:
        """The imports and the sections that the module `root` needs. Its own is not among them.

        The modules and folders `first` come as early as they can. Only what a module uses while it
        is imported has to come before it, since a function looks up its names when it is called.
        """
        reached: dict[Path, set[str]] = {}
        self._reach(root, {n for s in self._module(root).statements for n in s.uses}, reached)
        seen, taken_from = {root}, dict[Path, list[_Statement]]()

        def place(path: Path) -> None:
            if path not in seen:
                seen.add(path)
                module = self._module(path)
                taken = [s for s in module.statements if s.binds & reached[path] or not s.binds]
                earlier: dict[Path, set[str]] = {}
                self._reach(path, {name for s in taken for name in s.uses_on_import}, earlier)
                for other in earlier:
                    place(other)
                if taken:
                    taken_from[path] = taken

        for path in [*(p for start in first for p in reached if p.is_relative_to(start)), *reached]:
            place(path)
        return self._import_lines(reached), self._sections(taken_from)

    def _sections(self, taken_from: Mapping[Path, list[_Statement]]) -> list[Section]:
        """A private name that several modules define gets each one's folder and name added."""
        names = {path: {n for s in taken for n in s.binds} for path, taken in taken_from.items()}
        counts = collections.Counter(itertools.chain(*names.values()))
        sections = []
        for path, taken in taken_from.items():
            text = _join(taken)
            for name in names[path]:
                if name.startswith("_") and counts[name] > 1:
                    text = _rename(text, name, f"{name}_{path.parent.name}_{path.stem.strip('_')}")
            sections.append(Section(path, self._module(path).summary, text))
        return sections

    def _import_lines(self, reached: Mapping[Path, set[str]]) -> str:
        clauses: dict[str | None, set[str]] = collections.defaultdict(set)
        for path, names in reached.items():
            imports = self._module(path).imports
            for source, clause in (imports[name] for name in names & imports.keys()):
                clauses[source].add(clause)
        lines = sorted(f"import {clause}" for clause in clauses.pop(None, ()))
        lines += sorted(f"from {m} import {', '.join(sorted(c))}" for m, c in clauses.items())
        return "\n".join(lines)


def _join(statements: list[_Statement]) -> str:
    """Functions and classes get two blank lines around them."""
    text = statements[0].text
    for before, statement in itertools.pairwise(statements):
        text += "\n" * (3 if before.is_block or statement.is_block else 1) + statement.text
    return text


def _rename(source: str, old: str, new: str) -> str:
    """Attributes, strings and comments stay as they are.

    This reads the tree, as before Python 3.12 an f-string is one token, with its names inside.
    """
    lines, places = source.encode().splitlines(), []  # a node's column counts bytes
    for node in ast.walk(ast.parse(source)):
        if old in (getattr(node, field, None) for field in ("id", "name", "arg")):
            places.append((node.lineno - 1, node.col_offset))  # type: ignore[attr-defined]
        elif isinstance(node, ast.Global | ast.Nonlocal) and old in node.names:
            places.append((node.lineno - 1, node.col_offset))
    for row, column in sorted(places, reverse=True):
        rest = re.sub(rf"\b{old}\b", new, lines[row][column:].decode(), count=1)
        lines[row] = lines[row][:column] + rest.encode()
    return b"\n".join(lines).decode()


def _global_reads(code: CodeType) -> Iterator[str]:
    """The names that this code, and any within it, looks up in its module.

    `symtable` cannot tell: from Python 3.12 it takes a top-level comprehension's names for such.
    """
    steps = list(dis.get_instructions(code))
    own = {step.argval for step in steps if step.opname == "STORE_NAME"}  # as in a class's body
    for step in steps:
        if step.opname in ("LOAD_GLOBAL", "LOAD_FROM_DICT_OR_GLOBALS") or (
            step.opname == "LOAD_NAME" and step.argval not in own
        ):
            yield step.argval
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _global_reads(constant)


def check_names(text: str) -> None:
    """Raises ValueError if a linked file gives one name two meanings, or none."""
    bindings: collections.Counter[str] = collections.Counter()
    plainly_imported = set[str]()  # `import a.b` and `import a.c` agree on what `a` is
    for statement in ast.parse(text).body:
        if isinstance(statement, ast.Import) and not statement.names[0].asname:
            plainly_imported |= _bound_names(statement)
        else:
            bindings.update(_bound_names(statement))
    bindings.update(plainly_imported)
    if clashes := sorted(name for name, count in bindings.items() if count > 1):
        raise ValueError(f"cannot bundle: {clashes} are each defined more than once")

    used = set(_global_reads(compile(text, "submission.py", "exec", optimize=0)))
    unknown = used - bindings.keys() - vars(builtins).keys()
    if undefined := sorted(name for name in unknown if not name.startswith("__")):
        raise ValueError(f"cannot bundle: nothing defines {undefined}")
