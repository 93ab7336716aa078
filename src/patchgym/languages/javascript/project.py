"""Reads from package.json how a project's tests are run, and tells them from source."""

import json
import re
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from patchgym.errors import InputError
from patchgym.records import TestPlan

VARIABLE = re.compile(r"[A-Z_][A-Z0-9_]*=.*")
CODE = re.compile(r".*\.[cm]?[jt]sx?")
_TEST = re.compile(
    r"""(^|/)(
        (tests?|specs?|__\w+__|(test-?)?fixtures?|test[-_.]?(utils?|helpers?|data))/.*
        | ([^/]*[-_.])?(tests?|spec|test-d)\.[cm]?[jt]sx? | test-[^/]*\.[cm]?[jt]sx? | [^/]*\.snap
        | (jest|vitest|vite|babel|karma|webpack|rollup)\.[^/]* | setup-?[tT]ests?\.[^/]*
        | \.[^/]*rc(\.[^/]*)? | [jt]sconfig[^/]*\.json
        | package(-lock)?\.json | npm-shrinkwrap\.json | yarn\.lock | pnpm-[^/]*\.yaml
    )$ | ^[^/]*\.config\.[cm]?[jt]s$""",
    re.VERBOSE,
)
# Options about reports, watching and stopping are ours to give.
_OURS_WITH_VALUE = re.compile(r"-R|-O|--(test-)?reporter[\w-]*|--outputFile|--maxWorkers")
_OURS = re.compile(
    rf"({_OURS_WITH_VALUE.pattern})=.*|--|-b|-w|-i|run|watch"
    r"|--(bail|watch|watchAll|ci|json|run|runInBand|forceExit|ui|typecheck|test|parallel)(=.*)?"
    r"|--(no-|experimental-test-|test-)?coverage(|[=.-].*)"
)


def is_test(path: str) -> bool:
    return bool(_TEST.search(path))


def read_manifest(path: Path) -> dict[str, Any]:
    try:
        manifest = json.loads(path.read_bytes()) if path.is_file() else {}
    except (ValueError, RecursionError) as error:
        raise InputError(f"the project's {path.name} is not JSON ({error}); correct it") from None
    if not isinstance(manifest, dict):
        raise InputError(f"the project's {path.name} must hold an object, as in {{}}")
    return manifest


def table(manifest: dict[str, Any], key: str) -> dict[str, str]:
    found = manifest.get(key)
    return {name: str(text) for name, text in found.items()} if isinstance(found, dict) else {}


def find_plan(root: Path) -> TestPlan | None:
    """The runner that `npm test` reaches, with its options; or else the one that is installed."""
    manifest = read_manifest(root / "package.json")
    for words in _commands(table(manifest, "scripts"), "test", set()):
        if plan := _plan_of(words):
            return plan
    installed = table(manifest, "devDependencies") | table(manifest, "dependencies")
    for name in ("vitest", "jest", "mocha"):
        if name in installed:
            return TestPlan(runner=name)
    tests = (path for path in root.rglob("*") if is_test(path.relative_to(root).as_posix()))
    if any(CODE.fullmatch(path.name) and _uses_node_test(path) for path in tests):
        return TestPlan(runner="node")
    return None


def _uses_node_test(path: Path) -> bool:
    return path.is_file() and b"node:test" in path.read_bytes()


def _commands(scripts: dict[str, str], name: str, seen: set[str]) -> Iterator[list[str]]:
    """The commands of a script, and of the scripts that they name."""
    seen.add(name)
    for command in re.split(r"&&|\|\||\s\|\s|;", scripts.get(name, "")):
        try:
            words = shlex.split(command)
        except ValueError:
            continue
        called = [word for word in words if word in scripts and word not in seen]
        if called and re.fullmatch(r"p?npm|yarn|npm-run-all2?|run-[sp]|c8|nyc", words[0]):
            for script in called:
                yield from _commands(scripts, script, seen)
        yield words


def _plan_of(words: list[str]) -> TestPlan | None:
    for at, word in enumerate(words):
        before, after = words[:at], words[at + 1 :]
        variables = list(filter(VARIABLE.fullmatch, before))
        if word in ("node", "tsx") and "--test" in after:
            loader = ["--import", "tsx"] if word == "tsx" else []
            return TestPlan(runner="node", options=(*variables, *loader, *_theirs(after)))
        if found := re.fullmatch(r"(?:.*/)?_?(vitest|jest|mocha)(?:\.m?js)?", word):
            if "node" in before and (flags := before[before.index("node") + 1 :]):
                variables.append(f"NODE_OPTIONS={' '.join(flags)}")
            return TestPlan(runner=found[1], options=(*variables, *_theirs(after)))
    return None


def _theirs(words: list[str]) -> Iterator[str]:
    waiting = iter(words)
    for word in waiting:
        if _OURS_WITH_VALUE.fullmatch(word):
            next(waiting, None)
        elif not _OURS.fullmatch(word):
            yield word
