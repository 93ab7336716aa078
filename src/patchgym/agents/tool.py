"""The built-in multi-turn agent: it runs the model's tool calls until the model submits.

Whatever the model gets wrong comes back to it as text.
"""

from bisect import bisect_left
from collections.abc import Awaitable, Callable
from contextlib import suppress
from difflib import SequenceMatcher
from functools import reduce
from itertools import chain
from typing import Any

from pydantic import Field, ValidationError, create_model

from patchgym import settings
from patchgym.agents.fixes import trusted_changes
from patchgym.chat.messages import assistant, feedback, system, tool_result, user
from patchgym.protocols import Model, Sandbox
from patchgym.records import Message, Task, Tool, ToolCall
from patchgym.settings import explain, suggest

_NUDGE = "Call a tool. If you are done, call submit."
_REPLY_ROOM = 2048
_RECALLED_CALLS = 12
VIEW_LINES = 100
_MAX_FILE_BYTES = 8 * 2**20
_TYPES: dict[object, str] = {str: "string", str | None: "string", int | None: "integer"}


class ToolAgent:
    class Settings(settings.Settings):
        system: str = (
            "You work in a sandbox. Use the tools to solve the task, then call submit. "
            "Changes to tests do not count."
        )
        """The system prompt."""
        output_chars: int = Field(default=6000, ge=100)
        """A longer result of a tool is cut to its head and tail."""
        compact: bool = True
        """Drop the oldest turns when the context fills, which otherwise ends the episode."""

    def __init__(self, settings: Settings | None = None) -> None:
        self.settings = settings or self.Settings()

    async def __call__(self, task: Task, sandbox: Sandbox, model: Model) -> str | None:
        transcript = _Transcript(self.settings.system, task.brief)
        while True:  # until the model submits, or a spent budget raises
            if self.settings.compact:
                transcript.compact(model)
            reply = await model.chat(transcript.messages(), tools=TOOLS)
            turn = [reply.message]
            if not reply.tool_calls:
                model.note_unparsed(reply)
                turn.append(feedback(reply.malformed or _NUDGE))
            for call in reply.tool_calls:
                try:
                    arguments = checked_arguments(call)
                    if call.name == "submit":
                        return arguments["answer"]
                    result = await ACTIONS[call.name](sandbox, **arguments)
                except (Mistake, OSError) as error:
                    result = f"Error: {error}"
                turn.append(tool_result(call.id, _cut(result, self.settings.output_chars)))
            transcript.turns.append(turn)

    async def demonstrate(self, task: Task, sandbox: Sandbox) -> list[Message]:
        replies = []
        for path, (data, fixed) in (await trusted_changes(task, sandbox)).items():
            edits = _edits(data, fixed)
            if not edits:
                return []
            for line, old, new in edits:
                replies.append(assistant("", ("view", {"path": path, "start": max(line - 20, 1)})))
                replies.append(assistant("", ("edit", {"path": path, "old": old, "new": new})))
        return [*replies, assistant("", ("submit", {}))] if replies else []


class _Transcript:
    def __init__(self, instructions: str, brief: str) -> None:
        self.turns: list[list[Message]] = []
        self._instructions = instructions
        self._brief = brief
        self._dropped: list[str] | None = None

    def messages(self, drop: int = 0) -> list[Message]:
        """As they would be without the first `drop` turns."""
        brief = self._brief
        if drop or self._dropped is not None:
            calls = "".join(f"\n{call}" for call in self._recalled(drop))
            brief += f"\n\nYour earlier turns are not shown, but their edits stand.{calls}"
        return [system(self._instructions), user(brief), *chain.from_iterable(self.turns[drop:])]

    def compact(self, model: Model) -> None:
        """Free half of the context at once: each compaction ends the sharing of a prefix."""

        def room(drop: int) -> int:
            return model.room(self.messages(drop), tools=TOOLS)

        def enough(drop: int) -> bool:
            return room(drop) >= (space // 2 if len(self.turns) - drop > 1 else needed)

        if not self.turns or (left := room(0)) >= _REPLY_ROOM:
            return
        space = model.room(self.messages()[:2], tools=TOOLS)
        needed = min(_REPLY_ROOM, space // 4)
        if left < needed:
            drop = bisect_left(range(len(self.turns)), True, lo=1, key=enough)
            self._dropped, self.turns = self._recalled(drop), self.turns[drop:]

    def _recalled(self, drop: int) -> list[str]:
        calls = [call for reply, *_ in self.turns[:drop] for call in reply.get("tool_calls", ())]
        lines = ["{name} {arguments}".format_map(call["function"])[:80] for call in calls]
        return [*(self._dropped or ()), *lines][-_RECALLED_CALLS:]


def _cut(text: str, limit: int) -> str:
    if len(text) <= limit:
        return text
    return f"{text[: limit // 2]}\n[{len(text) - limit} characters cut]\n{text[-(limit // 2) :]}"


def _edits(data: bytes, fixed: bytes) -> list[tuple[int, str, str]]:
    """Each difference as (line, old, new), with as few lines around it as the edit tool needs."""
    encoding = encoding_of(data)
    old, new = (side.decode(encoding, "replace").splitlines(True) for side in (data, fixed))
    for context in (0, 1, 2, 4, 8, 32):
        groups = SequenceMatcher(None, old, new, autojunk=False).get_grouped_opcodes(context)
        edits = [
            (first[3] + 1, "".join(old[first[1] : last[2]]), "".join(new[first[3] : last[4]]))
            for first, last in ((group[0], group[-1]) for group in groups)
        ]
        with suppress(Mistake):
            if reduce(lambda text, edit: replaced(text, *edit[1:]), edits, data) == fixed:
                return edits
    return []


def _schema(description: str, **fields: Any) -> type[settings.Settings]:
    return create_model("Arguments", __doc__=description, __base__=settings.Settings, **fields)


def _declared(name: str, schema: type[settings.Settings]) -> Tool:
    """Plainer than pydantic's JSON schema, because every prompt holds it."""
    fields = schema.model_fields
    properties = {key: {"type": _TYPES[field.annotation]} for key, field in fields.items()}
    required = [key for key, field in fields.items() if field.is_required()]
    parameters = {"type": "object", "properties": properties, "required": required}
    function = {"name": name, "description": schema.__doc__, "parameters": parameters}
    return {"type": "function", "function": function}


_SCHEMAS = {
    "shell": _schema("Run a bash command. There is no network.", command=str),
    "view": _schema(
        f"Show {VIEW_LINES} numbered lines of a file, from `start`.",
        path=str,
        start=(int | None, None),
    ),
    "edit": _schema(
        "Replace `old`, which must occur once, by `new`. An empty `old` creates the file.",
        **dict.fromkeys(("path", "old", "new"), str),
    ),
    "submit": _schema("Finish. Give `answer` if the task asks for one.", answer=(str | None, None)),
}
TOOLS = tuple(_declared(name, schema) for name, schema in _SCHEMAS.items())


class Mistake(Exception):
    """Its message is the feedback."""


def checked_arguments(call: ToolCall) -> dict[str, Any]:
    if call.name not in _SCHEMAS:
        raise Mistake(f"there is no tool {call.name!r}; {suggest(call.name, _SCHEMAS)}")
    try:
        arguments = _SCHEMAS[call.name].model_validate(call.arguments).model_dump()
    except ValidationError as error:
        raise Mistake(f"wrong arguments for {call.name}: {explain(error)}") from None
    if any("\0" in arguments.get(key, "") for key in ("command", "path")):
        raise Mistake("a command or path cannot hold a NUL character")
    return arguments


async def shell(sandbox: Sandbox, command: str) -> str:
    result = await sandbox.run(command)
    ending = "timed out" if result.timed_out else f"exit status {result.status}"
    return f"{result.output.rstrip()}\n[{ending}]".lstrip("\n")


async def view(sandbox: Sandbox, path: str, start: int | None) -> str:
    data = await sandbox.read(path, max_bytes=_MAX_FILE_BYTES)
    encoding, lines, first = encoding_of(data), data.splitlines(), max(start or 1, 1)
    shown = enumerate(lines[first - 1 : first - 1 + VIEW_LINES], first)
    numbered = [f"{number}\t{line.decode(encoding)}" for number, line in shown]
    if len(numbered) < max(len(lines), 1):
        numbered.append(f"[the file has {len(lines)} lines]")
    return "\n".join(numbered)


async def edit(sandbox: Sandbox, path: str, old: str, new: str) -> str:
    try:
        data = await sandbox.read(path, max_bytes=_MAX_FILE_BYTES)
    except OSError:
        if old:
            raise
        data = b""
    await sandbox.write(path, replaced(data, old, new))
    return f"Edited {path}."


def replaced(data: bytes, old: str, new: str) -> bytes:
    """The rest of the file keeps its bytes, and the new text takes its line endings."""
    encoding = encoding_of(data)
    text = data.decode(encoding)
    if text and not old:
        raise Mistake("the file exists; put the text to replace in `old`")
    if "\r\n" in text and ("\n" not in old or old not in text):
        old, new = (part.replace("\r\n", "\n").replace("\n", "\r\n") for part in (old, new))
    if old not in text:
        raise Mistake("`old` is not in the file; copy it exactly, without line numbers")
    if text and text.find(old) != text.rfind(old):
        raise Mistake("`old` stands more than once in the file; add the lines around it")
    try:
        return text.replace(old, new, 1).encode(encoding)
    except UnicodeEncodeError:
        raise Mistake(f"`new` cannot be written in this file's encoding, {encoding}") from None


def encoding_of(data: bytes) -> str:
    try:
        data.decode()
    except UnicodeDecodeError:
        return "latin-1"  # which keeps any bytes as they are
    return "utf-8"


ACTIONS: dict[str, Callable[..., Awaitable[str]]] = {"shell": shell, "view": view, "edit": edit}
