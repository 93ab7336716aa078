"""What patchgym needs to know of a language. Paths are relative to the project's root."""

from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

from patchgym.environments.prepared import Prepared
from patchgym.languages.mutation import Mutation
from patchgym.languages.runs import Observation, TestJob
from patchgym.languages.toolchains import Program
from patchgym.protocols import Sandbox
from patchgym.records import Environment, TestPlan


class Function(NamedTuple):
    """A function or method. One that is nested in another counts as part of it."""

    name: str
    first: int
    last: int


class Language(Hashable, Protocol):
    runners: Sequence[str]
    """The values of `TestPlan.runner` that it runs."""
    manifests: Sequence[str]
    """Files that mark the root of a project."""
    programs: Sequence[Program]
    """What building needs of this machine."""
    image: str
    """What it is built on instead, under Docker and Modal."""

    def recognise(self, root: Path) -> TestPlan | None:
        """How this project's tests are run, or None if it is not of this language."""

    def build(self, environment: Environment) -> Prepared:
        """Install what the source depends on. Trees that depend on the same share that work."""

    async def run(self, sandbox: Sandbox, job: TestJob) -> Observation:
        """Raises FaultError if the runner does not start, and never for what the tests do."""

    def is_test(self, path: str) -> bool:
        """By its name alone: a test, or a test's helper, data or configuration."""

    def is_code(self, path: str) -> bool:
        """By its name alone: written in this language, be it source or test."""

    def parses(self, path: str, data: bytes) -> bool:
        """Whether its syntax is right. True if there is no way to tell."""

    def functions(self, path: str, data: bytes) -> Sequence[Function]:
        """A file that does not parse has none."""

    def mutations(self, path: str, data: bytes) -> Sequence[Mutation]:
        """Every bug that could be planted in the file's functions."""
