"""Finds the language of a project, or of a task."""

from functools import cache
from pathlib import Path

from patchgym import plugins
from patchgym.errors import InputError
from patchgym.languages.protocol import Language
from patchgym.records import Task, TestPlan


@cache
def language_named(name: str) -> Language:
    return plugins.build("language", plugins.Choice(name=name))


def language_of(task: Task) -> Language:
    # A task in an image says only how its tests are run.
    return language_named("go" if task.tests.runner == "go" else task.environment.language)


def recognise(root: Path, source: str) -> tuple[str, TestPlan]:
    """The name of the project's language, and how its tests are run."""
    for name in plugins.names("language"):
        if plan := language_named(name).recognise(root):
            return name, plan
    raise InputError(f"{source} is not a project in a language that patchgym knows")
