"""Why a row did not become a task."""

from collections import Counter
from typing import Literal

Reason = Literal[
    # Outside the subset that was asked for.
    "other_repo", "other_id", "too_many_tests", "over_limit",
    # Wrong in the data.
    "unreadable", "malformed", "bad_patch", "duplicate_id", "no_failing_tests", "empty_statement",
    # Sound, but not for this grader or this source.
    "unsupported_runner", "unsupported_harbor", "needs_live_container", "patch_does_not_apply",
    "not_stated", "tests_fail", "no_bug_caught",
]  # fmt: skip


class Skip(Exception):
    def __init__(self, reason: Reason, detail: str) -> None:
        super().__init__(reason, detail)
        self.reason: Reason = reason
        self.detail = detail


class Skipped:
    """Counts every skipped row, and remembers where the first few of each reason are."""

    EXAMPLES = 5

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.examples: dict[str, list[str]] = {}

    def add(self, place: str, skip: Skip) -> None:
        self.counts[skip.reason] += 1
        if self.counts[skip.reason] <= self.EXAMPLES:
            self.examples.setdefault(skip.reason, []).append(f"{place}: {skip.detail}")

    def __str__(self) -> str:
        return "\n".join(
            f"{count:>7} {reason}, first at {self.examples[reason][0]}"
            for reason, count in self.counts.most_common()
        )
