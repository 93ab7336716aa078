"""Finds the functions of a Python file."""

import ast
import warnings

from patchgym.languages.protocol import Function


def find_functions(path: str, data: bytes) -> list[Function]:
    try:
        with warnings.catch_warnings(action="ignore"):
            pending: list[tuple[str, ast.AST]] = [("", ast.parse(data))]
    except (SyntaxError, ValueError, RecursionError):
        return []
    found = []
    for prefix, node in pending:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            first = min([node.lineno, *(decorator.lineno for decorator in node.decorator_list)])
            found.append(Function(prefix + node.name, first, node.end_lineno or first))
        elif not isinstance(node, ast.expr):
            inner = f"{prefix}{node.name}." if isinstance(node, ast.ClassDef) else prefix
            pending += [(inner, child) for child in ast.iter_child_nodes(node)]
    return found
