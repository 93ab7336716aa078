"""`fix`."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from patchgym.cli.evaluate import ModelFlag, evaluation_settings
from patchgym.cli.output import JsonFlag, LeaveOutFlag, SetFlag, note, print_json, printable
from patchgym.errors import InputError

if TYPE_CHECKING:
    from patchgym.fixing.patch import Fix

app = typer.Typer()

_ATTEMPTS = 64
_LISTED = 5
_FOR_EVAL = {"samples", "split", "limit", "trained_in"}


@app.command()
def fix(
    folder: Annotated[Path, typer.Argument(help="The root of a project.")] = Path(),
    model: ModelFlag = None,
    agent: Annotated[
        str | None, typer.Option(help="Default: a run's own, else repair. search needs no model.")
    ] = None,
    attempts: Annotated[
        int | None, typer.Option(min=1, help=f"The most patches to test. Default: {_ATTEMPTS}.")
    ] = None,
    time_limit: Annotated[
        float, typer.Option(min=1, max=1e6, metavar="SECONDS", help="For the agent's work.")
    ] = 600,
    test: Annotated[
        list[str] | None, typer.Option(metavar="ID", help="Make only this test pass. Repeatable.")
    ] = None,
    leave_out: LeaveOutFlag = None,
    test_seconds: Annotated[
        float, typer.Option(min=0.1, max=1e6, help="A Python test that computes longer fails.")
    ] = 20,
    python: Annotated[str | None, typer.Option(help="A version, such as 3.12.")] = None,
    require: Annotated[
        list[str] | None, typer.Option(help="Install this in place of the declared dependencies.")
    ] = None,
    apply: Annotated[bool, typer.Option("--apply", help="Also change the files.")] = False,
    recipe: Annotated[
        Path | None, typer.Option(metavar="FILE|RUN", help="Play as this recipe or run does.")
    ] = None,
    overrides: SetFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Print a patch that makes a project's failing tests pass, and breaks no other.

    The model is by default the bundled one.
    """
    from patchgym.evaluation.recipes import suits_bundled
    from patchgym.fixing.failures import Request
    from patchgym.fixing.patch import apply_fix, find_fix, repository_prefix
    from patchgym.models.locating import BUNDLED
    from patchgym.overrides import apply_overrides
    from patchgym.stopping import run_to_end

    flags = {"model.name": model, "agent.name": agent, "attempts": attempts}
    named = {key: value for key, value in flags.items() if value is not None}
    if not recipe and suits_bundled(apply_overrides(apply_overrides({}, overrides), named)):
        flags["model.name"] = BUNDLED
    settings = evaluation_settings(
        "fix", flags, [f"attempts={_ATTEMPTS}", *(overrides or ())], recipe
    )
    if foreign := sorted(settings.model_fields_set & _FOR_EVAL):
        raise InputError(f"--set {foreign[0]} is for eval only; leave it out")
    folder = folder.expanduser()
    request = Request(
        folder, test or (), leave_out or (), python, require, test_seconds, time_limit
    )
    found = run_to_end(find_fix(request, settings))
    patch, refusal = found.patch(repository_prefix(folder)), None
    if apply and patch:
        try:
            apply_fix(found, folder)
        except InputError as error:
            refusal = error
    applied = bool(apply and patch and not refusal)
    if as_json:
        print_json(_result(found, patch) | {"applied": applied})
    elif sys.stdout.isatty():
        print(printable(patch.decode(errors="replace")), end="", flush=True)
    else:
        sys.stdout.buffer.write(patch)
        sys.stdout.flush()
    note(_report(found, applied))
    if refusal:
        raise refusal
    if found.verdict not in ("fixed", "no_failure"):
        raise typer.Exit(1)


def _result(found: "Fix", patch: bytes) -> dict[str, Any]:
    plan = found.failures.task.tests
    return {
        "fixed": found.verdict == "fixed",
        "verdict": found.verdict,
        "patch": patch.decode(errors="surrogateescape"),
        "attempts": found.attempts,
        "failing": plan.fail_to_pass,
        "passing": len(plan.pass_to_pass),
        "flaky": found.failures.flaky,
        "suspects": _suspect_lines(found),
    }


def _suspect_lines(found: "Fix") -> list[dict[str, Any]]:
    lines = [(score, at, each) for each in found.suspects for at, score in each.lines.items()]
    # A function's first line is never run by a test.
    lines = [line for line in lines if not line[2].name or line[1] > line[2].span.start] or lines
    return [
        {
            "file": each.source.path,
            "line": at + 1,
            "function": each.name,
            "code": each.source.lines[at].strip(),
        }
        for _, at, each in sorted(lines, key=lambda line: -line[0])[: 2 * _LISTED]
    ]


def _report(found: "Fix", applied: bool) -> str:
    plan, flaky = found.failures.task.tests, _some(found.failures.flaky)
    failing, passing = _count(len(plan.fail_to_pass), "failing test"), len(plan.pass_to_pass)
    tested = _count(found.attempts, "attempt")
    if found.verdict == "no_failure" and (others := found.failures.unchosen):
        return (
            f"No chosen test fails. Leave --test out to fix the {_count(others, 'test')} failing."
        )
    if found.verdict == "no_failure":
        return f"No test fails, so there is nothing to fix. Tests that pass: {passing}."
    if found.verdict == "flaky":
        return (
            f"These tests are flaky: they both pass and fail on the same code.\n{flaky}\n"
            "No patch can be checked by them. Mend them, or name them with --leave-out."
        )
    lines = [f"These tests are flaky, and were left out:\n{flaky}"] if flaky else []
    if found.verdict == "fixed":
        lines += [
            f"Fixed after {tested}. With this patch, the {failing} passed:",
            _some(plan.fail_to_pass),
            f"So did the {_count(passing, 'test')} that passed before.",
            "Passing tests do not prove a fix right: read the patch.",
            "It has been applied." if applied else "No file was changed; --apply does that.",
        ]
        return "\n".join(lines)
    ending = "before the time limit, " * (found.verdict == "out_of_time")
    lines += [f"No fix was found {ending}in {tested}, for the {failing}:", _some(plan.fail_to_pass)]
    if not found.attempts:
        lines.append("The agent gave no patch that could be tested. Try another model or --agent.")
    if len(plan.fail_to_pass) > 1:
        lines.append("If they fail for different reasons, choose some with --test.")
    places = ["  {file}:{line}  {code:.100}".format(**each) for each in _suspect_lines(found)]
    return "\n".join(
        [*lines, "The most suspect lines:" if places else "No line is suspect.", *places]
    )


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def _some(tests: Sequence[str]) -> str:
    more = [f"and {len(tests) - _LISTED} more"] if len(tests) > _LISTED else []
    return "\n".join(f"  {line}" for line in [*tests[:_LISTED], *more])
