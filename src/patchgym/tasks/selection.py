"""Some of a file's tasks, read only when they are used."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from patchgym.errors import InputError
from patchgym.records import Hint, Task, derive_seed
from patchgym.tasks.store import Entry, TaskFile

log = logging.getLogger(__name__)


def only_for_sft(problem: str) -> InputError:
    return InputError(
        f'{problem}. Examples have no tests, and serve only algorithm = "sft" and the warm start; '
        "for tasks with tests, use `patchgym tasks make` or `patchgym tasks mine`"
    )


@dataclass(frozen=True)
class Selection(Sequence[Task]):
    tasks: Sequence[Task]
    entries: Sequence[Entry | Task]
    positions: list[int]
    hint: Hint | None
    """In place of each task's own."""
    show_tests: bool = False

    @classmethod
    def of(
        cls,
        tasks: Sequence[Task],
        *splits: str,
        hint: Hint | None = None,
        show_tests: bool = False,
        examples: bool = False,
        source: str | None = None,
    ) -> Self:
        """The first of these splits that has tasks. `all` is the whole file.

        Unvalidated examples count only on request, so that nothing is scored on them.
        """
        entries: Sequence[Entry | Task] = tasks.entries if isinstance(tasks, TaskFile) else tasks
        usable = [at for at, each in enumerate(entries) if examples or each.kind != "unvalidated"]
        usable = [at for at in usable if source in (None, entries[at].source)]
        present = {"all", *(entries[at].split for at in usable)}
        split = next((split for split in splits if split in present), None)
        positions = [at for at in usable if split in ("all", entries[at].split)]
        return cls(tasks, entries, positions, hint, show_tests)

    @property
    def ids(self) -> list[str]:
        return [self.entries[at].id for at in self.positions]

    def evenly(self, limit: int | None) -> Self:
        """At most this many, and always the same ones."""
        drawn = sorted(self.positions, key=lambda at: derive_seed(self.entries[at].id))
        return replace(self, positions=sorted(drawn[:limit]))

    def of_kind(self, *kinds: str) -> Self:
        return replace(
            self, positions=[at for at in self.positions if self.entries[at].kind in kinds]
        )

    def hints(self) -> str | None:
        """The hint level to print beside results. None where there is no bug to hint at."""
        repairs = self.of_kind("repair", "unvalidated")
        spread = repairs[:: math.ceil(len(repairs) / 200) or 1]  # a large file is not read whole
        levels = {task.id: task.hint for task in spread}
        if blind := [t.id for t in spread if t.hint != "none" and not (t.location or t.fix)]:
            log.warning("%s and other tasks without a gold patch get no hint", blind[0])
        return ", ".join(sorted({*(levels | dict.fromkeys(blind, "none")).values()})) or None

    def __len__(self) -> int:
        return len(self.positions)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return replace(self, positions=self.positions[index])
        task = self.tasks[self.positions[index]]
        task = task.with_visible_tests() if self.show_tests else task
        return task.model_copy(update={"hint": self.hint}) if self.hint else task
