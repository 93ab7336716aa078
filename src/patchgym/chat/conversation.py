"""An agent sends all its messages with every call. This reads only those that are new."""

import hashlib
import marshal
from collections.abc import Sequence
from typing import Any, NamedTuple

from patchgym.chat.messages import identity, normalise
from patchgym.chat.template import Chat
from patchgym.records import Message, Tool


class Entry(NamedTuple):
    message: Message
    """Normalised."""
    escaped: Message
    key: bytes
    """Stands for this message and all before it."""


class Conversation:
    def __init__(self, chat: Chat) -> None:
        self.entries: list[Entry] = []
        self.tools: Sequence[Tool] = ()
        """Escaped."""
        self._chat = chat
        self._given: list[object] = []
        self._given_tools: object = None

    def update(self, messages: Sequence[Message], tools: Sequence[Tool]) -> bool:
        """Returns whether anything changed. After an error, nothing has."""
        given, given_tools = [_snapshot(message) for message in messages], _snapshot(tools)
        if (given, given_tools) == (self._given, self._given_tools):
            return False
        entries, start = list(self.entries), len(self._given)
        # A leading system message takes in those that follow it, so it is not final.
        if given[:start] != self._given or (entries and entries[-1].message["role"] == "system"):
            entries, start = [], 0
        for message in normalise(messages, start):
            key = key_after(entries[-1].key if entries else b"", message)
            entries.append(Entry(message, self._chat.escape(message), key))
        if given_tools != self._given_tools:
            self.tools = self._chat.escape_tools(tools)
        self.entries, self._given, self._given_tools = entries, given, given_tools
        return True


def key_after(key: bytes, message: Message) -> bytes:
    return hashlib.sha256(key + identity(message).encode()).digest()


def _snapshot(value: Any) -> object:
    """Agents change messages in place, and `==` ignores the order of keys and takes 1 for True."""
    try:
        return marshal.dumps(value, 2)  # later versions also depend on reference counts
    except ValueError:  # a type of the agent's own, which is then read anew each time
        return object()
