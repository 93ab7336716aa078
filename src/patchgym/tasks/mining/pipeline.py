"""Mines a history into a tasks file, from the newest commit back, and accounts for each commit."""

import logging
from collections import Counter, defaultdict
from collections.abc import Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

from patchgym.concurrency import cores, map_bounded
from patchgym.environments.sources import clean_tree
from patchgym.environments.tools import in_thread
from patchgym.errors import InputError, PatchgymError
from patchgym.languages.registry import language_named, recognise, refuse_python_settings
from patchgym.progress import Journal, reporting
from patchgym.records import Task
from patchgym.tasks.asking import Ask
from patchgym.tasks.mining.candidates import Candidate, find_candidates
from patchgym.tasks.mining.history import History
from patchgym.tasks.mining.reasons import Reason, Skip
from patchgym.tasks.mining.settings import MineSettings
from patchgym.tasks.mining.trial import Trial
from patchgym.tasks.splits import split_by_time
from patchgym.tasks.store import TaskFile, write_tasks
from patchgym.tasks.workbench import Workbench

log = logging.getLogger(__name__)

MOST_EXAMPLES = 5
LONGEST_DETAIL = 600
# These choose among commits and verdicts, and change no verdict. So a resume may change them.
_CHOOSING = {"limit", "since", "max_source_lines", "features", "validation", "test", "workers"}


async def mine_file(
    source: str,
    out: Path,
    bench: Workbench,
    settings: MineSettings,
    *,
    ask: Ask | None = None,
    resume: bool = False,
    facts: Mapping[str, Any] = {},
) -> dict[str, Any]:
    """Write the tasks to `out`, with a journal beside it. Returns the file's manifest."""
    with closing(Journal(out.with_name(f"{out.name}.progress"), resume=resume)) as journal:
        journal.rests_on({**settings.model_dump(mode="json", exclude=_CHOOSING), **facts})
        with reporting("reading the history"):
            history = await in_thread(History, source)
            head = await in_thread(clean_tree, history.source_at(history.head))
        language = "command" if settings.test_command else recognise(head.path, history.place)[0]
        refuse_python_settings(language, settings.python, settings.requirements)
        journal.rests_on({"the repository": history.place, "the language": language})
        miner = _Miner(Trial(history, language, settings, bench, ask), journal)
        try:
            await miner.mine()
            manifest = miner.write(out) if miner.tasks else None
        except BaseException as error:
            if journal.results and not isinstance(error, InputError):
                _keep_found(miner, out)
            raise
    if faults := miner.skipped["fault"]:
        log.warning("%d commits met a fault; add --resume to try them again", faults)
    else:
        journal.remove()
    if manifest is None:
        raise (PatchgymError if faults else InputError)(miner.why_nothing())
    return manifest


def _keep_found(miner: "_Miner", out: Path) -> None:
    """Write the tasks so far, though never over a finished file."""
    place = miner.journal.path
    with suppress(PatchgymError, OSError):  # the journal has them
        if miner.tasks and (not out.exists() or TaskFile(out).manifest.get("unfinished")):
            miner.write(place := out, unfinished=True)
    log.info("stopped with %d tasks, kept in %s; add --resume to go on", len(miner.tasks), place)


@dataclass
class _Miner:
    trial: Trial
    journal: Journal
    verdicts: dict[str, Task | Skip | None] = field(default_factory=dict)
    """By commit, newest first. None for a candidate that is waiting."""
    unfit: Counter[Reason] = field(default_factory=Counter)

    async def mine(self) -> None:
        trial, limit = self.trial, self.trial.settings.limit
        language = language_named(trial.language)
        waiting = find_candidates(trial.history, language, trial.settings, self.unfit)
        while True:
            # Never more at once than tasks are missing, so that no race decides which stay.
            wanted = islice(waiting, limit and limit - len(self.tasks))
            with reporting("looking for commits that change source and tests"):
                batch = await in_thread(list[Candidate], wanted)
            if not batch:
                return
            self.verdicts |= {candidate.commit.sha: None for candidate in batch}
            with reporting(lambda: f"trying commits: {self._progress}"):
                await map_bounded(self._try, batch, trial.settings.workers or cores())

    async def _try(self, candidate: Candidate) -> None:
        sha = candidate.commit.sha
        if known := self.journal.results.get(sha):
            verdict = Task.model_validate(known) if isinstance(known, dict) else Skip(*known)
        else:
            verdict = await self.trial.run(candidate)
            if isinstance(verdict, Task):
                self.journal.add(sha, verdict.model_dump(mode="json"))
            elif verdict.reason not in ("fault", "duplicate"):
                self.journal.add(sha, verdict)
        if isinstance(verdict, Task) and not self.trial.settings.features:
            names = verdict.columns.get("unstated_names")
            verdict = Skip("feature", f"its tests need {', '.join(names)}") if names else verdict
        self.verdicts[sha] = verdict
        outcome = verdict.id if isinstance(verdict, Task) else _told(verdict, one_line=True)
        log.info("[%s] %s %s: %s", self._progress, sha[:10], candidate.commit.time.date(), outcome)

    @property
    def _progress(self) -> str:
        tried = sum(verdict is not None for verdict in self.verdicts.values())
        limit = self.trial.settings.limit
        if limit:
            return f"{len(self.tasks)}/{limit} kept, {tried} tried"
        return f"{len(self.tasks)} kept, {tried}/{len(self.verdicts)} tried"

    @property
    def tasks(self) -> list[Task]:
        return [verdict for verdict in self.verdicts.values() if isinstance(verdict, Task)]

    @property
    def skipped(self) -> Counter[Reason]:
        skips = (verdict for verdict in self.verdicts.values() if isinstance(verdict, Skip))
        return self.unfit + Counter(skip.reason for skip in skips)

    @property
    def examples(self) -> dict[Reason, list[str]]:
        found: dict[Reason, list[str]] = defaultdict(list)
        for sha, verdict in self.verdicts.items():
            if isinstance(verdict, Skip) and len(found[verdict.reason]) < MOST_EXAMPLES:
                found[verdict.reason].append(f"{sha[:10]} {_told(verdict)}")
        return dict(found)

    def write(self, out: Path, **more: object) -> dict[str, Any]:
        history, settings = self.trial.history, self.trial.settings
        tasks = split_by_time(self.tasks[::-1], settings)
        oldest = {task.split: task.location.commit for task in tasks[::-1] if task.location}
        manifest = {
            "source": history.source_at(history.head),
            "mine": settings.model_dump(mode="json", exclude={"workers"}),
            "tasks": len(tasks),
            "features": sum(task.bug_kind == "feature" for task in tasks),
            "candidates": len(self.verdicts),
            "commits": len(tasks) + self.skipped.total(),
            "skipped": dict(self.skipped.most_common()),
            "skipped_examples": self.examples,
            "splits": Counter(task.split for task in tasks),
            "cuts": {split: oldest[split] for split in oldest if split != "train"},
            **more,
        }
        write_tasks(out, tasks, manifest, splits=() if more else settings.splits)
        return manifest

    def why_nothing(self) -> str:
        counts = ", ".join(f"{count} {reason}" for reason, count in self.skipped.most_common())
        lines = [f"no commit of {self.trial.history.place} gives a task ({counts or 'none read'})"]
        lines += [f"  {examples[0]}" for examples in self.examples.values()]
        if {"no_environment", "fails_after"} & self.examples.keys():
            lines.append("Name missing dependencies with --require, or a version with --python")
        else:
            lines.append("A fix must come with a test. Look further back, or allow larger fixes")
        return "\n".join(lines)


def _told(skip: Skip, *, one_line: bool = False) -> str:
    detail = " ".join(skip.detail.split())[:120] if one_line else skip.detail[:LONGEST_DETAIL]
    return f"{skip.reason} ({detail})" if detail else skip.reason
