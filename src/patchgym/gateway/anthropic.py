"""Anthropic Messages."""

import json
from collections.abc import Iterator

from pydantic import Field, PositiveInt

from patchgym.chat.messages import add_call, assistant, system, text_of, tool_result
from patchgym.gateway import wire
from patchgym.gateway.wire import Body, Json, Query, Refusal, function_tool, growth, until_stop
from patchgym.records import Message, Reply

_ERRORS: dict[wire.Kind, tuple[int, str]] = {
    "request": (400, "invalid_request_error"),
    "context": (400, "invalid_request_error"),
    "key": (401, "authentication_error"),
    "budget": (402, "billing_error"),
    "route": (404, "not_found_error"),
    "model": (404, "not_found_error"),
    "size": (413, "request_too_large"),
    "fault": (500, "api_error"),
}
_EMPTY: dict[str, Json] = {
    "thinking": {"thinking": "", "signature": ""},
    "text": {"text": ""},
    "tool_use": {"input": {}},
}


class Messages(Body):
    messages: list[Json] = Field(min_length=1)
    max_tokens: PositiveInt
    system: str | list[Json] | None = None
    tools: list[Json] | None = None
    tool_choice: Json | None = None
    thinking: Json | None = None
    stop_sequences: wire.Stops | None = None

    def query(self) -> Query:
        if self.messages[-1]["role"] == "assistant":
            raise ValueError("a reply cannot be prefilled; end with a user message")
        messages = [system(text_of(self.system))] if self.system else []
        for message in self.messages:
            messages += _read(message)
        tools = [
            function_tool(tool | {"parameters": tool["input_schema"]})
            for tool in self.tools or ()
            if tool.get("type") in (None, "custom")  # nothing here could run a hosted tool
        ]
        offered = (self.tool_choice or {}).get("type") != "none"
        return Query(messages, tools if offered else [], self.max_tokens, self.stop_sequences or ())

    def response(self, reply: Reply, whole: bool) -> Json:
        text, stop = until_stop(reply.text, self.stop_sequences or [])
        calls = () if stop else reply.tool_calls
        content: list[Json] = []
        if reply.reasoning and self.thinking and self.thinking.get("type") != "disabled":
            content.append({"type": "thinking", "thinking": reply.reasoning, "signature": self._id})
        if text or (whole and not calls):
            content.append({"type": "text", "text": text})
        for call in calls:
            content.append(
                {"type": "tool_use", "id": call.id, "name": call.name, "input": call.arguments}
            )
        finish = "max_tokens" if reply.finish == "length" else "end_turn"
        return {
            "id": f"msg_{self._id}",
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "content": content,
            "stop_reason": "stop_sequence" if stop else "tool_use" if calls else finish,
            "stop_sequence": stop,
            "usage": {"input_tokens": reply.prompt_tokens, "output_tokens": reply.sampled_tokens},
        }

    def events(self, before: Json | None, response: Json, whole: bool) -> Iterator[Json]:
        ending = {key: response[key] for key in ("stop_reason", "stop_sequence")}
        if before is None:
            before = {"content": [], "usage": response["usage"] | {"output_tokens": 0}}
            yield {"type": "message_start", "message": response | dict.fromkeys(ending) | before}
        for index, sent, block, ends in growth(before["content"], response["content"], whole):
            kind, at = block["type"], {"index": index}
            if sent is None:
                sent = block | _EMPTY[kind]
                yield {"type": "content_block_start", **at, "content_block": sent}
            deltas = []
            if kind == "tool_use":
                deltas.append(("input_json", "partial_json", json.dumps(block["input"])))
            elif new := block[kind].removeprefix(sent[kind]):
                deltas.append((kind, kind, new))
            if ends and kind == "thinking":
                deltas.append(("signature", "signature", block["signature"]))
            for name, key, value in deltas:
                delta = {"type": f"{name}_delta", key: value}
                yield {"type": "content_block_delta", **at, "delta": delta}
            if ends:
                yield {"type": "content_block_stop", **at}
        if whole:
            yield {"type": "message_delta", "delta": ending, "usage": response["usage"]}
            yield {"type": "message_stop"}

    @staticmethod
    def error(refusal: Refusal) -> tuple[int, Json]:
        status, kind = _ERRORS[refusal.kind]
        # Clients know an overflow by these words.
        message = f"prompt is too long: {refusal}" if refusal.kind == "context" else str(refusal)
        return status, {"type": "error", "error": {"type": kind, "message": message}}


class TokenCount(Messages):
    """A request that is measured and not answered, so it needs no limit."""

    max_tokens: PositiveInt = 1


def _read(given: Json) -> list[Message]:
    if isinstance(given["content"], str):
        return [{"role": given["role"], "content": given["content"]}]
    message = assistant() | {"role": given["role"]}
    results, texts = [], []
    for block in given["content"]:
        if block["type"] == "tool_result":
            results.append(tool_result(block["tool_use_id"], block.get("content")))
        elif block["type"] == "tool_use":
            add_call(message, block["id"], block["name"], json.dumps(block["input"]))
        elif block["type"] == "thinking":
            message["reasoning_content"] = block["thinking"]
        elif block["type"] != "redacted_thinking":
            texts.append(block)
    if results and not texts:
        return results
    return [*results, message | {"content": text_of(texts)}]
