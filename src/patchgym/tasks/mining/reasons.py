"""Why a commit gives no task. Every commit that is read is a task, or has one of these reasons."""

from typing import Literal, NamedTuple

Reason = Literal[
    # Known from the diff
    "first_commit",
    "merge",
    "in_merged_branch",
    "no_source_change",
    "no_test_change",
    "too_large",
    # Of candidates
    "duplicate",
    "no_environment",
    "fails_after",
    "passes_before",
    "endless",
    "flaky",
    "fix_not_paid",
    "feature",
    "fault",
]


class Skip(NamedTuple):
    reason: Reason
    detail: str = ""
