"""How commands print: results on standard output, everything else on standard error."""

import json
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from patchgym.errors import InputError

JsonFlag = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
SetFlag = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Change one setting, such as sandbox.name."),
]
LeaveOutFlag = Annotated[
    list[str] | None,
    typer.Option(help="Require no test that matches this, such as 'test_*speed*'. Repeatable."),
]
WorkersFlag = Annotated[
    int | None, typer.Option(min=1, help="How many at once. By default, one for each core.")
]
ResumeFlag = Annotated[bool, typer.Option("--resume", help="Go on where this command stopped.")]

_printed_json = False


def finish(result: Mapping[str, Any], text: str, *, as_json: bool, passed: bool = True) -> None:
    """Print a command's result. A negative verdict ends it with status 1."""
    if as_json:
        print_json(result)
    else:
        print(printable(text))
    if not passed:
        raise typer.Exit(1)


def print_json(result: Mapping[str, Any]) -> None:
    global _printed_json
    _printed_json = True
    print(json.dumps(result, default=str))


def print_json_error(message: str, status: int) -> None:
    """Unless the command has printed its one object."""
    if not _printed_json:
        print_json({"error": message, "exit_status": status})


def check_tasks_out(path: Path) -> None:
    """Before minutes of work, not after."""
    from patchgym.environments.sources import is_tasks_file

    if path.is_file() and path.stat().st_size and not is_tasks_file(path):
        raise InputError(f"{path} exists and is no tasks file; remove it, or name another")
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    if path.is_dir() or not folder.is_dir() or not os.access(folder, os.W_OK):
        raise InputError(f"cannot write {path}; name a file in a folder that you may write to")


def note(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


def printable(text: str) -> str:
    """Text from tasks and models must not steer the terminal."""
    if text.replace("\n", "").replace("\t", "").isprintable():
        return text  # a list of many tasks takes seconds the other way
    return "".join(
        char if char.isprintable() or char in "\n\t" else repr(char)[1:-1] for char in text
    )
