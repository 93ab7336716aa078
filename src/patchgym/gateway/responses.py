"""OpenAI Responses, without state on the server: each request carries its whole input."""

import json
from collections.abc import Iterator
from itertools import count

from pydantic import PositiveInt, PrivateAttr

from patchgym.chat.messages import add_call, assistant, system, text_of, tool_result, user
from patchgym.gateway.wire import Body, Json, Query, Refusal, function_tool, growth
from patchgym.records import Message, Reply, Tool


class Responses(Body):
    input: str | list[Json]
    instructions: str | None = None
    tools: list[Json] | None = None
    tool_choice: str | Json | None = None
    max_output_tokens: PositiveInt | None = None
    previous_response_id: str | None = None
    conversation: str | Json | None = None
    _numbers: Iterator[int] = PrivateAttr(default_factory=count)

    def query(self) -> Query:
        if self.previous_response_id or self.conversation:
            raise ValueError("responses are not stored here; send the earlier items in `input`")
        messages = [system(self.instructions)] if self.instructions else []
        for item in [user(self.input)] if isinstance(self.input, str) else self.input:
            _add(messages, item)
        tools = list(self._functions())
        return Query(messages, [] if self.tool_choice == "none" else tools, self.max_output_tokens)

    def _functions(self) -> Iterator[Tool]:
        """Hosted tools, such as web_search, are left out: nothing here could run them."""
        for tool in self.tools or ():
            grouped = tool["type"] == "namespace"
            for member in tool["tools"] if grouped else [tool]:
                if member["type"] == "custom":
                    raise ValueError("custom tools are not supported; declare it as a function")
                if member["type"] == "function":
                    name = f"{tool['name']}.{member['name']}" if grouped else member["name"]
                    yield function_tool(member | {"name": name})

    def response(self, reply: Reply, whole: bool) -> Json:
        output: list[Json] = []
        if reply.reasoning:
            content = [{"type": "reasoning_text", "text": reply.reasoning}]
            output.append(
                {"id": f"rs_{self._id}", "type": "reasoning", "summary": [], "content": content}
            )
        if reply.text or (whole and not reply.tool_calls):
            part = {"type": "output_text", "text": reply.text, "annotations": []}
            message = {"id": f"msg_{self._id}", "type": "message", "status": "completed"}
            output.append(message | {"role": "assistant", "content": [part]})
        groups = [tool.get("name") for tool in self.tools or () if tool["type"] == "namespace"]
        for call in reply.tool_calls:
            item = {"id": f"fc_{call.id}", "type": "function_call", "status": "completed"}
            item |= {"call_id": call.id, "name": call.name}
            group, dot, member = call.name.partition(".")
            if dot and group in groups:
                item |= {"namespace": group, "name": member}
            output.append(item | {"arguments": json.dumps(call.arguments, ensure_ascii=False)})
        cut = reply.finish == "length" and not reply.tool_calls
        return {
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": self._created,
            "model": self.model,
            "status": "incomplete" if cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "output": output,
            "parallel_tool_calls": True,
            "tool_choice": self.tool_choice or "auto",
            "tools": self.tools or [],
            "usage": {
                "input_tokens": reply.prompt_tokens,
                "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
                "output_tokens": reply.sampled_tokens,
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": reply.prompt_tokens + reply.sampled_tokens,
            },
        }

    def events(self, before: Json | None, response: Json, whole: bool) -> Iterator[Json]:
        for kind, fields in _events(before, response, whole):
            yield {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}

    def error_event(self, refusal: Refusal) -> Json:
        """The protocol has the fields at the top, and OpenAI's client looks under `error`."""
        body = self.error(refusal)[1]
        return body | body["error"] | {"type": "error", "sequence_number": next(self._numbers)}


def _add(messages: list[Message], item: Json) -> None:
    """Reasoning, text and calls in a row are one reply, as they were when it was sampled."""
    kind = item.get("type", "message")
    if kind == "function_call_output":
        messages.append(tool_result(item["call_id"], item["output"]))
        return
    if kind == "message" and item["role"] != "assistant":
        messages.append({"role": item["role"], "content": text_of(item["content"])})
        return
    if not messages or messages[-1]["role"] != "assistant":
        messages.append(assistant())
    reply = messages[-1]
    if kind == "message":
        reply["content"] = "\n".join(filter(None, [reply["content"], text_of(item["content"])]))
    elif kind == "reasoning":
        reply["reasoning_content"] = text_of(item.get("content") or item.get("summary"))
    elif kind == "function_call":
        name = ".".join(filter(None, [item.get("namespace"), item["name"]]))
        add_call(reply, item["call_id"], name, item["arguments"])
    else:
        raise ValueError(f"input items of type {kind!r} are not supported")


def _events(before: Json | None, response: Json, whole: bool) -> Iterator[tuple[str, Json]]:
    if before is None:
        before = {"status": "in_progress", "incomplete_details": None, "output": [], "usage": None}
        yield "created", {"response": response | before}
        yield "in_progress", {"response": response | before}
    for index, sent, item, ends in growth(before["output"], response["output"], whole):
        at = {"item_id": item["id"], "output_index": index}
        if sent is None:
            empty: Json = {"arguments": ""} if item["type"] == "function_call" else {"content": []}
            yield "output_item.added", {"output_index": index, "item": item | empty}
        if item["type"] == "function_call":
            yield "function_call_arguments.delta", at | {"delta": item["arguments"]}
            yield "function_call_arguments.done", at | {"arguments": item["arguments"]}
        else:
            [part] = item["content"]
            at |= {"content_index": 0}
            if sent is None:
                yield "content_part.added", at | {"part": part | {"text": ""}}
            if new := part["text"].removeprefix(sent["content"][0]["text"] if sent else ""):
                yield f"{part['type']}.delta", at | {"delta": new, "logprobs": []}
            if ends:
                yield f"{part['type']}.done", at | {"text": part["text"], "logprobs": []}
                yield "content_part.done", at | {"part": part}
        if ends:
            yield "output_item.done", {"output_index": index, "item": item}
    if whole:
        yield response["status"], {"response": response}
