"""What patchgym needs to know of a language. Paths are relative to the project's root."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

from patchgym.environments.prepared import Prepared
from patchgym.languages.mutation import Mutation
from patchgym.languages.runs import Job, Observation
from patchgym.protocols import Sandbox
from patchgym.records import Environment, TestPlan


class Function(NamedTuple):
    """A function or method. One that is nested in another counts as part of it."""

    name: str
    first: int
    last: int


class Language(Protocol):
    def recognise(self, root: Path) -> TestPlan | None:
        """How this project's tests are run, or None if it is not of this language."""

    def build(self, environment: Environment) -> Prepared:
        """Install what the source depends on. Trees that depend on the same share that work."""

    async def run(self, sandbox: Sandbox, job: Job) -> Observation:
        """Raises FaultError if the runner does not start, and never for what the tests do."""

    def is_test(self, path: str) -> bool:
        """By its name alone: a test, or a test's helper, data or configuration."""

    def is_code(self, path: str) -> bool:
        """By its name alone: written in this language, be it source or test."""

    def functions(self, path: str, data: bytes) -> Sequence[Function]:
        """None, if the file does not parse."""

    def mutations(self, path: str, data: bytes) -> Sequence[Mutation]:
        """Every bug that could be planted in the file's functions."""
