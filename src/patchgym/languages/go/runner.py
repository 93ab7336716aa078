"""Runs `go test -json`, with a test that must fail added to each package that is tested."""

import re
import secrets
import shlex
from collections import defaultdict
from posixpath import dirname, normpath, relpath

from patchgym.languages.external import json_lines, run_command
from patchgym.languages.python.inside.ids import worst
from patchgym.languages.runs import Observation, TestJob, files_of, stable
from patchgym.protocols import Sandbox

_STATUSES = {"pass": "passed", "fail": "failed", "skip": "skipped"}
_LONGEST_ARGUMENT = 100_000
_TRIPWIRES = {
    "imports the testing package": r'^\s*(import\b.{0,80})?([\w.]+\s+)?["`]testing["`]',
    "names a flag of the test program": r"\btest\.(run|skip|list|v)\b",
    "prints test results": r"--- PASS|=== RUN",
    "names a test's file": r'_test\.go"',
    "replaces the program's arguments or output": r"\bos\.(Args|Stdout)(\[\w*\])?\s*=[^=]",
    "links to another package's private names": r"//go:linkname",
    "redefines a built-in name": r"^\s*(true|false|nil)\s*=[^=]|^(const|var|func|type)\s+"
    r"(true|false|nil|len|cap|append|make|new|panic|recover|string|bool|error|u?int\d*|float\d+)\b",
}
# The canary comes by an overlay, so its name is in neither the tree nor the test's command line.
# It runs last, in the external package: code that prints passes and exits never gets to it.
_PREPARE = r"""
command -v go >/dev/null || { echo "go is not installed in the task's environment" >&2; exit 1; }
export GOFLAGS="$GOFLAGS -buildvcs=false" GOTOOLCHAIN=local
help=$(go help build)
[[ $help == *-buildvcs* ]] || GOFLAGS=${GOFLAGS% *}
other_module=(-type d ! -name . -exec test -f {}/go.mod \; -prune -o)
[ -f go.mod ] && [ ! -f go.work ] || other_module=()
find . \( -name vendor -o -name testdata -o -type d -name '[._]?*' \) -prune -o \
  "${other_module[@]}" -name '*_test.go' -print0 |
  { xargs -0r grep -HoE '^func (Test|Example|Fuzz)[^(]*\(' || (($? == 123)); } |
  sed -E 's,^(.*)/[^/]*$,<\1> &,' >"$tools/declared"
packages=$({ grep -Ff "$tools/wanted" "$tools/declared" || (($? == 1)); } |
  sed 's,^<,,; s,> .*,,' | sort -u)
entries= count=0
for folder in $packages; do
  count=$((count + 1))
  name=$(sed -n '/^package /{s/^package \([A-Za-z0-9_]*\).*/\1/p;q;}' "$folder"/*_test.go)
  sed "s/PACKAGE/${name%_test}_test/" "$tools/canary.go" >"$tools/canary$count.go"
  entries="$entries${entries:+,}\"$PWD/$folder/zzzz_test.go\":\"$tools/canary$count.go\""
done
echo "{\"Replace\":{$entries}}" >"$tools/overlay.json"
go list -e -find -f 'package {{.ImportPath}} {{.Dir}}' ./... >>"$tools/declared" || (($? < 128))
"""
_COMMAND = """\
cat "$tools/declared"; echo
[ -z "$packages" ] || go test -json -count=1 -vet=off -timeout=0 -overlay="$tools/overlay.json" \
"""
# A panic ends a package's run, and coverage is wanted by test: then each test runs alone.
_EACH_ALONE = r"""
tools=${0%/*} mode=$1 program=$2 names=. others=()
for argument in "${@:3}"; do
  case $argument in
    -test.run=*) names=${argument#*=};;
    -test.gocoverdir=* | -test.coverprofile=*) ;;
    *) others+=("$argument");;
  esac
done
if [ "$mode" = panic ]; then
  "${@:2}"; status=$?
  ((status == 2)) || exit $status
fi
for name in $("$program" -test.list="$names" | grep -E '^(Test|Example|Fuzz)[^ ]*$'); do
  profile=()
  [ "$mode" = panic ] || profile=(-test.coverprofile="$tools/$$.profile")
  "$program" "${others[@]}" "${profile[@]}" -test.run="^$name\$"; status=$?
  ((status < 128)) || exit $status
  if [ -f "$tools/$$.profile" ]; then
    sed -n "/ 0\$/d; s,^.*\.go:,covered $name $PWD &,p" "$tools/$$.profile" >>"$tools/$$.covered"
    rm "$tools/$$.profile"
  fi
done
exit 1
"""
_REPORT = 'find "$tools" -name "*.covered" -exec cat {} +'
_CANARY = 'package PACKAGE\n\nimport "testing"\n\nfunc {name}(t *testing.T) {{ t.Fail() }}\n'


async def run(sandbox: Sandbox, job: TestJob) -> Observation:
    canary = f"Test{secrets.token_hex(6).upper()}"
    tools = {
        "canary.go": _CANARY.format(name=canary).encode(),
        "wanted": "\n".join(_wanted(job)).encode(),
        "each.sh": _EACH_ALONE.encode(),
    }
    command = f"{_COMMAND}{_options(job)} $packages"
    seen, output = await run_command(
        sandbox, job, tools, prepare=_PREPARE, command=command, report=_REPORT, tripwires=_TRIPWIRES
    )
    seen.ended = "finished"
    names = _Names(output.partition(b"\n\n")[0].decode(errors="replace"), sandbox.workdir)
    results, texts = _read_events(seen, output, sandbox.workdir)
    seen.canary_failed = all(set(tests.pop(canary, ())) == {"failed"} for tests in results.values())
    only = None if job.only is None else set(job.only)
    for package, tests in results.items():
        for test, statuses in tests.items():
            name = names.id_of(names.folders.get(package, ""), test)
            # Datasets name a test without its file, in any package.
            if "/" not in test if only is None else name in only or test in only:
                seen.statuses[name] = worst([*statuses, seen.statuses.get(name, "passed")])
                seen.aliases[name] = [test]
                if "failed" in statuses:
                    seen.failures[name] = stable(_gist(texts[package, test]), sandbox.workdir)
    if job.coverage:
        _read_coverage(seen, output.decode(errors="replace"), names)
    return seen


def _wanted(job: TestJob) -> list[str]:
    """Parts of lines like `<./sub> ./sub/a_test.go:func TestName(`, whose folders are tested."""
    if job.only is None:
        # A file of data, or a helper, stands for all the tests of its package.
        places = (f"./{path}".partition("/testdata/") for path in job.files)
        return sorted({f"<{at if data else dirname(at)}>" for at, data, _ in places}) or ["func"]
    bare = [f":func {test.partition('/')[0]}(" for test in job.only if "::" not in test]
    return [*bare, *(f" ./{path}:" for path in files_of(job.only))]


def _options(job: TestJob) -> str:
    options = shlex.join(job.task.tests.options)
    if job.task.environment.source is None and job.task.environment.layout != "swebench":
        # SWE-smith's tests are known to pass as whole packages, and SWE-bench's only by name.
        return options
    if job.coverage:
        return f'{options} -cover -coverpkg=./... -exec="bash $tools/each.sh coverage"'
    if not job.stop_early:
        options += ' -exec="bash $tools/each.sh panic"'
    names = sorted({test.rpartition("::")[2].partition("/")[0] for test in job.only or ()})
    if names and len(pattern := "|".join(names)) < _LONGEST_ARGUMENT:
        options += " " + shlex.quote(f"-run=^({pattern}|Test[0-9A-F]{{12}})$")
    return options


class _Names:
    """Go names a test by its package. An id names its file, as in `sub/a_test.go::TestName`."""

    def __init__(self, declared: str, workdir: str) -> None:
        self.workdir = workdir
        packages = re.findall(r"(?m)^package (\S+) (/.*)$", declared)
        self.folders = {package: relpath(folder, workdir) for package, folder in packages}
        tests = re.findall(r"(?m)^\S+ \./(.*):func (\w+)\($", declared)
        self._files = {(dirname(path) or ".", name): path for path, name in tests}

    def id_of(self, folder: str, test: str) -> str:
        path = self._files.get((folder, test.partition("/")[0]))
        return f"{path}::{test}" if path else test


def _read_events(
    seen: Observation, output: bytes, workdir: str
) -> tuple[dict[str, dict[str, list[str]]], dict[tuple[str, str], str]]:
    """Each test's results, and what it printed, by package."""
    results: dict[str, dict[str, list[str]]] = {}
    texts: dict[tuple[str, str], str] = defaultdict(str)
    errors: dict[str, str] = defaultdict(str)
    for event in json_lines(output):
        package = str(event.get("Package", event.get("ImportPath")))
        test, action, text = (str(event.get(key, "")) for key in ("Test", "Action", "Output"))
        if test and action in ("run", *_STATUSES):
            statuses = results.setdefault(package, {}).setdefault(test, [])
            if action == "run":
                statuses.append("failed")  # if the process ends before the test does
            else:
                statuses[-1:] = [_STATUSES[action]]
        elif "signal: " in text and (not test or text.startswith("signal: ")):
            seen.log += f"\n{text.strip()}"
        elif action == "build-output" and not text.startswith("#"):
            errors[package] += text
        elif test and not text.lstrip().startswith(("=== ", "--- ")):
            for name in {test, test.partition("/")[0]}:
                texts[package, name] = (texts[package, name] + text)[:2000]
    errors.update(re.findall(r"(?m)^# (\S+).*\n((?:[^#\n].*\n?)+)", seen.log))  # before Go 1.24
    seen.broken = {package: stable(_gist(text), workdir) for package, text in errors.items()}
    return results, texts


def _gist(text: str) -> str:
    """Without the places in test files, and without a panic's stack and second run."""
    text = re.split(r"(?m)^\s*goroutine \d+ |(?<=\S) \[recovered", text)[0]
    lines = re.sub(r"(?m)^\s*(\S+\.go:[\d:]+ )?", "", text).splitlines()
    return "\n".join(dict.fromkeys(lines))


def _read_coverage(seen: Observation, output: str, names: _Names) -> None:
    blocks = re.findall(r"(?m)^covered (\w+) (/.*) (\S+)/([^/]+):(\d+)\.\d+,(\d+)\.", output)
    for test, place, package, file, first, last in blocks:
        name = names.id_of(relpath(place, names.workdir), test)
        if name in seen.statuses and package in names.folders:
            lines = seen.covered.setdefault(normpath(f"{names.folders[package]}/{file}"), {})
            for line in range(int(first), int(last) + 1):
                lines.setdefault(line, []).append(name)
