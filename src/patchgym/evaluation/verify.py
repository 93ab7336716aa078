"""Checks that a run folder is what was written, and that its records agree with one another."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from patchgym.errors import InputError
from patchgym.rewards.advantages import group_advantages
from patchgym.runs.chain import Walk
from patchgym.runs.folder import LOGS, Commit, LogRecord, RunFolder, as_commit, file_digests
from patchgym.tasks.kept import is_as_written


@dataclass(frozen=True)
class Problem:
    file: str
    record: int | None
    """Its number, which is also the line that it belongs on."""
    problem: str

    def __str__(self) -> str:
        place = self.file if self.record is None else f"{self.file}, record {self.record}"
        return f"{place}: {self.problem}"


@dataclass
class Verification:
    problems: list[Problem] = field(default_factory=list)
    records: int = 0
    uncommitted: int = 0
    """Records after the last commit, as in a live or killed run. Their loss would not show."""
    groups: int = 0
    """How many had their advantages computed again."""
    unchecked_groups: int = 0
    """How many have advantages that only their algorithm can compute, such as PPO's."""
    files: int = 0
    head: str = ""
    """One hash that stands for everything up to the last commit."""


def verify(path: str | Path) -> Verification:
    """Safe on a live run. Runs nothing that the folder holds or names."""
    found = Verification()
    run = RunFolder(path)
    if lost := [log for log in LOGS if not run.log_path(log).is_file()]:
        found.problems = [Problem(f"{log}.jsonl", None, "missing") for log in lost]
        return found
    try:
        head = run.head()  # read before the logs, which can only be ahead of it
    except InputError:
        found.problems = [Problem("head.json", None, "missing or damaged")]
        return found
    walks = {log: run.walk(log) for log in LOGS}
    found.head = head["events"]["hash"]
    found.records = sum(len(walk.hashes) - 1 for walk in walks.values())
    found.uncommitted = max(0, found.records - sum(mark["records"] for mark in head.values()))
    found.problems = list(_chains(walks, head))
    if not found.problems:
        try:
            found.problems = list(_contents(run, walks, found))
        except InputError as error:
            found.problems = [Problem(run.path.name, None, str(error))]
    return found


def _chains(walks: dict[str, Walk], head: Commit) -> Iterator[Problem]:
    if not any(len(walk.hashes) > 1 or walk.reaches(head[log]) for log, walk in walks.items()):
        yield Problem("run.json", None, "edited, or of another run: no log starts from it")
        return
    for log, walk in walks.items():
        if walk.broken:
            yield Problem(f"{log}.jsonl", *walk.broken)
        else:
            yield from _short_of(head, log, walk, "head.json")


def _short_of(commit: Commit, log: str, walk: Walk, source: str) -> Iterator[Problem]:
    expected = commit[log]["records"]
    if len(walk.hashes) <= expected:
        cause = f"missing: the log is cut short of the {expected} records that {source} counts"
        yield Problem(f"{log}.jsonl", len(walk.hashes), cause)
    elif not walk.reaches(commit[log]):
        cause = f"edited, here or earlier, with new hashes: {source} holds another"
        yield Problem(f"{log}.jsonl", expected, cause)


def _contents(run: RunFolder, walks: dict[str, Walk], found: Verification) -> Iterator[Problem]:
    events = [row for row in run.history("events") if row["n"] < len(walks["events"].hashes)]
    void = run.void("events")
    episodes: dict[str, LogRecord] = {}
    yield from _episodes(run, episodes)
    policy = None
    # A later event's files replace an earlier one's: a checkpoint made again, a longer run's model.
    files: dict[str, str] = {}
    for event in events:
        try:
            if event["kind"] == "commit":
                commit, source = as_commit(event["logs"]), f"the commit in event {event['n']}"
                if problems := [
                    p for log in LOGS for p in _short_of(commit, log, walks[log], source)
                ]:
                    yield from problems
                    return
            if event["kind"] == "checkpoint":
                files |= event["files"]
            if event["n"] in void:
                continue
            files |= event.get("files") or {}
            if event["kind"] == "started" and event.get("tasks_digest"):
                yield from _tasks(run, event["tasks_digest"])
            causes = []
            if event["kind"] == "step":
                causes = [*_step(event, episodes, found), *_staleness(event, episodes, run.recipe)]
            before = event.get("policy_digest_before", policy)
            after = event.get("policy_digest", policy)
            if policy and (before != policy or (event["kind"] == "finished" and after != policy)):
                causes.append("its policy is not the one that the record before it left")
            policy = after
        except (KeyError, TypeError, ValueError) as error:
            causes = [f"not a record that patchgym writes ({error!r})"]
        yield from (Problem("events.jsonl", event["n"], cause) for cause in causes[:1])
    yield from _files(run, files, found)
    yield from _checkpoints(run, walks)


def _episodes(run: RunFolder, trained: dict[str, LogRecord]) -> Iterator[Problem]:
    void = run.void("episodes")
    for row in run.history("episodes"):
        try:
            outcome = row.pop("outcome")
            grade = outcome["grade"] or {"reward": None, "reason": None}
            agrees = all(row[key] == grade[key] for key in ("reward", "reason")) and all(
                row[key] == outcome["episode"][key] for key in ("id", "task_id")
            )
            calls = outcome["episode"]["calls"]
            row["versions"] = {call["policy_version"] for call in calls}
            row["cut_off"] = any(call["finish"] == "length" for call in calls)
        except (KeyError, TypeError):
            agrees = False
        if not agrees:
            yield Problem("episodes.jsonl", row["n"], "its headline is not that of its outcome")
        elif row.get("phase") == "train" and row["n"] not in void:
            trained[row["id"]] = row


def _step(event: LogRecord, episodes: dict[str, LogRecord], found: Verification) -> Iterator[str]:
    penalty = event.get("cut_off_penalty", 0)
    for group in event.get("groups") or ():
        rewards, advantages = group["rewards"], group["advantages"]
        for name, reward, advantage in zip(group["episodes"], rewards, advantages, strict=True):
            row = episodes.get(name)
            if row is None:
                yield f"it trains on the episode {name}, which episodes.jsonl lacks"
            elif not _close(reward, _earned(row, penalty)):
                yield f"it gives {name} the reward {reward}, but its grade is {row['reward']}"
            elif not _close(advantage, row.get("advantage", advantage)):
                yield f"it gives {name} another advantage than that episode's own record"
        if scale := event.get("advantage_scale"):
            found.groups += 1
            if not all(map(_close, advantages, group_advantages(rewards, scale))):
                yield f"the advantages of {group['task_id']} do not follow from its rewards"
        else:
            found.unchecked_groups += 1


def _earned(row: LogRecord, penalty: float) -> float | None:
    if row.get("refused") or row["reward"] is None:
        return None
    return row["reward"] - penalty * row["cut_off"]


def _staleness(
    event: LogRecord, episodes: dict[str, LogRecord], recipe: LogRecord
) -> Iterator[str]:
    if "policy_version" not in event:
        return
    version = event["policy_version"] - event["updated"]  # before the step
    bound = recipe["train"].get("max_staleness", 0)
    for name in (name for group in event.get("groups") or () for name in group["episodes"]):
        row = episodes.get(name)
        for sampled in row["versions"] if row and not row.get("refused") else ():
            if sampled is None or not 0 <= version - sampled <= bound:
                yield (
                    f"it trains version {version} on a call of version {sampled} in {name}, "
                    f"and train.max_staleness is {bound}"
                )


def _close(first: float | None, second: float | None) -> bool:
    if first is None or second is None:
        return first is second
    return math.isclose(first, second, rel_tol=1e-9, abs_tol=1e-12)


def _tasks(run: RunFolder, digest: str) -> Iterator[Problem]:
    if not is_as_written(run, digest):
        yield Problem("tasks.jsonl", None, "edited" if run.tasks_path.exists() else "missing")


def _files(run: RunFolder, files: dict[str, str], found: Verification) -> Iterator[Problem]:
    for name, digest in files.items():
        path, parts = run.path / name, PurePosixPath(name).parts
        if name.startswith("/") or ".." in parts:
            yield Problem(name, None, "lies outside the run")
        elif parts[0] == "checkpoints" and not run.path.joinpath(*parts[:2]).exists():
            continue  # pruned, or never finished
        elif not path.is_file():
            yield Problem(name, None, "missing")
        elif digest not in file_digests(run.path, [path]).values():
            yield Problem(name, None, "edited")
        else:
            found.files += 1
    if any(name.startswith("model/") for name in files):  # an added file changes what is loaded
        for path in sorted(run.model_path.rglob("[!.]*")):
            if path.is_file() and (name := path.relative_to(run.path).as_posix()) not in files:
                yield Problem(name, None, "inserted")


def _checkpoints(run: RunFolder, walks: dict[str, Walk]) -> Iterator[Problem]:
    for path in sorted(run.checkpoints_path.glob("[!.]*/state.json")):
        name = path.relative_to(run.path).as_posix()
        try:
            stored = json.loads(path.read_bytes())
            commit = as_commit(stored["commit"])
            sound = run.vouches_for(path.parent, stored["state"])
        except FileNotFoundError:
            continue  # pruned just now
        except (KeyError, TypeError, ValueError):
            sound = False
        if not sound:
            yield Problem(name, None, "edited")
            continue
        if commit["events"]["records"] >= len(walks["events"].hashes):
            walks = {log: run.walk(log) for log in LOGS}  # a live run has gone on
        for log in LOGS:
            yield from _short_of(commit, log, walks[log], name)
