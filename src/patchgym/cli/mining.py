"""`patchgym tasks mine`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from patchgym.cli.asking import ModelFlag, model_settings, open_model
from patchgym.cli.bench import RecipeFlag, bench_facts, on_bench
from patchgym.cli.output import (
    JsonFlag,
    LeaveOutFlag,
    ResumeFlag,
    SetFlag,
    WorkersFlag,
    check_tasks_out,
    finish,
)
from patchgym.overrides import apply_overrides

if TYPE_CHECKING:
    from patchgym.tasks.workbench import Workbench


def mine(
    repo: Annotated[str, typer.Argument(help="A git folder or URL, with @ref if you like.")],
    out: Annotated[Path, typer.Option(help="The tasks file to write.")],
    limit: Annotated[int | None, typer.Option(help="Stop at this many tasks.")] = None,
    since: Annotated[str | None, typer.Option(help="Stop at this day, as 2024-01-31.")] = None,
    hint: Annotated[
        str, typer.Option(help="What the agent is told: none, file, function or line.")
    ] = "none",
    model: ModelFlag = None,
    python: Annotated[str | None, typer.Option(help="One version for all commits.")] = None,
    require: Annotated[
        list[str] | None,
        typer.Option(help="Install this in place of the declared test dependencies. Repeatable."),
    ] = None,
    leave_out: LeaveOutFlag = None,
    test_command: Annotated[
        str | None,
        typer.Option(help="For any other language: a command that writes JUnit XML to $JUNIT_XML."),
    ] = None,
    setup: Annotated[
        str | None, typer.Option(help="With --test-command: a command that installs what it needs.")
    ] = None,
    workers: WorkersFlag = None,
    resume: ResumeFlag = False,
    recipe: RecipeFlag = None,
    overrides: SetFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Turn the fixes in a git history into tasks, from the newest back."""
    from patchgym.tasks.mining.pipeline import mine_file
    from patchgym.tasks.mining.settings import MineSettings

    flags: dict[str, object] = {"limit": limit, "since": since, "hint": hint.lower()}
    flags |= {"python": python, "requirements": require or None, "leave_out": leave_out or ()}
    flags |= {"test_command": test_command, "setup": setup, "workers": workers}
    asked, rest = model_settings(model, overrides)
    of_bench = [each for each in rest if each.lower().startswith(("sandbox.", "grader."))]
    own = [each for each in rest if each not in of_bench]
    settings = MineSettings.check(apply_overrides(flags, own), "tasks mine")
    check_tasks_out(out)
    facts = bench_facts(of_bench, recipe)

    async def run(bench: "Workbench") -> dict[str, Any]:
        async with open_model(asked) as (ask, of_model):
            return await mine_file(
                repo, out, bench, settings, ask=ask, resume=resume, facts=facts | of_model
            )

    found = on_bench(run, of_bench, recipe)
    lines = [
        f"Wrote {found['tasks']} tasks to {out}, "
        f"from {found['candidates']} candidates in {found['commits']} commits"
    ]
    for title in ("splits", "skipped"):
        counts = ", ".join(f"{count} {name}" for name, count in found[title].items())
        lines.append(f"  {title}: {counts or 'none'}")
    if features := found["features"]:
        lines.append(f"  marked as features: {features}; --set features=false leaves them out")
    finish({"out": str(out), **found}, "\n".join(lines), as_json=as_json)
