"""The sandboxes and the grader of the commands that train nothing."""

from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer

from patchgym.errors import InputError
from patchgym.overrides import Overrides, apply_overrides

if TYPE_CHECKING:
    from patchgym.tasks.workbench import Workbench

Result = TypeVar("Result")
RecipeFlag = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Use this recipe's sandbox and grader.")
]


def on_bench(
    work: Callable[["Workbench"], Awaitable[Result]],
    overrides: Overrides,
    recipe: Path | None = None,
    *,
    every_status: bool = False,
) -> Result:
    """`--set` wins over the recipe. With `every_status`, tests go on after one has failed."""
    from patchgym.stopping import run_to_end
    from patchgym.tasks.workbench import open_bench

    tables = bench_tables(overrides, recipe)
    if every_status:
        tables = _without_early_stop(tables)

    async def run() -> Result:
        async with open_bench(tables) as bench:
            return await work(bench)

    return run_to_end(run())


def bench_facts(overrides: Overrides, recipe: Path | None) -> dict[str, Any]:
    """Those of the settings that can change a verdict, and so may not change in a resume."""
    from patchgym.tasks.workbench import BenchSettings

    settings = BenchSettings.check(bench_tables(overrides, recipe), "--set")
    tables = settings.model_dump(mode="json")
    sandbox = {f"sandbox.{key}": tables["sandbox"][key] for key in ("name", "limits", "env")}
    return {**sandbox, "grader": tables["grader"]}


def bench_tables(overrides: Overrides, recipe: Path | None) -> dict[str, Any]:
    from patchgym.evaluation.recipes import episode_tables

    tables = episode_tables(_tables_of(recipe) if recipe else {}, apply_overrides({}, overrides))
    return apply_overrides(tables, overrides)


def _tables_of(recipe: Path) -> dict[str, Any]:
    """The rest of the recipe is not looked at, so it need not be ready to train."""
    from patchgym import plugins
    from patchgym.config.recipe_file import read_tables
    from patchgym.settings import plain_key
    from patchgym.tasks.workbench import BenchSettings

    tables = read_tables(recipe)
    own = {name: tables[name] for name in tables if plain_key(name) in BenchSettings.model_fields}
    settings = BenchSettings.check(own, str(recipe))
    try:
        plugins.settings_of("sandbox", settings.sandbox)
        if settings.grader:
            plugins.settings_of("grader", settings.grader)
    except InputError as error:
        raise InputError(f"{recipe}: {error}") from error
    return settings.model_dump(mode="json")


def _without_early_stop(tables: dict[str, Any]) -> dict[str, Any]:
    from patchgym.tasks.workbench import BenchSettings, GraderChoice

    settings = BenchSettings.check(tables, "--set")
    grader = settings.grader or GraderChoice()
    if grader.name.lower() != "tests":
        return tables
    options = apply_overrides({"stop_early": False}, grader.options)
    return {"sandbox": settings.sandbox, "grader": options}
