"""A dataset on its way into a run: which rows are usable, and what the user is told of them."""

import logging
import re
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from patchgym.chat.messages import identity
from patchgym.chat.rows import RowWriter
from patchgym.chat.template import Chat
from patchgym.config.recipe import Recipe
from patchgym.data.tasks import Findings, read_tasks
from patchgym.errors import InputError
from patchgym.learner.terms import Row
from patchgym.plugins import BUILT_IN
from patchgym.records import Message, Task
from patchgym.rewards import answers
from patchgym.rewards.scoring import check_columns
from patchgym.stopping import stop_if_signalled
from patchgym.tasks.store import TaskFile, write_tasks
from patchgym.training.batches import example_of, fitted, sides_of

log = logging.getLogger(__name__)

_REPORT_EVERY_S = 5.0
_SHOWN_CHARS = 400
# To leave one of these out is likely to change what a row means.
_TELLING = re.compile(
    r"(.*\.)?(prompt|instruction|input|context|history|system|reasoning\w*|thinking|thought"
    r"|weight|\w*mask|input_ids)",
    re.IGNORECASE,
)


def write_rows(recipe: Recipe, chat: Chat, path: Path) -> TaskFile:
    """The recipe's data as a tasks file."""
    source, intake = recipe.data.source, _Intake(recipe, chat)
    kept = write_tasks(path, intake.usable(), intake.manifest)
    dropped = intake.dropped.total()
    counts = "; ".join(f"{count} {reason}" for reason, count in intake.dropped.items())
    if not dropped and not kept:
        raise InputError(f"{source} has no rows")
    if not kept:
        raise InputError(f"{source} has no usable row: {counts}. Raise max_length, or mend them")
    if dropped:
        log.warning("%s: dropped %d of %d rows: %s", source, dropped, dropped + kept, counts)
    for note, count in intake.notes.items():
        log.warning("%s: %s (%d of %d rows)", intake.first_places[note], note, count, kept)
    for name, count in intake.findings.unused.items():
        if _TELLING.fullmatch(name) and name.lower() not in intake.rewarded:
            log.warning("%s: %s is not used (%d of %d rows)", source, name, count, dropped + kept)
    return TaskFile(path)


def describe_rows(recipe: Recipe, chat: Chat, tasks: TaskFile) -> str:
    """The lines of the opening summary: the columns, and the first row as the model gets it."""
    columns, task = tasks.manifest.get("columns", {}), recipe.training_tasks(tasks)[0]
    lines = [(label, ", ".join(names)) for label, names in columns.items() if names]
    if recipe.is_rl:
        prompt = RowWriter(chat, task.template_arguments).prompt(task.messages)
        lines.append(("example", f"{_shown(chat.decode(prompt.ids))}⟦the sampled reply⟧"))
    elif example := example_of(task, recipe.build_algorithm().takes, chat, recipe.data.max_length):
        paired = isinstance(example[0], list)
        sides = (
            zip(("chosen", "rejected"), example, strict=True) if paired else [("example", example)]
        )
        lines += [(label, _marked(rows, chat)) for label, rows in sides]
    lines.append(("", "⟦ ⟧ marks what is trained on"))
    return "\n".join(f"{label:<10} {text}" for label, text in lines)


def _marked(rows: list[Row], chat: Chat) -> str:
    """A row goes on from the one before it, unless the template has rewritten that."""
    parts, before = [], tuple[int, ...]()
    for row in rows[:3]:
        tokens, start = tuple(row.tokens), min(row.positions, default=0)
        goes_on = tokens[: len(before)] == before
        given, trained = tokens[len(before) * goes_on : start], tokens[start:]
        parts.append("" if goes_on else f"\n{'':<11}")
        parts.append(f"{_shown(chat.decode(given))}⟦{_shown(chat.decode(trained))}⟧")
        before = tokens
    return "".join(parts) + (" ..." if rows[3:] else "")


def _shown(text: str) -> str:
    if len(text) > _SHOWN_CHARS:
        text = f"{text[: _SHOWN_CHARS // 2]} ... {text[-_SHOWN_CHARS // 2 :]}"
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


class _Rendered(NamedTuple):
    tokens: int
    left_out: set[str]


class _Intake:
    """To render every row takes minutes for a large dataset, and each is rendered when it is drawn.

    So a row is rendered here only if it is the first with its roles and keys, or may not fit: it
    has no more tokens than another of that form, and one for each byte of its own text.
    """

    def __init__(self, recipe: Recipe, chat: Chat) -> None:
        self.recipe, self.chat, self.takes = recipe, chat, recipe.build_algorithm().takes
        self.limit = recipe.data.max_length
        if recipe.is_rl:
            self.limit = min(self.limit, recipe.budgets.context)
        self.findings = Findings()
        self.dropped, self.notes = Counter[str](), Counter[str]()
        self.first_places: dict[str, str] = {}
        self.rewarded: set[str] = set()
        """The columns that reward functions read."""
        self._shortest: dict[object, _Rendered] = {}
        self._checked: set[object] = set()
        self._rewards = {"" if each.function else each.name.lower() for each in recipe.rewards}

    def usable(self) -> Iterator[Task]:
        reported, rows = time.monotonic(), read_tasks(self.recipe.data, self.takes, self.findings)
        for count, (place, task) in enumerate(rows, 1):
            stop_if_signalled()
            if time.monotonic() - reported >= _REPORT_EVERY_S:
                log.info("reading %s: %s rows so far", self.recipe.data.source, f"{count:,}")
                reported = time.monotonic()
            try:
                reason, notes = self._judge(task)
                notes = [*notes, *self._check_rewards(task)] if self._rewards else notes
            except InputError as error:
                raise InputError(f"{place}: {error}") from None
            if reason:
                self.dropped[reason] += 1
                continue
            for note in notes:
                self.notes[note] += 1
                self.first_places.setdefault(note, place)
            yield task

    def manifest(self) -> dict[str, Any]:
        used, unused = self.findings.used, self.findings.unused
        rewarded = {
            name: name.strip().lower() in self.rewarded or name in self.rewarded for name in unused
        }
        read = {name for _, name in used}
        columns = {
            "columns": [
                *(name if name.lower() == ours else f"{name} as {ours}" for ours, name in used),
                *(f"{name} for rewards" for name in unused if rewarded[name]),
            ],
            "not used": [
                f"{name} in {count} rows" if name in read else name
                for name, count in sorted(unused.items())
                if not rewarded[name]
            ],
        }
        return {
            "source": self.recipe.data.source,
            "source_digest": self.findings.digest,
            "source_tasks": sorted(self.findings.origins),
            "teachers": sorted(self.findings.teachers),
            "dropped": dict(self.dropped),
            "columns": columns,
        }

    def _judge(self, task: Task) -> tuple[str | None, Any]:
        """Why the row is dropped, or else what is to be said of it."""
        parts = self._parts(task)
        form = (
            repr(task.template_arguments.keys()),
            *((at, message["role"], *message) for at, part in enumerate(parts) for message in part),
        )
        known = self._shortest.get(form)
        if known and self._surely_usable(task, parts, self.limit - known.tokens):
            return None, known.left_out

        writer = RowWriter(self.chat, task.template_arguments)
        if self.takes == "rollouts":
            tokens = len(writer.prompt(task.messages).ids)
            if tokens >= self.limit:
                return f"with a prompt of {self.limit} tokens or more", ()
        else:
            sides = sides_of(task, self.takes, writer)
            if reason := self._unusable(sides):
                return reason, ()
            tokens = max(len(row.tokens) for side in sides for row in side)
        if known:
            writer.left_out |= known.left_out
        self._shortest[form] = _Rendered(
            min(tokens, known.tokens) if known else tokens, writer.left_out
        )
        cut = [f"the row is cut at max_length, {self.limit} tokens"] * (tokens > self.limit)
        return None, [*writer.left_out, *cut]

    def _parts(self, task: Task) -> list[Any]:
        columns = {} if self.takes == "rollouts" else task.columns
        if "text" in columns:
            return [[{"role": "", "content": columns["text"]}]]
        return [task.messages, *(columns[name] for name in columns if name != "tools")]

    def _surely_usable(self, task: Task, parts: list[list[Message]], room: int) -> bool:
        if self.takes == "pairs" and [*map(identity, parts[1])] == [*map(identity, parts[2])]:
            return False
        texts = [
            message["content"] if len(message) == 2 else str(message) * 2  # JSON may be indented
            for part in parts
            for message in part
        ]
        if more := task.template_arguments or task.columns.get("tools"):
            texts.append(str(more) * 2)
        text = "\n".join(texts)
        return len(text.encode(errors="replace")) < room or len(self.chat.plain_ids(text)) < room

    def _unusable(self, sides: list[list[Row]]) -> str | None:
        example = fitted(sides, self.limit)
        if self.takes == "completions":
            return None if example else f"with no assistant token within the first {self.limit}"
        if not example:
            return f"with an answer that is missing or ends beyond {self.limit} tokens"
        return "with two equal answers" if sides[0] == sides[1] else None

    def _check_rewards(self, task: Task) -> list[str]:
        if (names := tuple(task.columns)) not in self._checked:
            self.rewarded |= check_columns(self.recipe.rewards, task)
            self._checked.add(names)
        if "accuracy" not in self._rewards:
            return []
        cell = task.columns.get("answer")
        if not (fault := answers.unmatchable(cell)):
            return [f"the answer {doubt}"] if (doubt := answers.doubtful(cell)) else []
        if self._rewards - BUILT_IN["reward"].keys():  # which may be what scores this row
            return [f"the answer {fault}, so accuracy pays no reply"]
        raise InputError(
            f"the answer, {cell!r:.80}, {fault}, so accuracy could pay no reply; "
            "mend the cell, or remove the row"
        )
