"""What the page is given of a run. Only headlines are indexed; an episode is read when opened.

A damaged record is named and left out, so that the rest of the run can still be read.
"""

import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path
from statistics import fmean
from typing import Any

from patchgym.errors import InputError
from patchgym.evaluation.statistics import rate
from patchgym.evaluation.summary import latest, tally
from patchgym.runs import chain
from patchgym.runs.folder import LOGS, LogRecord, RunFolder, headline
from patchgym.viewer.episodes import readable, searchable

COLUMNS = (
    "n", "id", "task_id", "repo", "bug_kind", "source", "hint", "phase", "step", "stage", "sample",
    "reward", "reason", "cause", "fault", "advantage", "refused", "ended", "calls",
    "sampled_tokens", "seconds",
)  # fmt: skip
_NEEDED = {"id", "task_id", "reward", "reason", "fault"}
_BULKY = (
    "groups", "files", "state", "task_ids", "clusters", "trained_on", "source_tasks", "hash",
    "recipe", "chat",
)  # fmt: skip
_BOOKKEEPING = ("commit", "rewound", "tasks_kept")


class Feed:
    """Follows one run as it grows."""

    def __init__(self, path: str | Path) -> None:
        self.run = RunFolder(path)
        self._headlines: list[LogRecord] = []
        self._offsets = [0]
        self._texts: list[str] = []
        self._damaged: dict[tuple[str, int], str] = {}
        self._lock = threading.Lock()

    def stamp(self) -> str:
        """Changes whenever a record is added."""
        return "-".join(str(self.run.log_path(log).stat().st_size) for log in LOGS)

    def overview(self, known: int = 0) -> dict[str, Any]:
        """All but the episodes' bodies, and without the first `known` headlines."""
        stamp = self.stamp()
        with self._lock:
            for line in chain.lines(self.run.log_path("episodes"), self._offsets[-1]):
                if row := self._parse("episodes", len(self._offsets), headline(line), _NEEDED):
                    self._headlines.append(row | {"n": len(self._offsets), "record": row["n"]})
                self._offsets.append(self._offsets[-1] + len(line))
            headlines, taken_back = list(self._headlines), self._void("episodes")
            events = [e for e in self._live("events", {"kind"}) if e["kind"] not in _BOOKKEEPING]
            metrics = self._live("metrics", {"phase", "step", "values"})
            damaged = list(self._damaged.values())
        # An episode goes by its line, which after damage need not be its record's number.
        void = {row["n"] for row in headlines if row["record"] in taken_back}
        changed = [event["recipe"] for event in events if event["kind"] == "recipe_changed"]
        return {
            "kind": self.run.kind,
            "recipe": changed[-1] if changed else self.run.recipe,
            "stamp": stamp,
            "damaged": damaged,
            "events": [{k: v for k, v in row.items() if k not in _BULKY} for row in events],
            "metrics": [[row["phase"], row["step"], row["values"]] for row in metrics],
            "scores": _scores([row for row in headlines if row["n"] not in void]),
            "columns": COLUMNS,
            "episodes": [[row.get(column) for column in COLUMNS] for row in headlines[known:]],
            "void": sorted(void),
        }

    def episode(self, number: int) -> dict[str, Any]:
        """Raises LookupError for a number that no overview has given."""
        if not 0 < number < len(self._offsets):
            raise LookupError(number)
        line = next(chain.lines(self.run.log_path("episodes"), self._offsets[number - 1]), b"")
        return self._body(number, line)

    def episodes(self, first: int = 1) -> Iterator[dict[str, Any]]:
        """Those that an overview has given."""
        lines = chain.lines(self.run.log_path("episodes"), self._offsets[first - 1])
        return map(self._body, range(first, len(self._offsets)), lines)

    def texts(self) -> list[str]:
        """For each episode, what a search looks through."""
        with self._lock:
            self._texts += map(searchable, self.episodes(len(self._texts) + 1))
            return list(self._texts)

    def find(self, text: str) -> list[int]:
        return [number for number, own in enumerate(self.texts(), 1) if text.lower() in own]

    def _body(self, number: int, line: bytes) -> dict[str, Any]:
        try:
            return readable(self.run.parse("episodes", number, line))
        except (InputError, LookupError, TypeError):
            return {"damaged": self._message("episodes", number)}

    def _live(self, log: str, needed: set[str]) -> list[LogRecord]:
        lines, void = enumerate(chain.lines(self.run.log_path(log)), 1), self._void(log)
        rows = (self._parse(log, number, line, needed) for number, line in lines)
        return [row for row in rows if row and row["n"] not in void]

    def _parse(self, log: str, number: int, line: bytes, needed: set[str]) -> LogRecord | None:
        with suppress(InputError):
            if needed <= (row := self.run.parse(log, number, line)).keys():
                return row
        self._damaged[log, number] = self._message(log, number)
        return None

    def _void(self, log: str) -> set[int]:
        try:
            return self.run.void(log)
        except InputError:  # named with the events
            return set()

    def _message(self, log: str, number: int) -> str:
        return f"{log}.jsonl, line {number} is damaged, and left out. `patchgym verify` tells more"


def names_of(feeds: Sequence[Feed]) -> list[str]:
    """Their folders' names, with as much of the paths as tells them apart."""
    paths = [feed.run.path.resolve().parts for feed in feeds]
    depth = next(n for n in count(1) if len({parts[-n:] for parts in paths}) == len(set(paths)))
    return [str(Path(*parts[-depth:])) for parts in paths]


def _scores(headlines: Sequence[LogRecord]) -> list[dict[str, Any]]:
    """Of each held-out stage, by the statistics of `eval`."""
    stages: dict[str | None, list[LogRecord]] = defaultdict(list)
    for row in headlines:
        if row.get("phase") == "eval":
            stages[row.get("stage")].append({"cluster": row["task_id"]} | row)
    scores = []
    for stage, rows in stages.items():
        if tasks := list(tally(rows).values()):
            graded = sum(task.graded for task in tasks)
            estimate = rate([task.score for task in tasks], [t.cluster for t in tasks], graded)
            counts = {"resolved": sum(task.resolved for task in tasks), "graded": graded}
            counts["faults"] = sum(row["fault"] is not None for row in latest(rows))
            reward = fmean(fmean(task.rewards) for task in tasks)
            scores.append({"stage": stage, **counts, **estimate._asdict(), "reward": reward})
    return scores
