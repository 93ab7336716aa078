"""`patchgym tasks list` and `patchgym tasks show`."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from patchgym.cli.output import JsonFlag, finish

if TYPE_CHECKING:
    from patchgym.records import Task
    from patchgym.tasks.store import Entry

FileArgument = Annotated[Path, typer.Argument(metavar="FILE", help="A tasks file.")]
MOST_NAMES = 10
WIDEST_COLUMN = 80


def list_tasks(
    file: FileArgument,
    split: Annotated[
        Literal["train", "validation", "test"] | None,
        typer.Option(case_sensitive=False, help="List only this split."),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """List the tasks of a file, one a line."""
    from patchgym.tasks.store import TaskFile

    tasks = TaskFile(file)
    entries = [entry for entry in tasks.entries if split in (None, entry.split)]
    splits = Counter(entry.split for entry in entries)
    if as_json:
        rows = [entry._asdict() for entry in entries]
        finish({"tasks": rows, "splits": splits, "manifest": tasks.manifest}, "", as_json=True)
        return
    counts = ", ".join(f"{count} {name}" for name, count in sorted(splits.items()))
    summary = f"{len(entries)} of {len(tasks)} tasks" + (f": {counts}" if counts else "")
    finish({}, "\n".join([*_table(entries), summary]), as_json=False)


def show_task(
    file: FileArgument,
    task_id: Annotated[str, typer.Argument(metavar="ID", help="As `tasks list` prints it.")],
    as_json: JsonFlag = False,
) -> None:
    """Show one task: what the agent is told, the fix and the tests."""
    from patchgym.tasks.store import TaskFile

    task = TaskFile(file).get(task_id)
    facts = [f"{name:<14}{value}" for name, value in _facts(task).items() if value]
    parts = [f"== {name}\n{text.rstrip()}" for name, text in _texts(task) if text.strip()]
    result = {**task.model_dump(mode="json"), "brief": task.brief}
    finish(result, "\n\n".join(["\n".join(facts), *parts]), as_json=as_json)


def _table(entries: Sequence["Entry"]) -> Iterator[str]:
    rows = [(each.id, each.split, each.kind, each.repo, _place(each)) for each in entries]
    widths = [min(max(map(len, column)), WIDEST_COLUMN) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  ".join(map(str.ljust, row, widths)).rstrip().replace("\n", "\\n")


def _place(entry: "Entry") -> str:
    place = entry.cluster.removeprefix(f"{entry.repo}::")
    return "" if place == entry.id else place.removesuffix("::")


def _facts(task: "Task") -> dict[str, str]:
    environment, plan, place = task.environment, task.tests, task.location
    lines = "lines {} to {}".format(*place.lines) if place and place.lines else None
    has_tests = plan.fail_to_pass or plan.pass_to_pass or plan.files
    return {
        "id": task.id,
        "kind": task.kind,
        "repo": task.repo,
        "split": task.split,
        "bug kind": task.bug_kind,
        "location": ", ".join(filter(None, [place.file, place.function, lines])) if place else "",
        "hint": task.hint if place else "",
        "source": f"{environment.source} ({environment.language})" if environment.source else "",
        "image": environment.image or _some(list(environment.context)),
        "files": _some([*task.files, *task.setup]),
        "runner": plan.runner if has_tests else "",
        "fail to pass": _some(plan.fail_to_pass),
        "pass to pass": _some(plan.pass_to_pass),
        "columns": _some(list(task.columns)),
    }


def _some(names: Sequence[str]) -> str:
    more = [f"and {len(names) - MOST_NAMES} more"] if len(names) > MOST_NAMES else []
    return f"\n{'':<14}".join([*names[:MOST_NAMES], *more])


def _texts(task: "Task") -> Iterator[tuple[str, str]]:
    yield "statement", task.brief
    for message in task.messages:
        yield str(message.get("role")), str(message.get("content") or "")
    blobs = {"fix": task.fix, **task.solution, "test patch": task.tests.test_patch}
    for name, blob in blobs.items():
        yield name, blob.decode(errors="backslashreplace").replace("\r\n", "\n")
