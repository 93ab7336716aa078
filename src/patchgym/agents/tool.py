"""The built-in multi-turn agent: it runs the model's tool calls until the model submits."""

from bisect import bisect_left
from contextlib import suppress
from difflib import SequenceMatcher
from functools import reduce
from itertools import chain

from pydantic import Field

from patchgym import settings
from patchgym.agents import tools
from patchgym.agents.fixes import trusted_changes
from patchgym.agents.tools import TOOLS, Mistake
from patchgym.chat.messages import assistant, system, user
from patchgym.protocols import Model, Sandbox
from patchgym.records import Message, Task

_REPLY_ROOM = 2048
_RECALLED_CALLS = 12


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
                turn.append(user(reply.malformed or "Call a tool. If you are done, call submit."))
            for call in reply.tool_calls:
                try:
                    arguments = tools.checked_arguments(call)
                    if call.name == "submit":
                        return arguments["answer"]
                    result = await tools.ACTIONS[call.name](sandbox, **arguments)
                except (Mistake, OSError) as error:
                    result = f"Error: {error}"
                content = _cut(result, self.settings.output_chars)
                turn.append({"role": "tool", "tool_call_id": call.id, "content": content})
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
    encoding = tools.encoding_of(data)
    old, new = (side.decode(encoding, "replace").splitlines(True) for side in (data, fixed))
    for context in (0, 1, 2, 4, 8, 32):
        groups = SequenceMatcher(None, old, new, autojunk=False).get_grouped_opcodes(context)
        edits = [
            (first[3] + 1, "".join(old[first[1] : last[2]]), "".join(new[first[3] : last[4]]))
            for first, last in ((group[0], group[-1]) for group in groups)
        ]
        with suppress(Mistake):
            if reduce(lambda text, edit: tools.replaced(text, *edit[1:]), edits, data) == fixed:
                return edits
    return []
