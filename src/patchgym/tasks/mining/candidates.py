"""Finds the commits and merged branches that change both source and tests, and runs nothing."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from patchgym.languages.protocol import Language
from patchgym.patches import parse_patch
from patchgym.tasks.mining.history import Change, Commit, History
from patchgym.tasks.mining.parts import Parts, patch_of
from patchgym.tasks.mining.reasons import Reason
from patchgym.tasks.mining.settings import MineSettings

MAX_PATCH_BYTES = 1 << 20


@dataclass(frozen=True)
class Candidate:
    commit: Commit
    messages: tuple[str, ...]
    """The commit's, and for a merge those of its commits that change the fixed files."""
    fix: bytes
    test_patch: bytes
    repeats: str | None
    """A later commit with the same fix, as after a cherry-pick."""


def find_candidates(
    history: History, language: Language, settings: MineSettings, skipped: Counter[Reason]
) -> Iterator[Candidate]:
    """Newest first. The commits that are passed on the way are counted in `skipped`."""
    fixes: dict[tuple[bytes, ...], str] = {}
    for change in history.changes(lambda merge: not _unfit(merge, language, settings)):
        if settings.since and change.landed.date() < settings.since:
            return
        if reason := _unfit(change, language, settings):
            skipped[reason] += 1
            continue
        skipped.update(["in_merged_branch"] * len(change.branch))
        parts, sha = Parts.of(change, language), change.commit.sha
        fix, test_patch = patch_of(parts.source, history), patch_of(parts.tests, history)
        if len(fix) + len(test_patch) > MAX_PATCH_BYTES:
            skipped["too_large"] += 1
            continue
        first = fixes.setdefault(_changed_lines(fix), sha)
        messages = (change.commit.message, *_branch_messages(change, parts, history))
        yield Candidate(change.commit, messages, fix, test_patch, None if first == sha else first)


def _unfit(change: Change, language: Language, settings: MineSettings) -> Reason | None:
    parts = Parts.of(change, language)
    fits = parts.source and parts.tests and parts.source_lines <= settings.max_source_lines
    if len(change.commit.parents) > 1:
        # One that brings no commit of its own only lets a branch catch up with the main line.
        return None if fits and change.branch else "merge"
    if fits:
        return None
    if not change.commit.parents:
        return "first_commit"
    if not parts.source:
        return "no_source_change"
    return "too_large" if parts.tests else "no_test_change"


def _changed_lines(patch: bytes) -> tuple[bytes, ...]:
    hunks = (hunk for file in parse_patch(patch) for hunk in file.hunks)
    return tuple(line for hunk in hunks for line in hunk.lines if not line.startswith(b" "))


def _branch_messages(change: Change, parts: Parts, history: History) -> list[str]:
    commits = [commit for commit in change.branch if len(commit.parents) == 1]
    diffs = history.diffs(commits) if commits else {}
    fixed = {file.path for file in parts.source}
    return [
        commit.message
        for commit in commits
        if any(file.path in fixed for file in diffs.get(commit.sha, ()))
    ]
