"""Runs `go test -json`, with a test that must fail added to each package that is tested."""

import json
import secrets
import shlex
from typing import Any

from patchgym.errors import FaultError
from patchgym.languages.python.inside.ids import worst
from patchgym.languages.runs import Job, Observation, execute, stable, tail
from patchgym.protocols import Sandbox

_STATUSES = {"pass": "passed", "fail": "failed", "skip": "skipped"}
# The canary comes by an overlay, so its name is in neither the tree nor the test's command line.
# It runs last: code that prints passes and then exits never gets to it.
_COMMAND = """\
command -v go >/dev/null || {{ echo "go is not installed in the task's environment" >&2; exit 1; }}
export GOFLAGS="$GOFLAGS -buildvcs=false" GOTOOLCHAIN=local
help=$(go help build)
[[ $help == *-buildvcs* ]] || GOFLAGS=${{GOFLAGS% *}}
packages=$(find . -name vendor -prune -o -name testdata -prune -o -name '*_test.go' -print0 |
  {{ xargs -0r grep -lFf "$tools/wanted" || (($? == 123)); }} | sed 's,/[^/]*$,,' | sort -u)
entries= count=0
for folder in $packages; do
  count=$((count + 1))
  name=$(sed -n '/^package /{{s/^package \\([A-Za-z0-9_]*\\).*/\\1/p;q;}}' "$folder"/*_test.go)
  sed "s/PACKAGE/$name/" "$tools/canary.go" >"$tools/canary$count.go"
  entries="$entries${{entries:+,}}\\"$PWD/$folder/zz_test.go\\":\\"$tools/canary$count.go\\""
done
echo "{{\\"Replace\\":{{$entries}}}}" >"$tools/overlay.json"
echo started
exec go test -json -count=1 -vet=off -timeout=0 -overlay="$tools/overlay.json" {options} $packages
"""
_CANARY = 'package PACKAGE\n\nimport "testing"\n\nfunc {name}(t *testing.T) {{ t.Fail() }}\n'


async def run(sandbox: Sandbox, job: Job) -> Observation:
    canary = f"Test{secrets.token_hex(6).upper()}"
    names = sorted({test.partition("/")[0] for test in job.only or ()})
    tools = {"canary.go": _CANARY.format(name=canary).encode()}
    tools["wanted"] = ("".join(f"func {name}(\n" for name in names) or "package").encode()
    command = _COMMAND.format(options=shlex.join(job.task.tests.options))
    result = await execute(sandbox, job, command, tools)
    if not result.stdout.startswith(b"started\n"):
        raise FaultError("grader", f"the test runner did not start: {tail(result.stderr)}")
    seen = Observation.of(result, ended="finished")
    statuses: dict[str, dict[str, list[str]]] = {}  # by package, then by test
    output: dict[str, str] = {}
    for event in map(_event, result.stdout.splitlines()):
        package, test = (
            str(event.get("Package", event.get("ImportPath"))),
            str(event.get("Test", "")),
        )
        action, text = str(event.get("Action")), str(event.get("Output", ""))
        if test and action in _STATUSES:
            statuses.setdefault(package, {}).setdefault(test, []).append(_STATUSES[action])
        elif not test and "signal: " in text:
            seen.log += f"\n{text.strip()}"
        elif action == "build-output" and not text.startswith("#"):
            seen.broken.setdefault(package, stable(text.strip(), sandbox.workdir))
        elif test and not text.lstrip().startswith(("=== ", "--- ")):
            output[test] = (output.get(test, "") + text)[:2000]
    seen.canary_failed = all(
        tests.pop(canary, None) == ["failed"] for tests in [*statuses.values()]
    )
    for tests in statuses.values():
        for test, results in tests.items():  # a bare name may stand in several packages
            seen.statuses[test] = worst([*results, seen.statuses.get(test, "passed")])
    failed = (test for test, status in seen.statuses.items() if status == "failed")
    seen.failures = {test: stable(output.get(test, "").strip(), sandbox.workdir) for test in failed}
    return seen


def _event(line: bytes) -> dict[str, Any]:
    try:
        event = json.loads(line)
    except (ValueError, RecursionError):
        return {}
    return event if isinstance(event, dict) else {}
