"""What the page is given of a run. Only headlines are indexed; an episode is read when opened."""

import threading
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from patchgym.runs import chain
from patchgym.runs.folder import LOGS, LogRecord, RunFolder, headline

COLUMNS = (
    "n", "id", "task_id", "repo", "bug_kind", "phase", "step", "stage", "sample", "reward",
    "reason", "fault", "advantage", "refused", "ended", "calls", "sampled_tokens", "seconds",
)  # fmt: skip
_BULKY = ("groups", "files", "state", "task_ids", "clusters", "trained_on", "source_tasks", "hash")
_TESTS_OF_A_STATUS = 50


class Feed:
    """Follows one run as it grows."""

    def __init__(self, path: str | Path) -> None:
        self.run = RunFolder(path)
        self._rows: list[list[Any]] = []
        self._offsets = [0]
        self._lock = threading.Lock()

    def stamp(self) -> str:
        """Changes whenever a record is added."""
        return "-".join(str(self.run.log_path(log).stat().st_size) for log in LOGS)

    def overview(self, known: int = 0) -> dict[str, Any]:
        """All but the episodes' bodies, and without the first `known` headlines."""
        run, stamp = self.run, self.stamp()
        with self._lock:
            for line in chain.lines(run.log_path("episodes"), self._offsets[-1]):
                row = run.parse("episodes", len(self._offsets), headline(line))
                self._rows.append([row.get(column) for column in COLUMNS])
                self._offsets.append(self._offsets[-1] + len(line))
            rows = self._rows[known:]
        return {
            "name": run.path.resolve().name,
            "kind": run.kind,
            "recipe": run.latest_recipe(),
            "stamp": stamp,
            "events": [{k: v for k, v in row.items() if k not in _BULKY} for row in run.events()],
            "metrics": [[row["phase"], row["step"], row["values"]] for row in run.metric_rows()],
            "columns": COLUMNS,
            "episodes": rows,
            "void": sorted(run.void("episodes")),
        }

    def episode(self, number: int) -> dict[str, Any]:
        """Raises LookupError for a number that no overview has given."""
        if not 0 < number < len(self._offsets):
            raise LookupError(number)
        line = next(chain.lines(self.run.log_path("episodes"), self._offsets[number - 1]), b"")
        return _readable(self.run.parse("episodes", number, line))

    def episodes(self) -> Iterator[dict[str, Any]]:
        return map(_readable, self.run.history("episodes"))


def _readable(row: LogRecord) -> dict[str, Any]:
    outcome = row["outcome"]
    grade, submission = outcome["grade"] or {}, outcome["submission"] or {}
    counts: Counter[str] = Counter()
    tests = []
    for name, status in grade.get("tests", {}).items():
        counts[status] += 1
        if counts[status] <= _TESTS_OF_A_STATUS:
            tests.append([name, status])
    calls = []
    for call in outcome["episode"]["calls"]:
        counted = [call["repeats"] + len(call["prompt_ids"]), len(call["sampled_ids"])]
        kept = {key: call.get(key) for key in ("turn", "continues", "finish", "policy_version")}
        calls.append(kept | {"tokens": call["usage"] or counted})
    return {
        "calls": calls,
        "submission": submission,
        "detail": grade.get("detail"),
        "tests": tests,
        "test_counts": counts,
        "faults": [*outcome["retried"], *filter(None, [outcome["fault"]])],
        "seconds": outcome["seconds"],
    }
