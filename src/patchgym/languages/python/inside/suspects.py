"""Tells the patch's code from the tests' code and from everything else."""

import functools
import os
import re
import sys
from importlib.machinery import PathFinder
from types import CodeType, FunctionType, MethodType
from typing import Any, Dict, List, Optional, Set


class Suspects:
    def __init__(self, root: str, lines: Dict[str, Optional[List[int]]], protected: List[str]):
        self.root = root
        self.files = {root + path: added and set(added) for path, added in lines.items()}
        self.protected = {root + path for path in protected}
        self.is_reference = None in lines.values()
        self.generated: Set[CodeType] = set()
        # Most fixes define no function, which spares the search for theirs in every library.
        self.defines = not hasattr(sys, "addaudithook")

    def notice(self, code: Any) -> None:
        """`code` is about to run, as that of every imported module does."""
        if isinstance(code, CodeType) and code.co_filename in self.files:
            self.defines |= self.wrote(code, code.co_firstlineno)
            for constant in code.co_consts:
                self.notice(constant)

    def adopt(self, code: Any) -> None:
        """Code that the patch hands to `exec` is the patch's, whatever file name it claims."""
        if isinstance(code, CodeType):
            self.generated.add(code)
            self.defines = True
            for constant in code.co_consts:
                self.adopt(constant)

    def wrote(self, code: CodeType, line: int) -> bool:
        added = self.files.get(code.co_filename, ())
        return added is None or line in added or bool(self.generated and code in self.generated)

    def made(self, value: Any) -> bool:
        """Whether the patch defined this function, or a method of this class."""
        members = vars(value).values() if issubclass(type(value), type) else [value]
        codes = filter(None, map(code_of, members))
        return any(self.wrote(code, code.co_firstlineno) for code in codes)

    def shadowed(self) -> List[str]:
        """Top-level modules of the patch that `import` finds in place of installed ones."""
        outside = [entry for entry in sys.path if not (entry + os.sep).startswith(self.root)]
        paths = (re.sub(r"^(src|lib)/", "", self.short(path)) for path in self.files)
        tops = {re.split(r"[/.]", path)[0] for path in paths}
        specs = filter(None, (PathFinder.find_spec(top, outside) for top in tops))
        return [
            spec.name
            for spec in specs
            if spec.has_location and not os.path.realpath(str(spec.origin)).startswith(self.root)
        ]

    def short(self, path: str) -> str:
        return os.path.relpath(path, self.root) if path.startswith(self.root) else path


def code_of(value: Any) -> Optional[CodeType]:
    """Asks only known types, because any attribute of a lazy object may run code."""
    kind = type(value)
    if kind is FunctionType:
        return value.__code__
    if kind in (staticmethod, classmethod, MethodType):
        return code_of(value.__func__)
    if kind in (functools.partial, functools.partialmethod):
        return code_of(value.func)
    return code_of(value.fget) if kind is property else None
