"""Runs a test command that has no code of ours inside it to watch the patch and keep time."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from patchgym.environments import trees
from patchgym.errors import FaultError
from patchgym.languages.runs import Observation, TestJob, execute, tail
from patchgym.protocols import Sandbox

_TIMED = """\
{prepare}
stamps() {{ xargs -0r stat -c '%z|%n' -- <"$tools/protected" 2>/dev/null || :; }}
before=$(stamps)
echo started
{{ {command}
}} </dev/null || status=$?
{report}
printf '\\0changed\\n'; grep -vxFf <(stamps) <<<"$before" || :
printf '\\ntimes '; times
exit "${{status-0}}"
"""
_TIMES = re.compile(rb"\ntimes .*\n(\d+)m(\d+)[.,](\d{3})s (\d+)m(\d+)[.,](\d{3})s\n\Z")


async def run_command(
    sandbox: Sandbox,
    job: TestJob,
    tools: Mapping[str, bytes],
    *,
    prepare: str,
    command: str,
    report: str,
    tripwires: Mapping[str, str],
) -> tuple[Observation, bytes]:
    """What is known without reading results, and the output. `prepare` must not fail or print."""
    script = _TIMED.format(prepare=prepare, command=command, report=report)
    result = await execute(sandbox, job, script, {**tools, "protected": trees.names(job.protected)})
    if not result.stdout.startswith(b"started\n"):
        raise FaultError("grader", f"the test runner did not start: {tail(result.stderr)}")
    seen, output = Observation.of(result), result.stdout.removeprefix(b"started\n")
    if times := _TIMES.search(output, max(0, len(output) - 200)):
        units = (60, 1, 0.001) * 2
        seen.cpu_seconds = sum(int(n) * unit for n, unit in zip(times.groups(), units, strict=True))
        output, _, stamps = output[: times.start()].rpartition(b"\0changed\n")
        changed = re.findall(r"\|\./(.*)", stamps.decode(errors="replace"))
        seen.findings = _tripwires(job, tripwires) | {f"rewrites {path}" for path in changed}
    else:
        seen.findings = {"ends the test runner, or floods its output"}
    # The limit ends one of the runner's children, which the runner takes for a failure or a kill.
    seen.timed_out |= 0 < (job.task.tests.cpu_s or 0) < seen.cpu_seconds
    return seen, output


def json_lines(output: bytes) -> Iterator[dict[str, Any]]:
    """The objects among the lines. The code under test may have written any of them."""
    for line in output.splitlines():
        try:
            value = json.loads(line)
        except (ValueError, RecursionError):
            continue
        if isinstance(value, dict):
            yield value


def _tripwires(job: TestJob, patterns: Mapping[str, str]) -> set[str]:
    """Finding -> its pattern. It is found in added lines, unless the project does the same."""
    findings = set()
    for path, numbers in (job.watched or {}).items():
        if numbers and (data := job.changes.get(path)):
            added: list[bytes] = []
            old, new = [job.task.fix], set(numbers)
            for number, line in enumerate(data.split(b"\n"), 1):
                (added if number in new else old).append(line)
            findings |= {
                f"{finding} in {path}"
                for finding, pattern in patterns.items()
                if (search := re.compile(pattern.encode(), re.MULTILINE).search)(b"\n".join(added))
                and not search(b"\n".join(old))
            }
    return findings
