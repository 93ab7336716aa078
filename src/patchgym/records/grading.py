"""What is graded, how, and with what result."""

from pydantic import Field

from patchgym.records.base import Blob, Record
from patchgym.records.environment import Environment


class TestPlan(Record):
    """The tests that decide a task, and how to run and read them."""

    __test__ = False  # its name is no invitation to pytest

    runner: str = "pytest"
    """One of a language's runners, or `script`."""
    options: tuple[str, ...] = ()
    """Further arguments of the runner."""
    fail_to_pass: tuple[str, ...] = ()
    pass_to_pass: tuple[str, ...] = ()
    expected_xfail: tuple[str, ...] = ()
    """Required tests for which the trusted fix, too, gives XFAIL."""
    visible: bool = False
    """The agent has the failing tests, even those of a test patch. By default it has not."""
    test_patch: Blob = b""
    """Applied for grading only."""
    files: dict[str, Blob] = {}
    """Written for grading only: into the tree, or for the `script` runner into /tests."""
    source_paths: tuple[str, ...] = ()
    """Patterns of the paths whose changes count. Empty finds them from the tree."""
    artifacts: tuple[str, ...] = ()
    """Paths that make up the submission, where that is a set of files and not a patch."""
    environment: Environment | None = None
    """A script's own image, which holds /tests. It gets the artifacts, and `files["env.sh"]`."""
    timeout_s: float = Field(default=600.0, gt=0, allow_inf_nan=False)
    cpu_s: float | None = Field(default=None, ge=0, allow_inf_nan=False)
    """A limit on the test process's CPU time, which a busy machine does not use up."""
    leave_out: tuple[str, ...] = ()
    """Patterns of the tests that count as skipped when a task is made."""


class Submission(Record):
    """What an agent hands in, frozen on the trusted side: a patch, declared files or a text."""

    patch: Blob = b""
    files: dict[str, Blob] = {}
    text: str | None = None
    dropped: tuple[str, ...] = ()
    """Changed paths that do not count."""


class Grade(Record):
    reward: float
    reason: str
    """A short, stable word such as `resolved` or `tests_failed`."""
    detail: str = ""
    tests: dict[str, str] = {}
    """Each required test's status."""
    dropped: tuple[str, ...] = ()
    """Changed paths that did not count."""
    shaping: float = 0.0
    """The part of `reward` that reward functions added to a grader's."""
    broken: bool = False
    """Required tests did not run, because the code did not compile or load."""

    @property
    def resolved(self) -> bool:
        return self.reason == "resolved"
