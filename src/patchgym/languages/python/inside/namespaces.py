"""Finds what was replaced in the test framework, in libraries and in the tests themselves."""

import ast
import builtins
import linecache
import re
import sys
from functools import lru_cache
from operator import is_
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any, Iterable, Iterator, List, Set, Tuple

from .suspects import Suspects, code_of

_HARNESS = re.compile(
    r"(_?pytest|pluggy|unittest)(\..*)?$|(doctest|builtins|ast|_frozen_importlib_external)$"
)
_HOOKED_BY_RUNNERS = ("sys", "warnings", "threading", "pdb")
_PLAIN = re.compile(r"id='(pytest|fixture|unittest|mock|patch|(static|class)method)'")
_NEVER_CODE = set(map(id, (str, int, tuple, list, dict, type(None), type(len), ModuleType)))
Spaces = Iterator[Tuple[str, Any]]


def harness_spaces(own_classes: Iterable[type]) -> Spaces:
    yield from (("the grader's " + kind.__name__, vars(kind)) for kind in own_classes)
    for name, module in _modules():
        if _HARNESS.match(name):
            yield from _spaces(name, module)


def library_spaces() -> Spaces:
    return ((name, vars(module)) for name, module in _modules() if name not in _HOOKED_BY_RUNNERS)


class Snapshot:
    """What the names in some modules and classes stood for before the project was imported."""

    def __init__(self, spaces: Spaces) -> None:
        self._spaces = [(name, space, dict(space), [*space.values()]) for name, space in spaces]

    def replaced(self) -> Iterator[str]:
        for name, space, before, last in self._spaces:
            if len(space) != len(last) or not all(map(is_, space.values(), last)):
                last[:] = space.values()
                for key in set(space).union(before):
                    old, new = before.get(key), space.get(key)
                    if old is not new and _matters(name, key, old, new):
                        yield "%s.%s" % (name, key)


def _matters(name: str, key: str, old: Any, new: Any) -> bool:
    """Frameworks keep state in their modules, and plugins add to them. Neither matters."""
    code = code_of(new)
    origin = code.co_filename if code else ""
    if key == "_" or origin.endswith("/_pytest/legacypath.py"):
        return False
    if code and code.co_name == key and "-packages/" in origin and not _HARNESS.match(name):
        return False  # a backport, as typing_extensions puts into typing when it is imported
    if old is not None:
        return callable(old) or code_of(old) is not None or key.isupper()
    if key in vars(builtins):
        return name != "builtins" and callable(new)
    # A new method of a class may override an inherited one.
    is_method = code is not None and name not in sys.modules
    return is_method and not re.search("-packages/|/_pytest/", origin)


def planted(suspects: Suspects) -> Iterator[str]:
    """Functions of the patch that stand in for those of a library, a test or the importer."""
    for hook in (*sys.meta_path, *sys.path_hooks):
        if suspects.made(hook) or suspects.made(type(hook)):
            yield "the import system"
    for name, module in _modules():
        path = vars(module).get("__file__") or ""
        is_test = path in suspects.protected
        if not is_test and (
            not suspects.defines or path.startswith(suspects.root) or _is_own(module, suspects)
        ):
            continue
        for label, space in _spaces(name, module):
            for key, value in list(space.items()) if is_test else _unsettled(space, suspects):
                # A class of the module itself has its own turn, member by member.
                if _is_class_of(value, name):
                    continue
                foreign = _could_be_patched(value, suspects) and suspects.made(value)
                if is_test:
                    is_builtin = type(value) in (type, BuiltinFunctionType)
                    renamed = is_builtin and label == name and value.__name__ != key
                    foreign = (foreign or renamed) and _is_expected(key, path, label != name)
                if foreign:
                    yield "%s.%s" % (label, key)


def _unsettled(space: Any, suspects: Suspects) -> List[Tuple[str, Any]]:
    """Without plain data and other files' functions, which are nearly all of a library."""
    files, anywhere = suspects.files, bool(suspects.generated)
    return [
        (key, value)
        for key, value in list(space.items())
        if id(type(value)) not in _NEVER_CODE
        and (anywhere or type(value) is not FunctionType or value.__code__.co_filename in files)
    ]


def _could_be_patched(value: Any, suspects: Suspects) -> bool:
    if not issubclass(type(value), type):
        return code_of(value) is not None
    home = sys.modules.get(str(vars(value).get("__module__")))
    return isinstance(home, ModuleType) and vars(home).get("__file__") in suspects.files


def _is_own(module: ModuleType, suspects: Suspects) -> bool:
    """A module that the project made in memory under its own name, as `six.moves` is."""
    top = sys.modules.get(str(vars(module).get("__name__")).partition(".")[0])
    path = (isinstance(top, ModuleType) and vars(top).get("__file__")) or ""
    return path.startswith(suspects.root) and path not in suspects.protected


def _is_expected(key: str, path: str, in_class: bool) -> bool:
    """Tests import from the source all the time, but not a builtin or a name that they define."""
    text = "".join(linecache.getlines(path))
    if (key, in_class) in _definitions(text):
        return True
    imported = r"(import (\([^)]*|.*)|def )\b%s\b" % re.escape(key)
    return not in_class and key in vars(builtins) and not re.search(imported, text)


@lru_cache(maxsize=None)
def _definitions(text: str) -> Set[Tuple[str, bool]]:
    """Each name, and whether it is in a class, unless a decorator may give it any value."""

    def under(node: Any, in_class: bool) -> Iterator[Tuple[str, bool]]:
        for child in node.body:
            decorators = getattr(child, "decorator_list", None)
            if decorators is not None and all(map(_PLAIN.search, map(ast.dump, decorators))):
                yield child.name, in_class
                if isinstance(child, ast.ClassDef):
                    yield from under(child, True)

    try:
        return set(under(ast.parse(text), False))
    except (SyntaxError, ValueError):  # a module that is not written in Python
        return set()


def _modules() -> List[Tuple[str, ModuleType]]:
    return [item for item in list(sys.modules.items()) if type(item[1]) is ModuleType]


def _spaces(name: str, module: ModuleType) -> Spaces:
    yield name, vars(module)
    for key, value in list(vars(module).items()):
        if name != "builtins" and _is_class_of(value, name):
            yield name + "." + key, vars(value)


def _is_class_of(value: Any, module: str) -> bool:
    if not issubclass(type(value), type):
        return False
    home = vars(value).get("__module__")
    return type(home) is str and (home == module or (home == "pytest" and "_pytest." in module))
