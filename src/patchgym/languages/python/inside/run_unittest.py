"""Runs suites that unittest can drive: its own, Django's and SymPy's."""

import os
import re
import runpy
import sys
import unittest
from typing import Any, Iterator, List

from .canary import must_fail
from .doctests import trust_doctests
from .failures import describe_failure
from .referee import Referee
from .sympy_suite import load_sympy_tests


def run(referee: Referee) -> None:
    job = referee.job
    run_suite = unittest.TextTestRunner.run

    first = [True]

    def run_selected(runner: Any, suite: Any) -> Any:
        if not first:  # a test that runs a suite of its own
            return run_suite(runner, suite)
        first.clear()
        base = runner.resultclass
        runner.resultclass = type("Result", (Recorder, base), {"referee": referee})
        runner.failfast = False
        run_suite(runner, unittest.TestSuite(_select(referee, list(_flatten(referee, suite)))))
        return referee.finish()

    # Django sets up its databases and then hands its suite to this method.
    unittest.TextTestRunner.run = run_selected  # type: ignore[method-assign, assignment]
    if job["doctests"]:
        trust_doctests(job["doctests"])
    referee.guard(Recorder)
    try:
        if job["runner"] == "django":
            _run_django(job["options"], _modules(job["only"]), job["files"])
        elif job["runner"] == "sympy":
            unittest.TextTestRunner().run(load_sympy_tests(referee, job["options"] or job["files"]))
        elif job["options"][:1] == ["-m"]:  # the project's own program, as `python -m` runs it
            sys.argv = job["options"][1:]
            runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
        else:
            names = job["options"] or _modules(job["only"]) or ["discover"]
            unittest.main(module=None, argv=["unittest", *names])
    except Exception as error:
        referee.send("broken", id="", failure=describe_failure(error))
    referee.finish()


def _run_django(options: List[str], modules: List[str], files: List[str]) -> None:
    """Django's own suite, or else a project's."""
    if os.path.exists("tests/runtests.py"):
        found = (re.match(r"tests/(.+/.+?)\.py$", path) for path in files)
        patched = [
            name.group(1).replace("/__init__", "").replace("/", ".") for name in found if name
        ]
        sys.argv = ["tests/runtests.py", "--settings=test_sqlite"]
        with open(sys.argv[0], "rb") as script:
            if b"--parallel" in script.read():  # from Django 1.9
                sys.argv.append("--parallel=1")
        # For a test patch of data alone, SWE-bench runs the whole suite.
        modules = sorted({*modules, *patched}) if patched or not files else []
        sys.path.insert(0, os.path.abspath("tests"))
    else:
        sys.argv = ["manage.py", "test", "--parallel=1"]
    sys.argv += ["--noinput", *modules, *options]
    runpy.run_path(os.path.abspath(sys.argv[0]), run_name="__main__")


def _modules(ids: Any) -> List[str]:
    """The modules in `module.Class.test`, `test (module.Class)` and `test (module.Class.test)`."""
    modules = set()
    for test in ids or ():
        found = re.match(r"(\w+) \(([\w.]+?)\.\w+(\.\1)?\)$|()([\w.]+)\.\w+\.test\w*$", test)
        if found:
            modules.add(found.group(2) or found.group(5))
    return sorted(modules)


def _flatten(referee: Referee, suite: Any) -> Iterator[Any]:
    if isinstance(suite, unittest.TestSuite):
        for member in suite:
            yield from _flatten(referee, member)
    elif type(suite).__name__ == "_FailedTest":
        last = str(suite._exception).strip().splitlines()[-1:]
        referee.send("broken", id=suite._testMethodName, failure="".join(last))
    else:
        yield suite


def _select(referee: Referee, tests: List[Any]) -> List[Any]:
    if referee.watch:
        referee.watch.doctests = {test.id() for test in tests if hasattr(test, "_dt_test")}
    chosen = referee.select({test.id(): _other_names(test) for test in tests})
    tests = [test for test in tests if test.id() in chosen]
    name = referee.job["canary"]
    if tests and name:
        first = next((test for test in tests if test.id() in referee.targets), tests[0])
        members = {name: lambda self: must_fail(), "__module__": type(first).__module__}
        canary = type(type(first).__name__, (unittest.TestCase,), members)(name)
        last = max(at for at, test in enumerate(tests) if type(test) is type(first))
        tests.insert(last + 1, canary)
    return tests


def _other_names(test: Any) -> List[str]:
    """As a verbose run prints it, which for a test with a docstring is that text's first line."""
    owner, _, name = test.id().rpartition(".")
    names = ["%s (%s)" % (name, owner), "%s (%s)" % (name, test.id()), test.shortDescription()]
    return [text for text in names if text]


class Recorder(unittest.TestResult):
    referee: Referee
    _running: Any = None
    _statuses: List[str]
    _failure = ""

    def startTest(self, test: Any) -> None:
        super().startTest(test)
        self._running, self._statuses, self._failure = test, [], ""
        self.referee.before_call(test.id())

    def stopTest(self, test: Any) -> None:
        super().stopTest(test)
        if self._running is test:
            self._running = None
            self.referee.after_call(test.id())
            self.referee.record(test.id(), self._statuses, self._failure)

    def _note(self, test: Any, status: str, error: Any = None) -> None:
        failure = describe_failure(error[1]) if error else ""
        if self._running is not None:
            self._statuses.append(status)
            self._failure = self._failure or failure
        elif isinstance(test, unittest.TestCase):
            self.referee.record(test.id(), [status], failure)
        else:  # the set-up of a class or a module
            self.referee.send("broken", id=test.id(), failure=failure or status)

    def addSuccess(self, test: Any) -> None:
        self._note(test, "passed")

    def addFailure(self, test: Any, err: Any) -> None:
        self._note(test, "failed", err)

    def addError(self, test: Any, err: Any) -> None:
        self._note(test, "xfailed" if err[0].__name__ == "XFail" else "error", err)  # SymPy's

    def addSkip(self, test: Any, reason: str) -> None:
        self._note(test, "skipped")

    def addExpectedFailure(self, test: Any, err: Any) -> None:
        self._note(test, "xfailed")

    def addUnexpectedSuccess(self, test: Any) -> None:
        self._note(test, "failed")

    def addSubTest(self, test: Any, subtest: Any, err: Any) -> None:
        if err:
            self._note(test, "failed", err)
