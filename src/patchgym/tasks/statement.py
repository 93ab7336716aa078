"""Writes a task's statement from the output of its failing tests."""

import datetime
import re
from collections.abc import Mapping
from functools import partial

from patchgym.errors import FaultError
from patchgym.grading.repair import RepairGrader
from patchgym.patches import parse_patch
from patchgym.records import Task
from patchgym.tasks.workbench import Workbench

MOST_SHOWN = 3
MOST_LINES = 6
LONGEST_LINE = 160

_YEAR = datetime.date.today().year
# The grader has taken out most addresses, times and temporary paths. These are the rest, and what
# points into the source or only adds length.
_SCRUBBED = [
    (re.compile(pattern, re.MULTILINE), replacement)
    for pattern, replacement in [
        (r"^\s*(File \".*\", line \d+.*(\n {4}.*)*|Traceback \(most.*|Use -v+ to .*)$", ""),
        (r"^\s*(\+\s+(where|and) .*|\?[ ^+-]*|\.\.\.Full output truncated.*)$", ""),
        (r"[\w./-]+\.py\b(:\d+)?|(?<![\w./])/(home|root|usr|opt)/[\w./@+-]+", "<path>"),
        (r" at 0x[0-9a-f.]*", ""),
        (rf"\b{_YEAR}-\d\d-\d\d|(?<=\(){_YEAR}(, \d+){{2,6}}", "<now>"),
    ]
]
_VAGUE = re.compile(r"AssertionError(: assert (not )?\w+)?$|<[a-zA-Z].*>")


async def state_from_tests(task: Task, bench: Workbench) -> Task:
    """The task with a statement, for which its failing tests are run twice."""
    observe = partial(RepairGrader().observe, task, b"", partial(bench.fresh, task))
    first, second = [await observe(only=task.tests.fail_to_pass) for _ in range(2)]
    if not first.failures:
        raise FaultError("setup", "no test reports a failure on the buggy tree")
    statement = write_statement(task, first.failures, second.failures)
    return task.model_copy(update={"statement": statement})


def write_statement(task: Task, failures: Mapping[str, str], again: Mapping[str, str]) -> str:
    """At most half of the failures are shown, so that hard-coding them does not pass the rest."""
    fix = _lines_of_fix(task)
    reports: dict[str, str] = {}
    for test in sorted(failures):
        text, other = _scrub(failures[test]), _scrub(again.get(test, ""))
        lines = _common_start(text, other)
        lines = [line for line in lines if not any(right in line for right in fix)]
        reports[test] = "\n".join(lines[:MOST_LINES])

    def uselessness(test: str) -> tuple[bool, bool, bool, int]:
        report = reports[test]
        return not report, "\n" not in report, bool(_VAGUE.search(report)), len(report)

    by_name: dict[str, str] = {}
    for test in sorted(reports, key=uselessness):
        if reports[test] not in by_name.values():
            by_name.setdefault(_name(test), reports[test])
    shown = list(by_name.items())[: max(1, min(MOST_SHOWN, len(failures) // 2))]
    parts = [f"{report}\n(from {name})" if report else f"{name} fails." for name, report in shown]
    hidden = len(failures) - len(shown)
    more = {0: "", 1: "One more test fails. "}.get(hidden, f"{hidden} more tests fail. ")
    return "\n\n".join([*parts, f"{more}Repair the source code so that all tests pass."])


def _name(test: str) -> str:
    """Without its file and parameters. A doctest's name would say where the bug is."""
    name = test.partition("[")[0].rpartition("::")[2]
    may_be_doctest = re.match(r"[^:]*\.(py|rst|txt|md)::", test)
    return "a doctest" if may_be_doctest and not re.fullmatch(r"(?i)test\w*", name) else name


def _scrub(text: str) -> list[str]:
    for pattern, replacement in _SCRUBBED:
        text = pattern.sub(replacement, text)
    lines = [line.rstrip() for line in text.splitlines() if line.strip()]
    return list(map(_shortened, lines))


def _shortened(line: str) -> str:
    """In the middle, since the end of a comparison says what was expected."""
    third = LONGEST_LINE // 3
    return line if len(line) <= LONGEST_LINE else f"{line[: 2 * third]} ... {line[-third:]}"


def _common_start(lines: list[str], others: list[str]) -> list[str]:
    """The lines up to the first that changed between two runs. Of that, an error's type stays."""
    for number, (line, other) in enumerate(zip(lines, others, strict=False)):
        if line != other:
            error = re.match(r"[\w.]+(?=:)", line)
            return lines[:number] + ([error[0]] if error else [])
    return lines[: len(others)]


def _lines_of_fix(task: Task) -> list[str]:
    """What the fix adds, where that is long enough not to turn up by chance."""
    texts = [line.removeprefix("return ") for line in added_lines(task.fix)]
    return [text for text in texts if len(text) >= 8]


def added_lines(patch: bytes) -> list[str]:
    hunks = (hunk for file in parse_patch(patch) for hunk in file.hunks)
    added = (line[1:] for hunk in hunks for line in hunk.lines if line.startswith(b"+"))
    return [line.decode(errors="replace").strip() for line in added]
