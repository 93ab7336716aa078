"""A cell of messages or tools in OpenAI's chat format, however it was written or stored."""

import ast
import json
import re
from contextlib import suppress
from typing import Any

from patchgym.chat.messages import arguments_of, text_of
from patchgym.records import Message, Tool

_ROLES = {
    spelling: role
    for role, spellings in {
        "system": "system",
        "developer": "developer",
        "user": "user human",
        "assistant": "assistant gpt chatgpt model bot function_call",
        "tool": "tool function observation function_response ipython",
    }.items()
    for spelling in spellings.split()
}
_REASONING = ("reasoning_content", "reasoning", "thinking")
_WEIGHTS = ("weight", "loss", "train", "training")
_NULLABLE = ("default", "const")
_LITERALS = (*_NULLABLE, "enum", "example", "examples", "description")
_KEPT = ("name", "tool_call_id")
_READ = {"role", "from", "content", "value", "refusal", "tool_calls", "function_call"}
_READ |= {*_REASONING, *_WEIGHTS, *_KEPT}
_WRITTEN_OUT = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']\s*:""")


def holds_messages(cell: Any) -> bool:
    return bool(_WRITTEN_OUT.match(cell)) if isinstance(cell, str) else type(cell) in (list, dict)


def messages_of(cell: Any, column: str, unread: set[str]) -> list[Message]:
    """Raises ValueError. Keys that have no meaning here are added to `unread`."""
    turns = _objects(cell)
    if not turns:
        raise ValueError(f'{column} must be a list like [{{"role": "user", "content": "..."}}]')
    # Arrow gives each object of a column the keys of all the others, as nulls.
    padded = all("tool_calls" in turn for turn in turns)
    messages = []
    for index, turn in enumerate(turns):
        try:
            messages.append(_message(turn, padded))
        except ValueError as error:
            raise ValueError(f"{column}, message {index}: {error}") from None
        except (AttributeError, KeyError, TypeError):
            raise ValueError(
                f"{column}, message {index}: expected a role, content and tool_calls as in "
                f"OpenAI's chat format, not {str(turn)[:200]}"
            ) from None
        if not turn.keys() <= _READ:
            unread.update(f"{column}.{key}" for key in turn.keys() - _READ if turn[key] is not None)
    return messages


def tools_of(cell: Any) -> list[Tool]:
    if (tools := _objects(cell)) is None:
        raise ValueError("tools must be a list of JSON schemas, as in OpenAI's chat format")
    tools = _unquoted(tools)
    # An author writes null only as a value. Anywhere else it is Arrow's, and then all may be.
    return tools if without_nulls(tools, keep=_NULLABLE) == tools else without_nulls(tools)


def _unquoted(schema: Any) -> Any:
    """pandas leaves as text the parts that `datasets` stored as JSON."""
    if isinstance(schema, str) and schema.startswith("{"):
        with suppress(ValueError):
            return json.loads(schema)
    if isinstance(schema, list):
        return list(map(_unquoted, schema))
    if not isinstance(schema, dict):
        return schema
    return {key: part if key in _LITERALS else _unquoted(part) for key, part in schema.items()}


def without_nulls(value: Any, keep: tuple[str, ...] = ()) -> Any:
    if isinstance(value, list):
        return [without_nulls(item, keep) for item in value]
    if not isinstance(value, dict):
        return value
    return {k: without_nulls(v, keep) for k, v in value.items() if v is not None or k in keep}


def decoded(cell: Any) -> Any:
    """A CSV cell holds a list as JSON, as a Python literal, or as NumPy prints it: no commas."""
    if isinstance(cell, str):
        with suppress(ValueError, RecursionError):
            return json.loads(cell)
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return ast.literal_eval(re.sub(r"\}\r?\n \{", "}, {", cell.strip()))
    return cell


def _objects(cell: Any) -> list[dict[str, Any]] | None:
    """Of a list, of its items as JSON text, of one object, or of an object of parallel lists."""
    cell = decoded(cell)
    if isinstance(cell, dict):
        if cell and all(isinstance(each, list) for each in cell.values()):
            return [dict(zip(cell, row, strict=True)) for row in zip(*cell.values(), strict=True)]
        return [cell]
    if not isinstance(cell, list):
        return None
    items = [item if isinstance(item, dict) else decoded(item) for item in cell]
    return items if all(isinstance(item, dict) for item in items) else None


def _message(turn: dict[str, Any], padded: bool) -> Message:
    speaker = (turn.get("role") or turn["from"]).strip().lower()
    if speaker not in _ROLES:
        raise ValueError(f"unknown role {speaker!r}; use system, user, assistant or tool")
    role, content = _ROLES[speaker], turn.get("content")
    if len(turn) == 2 and isinstance(content, str) and speaker != "function_call":
        return {"role": role, "content": content}

    content = _first(turn, "content", "value", "refusal")
    calls = _first(turn, "tool_calls", "function_call")
    if speaker == "function_call":
        content, calls = "", content
    reasoning = next(filter(None, map(turn.get, _REASONING)), None)
    if content is None and not (calls or reasoning or "content" in turn):
        raise KeyError("content")
    if isinstance(content, list) and role == "assistant":
        thoughts = [part for part in content if part.get("type") == "thinking"]
        reasoning = reasoning or "\n".join(_first(part, "thinking", "text") for part in thoughts)
        content = [part for part in content if part not in thoughts]
    message: Message = {"role": role, "content": _text(content, role)}
    message |= {key: str(turn[key]) for key in _KEPT if turn.get(key)}
    if role != "assistant":
        return message

    if reasoning:
        message["reasoning_content"] = text_of(reasoning)
    if calls and (listed := _objects(calls)) != []:
        message["tool_calls"] = [_call(call, padded) for call in listed or [calls]]
    weight = _first(turn, *_WEIGHTS)
    if weight not in (None, 0, 1):
        raise ValueError(f"its weight is {weight!r}; only 0 and 1 are supported")
    return message | {"weight": 0} if weight == 0 else message


def _call(call: dict[str, Any], padded: bool) -> dict[str, Any]:
    function = decoded(call.get("function")) or call
    if unknown := without_nulls(function).keys() & {"parameters", "args", "input"}:
        function = {"arguments": function[unknown.pop()]} | without_nulls(function)
    arguments = arguments_of(function)
    if padded and not isinstance(function.get("arguments"), str):
        arguments = without_nulls(arguments)
    named = {"id": str(call["id"])} if call.get("id") else {}
    function = {"name": str(function["name"]), "arguments": arguments}
    return {**named, "type": "function", "function": function}


def _text(content: Any, role: str) -> str:
    parts = isinstance(content, list) and all(isinstance(part, dict) for part in content)
    if role == "tool" and parts:
        parts = all(isinstance(part.get("text"), str) for part in content)
    if parts or content is None or isinstance(content, str):
        return text_of(content)
    if role != "tool" and isinstance(content, list):
        raise TypeError
    return json.dumps(content, ensure_ascii=False)  # a number, or a result as an object


def _first(table: dict[str, Any], *keys: str) -> Any:
    return next((table[key] for key in keys if table.get(key) is not None), None)
