"""`patchgym tasks import`."""

from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from patchgym.cli.bench import RecipeFlag, bench_tables
from patchgym.cli.examples import kinds_named
from patchgym.cli.output import JsonFlag, SetFlag, check_tasks_out, finish

_SUBSET, _SOURCE, _SPLITS = "Subset", "Running without the rows' image", "Splits"
_PLANTING = "Planting bugs in MBPP's programs"


def _option(name: str, text: str, panel: str | None = None) -> Any:
    return typer.Option(name, help=text, rich_help_panel=panel)


def import_tasks(
    dataset: Annotated[
        str, typer.Argument(help="A JSON, JSON Lines, parquet or CSV file, a folder or a hub name.")
    ],
    out: Annotated[Path, _option("--out", "The tasks file to write.")],
    hint: Annotated[
        str, _option("--hint", "What the agent is told: none, file, function or line.")
    ] = "none",
    state_empty: Annotated[
        bool, _option("--state-from-tests", "Write empty statements from the failing tests.")
    ] = False,
    split: Annotated[
        str | None, _option("--split", "Which of the dataset's own splits to read.", _SUBSET)
    ] = None,
    repos: Annotated[
        list[str] | None, _option("--repo", "Part of a repository's name. Repeatable.", _SUBSET)
    ] = None,
    ids: Annotated[
        list[str] | None, _option("--id", "An id, or a shell pattern. Repeatable.", _SUBSET)
    ] = None,
    max_tests: Annotated[
        int | None, _option("--max-tests", "Leave out rows that require more tests.", _SUBSET)
    ] = None,
    limit: Annotated[int | None, _option("--limit", "Draw this many rows.", _SUBSET)] = None,
    seed: Annotated[int, _option("--seed", "Decides the draw and the splits.", _SUBSET)] = 0,
    source: Annotated[
        str | None,
        _option("--source", "The clean tree: a folder, git URL or pypi:name==version.", _SOURCE),
    ] = None,
    python: Annotated[str | None, _option("--python", "A version, such as 3.10.", _SOURCE)] = None,
    requirements: Annotated[
        list[str] | None, _option("--require", "A test dependency or pin. Repeatable.", _SOURCE)
    ] = None,
    validation: Annotated[
        float, _option("--validation", "The share to hold out for validation.", _SPLITS)
    ] = 0.0,
    test: Annotated[float, _option("--test", "The share to hold out for testing.", _SPLITS)] = 0.0,
    split_by: Annotated[
        str, _option("--split-by", "What stays on one side: function or repo.", _SPLITS)
    ] = "function",
    bugs: Annotated[
        int | None, _option("--bugs", "The most in each program. By default 1.", _PLANTING)
    ] = None,
    kinds: Annotated[
        list[str] | None, _option("--kind", "Plant only this kind. Repeatable.", _PLANTING)
    ] = None,
    resume: Annotated[
        bool, _option("--resume", "Go on where this command stopped.", _PLANTING)
    ] = False,
    recipe: RecipeFlag = None,
    overrides: SetFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Make tasks of SWE-smith, SWE-bench, HumanEvalPack or MBPP, or of Harbor or flag folders."""
    from patchgym.stopping import run_to_end
    from patchgym.tasks.importing.pipeline import ImportSettings, import_dataset

    table = {
        "split": split,
        "repos": repos or (),
        "ids": ids or (),
        "max_tests": max_tests,
        "limit": limit,
        "seed": seed,
        "source": source,
        "python": python,
        "requirements": requirements or (),
        "hint": hint.lower(),
        "validation": validation,
        "test": test,
        "split_by": split_by.lower(),
        "bugs": bugs,
        "kinds": kinds_named(kinds) if kinds else [],
    }
    settings = ImportSettings.check(table, "tasks import")
    check_tasks_out(out)
    tables = bench_tables(overrides, recipe) if recipe or overrides else {}
    write = partial(import_dataset, dataset, out, settings, tables=tables, resume=resume)

    async def run() -> dict[str, Any]:
        if not state_empty:
            return await write()
        from patchgym.tasks.statement import state_from_tests
        from patchgym.tasks.workbench import open_bench

        async with open_bench(tables) as bench:
            return await write(partial(state_from_tests, bench=bench))

    manifest = run_to_end(run())
    lines = [f"Wrote {manifest['tasks']} tasks to {out}, from {manifest['rows']} rows."]
    lines += [
        f"Skipped {count} as {reason}, first at {manifest['skipped_examples'][reason][0]}"
        for reason, count in manifest["skipped"].items()
    ]
    finish({"out": str(out), **manifest}, "\n".join(lines), as_json=as_json)
