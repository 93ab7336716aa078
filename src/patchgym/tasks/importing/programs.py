"""What the datasets of one-file programs share: an environment, and tests that import them."""

import ast
import symtable
import warnings
from functools import cache

from patchgym.environments.sources import EMPTY, clean_tree
from patchgym.languages.python.functions import parse
from patchgym.records import Environment
from patchgym.tasks.importing.reasons import Skip


@cache
def toolchain(language: str) -> Environment:
    """Each task carries its own files, so one build serves all of a language."""
    digest = clean_tree(EMPTY).digest
    return Environment(source=EMPTY, tree_digest=digest, language=language, rules=2)


def parse_python(code: str, what: str) -> ast.Module:
    try:
        with warnings.catch_warnings(action="ignore"):
            symtable.symtable(code, what, "exec")  # it finds errors that the parser lets pass
            return parse(code)
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise Skip("malformed", f"{what} is not valid Python: {error}") from None


def import_line(module: str, program: str, tests: ast.AST) -> str:
    """Only what the tests take from the right program. With `*`, a patch could redefine `abs`."""
    parse_python(program, "the program")
    with warnings.catch_warnings(action="ignore"):
        symbols = symtable.symtable(program, module, "exec").get_symbols()
    defined = {each.get_name() for each in symbols if each.is_assigned() or each.is_imported()}
    nodes = list(ast.walk(tests))
    used = {node.id for node in nodes if isinstance(node, ast.Name)}
    own = {node.asname or node.name for node in nodes if isinstance(node, ast.alias)}
    if not (names := sorted(defined & used - own)):
        raise Skip("malformed", "a test uses nothing that the program defines")
    return f"from {module} import {', '.join(names)}"
