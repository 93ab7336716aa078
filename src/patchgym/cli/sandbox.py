"""`patchgym sandbox`: stand where the agent would, and look after what is running."""

import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from patchgym.cli.bench import RecipeFlag, on_bench
from patchgym.cli.output import JsonFlag, SetFlag, finish, note
from patchgym.errors import faults_as

if TYPE_CHECKING:
    from patchgym.records import Lease, ProcessResult
    from patchgym.tasks.workbench import Workbench

app = typer.Typer()
group = typer.Typer(no_args_is_help=True, help="Run, list and remove sandboxes.")
app.add_typer(group, name="sandbox")

TIMED_OUT = 124  # as timeout(1) has it


@group.command()
def run(
    tasks: Annotated[Path, typer.Argument(help="A tasks file.")],
    task_id: Annotated[str, typer.Argument(help="The task whose tree the command sees.")],
    command: Annotated[list[str], typer.Argument(help="A program and its arguments, after --.")],
    stdin: Annotated[bool, typer.Option("--stdin", "-i", help="Pass standard input.")] = False,
    recipe: RecipeFlag = None,
    overrides: SetFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Run a command where the agent would stand, and pass on its output and status."""
    from patchgym.tasks.store import TaskFile

    task = TaskFile(tasks).get(task_id)
    data = sys.stdin.buffer.read() if stdin else b""

    async def work(bench: "Workbench") -> "ProcessResult":
        async with bench.staged(task) as (_, sandbox):
            return await sandbox.exec(command, stdin=data)

    result = on_bench(work, overrides, recipe)
    status = TIMED_OUT if result.timed_out else result.status
    if as_json:
        streams = {
            name: getattr(result, name).decode(errors="replace") for name in ("stdout", "stderr")
        }
        finish({"status": status, **streams, "timed_out": result.timed_out}, "", as_json=True)
    else:
        for stream, output in ((sys.stdout, result.stdout), (sys.stderr, result.stderr)):
            stream.buffer.write(output)
            stream.flush()
    if result.timed_out:
        note("the command ran out of time; allow more with --set sandbox.limits.command_s=SECONDS")
    if result.truncated:
        note("warning: the output was cut at 64 MiB")
    raise typer.Exit(status)


@group.command("list")
def list_(recipe: RecipeFlag = None, overrides: SetFlag = None, as_json: JsonFlag = False) -> None:
    """List the sandboxes that patchgym has on a provider, from any process."""
    rows = [_row(lease) for lease in _leases(recipe, overrides, reap=False)]
    lines = [
        f"{row['id']}  {row['state']:<9}  {row['seconds_left']:>6} s left  {row['owner']}"
        for row in rows
    ]
    finish({"sandboxes": rows}, "\n".join(lines) or "No sandboxes.", as_json=as_json)


@group.command()
def reap(recipe: RecipeFlag = None, overrides: SetFlag = None, as_json: JsonFlag = False) -> None:
    """Remove the sandboxes that have expired or lost their owner. A live run's are left alone."""
    ids = [lease.id for lease in _leases(recipe, overrides, reap=True)]
    text = "\n".join(f"Removed {identity}." for identity in ids) or "Nothing to remove."
    finish({"reaped": len(ids), "ids": ids}, text, as_json=as_json)


def _leases(recipe: Path | None, overrides: list[str] | None, *, reap: bool) -> "list[Lease]":
    async def work(bench: "Workbench") -> "list[Lease]":
        with faults_as("transport"):
            return await (bench.sandboxes.reap() if reap else bench.sandboxes.provider.leases())

    return on_bench(work, overrides, recipe)


def _row(lease: "Lease") -> dict[str, Any]:
    from patchgym.sandbox.leases import is_abandoned

    return {
        "id": lease.id,
        "owner": lease.owner,
        "state": "abandoned" if is_abandoned(lease) else "live",
        "seconds_left": max(round(lease.expires_at - time.time()), 0),
    }
