"""Takes out of source text what the bundle can do without. The source is as ruff formats it."""

import ast
import operator
from collections.abc import Callable, Collection, Mapping
from typing import Any

_UNKNOWN = object()
_COMPARISONS: dict[type, Callable[[Any, Any], bool]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Is: operator.is_,
    ast.IsNot: operator.is_not,
    ast.In: lambda item, items: item in items,
}


def _value(node: ast.expr, facts: Mapping[str, Any]) -> Any:
    """A fact is the value of an expression, such as `S.addressing`, wherever that is written."""
    if (text := ast.unparse(node)) in facts:
        return facts[text]
    match node:
        case ast.Constant(value):
            return value
        case ast.Tuple(items) if all(isinstance(item, ast.Constant) for item in items):
            return ast.literal_eval(node)
        case ast.UnaryOp(ast.Not(), operand) if (value := _value(operand, facts)) is not _UNKNOWN:
            return not value
        case ast.Compare(left, [how], [right]) if type(how) in _COMPARISONS:
            sides = _value(left, facts), _value(right, facts)
            return _UNKNOWN if _UNKNOWN in sides else _COMPARISONS[type(how)](*sides)
        case ast.BoolOp(how, parts):
            values, decisive = [_value(part, facts) for part in parts], isinstance(how, ast.Or)
            if any(value is not _UNKNOWN and bool(value) == decisive for value in values):
                return decisive
            return _UNKNOWN if _UNKNOWN in values else not decisive
    return _UNKNOWN


def _header_stop(lines: list[str], node: ast.If | ast.FunctionDef) -> int:
    """Comments above the body's first statement belong to the body."""
    stop = node.body[0].lineno - 1
    while lines[stop - 1].lstrip().startswith("#"):
        stop -= 1
    return stop


def _decided(lines: list[str], node: ast.If, holds: bool) -> list[str]:
    """What takes the place of the statement's lines."""
    indent, stop = " " * node.col_offset, node.body[-1].end_lineno
    body, rest = lines[_header_stop(lines, node) : stop], lines[stop : node.end_lineno]
    if lines[node.lineno - 1].lstrip().startswith("elif"):
        return [f"{indent}else:", *body] if holds else rest
    if not holds and rest and rest[0].lstrip().startswith("elif"):
        return [rest[0].replace("elif", "if", 1), *rest[1:]]
    return [line.removeprefix("    ") for line in (body if holds else rest[1:])]


def prune_branches(source: str, facts: Mapping[str, Any]) -> str:
    lines = source.splitlines()
    for parent in ast.walk(ast.parse(source)):
        if isinstance(parent, ast.IfExp) and (value := _value(parent.test, facts)) is not _UNKNOWN:
            before = lines[parent.lineno - 1][: parent.col_offset]
            after = lines[(parent.end_lineno or 0) - 1][parent.end_col_offset :]
            taken = ast.unparse(parent.body if value else parent.orelse)
            lines[parent.lineno - 1 : parent.end_lineno] = [before + taken + after]
            return prune_branches("\n".join(lines), facts)
        for block in getattr(parent, "body", None), getattr(parent, "orelse", None):
            for node in block if isinstance(block, list) else ():
                if isinstance(node, ast.If) and (value := _value(node.test, facts)) is not _UNKNOWN:
                    kept = _decided(lines, node, bool(value))
                    if not kept and block == [node] and "elif" not in lines[node.lineno - 1]:
                        kept = [" " * node.col_offset + "pass"]
                    lines[node.lineno - 1 : node.end_lineno] = kept
                    return prune_branches("\n".join(lines), facts)
    return source


def prune_definitions(source: str, unused_methods: Collection[str]) -> str:
    """Without these methods, docstrings, and what only a type checker reads."""
    lines: list[str | None] = [*source.splitlines(), None]
    for node in ast.walk(ast.parse(source)):
        if (
            isinstance(node, ast.FunctionDef | ast.ClassDef)
            and ast.get_docstring(node)
            and node.body[1:]
        ):
            start, stop = node.body[0].lineno - 1, node.body[0].end_lineno or 0
            stop += lines[stop] == ""
            lines[start:stop] = [None] * (stop - start)
        if isinstance(node, ast.Assert) and node.lineno == node.end_lineno:
            lines[node.lineno - 1] = None
        if isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Attribute):
            if line := lines[node.lineno - 1]:
                lines[node.lineno - 1] = line.replace(f": {ast.unparse(node.annotation)}", "", 1)
        if not isinstance(node, ast.FunctionDef):
            continue
        if node.col_offset and node.name in unused_methods:
            first = min([node.lineno, *(line.lineno for line in node.decorator_list)]) - 1
            first -= lines[first - 1] == ""
            lines[first : node.end_lineno] = [None] * ((node.end_lineno or 0) - first)
        elif node.body[0].lineno > node.lineno and lines[node.lineno - 1] is not None:
            for parameter in ast.walk(node.args):
                if isinstance(parameter, ast.arg) and parameter.annotation is not None:
                    if not ast.unparse(parameter.annotation).endswith("constexpr"):
                        parameter.annotation = None
            start, stop = node.lineno - 1, _header_stop(source.splitlines(), node)
            lines[start:stop] = [None] * (stop - start)
            lines[start] = f"{' ' * node.col_offset}def {node.name}({ast.unparse(node.args)}):"
    return "\n".join(line for line in lines if line is not None)
