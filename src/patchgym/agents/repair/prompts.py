"""What the repair agent shows its model."""

from collections.abc import Sequence
from itertools import islice

from patchgym.agents.repair.checkout import Diagnosis, short_name
from patchgym.agents.repair.localisation import Suspect
from patchgym.chat.messages import system, user
from patchgym.records import Message, Task

SYSTEM = "Fix the bug. Reply with a short diff:\n-wrong line\n+right line"
_MOST_LINES = 40  # of one suspect
_REPORT_CHARS = 300


def first_prompt(task: Task, diagnosis: Diagnosis, shown: Sequence[Suspect]) -> list[Message]:
    problem = _head(task.statement, 4 * _REPORT_CHARS)
    for test, failure in islice(diagnosis.failures.items(), 1):
        problem = f"{short_name(test)} fails:\n{_head(failure, _REPORT_CHARS)}"
    return [system(SYSTEM), user("\n\n".join(filter(None, [problem, *map(code_of, shown)])))]


def feedback(report: str) -> Message:
    return user(f"{_head(report, _REPORT_CHARS)}\nTry another fix.")


def code_of(suspect: Suspect) -> str:
    text, last = [f"# {suspect.source.path}"], suspect.span.start - 1
    numbers = list(suspect.lines)
    for at in shown_lines(suspect):
        if any(last < other < at for other in numbers):
            text.append("...")
        text.append(suspect.source.lines[at].rstrip())
        last = at
    return "\n".join(text)


def shown_lines(suspect: Suspect) -> list[int]:
    """Its code without comments. Of a long one: the head, and the most suspect stretch."""
    lines = suspect.lines
    numbers, scores = list(lines), list(lines.values())
    starts = range(max(1, len(numbers) - _MOST_LINES + 1))
    start = max(starts, key=lambda at: sum(score**4 for score in scores[at : at + _MOST_LINES]))
    return sorted({*numbers[:1], *numbers[start : start + _MOST_LINES]})


def _head(text: str, limit: int) -> str:
    text = "\n".join(line for line in text.splitlines() if line.strip())
    return text if len(text) <= limit else f"{text[:limit]} ..."
