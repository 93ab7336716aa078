"""Reads a git history: its commits, its merged branches, and what each of them changes."""

import os
import subprocess
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

from patchgym.environments.sources import fetch_history, source_name
from patchgym.environments.tools import tool_error

_REGULAR_OR_ABSENT = (b"100644", b"100755", b"000000")
_DIFFS_AT_ONCE = 200


@dataclass(frozen=True)
class Commit:
    sha: str
    parents: tuple[str, ...]
    time: datetime
    """When it was committed, which after a rebase is later than when it was written."""
    message: str


@dataclass(frozen=True)
class FileChange:
    """A renamed file is one that is deleted and one that is created."""

    path: str
    before: str | None
    """The blob's id, for `History.read`. None where there is no such file."""
    after: str | None
    lines: int
    """Added and removed. A binary file has none."""


@dataclass(frozen=True)
class Change:
    """What a commit does to its first parent. For a merge, that is all of the merged branch."""

    commit: Commit
    files: tuple[FileChange, ...]
    """Without symbolic links and submodules."""
    landed: datetime
    """When it reached the main line: for a commit of a branch, the time of the merge."""
    branch: tuple[Commit, ...]
    """The commits that a merge brings in, oldest first."""


class History:
    """The commits that lead to the source's head. Every method waits for git."""

    def __init__(self, source: str) -> None:
        self.place, self._repository, self.head = fetch_history(source)
        self.name = source_name(source)
        fields = "--format=%x00%H %ct %P%x00%B"
        texts = self._git("rev-list", "--encoding=UTF-8", "--no-commit-header", fields, self.head)
        parts = texts.decode(errors="replace").split("\0")[1:]
        self._commits: dict[str, Commit] = {}
        for front, message in zip(parts[::2], parts[1::2], strict=True):
            sha, seconds, *parents = front.split()
            time = datetime.fromtimestamp(int(seconds), UTC)
            self._commits[sha] = Commit(sha, tuple(parents), time, message.strip())
        self._order = self._in_order_of_landing()

    def source_at(self, commit: str) -> str:
        return f"{self.place}@{commit}"

    def changes(self, whole: Callable[[Change], bool] = lambda merge: False) -> Iterator[Change]:
        """Each commit's change, the last to land first: none comes after one that it builds on.

        The commits of a branch follow their merge, unless `whole` lets the merge stand for them.
        """
        covered: set[Commit] = set()
        main_line: tuple[str, ...] = (self.head,)
        for start in range(0, len(self._order), _DIFFS_AT_ONCE):
            chunk = self._order[start : start + _DIFFS_AT_ONCE]
            files = self.diffs([commit for commit, _ in chunk])
            for at, (commit, merged) in enumerate(chunk, start + 1):
                if commit.sha in main_line:
                    main_line, landed = commit.parents[:1], commit.time
                if commit not in covered:
                    branch = tuple(each for each, _ in reversed(self._order[at : at + merged]))
                    change = Change(commit, files.get(commit.sha, ()), landed, branch)
                    if branch and whole(change):
                        covered.update(branch)
                    yield change

    def read(self, files: Sequence[FileChange]) -> list[tuple[bytes | None, bytes | None]]:
        """Each file's bytes before and after."""
        blobs = sorted({blob for file in files for blob in (file.before, file.after) if blob})
        output, at = self._git("cat-file", "--batch", lines=blobs), 0
        contents: dict[str | None, bytes] = {}
        for blob in blobs:
            start = output.index(b"\n", at) + 1
            size = int(output[at:start].split()[2])
            contents[blob], at = output[start : start + size], start + size + 1
        return [(contents.get(file.before), contents.get(file.after)) for file in files]

    def diffs(self, commits: Sequence[Commit]) -> dict[str, tuple[FileChange, ...]]:
        """By the commit's id. One that changes nothing, or has no parent, is left out."""
        pairs = [f"{commit.sha} {commit.parents[0]}" for commit in commits if commit.parents]
        options = ("--stdin", "-r", "-z", "--raw", "--numstat", "--no-renames")
        fields = iter(self._git("diff-tree", *options, lines=pairs).split(b"\0")[:-1])
        diffs: dict[str, list[FileChange]] = {}
        blobs: dict[bytes, list[str | None]] = {}
        for field in fields:  # a commit's id, then its files' modes and blobs, then their lines
            if field.startswith(b":"):
                *modes, before, after, _ = field[1:].split()
                path = next(fields)
                if all(mode in _REGULAR_OR_ABSENT for mode in modes) and before != after:
                    blobs[path] = [id.decode() if int(id, 16) else None for id in (before, after)]
            elif b"\t" not in field:
                files = diffs[field.decode()] = []
            else:
                *counts, path = field.split(b"\t", 2)
                if path in blobs:
                    lines = sum(int(count) for count in counts if count != b"-")
                    old, new = blobs.pop(path)
                    files.append(FileChange(os.fsdecode(path), old, new, lines))
        return {sha: tuple(files) for sha, files in diffs.items()}

    def _in_order_of_landing(self) -> list[tuple[Commit, int]]:
        """Newest first, each with the number of commits behind it that it merged."""
        landed: list[tuple[Commit, int]] = []
        seen: set[str] = set()
        branch_starts: dict[str, int] = {}
        pending = [(self.head, 0)]
        while pending:  # depth first, and so a commit lands once all of its parents have
            sha, parents_done = pending.pop()
            commit = self._commits[sha]
            if parents_done == 1:
                branch_starts[sha] = len(landed)
            if parents_done == len(commit.parents):
                landed.append((commit, len(landed) - branch_starts.get(sha, len(landed))))
                seen.add(sha)
            else:
                pending.append((sha, parents_done + 1))
                if commit.parents[parents_done] not in seen:
                    pending.append((commit.parents[parents_done], 0))
        return landed[::-1]

    def _git(self, *arguments: str, lines: Sequence[str] = ()) -> bytes:
        result = subprocess.run(
            ["git", "-c", "core.fsmonitor=false", f"--git-dir={self._repository}", *arguments],
            input="".join(f"{line}\n" for line in lines).encode(),
            capture_output=True,
        )
        if result.returncode:
            raise tool_error(f"git cannot read the history of {self.place}", result)
        return result.stdout
