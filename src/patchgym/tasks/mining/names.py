"""Finds the new names that a commit's tests need. No agent can guess one that it is not told."""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath

from patchgym.patches import parse_patch
from patchgym.records import Task
from patchgym.tasks.statement import added_lines

_WORD = re.compile(r"[A-Za-z_]\w*")
_COMMENT = re.compile(r"(^|\s)(#|//) .*")
# How Python, Go and JavaScript say that a name does not exist.
_MISSING = re.compile(
    r"""(?:cannot\ import\ name|has\ no\ attribute|does\ not\ have\ the\ attribute|No\ module\ named
          |unexpected\ keyword\ argument|undefined:|no\ field\ or\ method|unknown\ field
          |export\ named|Cannot\ find\ module)\ ["']?(?:[\w./]*[./])?(\w+)
      | (\w+)\)?\ is\ not\ (?:a\ function|a\ constructor|defined)""",
    re.VERBOSE,
)
_DECLARED = re.compile(r"\b(?:def|class|func(?: \([^)]*\))?|function|type|const|let|var) (\w+)")
_ASSIGNED = re.compile(r"(?m)^(\w+)(?:: [^=\n]+)? +:?= ")
# A parameter, an attribute, a key or an option.
_FIELD = re.compile(r"(?m)(?:\.|[(,] ?|^)(\w+)(?:\??:|=| =)(?!=)|\b(?:options|opts?)\.(\w+)")
_TEST_PARAMETERS = re.compile(r"\bdef test\w*\(([^)]*)")
_UNQUALIFIED = re.compile(r"(?<![\w.])\w+")


def new_names(task: Task, failures: Iterable[str], old_code: str) -> set[str]:
    """Those that a failure says are missing, and those that the fix defines and the tests use."""
    source, tests = _code(task.fix), _code(task.tests.test_patch)
    added = (PurePosixPath(file.path) for file in parse_patch(task.fix) if not file.old_path)
    modules = {path.stem for path in added if path.suffix != ".go"}  # Go imports no file by name
    missing = {"".join(groups) for text in failures for groups in _MISSING.findall(text)}
    defined = _defined(source) | set(map("".join, _FIELD.findall(source))) | modules
    own = {*_defined(tests), *_WORD.findall(" ".join(_TEST_PARAMETERS.findall(tests)))}
    unheard_of = defined - own - set(_WORD.findall(old_code))
    needed = missing & (defined | set(_UNQUALIFIED.findall(source))) | unheard_of
    return {name for name in needed & {*_WORD.findall(tests)} if not name.startswith("__")}


def unstated(names: Iterable[str], statement: str) -> list[str]:
    return sorted(set(names) - set(_WORD.findall(statement)))


def _code(patch: bytes) -> str:
    return "\n".join(_COMMENT.sub("", line) for line in added_lines(patch))


def _defined(code: str) -> set[str]:
    return {*_DECLARED.findall(code), *_ASSIGNED.findall(code)}
