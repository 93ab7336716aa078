"""Writes a run folder, so that it stays sound after `kill -9` at any byte and on a full disk."""

import fcntl
import hashlib
import json
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Self

from patchgym import __version__
from patchgym.errors import InputError
from patchgym.files import noted_on, replace_file, writing
from patchgym.records import Outcome, Task
from patchgym.runs.chain import Log, Mark, Walk, encode
from patchgym.runs.folder import FORMAT, LOGS, Commit, Kind, RunFolder, first_hash

# What may lie in a folder before its run exists: the tasks, and what an unfinished creation left.
_BEFORE_A_RUN = {"tasks.jsonl", "sources", "head.json"}


class RunWriter(RunFolder):
    """The one process that may add to a run. Closing it commits."""

    def __init__(self, path: str | Path, new: Mapping[str, Any] | None = None) -> None:
        path = Path(path)
        self.lost_a_record = False
        """If so, the logs lag behind the caller's state, and no checkpoint may tie the two."""
        if new is None:
            RunFolder(path)  # refuses what is no run before a lock is left in it
        else:
            check_free(path)
            path.mkdir(parents=True, exist_ok=True)
        with ExitStack() as stack, writing(path):
            stack.enter_context(_locked(path))
            if new is not None:
                check_free(path)
                _lay_out(path, new)
            super().__init__(path)
            self._logs: dict[str, Log] = {}
            walks = self._reaching(self.head(), "its last commit")
            for name in LOGS:
                self._logs[name] = Log(self.log_path(name), walks[name])
                stack.callback(self._logs[name].close)
            self._committed = self.head()
            self._stack = stack.pop_all()

    @classmethod
    def create(cls, path: str | Path, recipe: Mapping[str, Any], kind: Kind = "train") -> Self:
        return cls(path, new={"kind": kind, "recipe": recipe})

    def event(self, kind: str, /, **fields: Any) -> None:
        self._append("events", {"kind": kind, **fields})

    def metrics(self, step: int, phase: str, values: Mapping[str, float | None]) -> None:
        self._append("metrics", {"step": step, "phase": phase, "values": dict(values)})

    def episode(self, outcome: Outcome, **fields: Any) -> None:
        row = {**fields, **headline_of(outcome), "outcome": outcome.model_dump(mode="json")}
        self._append("episodes", row)

    def commit(self) -> Commit:
        """Make all records durable, and return the point that `rewind` can go back to."""
        if self._marks() != self._committed:
            with writing(self.path):
                self._logs["metrics"].sync()
                self._logs["episodes"].sync()
                self.event("commit", logs=self._marks())
                self._logs["events"].sync()
                replace_file(self.path / "head.json", encode(self._marks()).encode())
            self._committed = self._marks()
        return self._marks()

    def rewind(self, commit: Commit | None) -> None:
        """Mark all records after `commit` as void; with None, all. They stay in the logs."""
        if commit is not None:
            self._reaching(commit, "the checkpoint")
            if commit["events"]["records"] in self.void("events"):
                raise InputError(
                    f"{self.path}: an earlier resume went back behind this checkpoint; "
                    "remove the checkpoint and resume again"
                )
        void = {
            name: [(commit[name]["records"] if commit else 0) + 1, mark["records"]]
            for name, mark in self._marks().items()
        }
        if any(first <= last for first, last in void.values()):
            with writing(self.path):
                for log in self._logs.values():
                    log.sync()  # or a power cut could leave the void ranges on later records
            self.event("rewound", void=void)
            self.commit()

    def close(self) -> None:
        with self._stack:
            self.commit()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, first: BaseException | None, trace: object) -> None:
        with noted_on(first, "closing the run") if first else nullcontext():
            self.close()

    def _append(self, log: str, fields: Mapping[str, Any]) -> None:
        try:
            with writing(self.log_path(log)):
                self._logs[log].append({"time": round(time.time(), 3), **fields})
        except BaseException:
            self.lost_a_record = True
            raise

    def _marks(self) -> Commit:
        return {name: log.mark for name, log in self._logs.items()}

    def _reaching(self, commit: Commit, what: str) -> dict[str, Walk]:
        walks = {name: self.walk(name) for name in LOGS}
        for name, walk in walks.items():
            if not walk.reaches(commit[name]):
                raise InputError(
                    f"{self.log_path(name)} does not lead to {what}, so the run cannot go on; "
                    "`patchgym verify` names the damaged record"
                )
        return walks


def headline_of(outcome: Outcome) -> dict[str, Any]:
    """What tables and statistics need of an episode."""
    episode, grade, fault = outcome.episode, outcome.grade, outcome.fault
    counts = [call.token_counts for call in episode.calls]
    return {
        "id": episode.id,
        "task_id": episode.task_id,
        "sample": episode.sample,
        "reward": grade.reward if grade else None,
        "reason": grade.reason if grade else None,
        "fault": fault.stage if fault else None,
        "ended": episode.ended,
        "cause": outcome.cause,
        "calls": len(counts),
        "prompt_tokens": sum(prompt for prompt, _ in counts),
        "sampled_tokens": sum(sampled for _, sampled in counts),
        "seconds": round(sum(outcome.seconds.values()), 3),
        **({} if outcome.attempts is None else {"attempts": outcome.attempts}),
    }


def grouping_of(task: Task) -> dict[str, Any]:
    """What an episode's row needs of its task, for scores to be broken down."""
    return {"repo": task.repo, "cluster": task.cluster, "bug_kind": task.bug_kind}


def check_free(path: Path) -> None:
    """Refuse a place where a new run would mix with another, or with someone's files."""
    if RunFolder.exists(path):
        raise InputError(f"{path} already holds a run; add --resume, or choose another folder")
    if path.exists() and not path.is_dir():
        raise InputError(f"{path} is a file; choose a new or empty folder")
    for entry in sorted(path.glob("[!.]*")):
        empty_log = entry.name.removesuffix(".jsonl") in LOGS and entry.stat().st_size == 0
        if entry.name not in _BEFORE_A_RUN and not empty_log:
            raise InputError(f"{path} holds {entry.name}; choose a new or empty folder")


def _lay_out(path: Path, new: Mapping[str, Any]) -> None:
    created = datetime.now(UTC).isoformat()
    header = {"format": FORMAT, "patchgym": __version__, "created": created, **new}
    stored = (json.dumps(header, indent=2) + "\n").encode()
    root = hashlib.sha256(stored).hexdigest()
    for name in LOGS:
        (path / f"{name}.jsonl").touch()
    empty = {name: Mark(records=0, hash=first_hash(root, name)) for name in LOGS}
    replace_file(path / "head.json", encode(empty).encode())
    replace_file(path / "run.json", stored)  # last: with it, the run exists


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    with (path / ".lock").open("ab") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(
                f"another process is writing {path}; stop it, or choose another folder"
            ) from None
        yield
