"""Finds the functions of a Python file."""

import ast
import threading
import warnings

from patchgym.languages.protocol import Function

_PARSING = threading.Lock()


def parse(code: str | bytes) -> ast.Module:
    """Without warnings. In CPython 3.11, two threads that parse at once can get a SystemError."""
    with _PARSING, warnings.catch_warnings(action="ignore"):
        return ast.parse(code)


def _parse(data: bytes) -> ast.Module | None:
    try:
        return parse(data)
    except (SyntaxError, ValueError, RecursionError):
        return None


def parses(path: str, data: bytes) -> bool:
    return _parse(data) is not None


def find_functions(path: str, data: bytes) -> list[Function]:
    pending: list[tuple[str, ast.AST]] = [("", module)] if (module := _parse(data)) else []
    found = []
    for prefix, node in pending:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            first = min([node.lineno, *(decorator.lineno for decorator in node.decorator_list)])
            found.append(Function(prefix + node.name, first, node.end_lineno or first))
        elif not isinstance(node, ast.expr):
            inner = f"{prefix}{node.name}." if isinstance(node, ast.ClassDef) else prefix
            pending += [(inner, child) for child in ast.iter_child_nodes(node)]
    return found
