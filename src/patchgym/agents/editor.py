"""A one-shot agent that a very small model can learn: read a function, answer with a line.

With the `line` hint the answer is the corrected line or lines. With `function` or `file` it is
the wrong lines, each after "- ", and then what replaces them, each after "+ ".
Where there is no hint, as in `fix`, the suspects of fault localisation stand in for one, in turn.
"""

import ast
import io
import tokenize
from collections.abc import Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from itertools import takewhile

from pydantic import Field

from patchgym import settings
from patchgym.agents.attempts import Attempts
from patchgym.agents.fixes import trusted_changes
from patchgym.agents.repair.checkout import Checkout, Diagnoses
from patchgym.agents.repair.localisation import Suspect
from patchgym.chat.messages import assistant, system, user
from patchgym.errors import InputError
from patchgym.languages.python.functions import parse
from patchgym.patches import parse_patch
from patchgym.protocols import Model, Sandbox
from patchgym.records import Location, Message, Task, Try


class Editor:
    class Settings(settings.Settings):
        statement_chars: int = Field(default=200, ge=0)
        """How much of the statement is shown, in whole lines where they fit."""

    def __init__(self, settings: Settings | None = None) -> None:
        self.settings = settings or self.Settings()
        self.diagnoses = Diagnoses()

    async def __call__(self, task: Task, sandbox: Sandbox, model: Model) -> None:
        path = _path(task)
        page = _Page.of(task, await sandbox.read(path))
        reply = await model.chat(self._prompt(task, page))
        if page.read(reply.text)[0] is None:
            model.note_unparsed(reply)
        await sandbox.write(path, page.edited(reply.text))

    async def attempt(self, task: Task, sandbox: Sandbox, model: Model, attempts: Attempts) -> None:
        if task.location and task.hint != "none":
            await self(task, sandbox, model)
            return
        diagnosis = await self.diagnoses.of(task, sandbox)
        checkout = Checkout(task, sandbox, diagnosis, attempts, model.note)
        hint = "function" if task.hint in ("file", "function") else "line"
        for place in _guesses(diagnosis.suspects, hint):
            guessed = task.model_copy(update={"hint": hint, "location": place, "fix": b""})
            source = diagnosis.sources[place.file]
            page = _Page.of(guessed, source.data)
            reply = await model.chat(self._prompt(guessed, page))
            candidate = (source.edit_to(page.edited(reply.text)),)
            if objection := checkout.objection(candidate):
                model.note(Try(report=objection))
                continue
            if (await checkout.test(candidate)).passed or not attempts.left:
                break

    async def demonstrate(self, task: Task, sandbox: Sandbox) -> list[Message]:
        path, changes = _path(task), await trusted_changes(task, sandbox)
        if list(changes) != [path]:
            return []
        before, after = changes[path]
        page = _Page.of(task, before)
        return [assistant(text) for text in page.answers(after) if page.edited(text) == after][:1]

    def _prompt(self, task: Task, page: "_Page") -> list[Message]:
        parts = [_head(task.statement, self.settings.statement_chars), page.show(page.shown)]
        if page.marked is None:
            return [system(_FIND_AND_FIX), user("\n\n".join(filter(None, parts)))]
        task_is, label = _ADD if _only_adds(task.fix) else _REWRITE
        parts.append(f"{label}\n{page.show(list(page.marked), page.indent(page.marked.start))}")
        return [system(task_is), user("\n\n".join(filter(None, parts)))]


_FIND_AND_FIX = "Fix the bug. Answer:\n- wrong line\n+ right line"
_REWRITE = "Fix the line.", "Wrong line:"
_ADD = "Repeat the line, with the missing code before or after it.", "Code is missing next to:"


def _only_adds(fix: bytes) -> bool:
    """Then the hint's line is right, and is only the neighbour of what is missing."""
    signs = {line[:1] for file in parse_patch(fix) for hunk in file.hunks for line in hunk.lines}
    return b"+" in signs and b"-" not in signs


def _guesses(suspects: Sequence[Suspect], hint: str) -> list[Location]:
    guesses = []
    for each in suspects:
        bounds = each.span.start + 1, each.span.stop
        place = Location(file=each.source.path, function=each.name or None, function_lines=bounds)
        body = list(each.lines.items())[len(each.lines) > 1 and bool(each.name) :]
        lines = [(score, {"lines": (at + 1, at + 1)}) for at, score in body]
        for score, update in lines if hint == "line" else [(each.score, {})]:
            guesses.append((score, place.model_copy(update=update)))
    return [place for _, place in sorted(guesses, key=lambda guess: -guess[0])]


def _path(task: Task) -> str:
    if task.location is None:
        raise InputError(
            f"task {task.id}: the editor must be told where the bug is, and this task does not "
            "know, as none without a gold patch does. Use another agent, such as 'repair'"
        )
    if task.hint == "none":
        raise InputError(
            f"task {task.id}: the editor must be told where the bug is, and this task's hint is "
            "'none'. Make the tasks with --hint line, function or file, or use the agent 'repair'"
        )
    return task.location.file


def _head(statement: str, limit: int) -> str:
    text = "\n".join(line for line in statement.splitlines() if line.strip())
    return text if len(text) <= limit else text[: limit + 1].rpartition("\n")[0] or text[:limit]


@dataclass(frozen=True)
class _Page:
    """The buggy file, and the part of it that the hint allows to point at. Lines count from 0."""

    lines: list[bytes]
    encoding: str
    shown: list[int]
    margin: str
    """The function's own indentation, which is not shown."""
    marked: range | None

    @classmethod
    def of(cls, task: Task, data: bytes) -> "_Page":
        assert task.location
        lines, marked = data.splitlines(keepends=True), None
        span = task.location.function_lines if task.hint != "file" else None
        if task.hint == "line" and task.location.lines:
            first, last = task.location.lines
            marked = range(first - 1, last)
            span = span or (max(1, first - 5), last + 5)
        first, last = span or (1, len(lines))
        hidden = _docstring_lines(data) - set(marked or ())
        shown = [n for n in range(first - 1, min(last, len(lines))) if n not in hidden]
        shown = [n for n in shown if lines[n].strip()]
        margin = _indent(lines[shown[0]].decode("latin-1")) if shown else ""
        return cls(lines, _encoding(data), shown, margin, marked)

    def text(self, number: int) -> str:
        return self.lines[number].decode(self.encoding, "replace").rstrip()

    def indent(self, number: int) -> str:
        return _indent(self.text(number))

    def show(self, numbers: list[int], margin: str | None = None) -> str:
        margin = self.margin if margin is None else margin
        return "\n".join(self.text(number).removeprefix(margin) for number in numbers)

    def read(self, answer: str) -> tuple[range | None, list[str]]:
        """The lines that the answer replaces, if it can be placed, and the new ones."""
        new = _unfenced(answer)
        if self.marked is not None:
            return self.marked, new
        span = self._find([line[1:].strip() for line in new if line.startswith("-")])
        return span, [line[1:].removeprefix(" ") for line in new if line.startswith("+")]

    def edited(self, answer: str) -> bytes:
        """The file with the answer applied. An answer that cannot be placed changes nothing."""
        span, new = self.read(answer)
        if span is None:
            return b"".join(self.lines)
        # An indented answer is written as the function was shown; any other, as the wrong line.
        indent = self.margin if new and _indent(new[0]) else self.indent(span.start)
        ending = b"\r\n" if self.lines[0].endswith(b"\r\n") else b"\n"
        last = self.lines[span.stop - 1]
        last_ending = last[len(last.rstrip(b"\r\n")) :]
        body = [(indent + line if line else "").encode(self.encoding, "replace") for line in new]
        middle = [(last_ending or ending).join(body) + last_ending] if body else []
        return b"".join([*self.lines[: span.start], *middle, *self.lines[span.stop :]])

    def _find(self, wrong: list[str]) -> range | None:
        texts = [self.text(number).strip() for number in self.shown]
        for start in range(len(texts) if wrong else 0):
            if texts[start : start + len(wrong)] == wrong:
                return range(self.shown[start], self.shown[start + len(wrong) - 1] + 1)
        return None

    def answers(self, fixed: bytes) -> list[str]:
        """Answers that may turn this file into `fixed`, shortest first."""
        after = fixed.splitlines(keepends=True)
        if self.marked is not None:
            spans = [self.marked]
        else:
            blocks = SequenceMatcher(None, self.lines, after, autojunk=False).get_opcodes()
            changed = [block for block in blocks if block[0] != "equal"]
            start, stop = changed[0][1], changed[-1][2]
            # A neighbour places inserted code, and tells equal lines apart.
            spans = [
                range(start - up, stop + down) for up, down in ((0, 0), (1, 0), (0, 1), (2, 0))
            ]
        answers = []
        for span in spans:
            if not span or span.start < 0 or span.stop > len(self.lines):
                continue
            right = after[span.start : len(after) - (len(self.lines) - span.stop)]
            for margin in (self.indent(span.start), self.margin):
                new = [line.decode(self.encoding, "replace").rstrip() for line in right]
                new = [line.removeprefix(margin) for line in new]
                if self.marked is None:
                    wrong = [self.text(number).strip() for number in span if number in self.shown]
                    new = [f"- {line}" for line in wrong] + [f"+ {line}" for line in new]
                answers.append("\n".join(new).strip("\n"))
        return answers


def _indent(line: str) -> str:
    return line[: len(line) - len(line.lstrip(" \t"))]


def _unfenced(answer: str) -> list[str]:
    """The answer's lines, or those of its first code block."""
    lines = answer.replace("\r\n", "\n").split("\n") if answer else []
    for number, line in enumerate(lines):
        if line.startswith("```"):
            return list(takewhile(lambda each: not each.startswith("```"), lines[number + 1 :]))
    return lines


def _encoding(data: bytes) -> str:
    try:
        return tokenize.detect_encoding(io.BytesIO(data).readline)[0].removesuffix("-sig")
    except SyntaxError:
        return "latin-1"


def _docstring_lines(data: bytes) -> set[int]:
    try:
        tree = parse(data)
    except (SyntaxError, ValueError):
        return set()
    lines: set[int] = set()
    for node in ast.walk(tree):
        if isinstance(node, _DOCUMENTED) and ast.get_docstring(node) is not None:
            docstring = node.body[0]
            if docstring.lineno > getattr(node, "lineno", 0):
                lines.update(range(docstring.lineno - 1, docstring.end_lineno or 0))
    return lines


_DOCUMENTED = (ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)
