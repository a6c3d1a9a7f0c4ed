"""Takes out of source text what does not run. The source must be as ruff formats it."""

import ast
import io
import re
import tokenize
from collections.abc import Collection, Iterator

from .upload import BANNED_WORD

_LINE_LENGTH = 100
_FOR_LINTERS = re.compile(r"# (fmt|noqa|type)\b")

Edit = tuple[int, int, list[str]]  # the lines from `start` up to `stop`, and what replaces them


def _apply(source: str, edits: list[Edit]) -> str:
    lines = source.splitlines()
    for start, stop, replacement in sorted(edits, reverse=True):
        lines[start:stop] = replacement
    return "\n".join(lines)


def _first_line(statement: ast.stmt) -> int:
    """Counted from 0. A definition starts with its decorators."""
    decorators = getattr(statement, "decorator_list", [])
    return (decorators[0] if decorators else statement).lineno - 1


def without_methods(source: str, names: Collection[str]) -> str:
    """The source less every method that has one of these names."""
    lines, edits = source.splitlines(), list[Edit]()
    for owner in ast.walk(ast.parse(source)):
        for method in owner.body if isinstance(owner, ast.ClassDef) else ():
            if isinstance(method, ast.FunctionDef) and method.name in names:
                start = _first_line(method)
                edits.append((start - (lines[start - 1] == ""), method.end_lineno or 0, []))
    return _apply(source, edits)


def _comma_ends(line: str) -> list[int]:
    """The column behind each comma that is outside a string."""
    tokens = tokenize.generate_tokens(io.StringIO(line).readline)
    return [token.end[1] for token in tokens if token.exact_type == tokenize.COMMA]


def _signature(function: ast.FunctionDef) -> list[str]:
    """Its lines, with only the annotations that Triton reads."""
    for parameter in ast.walk(function.args):
        if isinstance(parameter, ast.arg) and parameter.annotation is not None:
            if not ast.unparse(parameter.annotation).endswith("constexpr"):
                parameter.annotation = None
    indent, parameters = " " * function.col_offset, ast.unparse(function.args)
    if len(whole := f"{indent}def {function.name}({parameters}):") <= _LINE_LENGTH:
        return [whole]
    lines = [f"{indent}def {function.name}("]
    start = 0
    for stop in [*_comma_ends(parameters), len(parameters)]:
        piece, start = parameters[start:stop].strip(), stop
        if len(lines) == 1 or len(f"{lines[-1]} {piece}") > _LINE_LENGTH:
            lines.append(f"{indent}   ")
        lines[-1] += f" {piece}"
    return [*lines, f"{indent}):"]


def without_type_hints(source: str) -> str:
    """The source with bare signatures. Their hints would bring in types that nothing else uses."""
    lines, edits = source.splitlines(), list[Edit]()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.FunctionDef):
            first = node.body[0]
            stop = _first_line(first)
            if not lines[first.lineno - 1][: first.col_offset].strip():  # not `def f(): ...`
                while lines[stop - 1].lstrip()[:1] in ("#", ""):
                    stop -= 1
                edits.append((node.lineno - 1, stop, _signature(node)))
    return _apply(source, edits)


def _docstrings(source: str) -> Iterator[tuple[Edit, str]]:
    """For each docstring, the edit that deletes it, and its first paragraph as a docstring."""
    lines = source.splitlines()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and ast.get_docstring(node):
            start, stop = node.body[0].lineno - 1, node.body[0].end_lineno or 0
            summary, more, _ = "\n".join(lines[start:stop]).partition("\n\n")
            if node.body[1:]:  # a body that is only a docstring has to keep it
                yield (start, stop, []), summary + '"""' * bool(more)


def _without_comments(source: str, matching: re.Pattern[str]) -> str:
    """Each comment is cut from where the pattern first matches in it."""
    edits = list[Edit]()
    for token in tokenize.generate_tokens(io.StringIO(source).readline):
        if token.type == tokenize.COMMENT and (found := matching.search(token.string)):
            row, column = token.start
            rest = token.line[: column + found.start()].rstrip()
            edits.append((row - 1, row, [rest] if rest else []))
    return _apply(source, edits)


def with_short_prose(source: str) -> str:
    """The source with its comments, and with each docstring's summary."""
    edits = [
        (start, stop, [] if BANNED_WORD in summary.lower() else [summary])
        for (start, stop, _), summary in _docstrings(source)
    ]
    return _without_comments(_apply(source, edits), _FOR_LINTERS)


def without_prose(source: str) -> str:
    """The source less its comments and docstrings."""
    edits = [deletion for deletion, _ in _docstrings(source)]
    return _without_comments(_apply(source, edits), re.compile("#"))
