"""What a runner is asked to do, and what it saw."""

import asyncio
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import ceil
from signal import SIGXCPU
from typing import Any, Self

from patchgym.environments import layouts, trees
from patchgym.patches import Changes
from patchgym.protocols import Sandbox
from patchgym.records import ProcessResult, Task
from patchgym.sandbox.session import was_killed

_MAX_OUTPUT_BYTES = 64 << 20
# How bash, Go and Python tell of a child that was killed.
_TELLS_OF_A_KILL = re.compile(
    r"(?m)(^|\d )(Killed|Terminated)\b|signal: (killed|terminated)"
    r"|died with <Signals.SIG(KILL|TERM)|(status|code)\W{1,3}(-9|-15|137|143)\b"
)
_CUT = r"(\.\.\.|\[\d+ chars\])"  # where pytest or unittest shortened a value
_UNSTABLE = [
    (rf"\b0x[0-9a-f]+{_CUT}", "0x..."),
    (rf"{_CUT}x?[0-9a-f]+>", "...>"),
    (r"\b0x[0-9a-fA-F]{6,}\b", "0x..."),
    (r"(?m)(at 0x\.\.\..*)\n *\?[ ^+-]*$", r"\1"),  # a diff's marks under the digits
    (r"\bid='\d+'", "id='...'"),
    (r"(/var)?/tmp/[^\s'\",)]*", "<tmp>"),
    (r"\d{4}-\d\d-\d\d[ T]\d\d:\d\d:\d\d(\.\d+)?", "<time>"),
    (r"\b(in|took|after) \d+\.\d+ ?(m?s|seconds)\b", r"\1 <time>"),
]


@dataclass(frozen=True)
class TestJob:
    __test__ = False  # its name is no invitation to pytest

    task: Task
    changes: Changes
    """What turns the sandbox's tree into the one to test."""
    artifacts: Mapping[str, bytes] = field(default_factory=dict)
    """Submitted files, by absolute path."""
    only: Sequence[str] | None = None
    """The tests to run. None runs all."""
    files: Sequence[str] = ()
    """Where `only` is None: run the tests of these files alone. Helpers may be among them."""
    stop_early: bool = False
    coverage: bool = False
    test_cpu_s: float | None = None
    """A Python test that computes for longer fails, and the others still run."""
    again: bool = False
    """The sandbox will run tests again, so bytecode and an imported framework are kept."""
    doctests: Mapping[str, bytes] = field(default_factory=dict)
    """Path -> the trusted text that its doctests are taken from."""
    watched: Mapping[str, list[int] | None] | None = None
    """Path -> its lines that are under suspicion, or None for all. None guards nothing."""
    protected: Sequence[str] = ()
    """The tests, with their helpers, data and configuration."""


@dataclass
class Observation:
    statuses: dict[str, str] = field(default_factory=dict)
    """Test -> passed, xpassed, xfailed, skipped, failed, error or not_run, in running order."""
    failures: dict[str, str] = field(default_factory=dict)
    """Test -> a short text that is the same in every run."""
    broken: dict[str, str] = field(default_factory=dict)
    """File or package that could not be loaded -> why."""
    covered: dict[str, dict[int, list[str]]] = field(default_factory=dict)
    """Path -> line -> the tests that ran it. The list is empty if only imports did."""
    frames: dict[str, list[tuple[str, int]]] = field(default_factory=dict)
    """With coverage under pytest: test -> the paths and lines of its traceback, innermost last."""
    seconds: float = 0.0
    cpu_seconds: float = 0.0
    timed_out: bool = False
    status: int = 0
    """Of the runner's process."""
    waited_s: int = 0
    """Seconds in which no process wanted the processor. A busy machine adds nothing to them."""
    ended: str = "crashed"
    """`finished`, `stopped` at a failure, or `crashed` if the runner never said."""
    aliases: dict[str, list[str]] = field(default_factory=dict)
    """Test -> the other names that datasets know it by."""
    canary_failed: bool = False
    findings: set[str] = field(default_factory=set)
    """What the watched code did to the tests or their harness."""
    reward: float | None = None
    """What a script wrote."""
    log: str = ""
    """The end of the runner's output."""

    @classmethod
    def of(cls, result: ProcessResult, **fields: Any) -> Self:
        log = tail(result.stderr)
        return cls(timed_out=result.timed_out, status=result.status, log=log, **fields)

    def with_status(self, *statuses: str) -> set[str]:
        return {test for test, status in self.statuses.items() if status in statuses}

    def leave_out(self, patterns: Sequence[str]) -> None:
        for name in filter(re.compile(matching(patterns)).search, [*self.statuses, *self.broken]):
            self.failures.pop(name, None)
            self.broken.pop(name, None)
            self.statuses[name] = "skipped"

    @property
    def killed(self) -> bool:
        """Whether the runner, or by its words a child of it, was killed by other than our clock."""
        if self.timed_out:
            return False
        if self.ended != "crashed" and set(self.statuses.values()) & {"failed", "error"}:
            return any(map(_TELLS_OF_A_KILL.search, self.failures.values()))
        texts = (self.log, *self.broken.values())
        return was_killed(self.status) or any(map(_TELLS_OF_A_KILL.search, texts))


async def execute(
    sandbox: Sandbox, job: TestJob, command: str, tools: Mapping[str, bytes]
) -> ProcessResult:
    """Deliver the job's tree and run a shell command on it, in one round trip."""
    deliver, archive = await asyncio.to_thread(trees.delivery, job.changes, tools)
    prepare = layouts.activate(job.task)
    if job.task.tests.runner != "script":  # a script may rely on anything in its image
        prepare += layouts.clear_copies(job.task, bytecode=False)
    limit = ""
    if cpu_s := job.task.tests.cpu_s:
        limit = f"ulimit -c 0; ulimit -S -t {ceil(cpu_s)}; ulimit -H -t {ceil(cpu_s) + 1}\n"
    env = {"PYTHONHASHSEED": "0", "PYTHONIOENCODING": "utf-8"}
    result = await sandbox.exec(
        trees.strictly(deliver + prepare + limit + command),
        stdin=archive,
        env=env | {"PYTHONDONTWRITEBYTECODE": "" if job.again else "1"},
        timeout_s=job.task.tests.timeout_s,
        max_bytes=_MAX_OUTPUT_BYTES,
    )
    return replace(result, timed_out=result.timed_out or result.status in (128 + SIGXCPU, -SIGXCPU))


def files_of(tests: Iterable[str]) -> set[str]:
    """The files that these ids name, as in `path::test`."""
    return {test.partition("::")[0] for test in tests if "::" in test}


def matching(patterns: Iterable[str]) -> str:
    """A regular expression that finds the tests that these patterns name.

    A pattern spans whole parts of an id: folders, a file, a class, a name. Only `*` and `?` are
    special, since ids hold brackets.
    """
    escaped = (re.escape(pattern.removeprefix("./").rstrip("/")) for pattern in patterns)
    choices = "|".join(each.replace(r"\*", ".*").replace(r"\?", ".") for each in escaped)
    return rf"(^|::|/)({choices})($|::|/|\[)" if choices else "(?!)"


def stable(text: str, workdir: str, limit: int = 600) -> str:
    """Without the addresses, temporary paths and times that differ from run to run."""
    text = text.encode(errors="replace").decode().replace(workdir + "/", "")
    for pattern, replacement in _UNSTABLE:
        text = re.sub(pattern, replacement, text)
    return text if len(text) <= limit else f"{text[: limit - 100]} ... {text[-100:]}"


def tail(output: bytes) -> str:
    return output[-2000:].decode(errors="replace").strip()
