"""Keeps examples away from the tasks that a model will be scored on."""

from collections import defaultdict
from collections.abc import Iterable
from posixpath import basename

from patchgym.patches import parse_patch
from patchgym.records import Task
from patchgym.tasks.examples.files import buggy_files
from patchgym.tasks.statement import added_lines

SHORTEST_LINE = 20  # a shorter one turns up by chance


class HeldOut:
    """Files are known by their names, since a checkout and a release may differ in the rest."""

    def __init__(self, tasks: Iterable[Task]) -> None:
        self.commits: set[str] = set()
        self._functions: set[tuple[str, str | None]] = set()
        self._fixed_lines: dict[str, set[str]] = defaultdict(set)
        for task in tasks:
            if task.split == "train" or task.kind == "unvalidated" or not task.location:
                continue
            self._functions.add((basename(task.location.file), task.location.function))
            if task.location.commit:
                self.commits.add(task.location.commit)
            if not task.location.function or task.location.commit:  # it may reach further
                lines = {line for line in added_lines(task.fix) if len(line) >= SHORTEST_LINE}
                for file in parse_patch(task.fix):
                    self._fixed_lines[basename(file.path)] |= lines

    def is_shown_by(self, example: Task) -> bool:
        """It is in the function of a held-out task, or its own has a line of a held-out fix."""
        place = example.location
        assert place and place.function_lines
        if (basename(place.file), place.function) in self._functions:
            return True
        if not (secrets := self._fixed_lines.get(basename(place.file))):
            return False
        first, last = place.function_lines
        function = buggy_files(example)[place.file].splitlines()[first - 1 : last]
        shown = [line.decode(errors="replace").strip() for line in function]
        return not secrets.isdisjoint([*shown, *added_lines(example.fix)])
