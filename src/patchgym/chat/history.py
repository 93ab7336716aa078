"""Keeps an episode's prompts on the ids that were sampled, so that they share a prefix.

A sample is often not the tokenisation that its text would get, and an agent sends it back parsed
and written anew. Encoding that again would fork the prefix tree at every turn.
"""

import hashlib
import marshal
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any, NamedTuple

from patchgym.chat.codec import whole_characters
from patchgym.chat.continuation import Continuation
from patchgym.chat.messages import identity, normalise
from patchgym.chat.rows import RowMessages, RowWriter
from patchgym.chat.template import Chat, Prompt
from patchgym.records import Call, Ids, Message, Reply, Tool

_ENDING_CHARS = 128


class Entry(NamedTuple):
    message: Message
    """Normalised."""
    escaped: Message
    key: bytes
    """Stands for this message and all before it."""


class Conversation:
    """An agent sends all its messages with every call. This reads only those that are new."""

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


class _Trace(NamedTuple):
    """Recognises a prompt's text. To keep each one whole would take quadratic memory."""

    length: int
    ending: str
    digest: int

    def starts(self, text: str) -> bool:
        ends_alike = text.endswith(self.ending, 0, self.length)
        return ends_alike and hash(text[: self.length]) == self.digest


@dataclass(frozen=True)
class _Exchange:
    number: int
    prompt: _Trace
    ids: Ids
    """The prompt and what was sampled, less the stop token."""
    reply: Entry


class History:
    """One episode's exchanges. A prompt that extends one starts with its very ids."""

    def __init__(self, chat: Chat, limit: int | None = None, context: int | None = None) -> None:
        self._chat = chat
        self._limit = limit
        self._context = context
        self._numbers = count()
        self._exchanges: dict[bytes, _Exchange] = {}
        self._conversation, self._writer = Conversation(chat), Continuation(chat)
        self._last: Prompt | None = None  # agents ask for a prompt's room, and then send it
        self._turns: dict[str, tuple[int, ...]] = {}

    def add(self, prompt: Prompt, sampled_ids: Sequence[int], reply: Message) -> None:
        [reply] = normalise([reply])
        entry = Entry(reply, self._chat.escape(reply), key_after(prompt.key, reply))
        trace = _Trace(len(prompt.text), prompt.text[-_ENDING_CHARS:], hash(prompt.text))
        ids = prompt.ids.then(self._chat.without_stop(sampled_ids))
        self._exchanges[entry.key] = _Exchange(next(self._numbers), trace, ids, entry)
        self._last = None
        if self._limit is not None and len(self._exchanges) > self._limit:
            del self._exchanges[next(iter(self._exchanges))]

    def record(self, prompt: Prompt, call: Call, number: int) -> tuple[Reply, Call]:
        """Add a sampled exchange. Returns its reply, and the Call with its messages for readers."""
        reply = self._chat.parse(prompt, call.sampled_ids, number)
        self.add(prompt, call.sampled_ids, reply.message)
        turn = (*whole_characters(prompt.messages[prompt.seen :]), reply.message)
        offered = tuple(prompt.tools) if prompt.continues is None else ()
        readable = {"turn": turn, "continues": prompt.continues, "tools": offered}
        return reply, call.model_copy(update=readable)

    def prompt(self, messages: Sequence[Message], tools: Sequence[Tool] = ()) -> Prompt:
        if isinstance(messages, RowMessages):
            return RowWriter(self._chat, messages.template_arguments).prompt(messages)
        if self._conversation.update(messages, tools) or self._last is None:
            self._last = None  # also if the template refuses
            self._last = self._prompt(tools)
        return self._last

    def _prompt(self, tools: Sequence[Tool]) -> Prompt:
        entries, seen, earlier = list(self._conversation.entries), 0, []
        for index, entry in enumerate(entries):
            exchange = self._exchanges.get(entry.key)
            if exchange and _thought(entry) in ("", _thought(exchange.reply)):
                # Agents drop or respace parts of a reply. What stays is the template's choice.
                entries[index], seen = exchange.reply, index + 1
                earlier.append(exchange)
        text = self._writer.write([entry.escaped for entry in entries], self._conversation.tools)
        messages, key = [entry.message for entry in entries], entries[-1].key if entries else b""
        continues = earlier[-1].number if earlier else None
        return Prompt(self._ids(text, earlier), text, messages, tools, seen, continues, key)

    def _ids(self, text: str, earlier: Sequence[_Exchange]) -> Ids:
        for exchange in reversed(earlier):
            start = exchange.prompt.length
            end = text.find(self._chat.end_of_turn, start)
            if end < 0 or not exchange.prompt.starts(text):
                continue
            if not _thought(exchange.reply) or "</think>" in text[start:end]:
                return exchange.ids.then(*self._encode(text[end:]))
        return Ids(*self._encode(text))

    def _encode(self, text: str) -> tuple[tuple[int, ...], ...]:
        """A template that rewrites replies brings the old turns back with every prompt, and many
        episodes at once would push them out of any cache that they share."""
        if self._context and (excess := self._chat.overflow(text, self._context)):
            return (excess,)
        known, turns = self._turns, self._chat.turns(text)
        self._turns = {turn: known.get(turn) or self._chat.encode(turn) for turn in turns}
        return tuple(self._turns[turn] for turn in turns)


def training_calls(
    chat: Chat, messages: Sequence[Message], tools: Sequence[Tool] = ()
) -> list[Call]:
    """One Call for each assistant turn, as if the model had sampled it."""
    messages, history, calls = normalise(messages), History(chat), []
    for index, message in enumerate(messages):
        if message["role"] == "assistant":
            prompt = history.prompt(messages[:index], tools)
            ids = chat.completion(prompt, message)
            history.add(prompt, ids, message)
            calls.append(Call(prompt_ids=prompt.ids, sampled_ids=ids))
    return calls


def _thought(entry: Entry) -> str:
    return entry.message.get("reasoning_content", "").strip()
