"""Chat messages in the one shape that every template takes."""

import json
from collections.abc import Sequence
from itertools import islice
from typing import Any

from patchgym.errors import InputError
from patchgym.records import Message, ToolCall

MAX_DEPTH = 50
_ROLES = ("system", "developer", "user", "assistant", "tool")


def system(text: str) -> Message:
    return {"role": "system", "content": text}


def user(text: str) -> Message:
    return {"role": "user", "content": text}


def feedback(text: str) -> Message:
    """What an agent says to a reply that ran no tool. Unlike a user's, it begins no new query."""
    return user(text) | {"feedback": True}


def assistant(text: str = "", *calls: tuple[str, dict[str, Any]]) -> Message:
    """A reply, with tool calls given as (name, arguments)."""
    message: Message = {"role": "assistant", "content": text}
    if calls:
        message["tool_calls"] = [
            {"type": "function", "function": {"name": name, "arguments": arguments}}
            for name, arguments in calls
        ]
    return message


def reply_message(text: str, reasoning: str, calls: Sequence[ToolCall]) -> Message:
    """A reply as Chat Completions has it."""
    message = assistant(text)
    if reasoning:
        message["reasoning_content"] = reasoning
    for call in calls:
        add_call(message, call.id, call.name, json.dumps(call.arguments, ensure_ascii=False))
    return message


def add_call(message: Message, call_id: str, name: str, arguments: str) -> None:
    call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
    message.setdefault("tool_calls", []).append(call)


def tool_result(call_id: str, content: Any) -> Message:
    return {"role": "tool", "tool_call_id": call_id, "content": text_of(content)}


def normalise(messages: Sequence[Message], start: int = 0) -> list[Message]:
    """Content as one string, arguments as objects, and one system message, which comes first.

    `start` leaves out that many messages, of which at least one is no system message.
    """
    result: list[Message] = []
    for index, given in islice(enumerate(messages), start, None):
        try:
            message = _normalise(given)
        except ValueError as error:
            raise InputError(f"message {index}: {error}") from None
        except (AttributeError, KeyError, TypeError):
            raise InputError(
                f"message {index}: expected a role, content and tool_calls as in OpenAI's chat "
                f"format, not {str(given)[:200]}"
            ) from None
        if message["role"] != "system" or not index:
            result.append(message)
        elif result and result[-1]["role"] == "system":
            result[-1] = system(f"{result[-1]['content']}\n\n{message['content']}")
        else:
            result.append(user(message["content"]))
    return result


def _normalise(given: Message) -> Message:
    role, content = str(given["role"]).lower(), text_of(given.get("content"))
    if role not in _ROLES:
        raise ValueError(f"unknown role {role!r}; choose from {', '.join(_ROLES)}")
    if role == "user" and given.get("feedback") is True:
        return feedback(content)
    if role != "assistant":
        return {"role": "system" if role == "developer" else role, "content": content}
    functions = [call.get("function") or call for call in given.get("tool_calls") or ()]
    message = assistant(content, *((str(each["name"]), arguments_of(each)) for each in functions))
    if reasoning := given.get("reasoning_content") or given.get("reasoning"):
        message["reasoning_content"] = text_of(reasoning)
    return message


def text_of(content: Any) -> str:
    """A string, or the text of a list of parts."""
    if content is None or isinstance(content, str):
        return content or ""
    for part in content:
        if not isinstance(part.get("text"), str):
            raise ValueError(f"content of type {part.get('type')!r} is not supported; send text")
    return "\n".join(part["text"] for part in content)


def split_thinking(text: str) -> tuple[str, str]:
    """Thinking and the rest. Thinking that never ends leaves no rest, so a draft is never run."""
    if not text.lstrip().startswith("<think>"):
        return "", text
    thinking, _, rest = text.lstrip().removeprefix("<think>").partition("</think>")
    return thinking.strip(), rest.lstrip("\n")


def arguments_of(function: dict[str, Any]) -> dict[str, Any]:
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
        except (ValueError, RecursionError):
            arguments = None
    if not isinstance(arguments, dict):
        raise ValueError(f"the arguments of {function['name']!r} must be a JSON object")
    check_depth(arguments)
    return arguments


def check_depth(value: dict[str, Any], levels: int = MAX_DEPTH) -> None:
    """JSON can nest far deeper than a template can be given or a Call can be stored."""
    layer: list[Any] = [value]
    for _ in range(levels):
        groups = (each.values() if isinstance(each, dict) else each for each in layer)
        layer = [item for group in groups for item in group if isinstance(item, dict | list)]
        if not layer:
            return
    raise ValueError(f"its JSON is nested more than {levels} deep")


def identity(message: Message) -> str:
    """What survives when an agent sends a message back: not ids, spacing or reasoning."""
    calls = [call["function"] for call in message.get("tool_calls", ())]
    return json.dumps([message["role"], message["content"].strip(), calls], sort_keys=True)
