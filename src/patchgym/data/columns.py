"""The usual columns of a dataset's row, as the conversation and answers that a method reads."""

import ast
import json
import re
from contextlib import suppress
from typing import Any, Literal

from patchgym.chat.messages import assistant, normalise, system, user
from patchgym.records import Message

Column = Literal[
    "messages", "system", "prompt", "completion", "chosen", "rejected", "text", "answer", "tools"
]

Takes = Literal["rollouts", "completions", "pairs"]

USUAL_PROMPTS = {"prompt", "question", "instruction", "input", "query"}
_LOOKS_LIKE_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']\s*:""")
_NEEDS = {
    "completions": "messages, or prompt and completion, or text",
    "pairs": "prompt, chosen and rejected",
    "rollouts": "prompt or messages",
}


def shaped(row: dict[str, Any], takes: Takes) -> tuple[list[Message], dict[str, Any]]:
    """The conversation so far, and the columns that the algorithm reads. Raises ValueError."""
    has = {name for name, value in row.items() if value not in (None, []) and str(value).strip()}
    asked = next((name for name in ("prompt", "messages") if name in has), None)
    rl = takes == "rollouts"
    tools = {"tools": _tools(row["tools"])} if "tools" in has and not rl else {}

    def opening(column: str | None) -> list[Message]:
        turns = _turns(row, column) if column else []
        if turns and "system" in has and turns[0]["role"] != "system":
            return [system(str(row["system"])), *turns]
        return turns

    if takes == "completions":
        if asked and "completion" in has:
            return opening(asked), {"completion": _turns(row, "completion"), **tools}
        if "messages" in has:
            return opening("messages"), tools
        if "text" in has:
            return [], {"text": str(row["text"])}
    elif not rl:
        if {"chosen", "rejected"} <= has:
            prompt, answers = _pair(opening(asked), _turns(row, "chosen"), _turns(row, "rejected"))
            # Two whole texts need no prompt, but one under another name must not be lost.
            if prompt or not USUAL_PROMPTS & set(row):
                return prompt, answers | tools
    else:
        prompt = opening(asked)
        while prompt and prompt[-1]["role"] == "assistant":
            prompt.pop()
        if prompt:
            return prompt, {name: value for name, value in row.items() if name != "messages"}
    empty = f" (empty here: {', '.join(sorted(set(row) - has))})" if set(row) - has else ""
    raise ValueError(
        f"this algorithm needs {_NEEDS[takes]}, and this row has {', '.join(row)}{empty}. "
        'Fill or remove the row, or rename columns, as in columns={"prompt": "question"} '
        "or --set data.columns.prompt=question"
    )


def _pair(
    prompt: list[Message], *answers: list[Message]
) -> tuple[list[Message], dict[str, list[Message]]]:
    """An answer may be a whole conversation. What the two then share is the prompt."""
    chosen, rejected = (
        [*prompt, *answer] if answer[0]["role"] == "assistant" else answer for answer in answers
    )
    shared = 0
    while shared + 1 < min(len(chosen), len(rejected)) and chosen[shared] == rejected[shared]:
        shared += 1
    return chosen[:shared], {"chosen": chosen[shared:], "rejected": rejected[shared:]}


def _turns(row: dict[str, Any], column: str) -> list[Message]:
    value = row[column]
    if isinstance(value, str) and _LOOKS_LIKE_MESSAGES.match(value):
        value = _decoded(value)
    elif column != "messages" and not isinstance(value, list | dict):
        return [(user if column == "prompt" else assistant)(str(value))]
    turns = [value] if isinstance(value, dict) else _decoded(value)
    if not (isinstance(turns, list) and turns and all(_is_message(turn) for turn in turns)):
        raise ValueError(f'{column} must be a list like [{{"role": "user", "content": "..."}}]')
    return normalise(turns)


def _is_message(turn: Any) -> bool:
    return isinstance(turn, dict) and "role" in turn and bool({"content", "tool_calls"} & set(turn))


def _tools(value: Any) -> list[Any]:
    tools = _decoded(value)
    if not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
        raise ValueError("tools must be a list of JSON schemas, as in OpenAI's chat format")
    return tools


def _decoded(value: Any) -> Any:
    """A CSV cell holds a list as JSON, as a Python literal, or as NumPy prints it: no commas."""
    if isinstance(value, str):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return parse(re.sub(r"\}\r?\n \{", "}, {", value.strip()))
    return value
