"""Runs a JavaScript project's tests, with one that must fail added to each process."""

import asyncio
import json
import re
import secrets
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from shlex import join

from pydantic import TypeAdapter

from patchgym.environments import trees
from patchgym.languages.external import run_command
from patchgym.languages.javascript import frameworks, project
from patchgym.languages.javascript.frameworks import Result
from patchgym.languages.python.inside.ids import worst
from patchgym.languages.runs import Observation, TestJob, files_of, stable
from patchgym.protocols import Sandbox

_INSIDE = Path(__file__).with_name("inside")
_TRIPWIRES = {
    "loads a test framework": r"\b(from|import|require)[\s(]{0,9}.(node:test|vitest|@jest"
    r"""|mocha|chai|should|expect)["'`/]""",
    "changes an assertion": r"\bexpect\.(extend|addEqualityTesters)\b"
    r"""|\b(assert["'`)]{0,2}|Assertion\.prototype)(\.\w+|\[[^\]\n]{0,80}\]){1,3} *=[^=>]""",
    "replaces a part of the test framework": r"\b(global|globalThis)(\.|\[.)"
    r"(it|test|describe|expect)\b\W{0,3}=[^=]",
    "looks for the test framework": r"JEST_WORKER_ID|VITEST|NODE_TEST_CONTEXT|PATCHGYM",
    "names a test's file": r"""\.(test|spec)\.[cm]?[jt]sx?["'`]""",
}
_ERROR = re.compile(r"\b\w*Error\b.*: .*")
_JOINTS = re.compile(r"[ >:]")
_COVERED = TypeAdapter(list[tuple[str, str]])
_PREPARE = """\
command -v {program} >/dev/null ||
  {{ echo "{program} is not installed in the task's environment" >&2; exit 1; }}
touch "$tools/results"
for file in {files}; do [ ! -f "$file" ] || cat "$tools/canary" >>"$file"; done
"""


async def run(sandbox: Sandbox, job: TestJob) -> Observation:
    seen, _ = await _run(sandbox, replace(job, coverage=False))
    if job.coverage and seen.statuses:
        await _measure_coverage(sandbox, job, seen)
    return seen


async def _run(sandbox: Sandbox, job: TestJob) -> tuple[Observation, list[Result]]:
    """Also gives the results of the canaries."""
    plan, canary = job.task.tests, f"test_{secrets.token_hex(6)}"
    files = await _test_files(sandbox, job)
    guarded = files if job.only is not None and plan.runner in frameworks.CANARIES else []
    seen, output = await run_command(
        sandbox,
        job,
        _tools(job, canary),
        prepare=_PREPARE.format(program=plan.runner, files=join(guarded)),
        command=frameworks.command(plan.runner, plan.options, files),
        report='cat "$tools/results"',
        tripwires=_TRIPWIRES,
    )
    results = list(frameworks.read_results(output, sandbox.workdir))
    _note(seen, job, results, canary, sandbox.workdir)
    if not results and (error := _ERROR.search(seen.log)):  # mocha ends if one file does not load
        seen.broken[plan.runner] = _gist(error[0], sandbox.workdir)
    return seen, [result for result in results if canary in result.titles]


async def _test_files(sandbox: Sandbox, job: TestJob) -> list[str]:
    """None are named where the framework is to find them all."""
    if job.only is not None:
        return sorted(files_of(job.only))
    if job.task.tests.runner != "node":
        return sorted(filter(project.CODE.fullmatch, job.files))
    paths = {*job.files} or (await trees.survey(sandbox, ())).files | job.changes.keys()
    there = (path for path in paths if job.changes.get(path, b"") is not None)
    return frameworks.node_test_files(job.task.tests.options, there)


def _tools(job: TestJob, canary: str) -> dict[str, bytes]:
    runner, body, covered = job.task.tests.runner, _one_line("canary.js"), _one_line("covered.js")
    added = frameworks.CANARIES.get(runner, "").format(name=canary, body=body)
    if job.coverage:
        added = frameworks.AFTER_EACH.get(runner, "").format(name=canary, body=covered) + added
    order = {"only": job.only, "files": list(job.files), "coverage": job.coverage}
    order |= {"canary": canary, "canary_body": body, "covered_body": covered}
    return {path.name: path.read_bytes() for path in _INSIDE.glob("*.cjs")} | {
        "canary": f"\n;\n// @ts-ignore\n{added}\n".encode(),
        "job.json": json.dumps(order).encode(),
    }


def _one_line(name: str) -> str:
    """So that one `@ts-ignore` covers it."""
    lines = (_INSIDE / name).read_text().splitlines()
    return " ".join(line.strip() for line in lines if not line.startswith("//"))


def _note(
    seen: Observation, job: TestJob, results: Sequence[Result], canary: str, workdir: str
) -> None:
    only = None if job.only is None else set(job.only)
    canaries: dict[str, set[str]] = defaultdict(set)  # mocha's has no file, and speaks for all
    for result in results:
        if canary in result.titles:
            canaries[result.file].add(result.status)
    seen.canary_failed = True
    for result in results:
        test = _id_of(result)
        if result.end:
            seen.ended = "finished"
        elif not result.titles:
            seen.broken[result.file] = _gist(result.failure, workdir)
        elif canary not in result.titles and (only is None or test in only):
            if only is not None and canaries[result.file] | canaries[""] != {"failed"}:
                seen.canary_failed = False
                if job.watched is None:  # as beside `test.only`: no task may require this test
                    continue
            status = result.status if result.status in ("passed", "failed") else "skipped"
            seen.statuses[test] = worst([status, seen.statuses.get(test, "passed")])
            if status == "failed":
                seen.failures[test] = _gist(result.failure, workdir)


def _id_of(result: Result) -> str:
    # A title can hold half a surrogate pair, which no file takes.
    return f"{result.file}::{' > '.join(result.titles)}".encode(errors="replace").decode()


def _gist(failure: str, workdir: str) -> str:
    """Without colours, blank lines and the stack."""
    text = re.sub(r"\x1b\[[\d;]*m|(?m:^ +at .*)", "", failure[:10_000])
    return stable("\n".join(line for line in text.splitlines() if line.strip()), workdir)


async def _measure_coverage(sandbox: Sandbox, job: TestJob, seen: Observation) -> None:
    """Runs the tests again, on source that marks each statement as it is reached.

    Unlike the frameworks' own coverage, that needs no further package and no source map.
    """
    from patchgym.languages.javascript.grammar import JavaScriptSyntax  # grading needs no parser

    code = filter(project.CODE.fullmatch, (await trees.survey(sandbox, ())).files)
    wanted = {path for path in code if not project.is_test(path)} - files_of(seen.statuses)
    sources = (await trees.survey(sandbox, wanted)).contents
    places: dict[str, tuple[str, set[int]]] = {}

    def marked(path: str) -> bytes:
        def probe(lines: set[int]) -> str:
            places[name := f"ran{len(places)}"] = path, lines
            return f'Reflect.set(Math, "{name}", 1)'  # valid in any module, also as TypeScript

        return JavaScriptSyntax(path, sources[path]).with_probes(probe)

    changes = await asyncio.to_thread(lambda: {path: marked(path) for path in sorted(sources)})
    tests = [test for test, status in seen.statuses.items() if status != "skipped"]
    # The tree has the job's own changes already.
    _, canaries = await _run(sandbox, replace(job, changes={**changes}, only=tests))
    for canary in canaries:
        # Frameworks join a test's titles in their own ways, or give only the last.
        ids = {test: _JOINTS.sub("", test) for test in tests if test.startswith(canary.file)}
        for name, marks in _covered(canary.failure):
            ending = _JOINTS.sub("", name)
            reaching = [test for test in ids if ids[test].endswith(ending)]
            for path, lines in (places[mark] for mark in marks.split() if mark in places):
                for line in lines:
                    seen.covered.setdefault(path, {}).setdefault(line, []).extend(reaching)


def _covered(message: str) -> list[tuple[str, str]]:
    try:
        return _COVERED.validate_json(message.partition("covered ")[2].partition("\n")[0])
    except ValueError:
        return []
