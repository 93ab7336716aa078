"""The `patchgym` command. Its modules import the real work only once a command runs."""

import io
import logging
import os
import sys
from itertools import takewhile
from typing import Annotated

import typer

from patchgym import __version__
from patchgym.cli import doctor, evaluate, fix, grade, sandbox, serve, tasks, train
from patchgym.cli.output import note, print_json_error
from patchgym.errors import PatchgymError, describe, is_out_of_memory, without_credentials

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

for commands in (fix, train, tasks, grade, sandbox, evaluate, serve, doctor):
    app.add_typer(commands.app)


def _print_version(asked: bool) -> None:
    if asked:
        print(__version__)
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Train open language models to repair code, against real tests."""


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        note(("warning: " if record.levelno >= logging.WARNING else "") + record.getMessage())


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # the locale may be ASCII
    log = logging.getLogger("patchgym")
    log.addHandler(_Notes())
    log.setLevel(logging.INFO)
    log.propagate = False
    try:
        app(prog_name="patchgym")
    except SystemExit as end:  # typer has told standard error why
        if isinstance(cause := end.__context__, typer.TyperException):
            _tell_scripts(cause.format_message(), cause.exit_code)
        elif end.code == 130:
            _tell_scripts("stopped by a signal", 130)
        raise
    except Exception as error:  # a traceback's status would be 1, which is a verdict here
        message = "\n".join([_message(error), *getattr(error, "__notes__", ())])
        _tell_scripts(message, _exit_status(error))
        if os.environ.get("PATCHGYM_TRACEBACK"):
            raise
        note(f"error: {without_credentials(message)}")
        sys.exit(_exit_status(error))


def _tell_scripts(message: str, status: int) -> None:
    """The flag is looked for here, because the error may be that the flags cannot be parsed."""
    if "--json" in takewhile(lambda word: word != "--", sys.argv[1:]):
        print_json_error(without_credentials(message), status)


def _message(error: Exception) -> str:
    if isinstance(error, PatchgymError | OSError):
        return str(error)
    if is_out_of_memory(error):
        return f"out of memory: {describe(error)}"
    return f"{describe(error)}. Set PATCHGYM_TRACEBACK=1 to see where"


def _exit_status(error: Exception) -> int:
    if isinstance(error, PatchgymError):
        return error.exit_status
    wrong_path = (FileNotFoundError, FileExistsError, IsADirectoryError, NotADirectoryError)
    return 2 if isinstance(error, (*wrong_path, PermissionError)) else 3
