"""A row of supervised data as token rows for the learner."""

from typing import Any

from patchgym.chat.history import training_calls
from patchgym.chat.template import Chat
from patchgym.data.columns import Takes
from patchgym.learner.terms import Row
from patchgym.records import Message, Task


def example_of(task: Task, takes: Takes, chat: Chat, max_length: int) -> list[Any]:
    """A completion's rows, or those of a pair's chosen and rejected side. Empty if unusable."""
    if takes == "completions":
        rows = [_cut(row, max_length) for row in _sft_rows(task, chat)]
        return [row for row in rows if row.positions]
    sides = [_answer_rows(task, task.columns[side], chat) for side in ("chosen", "rejected")]
    # A cut answer may have lost the very part that made it better or worse.
    fits = all(side and max(len(row.tokens) for row in side) <= max_length for side in sides)
    return sides if fits else []


def _sft_rows(task: Task, chat: Chat) -> list[Row]:
    if "text" in task.columns:
        return [_text_row(task.columns["text"], chat)]
    if "completion" in task.columns:
        return _answer_rows(task, task.columns["completion"], chat)
    calls = training_calls(chat, task.messages, task.columns.get("tools", ()))
    return [Row.of(call) for call in calls]


def _answer_rows(task: Task, answer: list[Message], chat: Chat) -> list[Row]:
    if not task.messages and len(answer) == 1:  # a whole text, with no prompt apart
        return [_text_row(answer[0]["content"], chat)]
    calls = training_calls(chat, [*task.messages, *answer], task.columns.get("tools", ()))
    in_prompt = sum(message["role"] == "assistant" for message in task.messages)
    return [Row.of(call) for call in calls[in_prompt:]]


def _text_row(text: str, chat: Chat) -> Row:
    tokenizer = chat.tokenizer
    ids = tuple(tokenizer.encode(text, add_special_tokens=False))
    # Text that opens with a control token has been through a chat template, and means them all.
    if ids[:1] == chat.plain_ids(text)[:1]:
        start = [token for token in tokenizer.encode("") if token == tokenizer.bos_token_id]
        body = chat.plain_ids(text.removesuffix(tokenizer.eos_token))
        ids = (*start, *body, tokenizer.eos_token_id)
    return Row(ids, tuple(range(1, len(ids))))


def _cut(row: Row, length: int) -> Row:
    return Row(row.tokens[:length], tuple(place for place in row.positions if place < length))
