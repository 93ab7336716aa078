"""`patchgym tasks examples`."""

from itertools import chain
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from patchgym.cli.output import JsonFlag, SetFlag, check_tasks_out, finish
from patchgym.errors import InputError
from patchgym.overrides import apply_overrides

KindFlag = Annotated[
    list[str] | None, typer.Option(help="Plant only this kind of bug. Repeatable.")
]


def kinds_named(flags: list[str]) -> list[str]:
    return list(dict.fromkeys(name.strip().lower() for name in ",".join(flags).split(",")))


def examples(
    source: Annotated[str, typer.Argument(help="A folder, a git URL or pypi:name==version.")],
    out: Annotated[Path, typer.Option(help="The tasks file to write.")],
    origin: Annotated[
        Literal["planted", "history", "releases"],
        typer.Option("--from", case_sensitive=False, help="Where the bugs come from."),
    ] = "planted",
    limit: Annotated[int, typer.Option(help="The most examples to make.")] = 100_000,
    seed: Annotated[int, typer.Option(help="Decides the bugs and the splits.")] = 0,
    hint: Annotated[
        str, typer.Option(help="What the agent is told: none, file, function or line.")
    ] = "function",
    kind: KindFlag = None,
    held_out: Annotated[
        list[Path] | None,
        typer.Option(help="A tasks file whose held-out tasks no example may show. Repeatable."),
    ] = None,
    overrides: SetFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Make bugs with their fixes for SFT. No test is run, so they are marked as unvalidated."""
    from patchgym.tasks.examples.pipeline import write_examples
    from patchgym.tasks.examples.settings import ExampleSettings
    from patchgym.tasks.store import TaskFile

    flags: dict[str, Any] = {"origin": origin, "limit": limit, "seed": seed, "hint": hint.lower()}
    flags |= {"kinds": kinds_named(kind)} if kind else {}
    settings = ExampleSettings.check(apply_overrides(flags, overrides), "tasks examples")
    check_tasks_out(out)
    if out.resolve() in map(Path.resolve, held_out or ()):
        raise InputError(f"the examples would replace the tasks in {out}; choose another --out")
    tasks = chain.from_iterable(map(TaskFile, held_out or ()))
    made = write_examples(source, out, settings, tasks)
    lines = [f"Wrote {made['examples']} unvalidated examples to {out}"]
    for title in ("splits", "skipped"):
        counts = ", ".join(f"{count} {name}" for name, count in made[title].items())
        lines.append(f"  {title}: {counts or 'none'}")
    finish({"out": str(out), **made}, "\n".join(lines), as_json=as_json)
