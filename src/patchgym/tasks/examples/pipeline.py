"""Writes a file of examples, and counts what gave none."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from patchgym.errors import InputError, without_credentials
from patchgym.records import Task
from patchgym.tasks.examples.held_out import HeldOut
from patchgym.tasks.examples.history import from_history
from patchgym.tasks.examples.planted import planted
from patchgym.tasks.examples.releases import from_releases
from patchgym.tasks.examples.settings import ExampleSettings
from patchgym.tasks.splits import split_by_time
from patchgym.tasks.store import write_tasks

log = logging.getLogger(__name__)

REPORT_EVERY = 2000


def write_examples(
    source: str, out: Path, settings: ExampleSettings, tasks: Iterable[Task] = ()
) -> dict[str, Any]:
    """Returns the file's manifest. No example gives away one of the held-out `tasks`."""
    held_out, shown = HeldOut(tasks), without_credentials(source)
    skipped: Counter[str] = Counter()
    splits: Counter[str] = Counter()
    kinds: Counter[str] = Counter()

    def counted(examples: Iterable[Task]) -> Iterator[Task]:
        for example in examples:
            splits[example.split] += 1
            kinds[example.bug_kind] += 1
            yield example
        if not splits:
            why = ", ".join(f"{count} {reason}" for reason, count in (+skipped).most_common())
            raise InputError(
                f"{shown} gives no example ({why or 'no source file has or changes a function'}). "
                "Try another source, or loosen the settings"
            )

    def manifest() -> dict[str, Any]:
        return {
            "source": shown,
            "settings": settings.model_dump(mode="json"),
            "examples": splits.total(),
            "splits": splits,
            "kinds": dict(kinds.most_common()),
            "skipped": dict((+skipped).most_common()),
        }

    write_tasks(out, counted(_examples(source, settings, held_out, skipped)), manifest)
    return manifest()


def _examples(
    source: str, settings: ExampleSettings, held_out: HeldOut, skipped: Counter[str]
) -> Iterable[Task]:
    ids: set[str] = set()

    def is_kept(example: Task) -> bool:
        if example.id in ids:
            skipped["duplicate"] += 1
        elif held_out.is_shown_by(example):
            skipped["held_out"] += 1
        else:
            ids.add(example.id)
            if len(ids) % REPORT_EVERY == 0:
                log.info("%d examples so far", len(ids))
            return True
        return False

    if settings.origin == "history":
        found = filter(is_kept, from_history(source, settings, skipped, held_out))
        return split_by_time(list(islice(found, settings.limit))[::-1], settings)
    find = planted if settings.origin == "planted" else from_releases
    return islice(filter(is_kept, find(source, settings, skipped)), settings.limit)
