"""Takes doctests from the trusted text of a module, and runs them on the patched module."""

import ast
import base64
import os
from contextlib import suppress
from typing import Any, Dict, Iterator, List, Tuple


def trust_doctests(sources: Dict[str, str]) -> None:
    """`sources` maps a path to its trusted bytes, in base64."""
    import doctest

    trusted = {os.path.realpath(path): source for path, source in sources.items()}
    find = doctest.DocTestFinder.find

    def find_trusted(self: Any, module: Any, *args: Any, **kwargs: Any) -> List[Any]:
        path = os.path.realpath(getattr(module, "__file__", None) or ".")
        if path not in trusted:
            return find(self, module, *args, **kwargs)
        tests = {}
        with suppress(ValueError):  # the patch wrote an example that doctest cannot read
            tests = {test.name: test for test in find(self, module, *args, **kwargs)}
        versions: Dict[str, List[Any]] = {}
        tree = ast.parse(base64.b64decode(trusted[path]))
        for name, text, line in _docstrings(tree, module.__name__):
            test = doctest.DocTestParser().get_doctest(text, vars(module), name, path, line)
            versions.setdefault(name, []).append(test)
        for name, candidates in versions.items():
            # A name may be defined twice, as in the branches of an `if`.
            current = tests[name].examples if name in tests else None
            same = [test for test in candidates if _texts(test.examples) == _texts(current)]
            tests[name] = (same or candidates)[0]
        return sorted(tests.values())

    doctest.DocTestFinder.find = find_trusted  # type: ignore[method-assign, assignment]


def _texts(examples: Any) -> List[Tuple[str, str]]:
    return [(example.source, example.want) for example in examples or ()]


def _docstrings(node: Any, name: str) -> Iterator[Tuple[str, str, int]]:
    if isinstance(node, (ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)):
        name += "." + node.name
    if isinstance(node, (ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)):
        text = ast.get_docstring(node, clean=False)
        if text and ">>>" in text:
            yield name, text, node.body[0].lineno - 1
    if not isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef, ast.expr)):
        for child in ast.iter_child_nodes(node):
            yield from _docstrings(child, name)
