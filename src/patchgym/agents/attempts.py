"""A budget of attempts at one task. An attempt is a candidate patch that is tested."""

from dataclasses import dataclass, field
from typing import Any, Protocol, runtime_checkable

from patchgym.grading.staging import StagedTask
from patchgym.languages.protocol import Language
from patchgym.languages.registry import language_of
from patchgym.patches import apply_patch, parse_patch
from patchgym.protocols import Model, Sandbox
from patchgym.records import Grade, Submission, Task

UNTESTED = ("unchanged", "duplicate", "does_not_parse", "not_found")  # reasons of a grade


@dataclass
class Attempts:
    """Lasts over all the episodes that work on the task, one after another."""

    limit: int
    tested: set[object] = field(default_factory=set)
    episodes: int = 0
    """How many have ended."""
    passed: bool | None = None
    """Where the agent tests its own candidates: whether the one that it left passed."""
    memory: dict[str, Any] = field(default_factory=dict)
    """What the agent keeps for its later episodes."""
    _settled: set[object] = field(default_factory=set)

    @property
    def left(self) -> int:
        return self.limit - len(self.tested)

    def begin(self) -> None:
        """An episode that ended in a fault has spent nothing, and may test the same again."""
        self.tested, self.passed = set(self._settled), None

    def screen(self, task: Task, submission: Submission) -> Grade | None:
        """Its grade, if it is not worth the grader's tests. Otherwise it spends an attempt."""
        if self.passed:
            return None  # and the agent has counted it
        work = submission.patch, tuple(submission.files.items()), submission.text
        if self.passed is False:
            reason = "not_found"
        elif not any(work):
            reason = "unchanged"
        elif work in self.tested:
            reason = "duplicate"
        elif not _parses(task, submission.patch):
            reason = "does_not_parse"
        else:
            self.tested.add(work)
            return None
        return Grade(reward=0.0, reason=reason, dropped=submission.dropped)

    def end(self) -> None:
        self._settled, self.episodes = set(self.tested), self.episodes + 1


@runtime_checkable
class SpendsAttempts(Protocol):
    """An agent that can test its own candidates."""

    async def attempt(self, task: Task, sandbox: Sandbox, model: Model, attempts: Attempts) -> None:
        """An episode that tests nothing twice, and no more than is left."""


def still_parses(language: Language, path: str, before: bytes, after: bytes) -> bool:
    """A file that our parser never could read, as one for a newer Python, is left to the tests."""
    return language.parses(path, after) or not language.parses(path, before)


def _parses(task: Task, patch: bytes) -> bool:
    if not isinstance(task, StagedTask):
        return True
    language, before = language_of(task), task.baseline.sources
    return all(
        still_parses(language, path, before.get(path, b""), data)
        for path, data in apply_patch(parse_patch(patch), {**before}).items()
        if data and language.is_code(path)
    )
