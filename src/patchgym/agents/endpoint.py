"""A Model behind somebody's OpenAI-compatible URL. It has no token ids, so it is never trained."""

import asyncio
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import httpx

from patchgym.agents.model import Ledger
from patchgym.chat.codec import whole_characters
from patchgym.chat.messages import arguments_of, reply_message, text_of, user
from patchgym.errors import BudgetSpent, FaultError, InputError, describe, faults_as
from patchgym.records import Call, Message, Reply, Tool, ToolCall

_WAITS_S = (1.0, 4.0, 16.0)
_OVERFLOW = re.compile(r"context.(length|window|size)|too long|maximum.*(length|tokens)", re.I)


@dataclass
class EndpointModel(Ledger):
    client: httpx.AsyncClient
    name: str

    def __post_init__(self) -> None:
        super().__post_init__()
        self._sent: list[Message] = []
        self._tokens_per_char = 0.25  # until the endpoint has counted a prompt

    def room(self, messages: Sequence[Message], *, tools: Sequence[Tool] = ()) -> int:
        """An estimate, since the tokenizer is not ours."""
        return self.budgets.context - round(_chars(messages, tools) * self._tokens_per_char)

    async def chat(
        self,
        messages: Sequence[Message],
        *,
        tools: Sequence[Tool] = (),
        max_tokens: int | None = None,
    ) -> Reply:
        messages = whole_characters(messages)
        with self._call(self.room(messages, tools=tools), max_tokens) as (number, seed, limit):
            request = {
                "model": self.name,
                "messages": [user(m["content"]) if m.get("feedback") else m for m in messages],
                "temperature": self.sampling.temperature,
                "top_p": self.sampling.top_p,
                "max_completion_tokens": limit,
                "seed": seed % 2**31,
            }
            response = await self._post(request | ({"tools": tools} if tools else {}))
        with faults_as("sampler"):
            reply = _reply(whole_characters(response.json()), number)
        if reply.prompt_tokens:
            self._tokens_per_char = reply.prompt_tokens / _chars(messages, tools)
        seen = len(self._sent) if messages[: len(self._sent)] == self._sent else 0
        self._sent = [*messages, reply.message]
        call = Call(
            prompt_ids=(),
            sampled_ids=(),
            finish=reply.finish,
            turn=tuple(self._sent[seen:]),
            continues=len(self.calls) - 1 if seen else None,
            tools=() if seen else tuple(tools),
            usage=(reply.prompt_tokens, reply.sampled_tokens),
        )
        self.calls.append(call)
        return reply

    async def _post(self, request: dict[str, Any]) -> httpx.Response:
        for wait_s in (0.0, *_WAITS_S):
            await asyncio.sleep(wait_s)
            try:
                response = await self.client.post("chat/completions", json=request)
            except httpx.HTTPError as error:
                raise FaultError("transport", f"{self._where}: {describe(error)}") from error
            if response.is_success:
                return response
            cause = f"{self._where} answered {response.status_code}: {response.text[:300]}"
            if response.status_code in (400, 413, 422) and _OVERFLOW.search(response.text):
                raise BudgetSpent("context")
            if response.status_code in (401, 403, 404):
                raise InputError(f"{cause}. Check the URL, the model's name and the API key")
            if response.status_code != 429 and not response.is_server_error:
                break
        raise FaultError("sampler", cause)

    @property
    def _where(self) -> str:
        return str(self.client.base_url.copy_with(userinfo=b"", query=None))


def _chars(messages: Sequence[Message], tools: Sequence[Tool]) -> int:
    return len(json.dumps([messages, tools], ensure_ascii=False))


def _reply(body: dict[str, Any], number: int) -> Reply:
    choice, usage = body["choices"][0], body.get("usage") or {}
    given = choice["message"]
    text = text_of(given.get("content"))
    reasoning = text_of(given.get("reasoning_content") or given.get("reasoning"))
    calls, malformed = [], None
    for index, call in enumerate(given.get("tool_calls") or ()):
        function, call_id = call["function"], call.get("id") or f"call_{number}_{index}"
        try:
            calls.append(ToolCall(call_id, function["name"], arguments_of(function)))
        except ValueError as error:
            # As text, because many servers refuse a history that holds an unreadable call.
            text = f"{text}\n{json.dumps(function)}".strip()
            calls, malformed = [], f"The tool call cannot be read: {error}."
            break
    return Reply(
        message=reply_message(text, reasoning, calls),
        text=text,
        reasoning=reasoning,
        tool_calls=tuple(calls),
        malformed=malformed,
        finish="length" if choice.get("finish_reason") == "length" else "stop",
        prompt_tokens=usage.get("prompt_tokens") or 0,
        sampled_tokens=usage.get("completion_tokens") or 0,
    )
