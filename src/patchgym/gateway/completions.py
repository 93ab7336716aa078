"""OpenAI Chat Completions."""

from collections.abc import Iterator
from typing import Literal

from pydantic import Field, PositiveInt

from patchgym.gateway.wire import Body, Json, Query, Stops, function_tool, until_stop
from patchgym.records import Reply


class Completions(Body):
    messages: list[Json] = Field(min_length=1)
    tools: list[Json] | None = None
    tool_choice: str | Json | None = None
    max_tokens: PositiveInt | None = None
    max_completion_tokens: PositiveInt | None = None
    stop: str | Stops | None = None
    n: Literal[1] | None = None
    stream_options: Json | None = None

    def query(self) -> Query:
        tools = [function_tool(tool["function"]) for tool in self.tools or ()]
        limit = self.max_completion_tokens or self.max_tokens
        return Query(self.messages, [] if self.tool_choice == "none" else tools, limit, self._stops)

    @property
    def _stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or []

    def response(self, reply: Reply, whole: bool) -> Json:
        text, stop = until_stop(reply.text, self._stops)
        message = reply.message | {"content": text or (None if reply.tool_calls else "")}
        finish: str = "tool_calls" if reply.tool_calls else reply.finish
        if stop:
            message, finish = message | {"content": text}, "stop"
            message.pop("tool_calls", None)
        return {
            "id": f"chatcmpl-{self._id}",
            "object": "chat.completion",
            "created": self._created,
            "model": self.model,
            "choices": [{"index": 0, "message": message, "finish_reason": finish}],
            "usage": {
                "prompt_tokens": reply.prompt_tokens,
                "completion_tokens": reply.sampled_tokens,
                "total_tokens": reply.prompt_tokens + reply.sampled_tokens,
            },
        }

    def events(self, before: Json | None, response: Json, whole: bool) -> Iterator[Json | str]:
        [choice] = response["choices"]
        message = choice["message"]
        head = response | {"object": "chat.completion.chunk", "usage": None}

        def chunk(delta: Json, finish: str | None = None) -> Json:
            return head | {"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}

        if before is None:
            yield chunk({"role": "assistant"})
        sent = before["choices"][0]["message"] if before else {}
        for key in ("reasoning_content", "content"):
            if new := (message.get(key) or "").removeprefix(sent.get(key, "")):
                yield chunk({key: new})
        if not whole:
            return
        if message["content"] == "":
            yield chunk({"content": ""})
        for index, call in enumerate(message.get("tool_calls", ())):
            yield chunk({"tool_calls": [call | {"index": index}]})
        yield chunk({}, choice["finish_reason"])
        if (self.stream_options or {}).get("include_usage"):
            yield head | {"choices": [], "usage": response["usage"]}
        yield "[DONE]"
