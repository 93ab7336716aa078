"""Finds the language of a project, or of a task."""

import os
from functools import cache
from pathlib import Path

from patchgym import plugins
from patchgym.errors import InputError
from patchgym.languages.protocol import Language
from patchgym.records import Task, TestPlan
from patchgym.settings import suggest


@cache
def language_named(name: str) -> Language:
    return plugins.build("language", plugins.Choice(name=name))


def language_names() -> list[str]:
    """The built-in ones first."""
    return [*plugins.BUILT_IN["language"] | plugins.names("language")]


@cache
def language_running(runner: str) -> Language:
    known = ["script"]
    for name in language_names():
        if runner == "script" or runner in language_named(name).runners:
            return language_named(name)  # a script's task has the first one's rules for paths
        known += language_named(name).runners
    raise InputError(f"unknown tests.runner {runner!r}; {suggest(runner, known)}")


def language_of(task: Task) -> Language:
    """By its runner, since a task in an image says no more."""
    return language_running(task.tests.runner)


def recognise(root: Path, source: str) -> tuple[str, TestPlan]:
    """The name of the project's language, and how its tests are run.

    Many projects have some code in a second language. Tests weigh most, and then a manifest.
    """
    paths = [
        os.path.relpath(os.path.join(folder, name), root)
        for folder, _, names in os.walk(root)
        for name in names
    ]

    def signs(name: str) -> tuple[bool, bool]:
        language = language_named(name)
        has_tests = any(map(language.is_test, filter(language.is_code, paths)))
        return has_tests, any((root / file).exists() for file in language.manifests)

    weights = {name: signs(name) for name in language_names()}
    for name in sorted(weights, key=weights.__getitem__, reverse=True):
        if any(weights[name]) and (plan := language_named(name).recognise(root)):
            return name, plan
    raise InputError(
        f"{source} has no tests that patchgym knows how to run: those of Python (pytest), Go, or "
        "JavaScript and TypeScript (node's runner, mocha, jest, vitest). Give the root of a source "
        "that includes them. Only `tasks mine` runs others, with --setup and --test-command"
    )


def refuse_python_settings(language: str, *settings: object) -> None:
    if language != "python" and any(setting is not None for setting in settings):
        raise InputError("--python and --require are for Python projects only; leave them out")
