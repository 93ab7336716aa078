"""`eval`, `gate`, `verify` and `view`."""

import asyncio
import sys
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from patchgym.cli.bench import RecipeFlag, bench_tables
from patchgym.cli.output import JsonFlag, SetFlag, finish, note
from patchgym.errors import InputError, PatchgymError

if TYPE_CHECKING:
    from patchgym.evaluation.settings import BaselineSettings
    from patchgym.evaluation.verify import Verification

app = typer.Typer()

ModelFlag = Annotated[
    str | None,
    typer.Option(help="bundled, a hub id, a model or run folder, or an OpenAI-compatible URL."),
]
RunArgument = Annotated[Path, typer.Argument(metavar="RUN", help="A run or an evaluation.")]


@app.command("eval")
def evaluate(
    tasks: Annotated[Path, typer.Argument(help="A tasks file.")],
    *,
    model: ModelFlag = None,
    out: Annotated[Path, typer.Option(help="A new folder for the traces and the summary.")],
    recipe: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE|RUN", help="Play episodes as this recipe, run or `bundled` does."
        ),
    ] = None,
    agent: Annotated[
        str | None, typer.Option(help="Default: tool, or with --attempts, as in fix.")
    ] = None,
    attempts: Annotated[
        int | None, typer.Option(help="Test up to this many patches for each task, as fix does.")
    ] = None,
    show_tests: Annotated[
        bool, typer.Option("--show-tests", help="Give the agent the tests that a task hides.")
    ] = False,
    split: Annotated[
        str | None, typer.Option(help="train, validation, test or all. Default: test, else all.")
    ] = None,
    samples: Annotated[int | None, typer.Option(help="Episodes for each task. Default: 1.")] = None,
    hint: Annotated[str | None, typer.Option(help="none, file, function or line.")] = None,
    limit: Annotated[int | None, typer.Option(help="The most tasks, drawn evenly.")] = None,
    overrides: SetFlag = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Play what is missing, and what faulted.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Score a model on tasks, and keep every episode."""
    from patchgym.evaluation.baseline import run_baseline
    from patchgym.tasks.store import TaskFile

    flags = {"model.name": model, "agent.name": agent, "split": split, "samples": samples}
    flags |= {"hint": hint, "limit": limit, "attempts": attempts, "show_tests": show_tests or None}
    settings = evaluation_settings("eval", flags, overrides, recipe)
    summary = asyncio.run(run_baseline(TaskFile(tasks), settings, out, resume=resume))
    result, text = summary | {"out": out}, _summary_text(summary, out)
    if summary["graded"]:
        finish(result, text, as_json=as_json)
        return
    error = f"every episode faulted ({summary['last_fault']}). Mend that, then add --resume"
    result |= {"error": error, "exit_status": PatchgymError.exit_status}
    finish(result, text, as_json=as_json)
    raise PatchgymError(error)


@app.command()
def gate(
    first: Annotated[Path, typer.Argument(metavar="RUN|BASE_EVAL")],
    second: Annotated[Path | None, typer.Argument(metavar="[NEW_EVAL]")] = None,
    as_json: JsonFlag = False,
    within: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Count only the first N attempts.")
    ] = None,
) -> None:
    """Did a run really train? Or, of two evaluations: is the new model better?"""
    from patchgym.evaluation.gate import explain_run, gate_pair, gate_run

    if second is not None:
        result = gate_pair(first, second, within)
        finish(result, _pair_text(result), as_json=as_json, passed=result["verdict"] == "better")
        return
    if within:
        raise InputError("--within compares two evaluations; name both, or leave it out")
    checks = gate_run(first)
    passed = all(check.passed for check in checks)
    told = explain_run(first, checks)
    result = {"verdict": _word(passed), "checks": [check._asdict() for check in checks], **told}
    lines = [f"{_word(check.passed)}  {check.name}: {check.detail}" for check in checks]
    lines += [f"warning: {message}" for message in told["warnings"]]
    labels = {"likely_cause": "likely cause", "held_out": "held out"}
    lines += [f"{label}: {told[key]}" for key, label in labels.items() if told[key]]
    finish(result, "\n".join([*lines, f"verdict: {_word(passed)}"]), as_json=as_json, passed=passed)


@app.command()
def verify(
    run: RunArgument,
    regrade: Annotated[
        int, typer.Option(min=0, metavar="N", help="Also grade N random patches again.")
    ] = 0,
    overrides: SetFlag = None,
    as_json: JsonFlag = False,
    recipe: RecipeFlag = None,
) -> None:
    """Check a run's evidence chain, and name the first record that is wrong."""
    from patchgym.evaluation.verify import verify as verify_run
    from patchgym.runs.folder import RunFolder

    if (overrides or recipe) and not regrade:
        raise InputError("--set and --recipe are for grading again; add --regrade N")
    found, regraded = verify_run(run), 0
    if regrade and not found.problems:
        from patchgym.evaluation.regrade import regrade as grade_again

        tables = bench_tables(overrides, recipe)
        regraded, found.problems = asyncio.run(grade_again(RunFolder(run), regrade, tables))
    passed = not found.problems
    text = f"{_verification_text(found, regraded)}\nverdict: {_word(passed)}"
    result = {"verdict": _word(passed), **asdict(found), "regraded": regraded}
    finish(result, text, as_json=as_json, passed=passed)


@app.command()
def view(
    run: RunArgument,
    other: Annotated[Path | None, typer.Argument(help="A second one, to compare.")] = None,
    export: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write one HTML file, and serve nothing.")
    ] = None,
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 0,
    as_json: JsonFlag = False,
) -> None:
    """Browse a run, also while it trains."""
    from patchgym.viewer.feed import Feed
    from patchgym.viewer.page import Server, export_page

    feeds = [Feed(path) for path in (run, other) if path]
    if export:
        size = export_page(feeds, export)
        text = f"wrote {export} ({size / 1e6:.1f} MB)"
        finish({"out": export, "bytes": size}, text, as_json=as_json)
        return
    with Server(feeds, port) as server, suppress(KeyboardInterrupt):
        finish({"url": server.url}, server.url, as_json=as_json)
        sys.stdout.flush()
        note("Ctrl-C stops the viewer.")
        server.serve_forever()


def evaluation_settings(
    command: str, flags: dict[str, Any], overrides: list[str] | None, recipe: Path | None
) -> "BaselineSettings":
    """Flags win over `--set`, and that over the recipe."""
    from patchgym.evaluation.recipes import names_bundled, tables_for_attempts
    from patchgym.evaluation.settings import BaselineSettings
    from patchgym.overrides import apply_overrides

    def flagged(table: dict[str, Any]) -> dict[str, Any]:
        named = {key: value for key, value in flags.items() if value is not None}
        return apply_overrides(apply_overrides(table, overrides), named)

    given = flagged({})
    if recipe:
        start = _tables_of(recipe, given)
    elif given.get("attempts") or names_bundled(given):
        start = tables_for_attempts(given)
    else:
        start = {}
    return BaselineSettings.check(flagged(start), command)


def _tables_of(recipe: Path, flags: dict[str, Any]) -> dict[str, Any]:
    from patchgym.config.recipe import load_recipe
    from patchgym.evaluation.recipes import episode_tables, stored_tables
    from patchgym.models.locating import folder_of

    recipe = recipe if recipe.exists() else folder_of(str(recipe))
    if recipe.is_dir():
        return stored_tables(recipe, flags)
    return episode_tables(load_recipe(recipe).model_dump(mode="json"), flags)


def _word(passed: bool) -> str:
    return "pass" if passed else "fail"


def _verification_text(found: "Verification", regraded: int) -> str:
    if found.problems:
        return "\n".join(map(str, found.problems[:10]))
    lines = [f"{found.records} records and {found.files} files are as written"]
    if found.groups:
        lines.append(f"the advantages of {found.groups} groups follow from their rewards")
    if found.unchecked_groups:
        lines.append(
            f"not checked: the algorithm's own advantages in {found.unchecked_groups} groups"
        )
    if regraded:
        lines.append(f"{regraded} patches were graded again, with the same result")
    if found.uncommitted:
        lines.append(f"{found.uncommitted} records lie after the last commit")
    return "\n".join([*lines, f"head: {found.head}"])


def _rate(figures: dict[str, Any]) -> str:
    low, high = figures["interval"]
    counts = f"{figures['resolved']} of {figures['graded']} episodes, {figures['tasks']} tasks"
    return f"{figures['score']:6.1%}  [{low:.1%}, {high:.1%}]  {counts}"


def _summary_text(summary: dict[str, Any], out: Path) -> str:
    rows = [("model", summary["model"])]
    if summary["hint"]:
        rows.append(("agent", f"{summary['agent']}, hint: {summary['hint']}"))
    if summary["graded"]:
        rows.append(("resolved", _rate(summary)))
        for table in (summary["by_repo"], summary["by_bug_kind"]):
            if len(table) > 1:
                rows += [(f"  {name}", _rate(figures)) for name, figures in table.items()]
        within = summary["within_attempts"].items()
        rows += [(f"by attempt {k}", f"{share:6.1%}") for k, share in within]
        rows += [(f"pass@{k}", f"{share:6.1%}") for k, share in summary["pass_at"].items()]
        rows.append(("mean reward", f"{summary['reward']:.3f}"))
    if causes := [f"{count} {name.replace('_', ' ')}" for name, count in summary["causes"].items()]:
        rows.append(("of the failures", ", ".join(causes)))
    stages = ", ".join(f"{count} at {stage}" for stage, count in summary["faults_by_stage"].items())
    tokens = f"{summary['prompt_tokens']:,} prompt and {summary['sampled_tokens']:,} sampled tokens"
    rows += [
        ("faults", f"{stages}, not counted as failures" if stages else "none"),
        ("cost", f"{tokens}, {summary['seconds']:.0f} s"),
        ("mixed tasks", f"{summary['mixed_tasks']}, in {out / 'mixed.jsonl'}"),
    ]
    width = max(len(name) for name, _ in rows)
    return "\n".join(f"{name:{width}}  {value}" for name, value in rows)


def _pair_text(result: dict[str, Any]) -> str:
    if result["verdict"] == "refused":
        return "\n".join([*result["reasons"], "verdict: refused"])
    low, high = (100 * end for end in result["interval"])
    hint = f", hint: {result['hint']}" if result["hint"] else ""
    if result["attempts"]:
        hint += ", {} against {}, attempts: {}".format(*result["agents"], result["attempts"])
    lines = [
        f"{result['base']:.1%} -> {result['new']:.1%} on {result['tasks']} tasks "
        f"in {result['clusters']} clusters{hint}",
        *(
            f"  {repo}: {part['base']:.1%} -> {part['new']:.1%} on {part['tasks']} tasks"
            for repo, part in result["by_repo"].items()
        ),
        f"effect: {100 * result['effect']:+.1f} points, 95% interval {low:+.1f} to {high:+.1f}",
        *(f"not only the model differs: {setting}" for setting in result["other_settings"]),
        *(f"none of these tasks was trained on in {path}" for path in result["checked_runs"]),
        *(f"not known: what {name} was trained on" for name in result["unchecked_origins"]),
    ]
    if result["tasks_to_settle"]:
        lines.append(f"about {result['tasks_to_settle']:,} tasks would settle it")
    return "\n".join([*lines, f"verdict: {result['verdict']}"])
