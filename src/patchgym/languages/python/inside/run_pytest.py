"""A pytest plugin that selects the required tests and reports each one's outcome."""

import os
import re
import sys
from typing import Any, Iterator, List

import pytest
from _pytest.main import pytest_addoption

from .canary import must_fail
from .doctests import trust_doctests
from .failures import describe_error, describe_failure
from .ids import PASSES
from .referee import Referee


def run(referee: Referee) -> None:
    job = referee.job
    if job["doctests"] or not all(path.endswith(".py") for path in job["files"]):
        trust_doctests(job["doctests"])
    plugin = Plugin(referee)
    referee.guard(Plugin)
    files = sorted(filter(os.path.exists, job["files"]), key=lambda path: path.split("/"))
    sys.argv = ["pytest", "-q", "--continue-on-collection-errors"]
    if "--rootdir" in pytest_addoption.__code__.co_consts:  # from pytest 3.5
        sys.argv.append("--rootdir=.")
    sys.argv += ["-p", "no:randomly", "-o", "cache_dir=" + job["scratch"], "--tb=native"]
    sys.argv += [*job["options"], *(os.path.join(".", path) for path in files)]
    pytest.main(sys.argv[1:], plugins=[plugin])
    sys.stdout.flush()
    referee.finish()


class Plugin:
    def __init__(self, referee: Referee) -> None:
        self.referee = referee
        self.statuses: List[str] = []
        self.failure = ""

    @pytest.hookimpl(hookwrapper=True)
    def pytest_load_initial_conftests(self, early_config: Any) -> Iterator[None]:
        early_config.known_args_namespace.cov_source = []  # pytest-cov would take the tracer
        yield

    @pytest.hookimpl(hookwrapper=True)
    def pytest_cmdline_main(self, config: Any) -> Iterator[None]:
        """Whatever the project's configuration says, all tests run, and in this process."""
        vars(config.option).update(maxfail=0, numprocesses=0, dist="no", usepdb=False)
        vars(config.option).update(cov_source=[], lf=False, stepwise=False, forked=False)
        yield

    def pytest_collectreport(self, report: Any) -> None:
        if report.failed:
            text = str(report.longrepr).strip()
            failure = "".join(text.splitlines()[-1:]).lstrip("E ")
            place = re.search(r'(?m)^E +File "(.+)", (line \d+)$', text)  # of a syntax error
            if place:
                failure += " ({}, {})".format(*place.groups())
            self.referee.send("broken", id=report.nodeid, failure=failure)

    @pytest.hookimpl(hookwrapper=True)
    def pytest_collection_modifyitems(self, config: Any, items: List[Any]) -> Iterator[None]:
        yield
        if self.referee.watch:
            self.referee.watch.follow_hooks(config.pluginmanager)
            self.referee.watch.doctests = {item.nodeid for item in items if hasattr(item, "dtest")}
        chosen = self.referee.select({item.nodeid: () for item in items})
        items[:] = [item for item in items if item.nodeid in chosen]
        if items and self.referee.job["canary"]:
            self._add_canary(items)

    def _add_canary(self, items: List[Any]) -> None:
        """It joins the module of a target test, after that module's own tests."""
        first = next((item for item in items if item.nodeid in self.referee.targets), items[0])
        module = first.getparent(pytest.Module) or first.session
        make = getattr(pytest.Function, "from_parent", pytest.Function)
        canary = make(parent=module, name=self.referee.job["canary"], callobj=must_fail)
        last = max(at for at, item in enumerate(items) if module in item.listchain())
        items.insert(last + 1, canary)

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_call(self, item: Any) -> Iterator[None]:
        self.referee.before_call(item.nodeid)
        yield
        self.referee.after_call(item.nodeid)

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_makereport(self, item: Any, call: Any) -> Iterator[None]:
        yield  # only now has the error of a `unittest.TestCase` been put into the call
        if call.excinfo and not self.failure:
            self.failure = _explain(call.excinfo.value)
            self.referee.raised(item.nodeid, call.excinfo.value)

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtestloop(self) -> Iterator[None]:
        yield
        if self.referee.watch:  # no one reads the summary of a grading run
            self.referee.finish()

    def pytest_runtest_logreport(self, report: Any) -> None:
        status = _status(report)
        if status == "skipped" and hasattr(report, "context"):
            self.referee.send("finding", text="skips a subtest of " + report.nodeid)
        elif status and not (status in PASSES and hasattr(report, "context")):
            self.statuses.append(status)
        if report.when != "teardown":
            return
        statuses, failure, self.statuses, self.failure = self.statuses, self.failure, [], ""
        self.referee.record(report.nodeid, statuses, failure)


def _status(report: Any) -> str:
    """Empty for a report that decides nothing: only the call itself can pass a test."""
    expected = hasattr(report, "wasxfail")
    if report.outcome == "failed":
        return "failed" if report.when == "call" else "error"
    if report.outcome == "skipped":
        return "xfailed" if expected else "skipped"
    if report.outcome == "passed" and report.when == "call":
        return "xpassed" if expected else "passed"
    return ""


def _explain(error: Any) -> str:
    """The test's own failing line and the error, with no line of the source under test."""
    error = getattr(error, "failures", [error])[0] if "Doctest" in type(error).__name__ else error
    if type(error).__name__ in ("DocTestFailure", "UnexpectedException"):
        got = error.got if hasattr(error, "got") else describe_error(error.exc_info[1])
        got = re.sub(r"(?m)^(Traceback .*\n)( .*\n)+", r"\1", got)  # paths and source lines
        example = error.example
        return (">>> %sExpected:\n%sGot:\n%s" % (example.source, example.want, got)).strip()
    return describe_failure(error)
