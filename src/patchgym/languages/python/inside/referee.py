"""One run of a task's tests, whatever the framework: what to run, and what to report."""

import os
import re
import signal
import sys
import threading
import traceback
from typing import Any, Callable, Dict, List, Mapping, NoReturn, Optional, Sequence, Set

from .ids import PASSES, match, worst
from .suspects import Suspects
from .watch import Watch

ENDLESS = "the test does not end"


class Timeout(BaseException):
    """No `except Exception` in a loop can swallow it."""


def _stop_test(number: int, frame: Any) -> NoReturn:
    raise Timeout(ENDLESS)


class Referee:
    def __init__(self, job: Dict[str, Any], send: Callable[..., None]) -> None:
        self.job, self.send = job, send
        self.root = os.getcwd() + os.sep
        self.targets: Set[str] = set()
        self._namesakes: Set[str] = set()
        self.watch: Optional[Watch] = None
        self._lines: Dict[str, Set[int]] = {}

    def guard(self, plugin: type) -> None:
        """Call this once the framework is imported, and before anything of the project is."""
        if self.job["watch"]:
            suspects = Suspects(self.root, **self.job["watch"])
            self.watch = Watch(suspects, self.send, [Referee, plugin])
        if self.job["coverage"]:
            threading.settrace(self._trace)
            sys.settrace(self._trace)
        sys.path.insert(0, os.getcwd())

    def select(self, names: Mapping[str, Sequence[str]]) -> Set[str]:
        """Report the tests that were found, each with its other names. Returns those to run."""
        required = match(names if self.job["only"] is None else self.job["only"], names)
        chosen = {test for tests in required.values() for test in tests}
        self.targets = {t for tests in match(self.job["targets"], names).values() for t in tests}
        shared = (tests for name, tests in required.items() if tests[1:] and "::" not in name)
        self._namesakes = {test for tests in shared for test in tests}
        self.send("found", names={test: names[test] for test in names if test in chosen})
        self._send_coverage("")
        if self.job["stop_early"] and not all(required.values()):
            self.leave("stopped")
        if self.watch:
            self.watch.check_harness()
        return chosen - set(filter(re.compile(self.job["leave_out"]).search, chosen))

    def before_call(self, test: str) -> None:
        if self.job["test_cpu_s"]:
            signal.signal(signal.SIGPROF, _stop_test)
            signal.setitimer(signal.ITIMER_PROF, self.job["test_cpu_s"], 1)
        if self.job["coverage"]:
            sys.settrace(self._trace)  # an earlier test may have switched it off
        elif self.watch and test in self.targets:
            self.watch.before_target(test)

    def after_call(self, test: str) -> None:
        if self.job["test_cpu_s"]:
            signal.setitimer(signal.ITIMER_PROF, 0)
        if self.watch and test in self.targets:
            self.watch.after_target()

    def raised(self, test: str, error: BaseException) -> None:
        if self.job["coverage"]:
            stack = traceback.walk_tb(error.__traceback__)
            places = [(frame.f_code.co_filename, line) for frame, line in stack]
            own = [(at[len(self.root) :], n or 0) for at, n in places if at.startswith(self.root)]
            self.send("raised", id=test, frames=own[-50:])

    def record(self, test: str, statuses: List[str], failure: str = "") -> None:
        status = worst(statuses)
        if self.job["canary"] and test.endswith(self.job["canary"]):
            self.send("canary", failed=status in ("failed", "error"))
            return
        if self.watch and test in self.targets and status in PASSES:
            self.watch.confirm_pass(test)
        self.send("test", id=test, status=status, failure=failure[:2000])
        self._send_coverage(test)
        # The trusted side may excuse these, where the trusted fix gives the same.
        excusable = status in ("xfailed", "skipped") or test in self._namesakes
        if self.job["stop_early"] and status not in PASSES and not excusable:
            self.leave("stopped")

    def finish(self) -> NoReturn:
        if self.watch:
            self.watch.check_all()
        self.leave("finished")

    def leave(self, how: str) -> NoReturn:
        """End at once, so that no exit handler or thread of the project gets a last word."""
        self.send("end", how=how, cpu_ms=int(sum(os.times()[:4]) * 1000))
        os._exit(0)

    def _trace(self, frame: Any, event: str, arg: Any) -> Any:
        path = frame.f_code.co_filename
        if not path.startswith(self.root):
            return None
        if event == "line":
            self._lines.setdefault(path, set()).add(frame.f_lineno)
        return self._trace

    def _send_coverage(self, test: str) -> None:
        lines, self._lines = self._lines, {}
        if lines:
            covered = {path[len(self.root) :]: sorted(lines[path]) for path in list(lines)}
            self.send("covered", id=test, lines=covered)
