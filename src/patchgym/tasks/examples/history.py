"""Examples from a git history: commits that say that they fix something, in one function."""

import re
from collections import Counter
from collections.abc import Iterator

from patchgym.records import Task
from patchgym.tasks.examples.changes import Version, changed_functions
from patchgym.tasks.examples.held_out import HeldOut
from patchgym.tasks.examples.settings import ExampleSettings
from patchgym.tasks.examples.trees import MAX_FILE_BYTES, language_of_source
from patchgym.tasks.mining import statement
from patchgym.tasks.mining.history import Change, History

_FIXES = re.compile(
    r"(?i)\b(fix|bug|(in)?correct|wrong|broken|crash|regression|repair|prevent|handle"
    r"|(re)?solve|closes? #)"
)
_TIDIES = re.compile(
    r"(?i)\b(typo|spelling|lint|flake8|pep ?8|mypy|pyright|ruff|typing|style|refactor|revert)"
)


def from_history(
    source: str, settings: ExampleSettings, skipped: Counter[str], held_out: HeldOut
) -> Iterator[Task]:
    """Newest first."""
    history = History(source)
    blank = Task(
        id=f"{history.name}.history",
        kind="unvalidated",
        repo=history.name,
        hint=settings.hint,
        bug_kind="commit",
    )
    changes = list(history.changes())
    # A held-out task's fix, its merged branch and all that came later are the future.
    ends = (
        at + 1 + len(c.branch) for at, c in enumerate(changes) if c.commit.sha in held_out.commits
    )
    skipped["held_out"] += (future := max(ends, default=0))
    for change in changes[future:]:
        found = _example(change, history, blank, settings)
        if isinstance(found, str):
            skipped[found] += 1
        else:
            told = statement.write([change.commit.message], "", found.fix)
            yield found.model_copy(update={"statement": told or "Find the bug and fix it."})


def _example(
    change: Change, history: History, blank: Task, settings: ExampleSettings
) -> Task | str:
    commit = change.commit
    files = {file: found for file in change.files if (found := language_of_source(file.path))}
    if len(commit.parents) > 1:
        return "merge"
    if not files:
        return "no_source_change"
    if not _FIXES.search(commit.message) or _TIDIES.search(commit.message.partition("\n")[0]):
        return "not_a_fix"
    if len(files) > 1:
        return "not_one_function"
    [(file, language)] = files.items()
    [(old, new)] = history.read([file])
    if max(len(old or b""), len(new or b"")) > MAX_FILE_BYTES:
        return "file_too_large"
    before, after = (Version(file.path, data or b"", language) for data in (old, new))
    if not (before.functions and after.functions):
        return "no_function_parses"
    for changed in changed_functions(before, after):
        # Half of a fix, such as a call without its import, would be a wrong lesson.
        rest = [side.code_around(side.functions[changed.name]) for side in (before, after)]
        if rest[0] == rest[1]:
            return changed.example(blank, settings, commit.sha)
    return "not_one_function"
