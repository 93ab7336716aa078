"""How a model writes its tool calls.

transformers' response parser does the reading. The patterns are ours, because the usual ones
strip the indentation of an XML argument, and run a call that was cut off.
"""

import json
import re
from collections.abc import Sequence
from functools import cache
from typing import Any, Literal

from patchgym.chat.messages import check_depth, system, user
from patchgym.records import Message, Tool

Dialect = Literal["json", "xml", "plain"]
OPEN, CLOSE = CALL_TAGS = ("<tool_call>", "</tool_call>")

_JSON_FORM = f'{OPEN}\n{{"name": "TOOL", "arguments": {{"KEY": "VALUE"}}}}\n{CLOSE}'
_XML_FORM = f"{OPEN}\n<function=TOOL>\n<parameter=KEY>\nVALUE\n</parameter>\n</function>\n{CLOSE}"
_JSON_CALLS = {"open": OPEN, "content": "json", "transform": {"function": "{content}"}}
_XML_CALLS = {
    "open_pattern": rf"{OPEN}\s*<function=(?P<name>[^\n>]+)>",
    "content": "xml-inline",
    "content_args": {
        "tag_pattern": r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>"
        r"(?=\s*(?:<parameter=|</function>\s*$))",
    },
    "transform": {"function": {"name": "{name}", "arguments": "{content}"}},
}
_WHOLE_XML = re.compile(
    r"\s*<function=[^\n>]+>\s*(<parameter=[^>\n]+>.*</parameter>\s*)?</function>\s*", re.DOTALL
)
UNFINISHED_TAG = re.compile(r"</?[a-z_]{0,9}\Z")  # may become one of thinking, or of a call


def dialect_of(template: str) -> Dialect:
    if OPEN in template and "<function=" in template:
        return "xml"
    return "json" if re.search(rf'{OPEN}.{{0,8}}\{{\\?"name', template, re.DOTALL) else "plain"


def split_calls(
    text: str, dialect: Dialect, tools: Sequence[Tool]
) -> tuple[str, list[tuple[str, dict[str, Any]]]]:
    """The prose, and each call's name and arguments. A ValueError tells the model its mistake."""
    if OPEN not in text:
        return text, []
    from transformers.utils.chat_parsing import parse_response

    form, template = _XML_FORM if dialect == "xml" else _JSON_FORM, _response_template(dialect)
    try:
        _check_frames(text, dialect)
        parsed = parse_response(text, template, prefix="", tools=list(tools))
        return parsed.get("content", ""), [_call(each["function"]) for each in parsed["tool_calls"]]
    # An outside agent's schema may be anything, and the parser walks it unchecked.
    except (ValueError, RecursionError, OverflowError, TypeError, AttributeError) as error:
        cause = error.__cause__ or error
        raise ValueError(f"The tool call cannot be read: {cause}. Write it as:\n{form}") from None


@cache
def _response_template(dialect: Dialect) -> Any:
    from transformers.utils.chat_parsing.response_templates import load_response_template

    calls = _XML_CALLS if dialect == "xml" else _JSON_CALLS
    fields = {
        "tool_calls": {**calls, "close": CLOSE, "repeats": True},
        "content": {"content_args": {"strip": False}, "repeats": True, "join": ""},
    }
    return load_response_template({"start_anchor": "\0", "fields": fields})


def _check_frames(text: str, dialect: Dialect) -> None:
    while OPEN in text:
        body, closed, text = text.partition(OPEN)[2].partition(CLOSE)
        if not closed:
            raise ValueError(f"{CLOSE} is missing")
        if not body.strip():
            raise ValueError("it is empty")
        if dialect == "xml" and not _WHOLE_XML.fullmatch(body):
            raise ValueError("a function or parameter tag is missing")


def _call(function: Any) -> tuple[str, dict[str, Any]]:
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ValueError("it has no name")
    if not isinstance(arguments := function.get("arguments", {}), dict):
        raise ValueError("its arguments are not an object")
    check_depth(arguments)
    json.dumps(function, allow_nan=False, ensure_ascii=False).encode()  # JSON that clients can read
    return function["name"], arguments


def without_tool_roles(messages: Sequence[Message], tools: Sequence[Tool]) -> list[Message]:
    """The `plain` dialect: tools, calls and results as ordinary text, for any template."""
    result: list[Message] = []
    for message in messages:
        if message["role"] == "tool":
            text = f"<tool_response>\n{message['content']}\n</tool_response>"
            if result and result[-1]["role"] == "user":  # some templates need roles to alternate
                text = f"{result.pop()['content']}\n{text}"
            result.append(user(text))
            continue
        message = dict(message)
        calls = [_json(call["function"]) for call in message.pop("tool_calls", ())]
        parts = [message["content"], *(f"{OPEN}\n{call}\n{CLOSE}" for call in calls)]
        result.append(message | {"content": "\n".join(filter(None, parts))})
    if tools:
        listing = "\n".join(_json(tool.get("function", tool)) for tool in tools)
        text = f"Tools:\n{listing}\n\nCall a tool like this:\n{_JSON_FORM}"
        if result and result[0]["role"] == "system":
            text = f"{result.pop(0)['content']}\n\n{text}"
        result.insert(0, system(text))
    return result


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
