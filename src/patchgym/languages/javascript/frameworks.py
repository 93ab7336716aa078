"""For each test framework: its command, how the test that must fail joins it, and its results."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import takewhile
from posixpath import relpath
from shlex import join
from typing import Any

from pydantic import BaseModel

from patchgym.languages.external import json_lines
from patchgym.languages.javascript.project import CODE, VARIABLE

# What is added to the end of each test file. Mocha has one process, and our reporter adds it there.
CANARIES = {
    "node": 'import("node:test").then((runner) => runner.test("{name}", async () => '
    '{body}((await import("node:assert")).default)));',
    "jest": 'test("{name}", () => {body}(typeof require === "function" && require("assert"), '
    "expect));",
    "vitest": 'import {{ test as {name}, expect as {name}_expect }} from "vitest"; '
    '{name}("{name}", async () => {body}((await import("node:assert")).default, {name}_expect));',
}
# And ahead of that, for coverage. The reporters of mocha and node do the same.
AFTER_EACH = {
    "jest": "afterEach(() => {{ {body}(expect.getState().currentTestName); }});",
    "vitest": 'import {{ afterEach as {name}_after }} from "vitest"; '
    "{name}_after(() => {{ {body}({name}_expect.getState().currentTestName); }});",
}
_NODE_TESTS = re.compile(r"(.*/)?(test/.*|test(-[^/]*)?\.\w+|[^/]*[._-]test\.\w+)")
_NODE_VALUES = re.compile(
    r"-r|-C|--(require|import|(experimental-)?loader|conditions|env-file)"
    r"|--test-(timeout|concurrency|\w+-pattern)"
)
_GLOB = {"**/": "(.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]", "{": "(", ",": "|", "}": ")"}
_EACH_FILE = """\
for file in {files}; do
  PATCHGYM_TEST_FILE=$file node -r "$tools/node.cjs" --test-reporter="$tools/node.cjs" \\
    {flags} "./$file" ||
    {{ ended=$?; ((ended < 128)) || status=$ended; }}
done; echo '{{"end": true}}' >>"$tools/results"\
"""


class Result(BaseModel):
    """Of one test, or with no titles of a file that does not load."""

    file: str = ""
    titles: list[str] = []
    status: str = ""
    failure: str = ""
    end: bool = False


def command(runner: str, options: Sequence[str], files: Sequence[str]) -> str:
    """Runs at least the tests of `files`, or all, and leaves the results in `$tools/results`."""
    variables = list(takewhile(VARIABLE.fullmatch, options))
    options = options[len(variables) :]
    if runner == "node":
        run = _EACH_FILE.format(files=join(files), flags=join(_node_arguments(options)[0]))
    elif runner == "mocha":
        run = f'mocha {join(options)} --reporter "$tools/mocha.cjs"'
    elif runner == "jest":
        patterns = ["/" + re.sub(r"[^\w/-]", ".", path) + "$" for path in files]
        run = f"jest {join([*patterns, *options])} --ci --runInBand --forceExit --no-watchman"
        run += ' --bail=0 --coverage=false --json --outputFile="$tools/results"'
    else:
        run = f"vitest run {join([*files, *options])} --coverage.enabled=false"
        run += ' --reporter=json --outputFile="$tools/results"'
    return f"export CI=1 {join(variables)}; {{ {run}; }} >&2"


def node_test_files(options: Sequence[str], paths: Iterable[str]) -> list[str]:
    """What `node --test` would run. We start each file, so that a test's file is known."""
    _, places = _node_arguments([word for word in options if not VARIABLE.fullmatch(word)])
    globs = [place.removeprefix("./").rstrip("/") for place in places]
    patterns = [
        re.sub(r"\*\*/?|.", lambda part: _GLOB.get(part[0], re.escape(part[0])), glob) + "(/.*)?"
        for glob in globs
        if re.fullmatch(r"([^{}]|\{[^{}]*\})+", glob) and glob != "."
    ]
    is_chosen = re.compile("|".join(patterns)).fullmatch if patterns else _NODE_TESTS.fullmatch
    code = (path for path in paths if CODE.fullmatch(path) and "node_modules/" not in path)
    return sorted(path for path in code if is_chosen(path) and not path.endswith(".d.ts"))


def _node_arguments(options: Sequence[str]) -> tuple[list[str], list[str]]:
    flags: list[str] = []
    places: list[str] = []
    for before, word in zip(["", *options], options, strict=False):
        (flags if word.startswith("-") or _NODE_VALUES.fullmatch(before) else places).append(word)
    return flags, places


def read_results(output: bytes, workdir: str) -> Iterator[Result]:
    try:
        for line in json_lines(output):
            yield from map(Result.model_validate, _rows(line, workdir))
    except (KeyError, TypeError, ValueError, AttributeError):
        return  # the code under test has garbled them, and so they have no end


def _rows(line: dict[str, Any], workdir: str) -> Iterator[dict[str, Any]]:
    """Our reporters write a line for each test. Jest and vitest write one for the whole run."""
    if "testResults" not in line:
        yield line
        return
    for file in line["testResults"]:
        path = relpath(file["name"], workdir)
        if not file["assertionResults"] and file.get("message"):
            yield {"file": path, "failure": file["message"]}
        for test in file["assertionResults"]:
            yield {
                "file": path,
                "titles": [*filter(None, test.get("ancestorTitles", ())), test["title"]],
                "status": test["status"],
                "failure": "\n".join(filter(None, test.get("failureMessages") or ())),
            }
    yield {"end": True}
