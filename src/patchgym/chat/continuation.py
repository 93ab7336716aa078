"""Writes a prompt that continues the one before, without the template going over all of it again.

The template is given only the chat's opening and its new messages. Nothing promises that it writes
them there as it would at the end of the whole chat, so that is checked, and less often as it holds.
"""

from collections.abc import Sequence

from patchgym.chat.template import Chat
from patchgym.records import Message, Tool


class Continuation:
    def __init__(self, chat: Chat) -> None:
        self._chat = chat
        self._messages: list[Message] = []
        self._tools: Sequence[Tool] = ()
        self._text = self._opening_text = ""
        self._opening: list[Message] = []
        self._count, self._next_check, self._holds = 0, 1, True

    def write(self, messages: list[Message], tools: Sequence[Tool]) -> str:
        """As `Chat.write`."""
        text = self._continued(messages) if self._holds and tools is self._tools else None
        self._count += text is not None
        if text is None or self._count == self._next_check:
            self._next_check *= 1 if text is None else 4
            whole = self._chat.write(messages, tools)
            self._holds, text = self._holds and text in (None, whole), whole
        if all(message["role"] != "assistant" for message in messages):
            self._opening, self._opening_text = messages, text
        elif tools is not self._tools:
            self._opening = []
        self._messages, self._tools, self._text = messages, tools, text
        return text

    def _continued(self, messages: list[Message]) -> str | None:
        known, new = messages[: len(self._messages)], messages[len(self._messages) :]
        # After a user's turn, templates rewrite earlier replies, which would not show here.
        is_tool_turn = len(new) > 1 and all(message["role"] == "tool" for message in new[1:])
        if not (is_tool_turn and new[0]["role"] == "assistant" and self._opening):
            return None
        if known != self._messages or known == self._opening:
            return None
        if known[: len(self._opening)] != self._opening:
            return None
        window = self._chat.write([*self._opening, *new], self._tools)
        fits = window.startswith(self._opening_text)
        return self._text + window[len(self._opening_text) :] if fits else None
