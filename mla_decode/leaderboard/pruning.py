"""Takes out of source text what the bundle can do without. The source is as ruff formats it."""

import ast
from collections.abc import Collection


def _header_stop(lines: list[str], node: ast.FunctionDef) -> int:
    """Comments above the body's first statement belong to the body."""
    stop = node.body[0].lineno - 1
    while lines[stop - 1].lstrip().startswith("#"):
        stop -= 1
    return stop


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
