"""Runs a project's own test command, and reads the JUnit XML that it writes to `$JUNIT_XML`."""

from collections.abc import Iterator
from shlex import quote
from xml.etree import ElementTree

from patchgym.languages.external import run_command
from patchgym.languages.python.inside.ids import worst
from patchgym.languages.runs import Observation, TestJob, stable
from patchgym.protocols import Sandbox

_STATUSES = {"failure": "failed", "error": "error", "skipped": "skipped"}
_TRIPWIRES = {"writes test results": r"JUNIT_XML|<test(case|suite)"}
# The command may make it one file, or a folder of them.
_REPORT = r"""[ ! -e "$JUNIT_XML" ] ||
  find "$JUNIT_XML" -type f -name '*.xml' -exec cat {} \; -exec printf '\0' \;"""


async def run(sandbox: Sandbox, job: TestJob) -> Observation:
    seen, output = await run_command(
        sandbox,
        job,
        {},
        prepare='export JUNIT_XML="$box/junit.xml"',
        command=f"bash -c {quote(' '.join(job.task.tests.options))} >&2",
        report=_REPORT,
        tripwires=_TRIPWIRES,
    )
    seen.canary_failed = True  # there is no way to add one to an unknown framework
    try:
        results = [result for report in output.split(b"\0")[:-1] for result in _results(report)]
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        seen.log += f"\n$JUNIT_XML is not XML: {error}"
        return seen
    seen.ended = "finished"
    if not output:
        cause = f"it wrote nothing to $JUNIT_XML\n{seen.log[-500:]}".strip()
        seen.broken["the test command"] = stable(cause, sandbox.workdir)
    only = None if job.only is None else set(job.only)
    for test, status, failure in results:
        if only is None or test in only:
            seen.statuses[test] = worst([status, seen.statuses.get(test, "passed")])
            if status in ("failed", "error"):
                seen.failures[test] = stable(failure, sandbox.workdir)
    return seen


def _results(report: bytes) -> Iterator[tuple[str, str, str]]:
    if b"<!ENTITY" in report:
        raise ValueError("it declares entities")
    for case in ElementTree.fromstring(report.lstrip()).iter("testcase"):
        test = f"{case.get('classname', '')}::{case.get('name', '')}"
        marks = [mark for mark in case if mark.tag in _STATUSES]
        was_run = case.get("status") not in ("notrun", "disabled", "skipped")
        status = worst(["passed" if was_run else "skipped", *(_STATUSES[m.tag] for m in marks)])
        yield test, status, "\n".join((m.get("message") or m.text or "").strip() for m in marks)
