"""Runs pytest, unittest, Django's and SymPy's suites through the code in `inside`."""

import ast
import base64
import json
import secrets
from dataclasses import replace
from functools import cache
from math import ceil
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field, ValidationError

from patchgym.errors import FaultError
from patchgym.languages.python import inside
from patchgym.languages.python.functions import parse
from patchgym.languages.python.inside.channel import read_channel
from patchgym.languages.python.inside.ids import STATUSES
from patchgym.languages.runs import Observation, TestJob, execute, files_of, matching, stable, tail
from patchgym.patches import parse_patch
from patchgym.protocols import Sandbox

_COMMAND = (
    'hash python 2>/dev/null || exec python3 "$tools/start.py"; exec python "$tools/start.py"'
)
_HAND_OVER = "from patchgym_inside.forks import hand_over\nhand_over({runner!r})\n"
_START = "from patchgym_inside.main import main\nmain()\n"


class _Message(BaseModel):
    """The fields of every kind. Checked, since the code under test shares the sender's process."""

    kind: str
    id: str = ""
    names: dict[str, list[str]] = {}
    status: str = Field("missing", pattern=f"^({'|'.join(STATUSES)})$")
    failure: str = ""
    lines: dict[str, list[int]] = {}
    frames: list[tuple[str, int]] = []
    failed: bool = False
    text: str = ""
    how: Literal["finished", "stopped", "crashed"] = "crashed"
    cpu_ms: float = 0


async def run(sandbox: Sandbox, job: TestJob) -> Observation:
    plan, key = job.task.tests, secrets.token_hex(16)
    order = {
        "key": key,
        "runner": plan.runner,
        "options": plan.options,
        "files": sorted(_test_files(job)),
        "only": job.only,
        "leave_out": matching(plan.leave_out),
        "targets": plan.fail_to_pass,
        "stop_early": job.stop_early,
        "coverage": job.coverage,
        "test_cpu_s": job.test_cpu_s,
        "cpu_s": ceil(plan.cpu_s or 0) * job.again,
        "doctests": {path: base64.b64encode(text).decode() for path, text in job.doctests.items()},
        "canary": job.watched is not None and f"test_{secrets.token_hex(6)}",
        "watch": job.watched is not None and {"lines": job.watched, "protected": job.protected},
    }
    start = _HAND_OVER.format(runner=plan.runner) * job.again + _START
    tools = {**_tools(), "start.py": start.encode(), "job.json": json.dumps(order).encode()}
    if job.again:  # or the server would pass its limit on
        unlimited = job.task.model_copy(update={"tests": plan.model_copy(update={"cpu_s": None})})
        job = replace(job, task=unlimited)
    result = await execute(sandbox, job, _COMMAND, tools)
    messages = read_channel(result.stdout, key.encode())
    if not messages and not result.truncated:  # the first is sent before any of the project runs
        raise FaultError("grader", f"the test runner did not start: {tail(result.stderr)}")
    seen = Observation.of(result)
    try:
        for message in messages:
            _note(seen, _Message.model_validate(message), sandbox.workdir)
    except ValidationError:
        seen.ended = "crashed"
    return seen


@cache
def _tools() -> dict[str, bytes]:
    modules = Path(inside.__file__).parent.glob("*.py")
    return {f"patchgym_inside/{path.name}": _for_python_3_5(path) for path in modules}


def _for_python_3_5(path: Path) -> bytes:
    """Without the annotations of variables. Older SWE-bench images have no later Python."""

    class Unannotated(ast.NodeTransformer):
        def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.stmt:
            return ast.Assign([node.target], node.value, lineno=0) if node.value else ast.Pass()

    return ast.unparse(Unannotated().visit(parse(path.read_bytes()))).encode()


def _test_files(job: TestJob) -> set[str]:
    """Where the tests to run are. None are named where the framework is to find them all."""
    plan = job.task.tests
    if plan.runner == "pytest":
        return files_of(job.only or ()) or set(job.files)
    return {file.new_path for file in parse_patch(plan.test_patch) if file.new_path}


def _note(seen: Observation, message: _Message, workdir: str) -> None:
    test = message.id
    match message.kind:
        case "found":
            seen.aliases |= message.names
            seen.statuses |= dict.fromkeys(message.names, "not_run")
        case "test":
            if seen.statuses.get(test) not in ("failed", "error"):  # an id may come twice
                seen.statuses[test] = message.status
            if message.status in ("failed", "error"):
                seen.failures[test] = stable(message.failure, workdir)
        case "broken":
            seen.broken[test] = stable(message.failure, workdir)
        case "covered":
            for path, lines in message.lines.items():
                for line in lines:
                    tests = seen.covered.setdefault(path, {}).setdefault(line, [])
                    tests += [test] if test else []
        case "raised":
            seen.frames[test] = message.frames
        case "canary":
            seen.canary_failed = message.failed
        case "finding":
            seen.findings.add(stable(message.text, workdir))
        case "end":
            seen.ended, seen.cpu_seconds = message.how, message.cpu_ms / 1000
