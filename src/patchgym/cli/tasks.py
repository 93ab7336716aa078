"""`patchgym tasks`: make, import, prepare and check."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from patchgym.cli.asking import ModelFlag, model_settings, open_model
from patchgym.cli.bench import RecipeFlag, bench_facts, on_bench
from patchgym.cli.examples import KindFlag, examples, kinds_named
from patchgym.cli.importing import import_tasks
from patchgym.cli.listing import FileArgument, list_tasks, show_task
from patchgym.cli.mining import mine
from patchgym.cli.output import (
    JsonFlag,
    LeaveOutFlag,
    ResumeFlag,
    SetFlag,
    WorkersFlag,
    check_tasks_out,
    finish,
)
from patchgym.errors import InputError
from patchgym.overrides import apply_overrides

if TYPE_CHECKING:
    from patchgym.records import Task
    from patchgym.tasks.workbench import Workbench

MOST_LISTED = 50

app = typer.Typer()
group = typer.Typer(no_args_is_help=True, help="Make, import, prepare and check tasks.")
app.add_typer(group, name="tasks")


@group.command()
def make(
    repo: Annotated[str, typer.Argument(help="A folder, a git URL or pypi:name==version.")],
    out: Annotated[Path, typer.Option(help="The tasks file to write.")],
    limit: Annotated[int, typer.Option(help="The most tasks to make.")] = 100,
    seed: Annotated[int, typer.Option(help="Decides the bugs and the splits.")] = 0,
    hint: Annotated[
        str, typer.Option(help="What the agent is told: none, file, function or line.")
    ] = "file",
    kind: KindFlag = None,
    model: ModelFlag = None,
    python: Annotated[str | None, typer.Option(help="A version, such as 3.12.")] = None,
    require: Annotated[
        list[str] | None,
        typer.Option(help="Install this in place of the declared test dependencies. Repeatable."),
    ] = None,
    leave_out: LeaveOutFlag = None,
    workers: WorkersFlag = None,
    resume: ResumeFlag = False,
    recipe: RecipeFlag = None,
    overrides: SetFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Plant bugs in a repository, and keep those that its tests catch. A model can write them."""
    from patchgym.tasks.make import MakeSettings, make_file

    flags = {"limit": limit, "seed": seed, "hint": hint.lower(), "python": python}
    flags |= {"workers": workers, "requirements": require or None, "leave_out": leave_out or ()}
    writer, overrides = model_settings(model, overrides)
    if kind or writer:
        flags["kinds"] = kinds_named([*(kind or ()), *(["model"] if writer else [])])
    of_sandbox = [each for each in overrides if each.lower().startswith("sandbox.")]
    others = [each for each in overrides if each not in of_sandbox]
    settings = MakeSettings.check(apply_overrides(flags, others), "tasks make")
    if ("model" in (settings.kinds or ())) != bool(writer):
        raise InputError("bugs of the kind `model` go with --model; give both, or neither")
    check_tasks_out(out)
    facts = bench_facts(of_sandbox, recipe)
    del facts["grader"]  # a bug is tried by its tests alone

    async def run(bench: "Workbench") -> "list[Task]":
        async with open_model(writer) as (ask, of_model):
            known = facts | of_model
            return await make_file(repo, out, bench, settings, resume=resume, facts=known, ask=ask)

    tasks = on_bench(run, of_sandbox, recipe)
    splits = Counter(task.split for task in tasks)
    kinds = Counter(task.bug_kind for task in tasks)
    finish(
        {"tasks": len(tasks), "hint": settings.hint, "splits": splits, "kinds": kinds},
        f"Wrote {len(tasks)} tasks to {out} (hint: {settings.hint})\n"
        f"  splits: {_counts(splits)}\n  bugs: {_counts(kinds)}",
        as_json=as_json,
    )


group.command()(mine)
group.command()(examples)
group.command("import")(import_tasks)
group.command("list")(list_tasks)
group.command("show")(show_task)


@group.command()
def prepare(
    file: FileArgument,
    workers: WorkersFlag = None,
    recipe: RecipeFlag = None,
    overrides: SetFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Build or pull each environment once. Run it again to go on where it stopped."""
    from patchgym.concurrency import cores
    from patchgym.tasks.batch import prepare_all
    from patchgym.tasks.store import TaskFile

    tasks = TaskFile(file)
    found = on_bench(lambda bench: prepare_all(tasks, bench, workers or cores()), overrides, recipe)
    errors = [each.error for each in found if each.error]
    rows = [
        {"name": each.name, "tasks": len(each.positions), "digest": each.digest}
        | ({"error": str(each.error)} if each.error else {})
        for each in found
    ]
    lines = [f"{each.name}: {each.error}" for each in found if each.error]
    ready = len(found) - len(errors)
    finish(
        {"prepared": ready, "failed": len(errors), "environments": rows},
        "\n".join([*lines, f"{ready} of {len(found)} environments are ready"]),
        as_json=as_json,
    )
    if errors:
        raise typer.Exit(max(error.exit_status for error in errors))


@group.command()
def check(
    file: FileArgument,
    valid_out: Annotated[Path | None, typer.Option(help="Write the valid tasks here.")] = None,
    repeats: Annotated[int, typer.Option(min=1, help="More than 1 finds flaky tests.")] = 1,
    workers: WorkersFlag = None,
    resume: ResumeFlag = False,
    recipe: RecipeFlag = None,
    overrides: SetFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Run the controls: the unchanged tree must fail, and the gold patch must pass."""
    from patchgym.concurrency import cores
    from patchgym.tasks.batch import check_all
    from patchgym.tasks.store import TaskFile

    tasks = TaskFile(file)
    if valid_out is not None:
        check_tasks_out(valid_out)
    run = partial(
        check_all,
        tasks,
        repeats=repeats,
        workers=workers or cores(),
        valid_out=valid_out,
        resume=resume,
        facts=bench_facts(overrides, recipe),
    )
    report = on_bench(run, overrides, recipe)
    lines = [f"{each.id}: {each.reason} ({each.detail})" for each in report.invalid[:MOST_LISTED]]
    if len(report.invalid) > MOST_LISTED:
        lines.append("... --json lists them all")
    summary = f"{report.valid} valid, {len(report.invalid)} invalid"
    lines.append(f"{summary}: {_counts(report.reasons)}" if report.invalid else summary)
    result = {"valid": report.valid, "invalid": len(report.invalid), "reasons": report.reasons}
    result["invalid_tasks"] = [asdict(finding) for finding in report.invalid]
    finish(result, "\n".join(lines), as_json=as_json, passed=not report.invalid)


def _counts(counts: Mapping[Any, int]) -> str:
    return ", ".join(f"{count} {name}" for name, count in sorted(counts.items()))
