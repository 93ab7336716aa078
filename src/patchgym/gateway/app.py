"""The gateway's routes: check the key, read a protocol's request, answer in its form."""

import asyncio
import hmac
import ipaddress
import json
import math
from collections.abc import AsyncIterator, Awaitable
from contextlib import suppress
from dataclasses import dataclass, replace

from pydantic import ValidationError
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from patchgym.chat.codec import whole_characters
from patchgym.chat.messages import MAX_DEPTH, check_depth, normalise
from patchgym.errors import InputError, PatchgymError
from patchgym.gateway.anthropic import Messages, TokenCount
from patchgym.gateway.completions import Completions
from patchgym.gateway.responses import Responses
from patchgym.gateway.wire import Body, Json, Query, Refusal, Responder
from patchgym.records import Reply
from patchgym.settings import explain

MAX_REQUEST_BYTES = 4 * 2**20
# A request is read on the event loop, so these bound how long it keeps the others waiting.
MAX_MESSAGES, MAX_VALUES = 4096, 50_000
_PROTOCOLS: dict[str, type[Body]] = {
    "/v1/chat/completions": Completions,
    "/v1/responses": Responses,
    "/v1/messages": Messages,
    "/v1/messages/count_tokens": TokenCount,
}
ROUTES = (*(f"POST {path}" for path in _PROTOCOLS), "GET /v1/models", "GET /v1/models/{id}")


@dataclass
class App:
    responder: Responder
    token: str | None
    name: str

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        chunks = request.stream()
        path = scope["path"].rstrip("/")  # `url` would end it at a decoded ? or #
        protocol = _PROTOCOLS.get(
            path, Messages if "anthropic-version" in request.headers else Completions
        )
        with suppress(ClientDisconnect):
            try:
                _admit(request, self.token)
                if request.method == "POST" and path in _PROTOCOLS:
                    body, query = _read(protocol, await _bounded_body(request, chunks))
                    await _while_connected(request, self._answer(body, query, send))
                else:
                    await _send_json(send, self._look_up(request.method, path))
            except (Refusal, PatchgymError) as problem:
                status, error = protocol.error(_refusal(problem))
                await _send_json(send, error, status)
            # Many clients read only once they have sent it all, and closing would reset them.
            async for _ in chunks:
                pass
            await send({"type": "http.response.body"})

    def _look_up(self, method: str, path: str) -> Json:
        if (method, path) == ("GET", "/v1/models"):
            page = {"has_more": False, "first_id": self.name, "last_id": self.name}
            return {"object": "list", "data": [_model(self.name)], **page}
        if method != "GET" or not path.startswith("/v1/models/"):
            raise Refusal("route", f"the routes are {', '.join(ROUTES)}")
        if path.removeprefix("/v1/models/") != self.name.rstrip("/"):
            raise Refusal("model", f"the only model here is {self.name}")
        return _model(self.name)

    async def _answer(self, body: Body, query: Query, send: Send) -> None:
        if isinstance(body, TokenCount):
            await _send_json(send, {"input_tokens": self.responder.count(query)})
        elif body.stream:
            await self._stream(body, query, send)
        else:
            await _send_json(send, body.response(await self.responder.reply(query, None), True))

    async def _stream(self, body: Body, query: Query, send: Send) -> None:
        """It begins with the first token, so that a refusal before that has its own status."""
        sent: Json | None = None

        async def show(reply: Reply, whole: bool = False) -> None:
            nonlocal sent
            if sent is None:
                await _begin(send, 200, {"content-type": "text/event-stream; charset=utf-8"})
            before, sent = sent, body.response(reply, whole)
            await _write(send, "".join(map(_event, body.events(before, sent, whole))))

        try:
            await show(await self.responder.reply(query, show), True)
        except (Refusal, PatchgymError) as problem:
            if sent is None:
                raise
            await _write(send, _event(body.error_event(_refusal(problem))))


def _refusal(problem: Refusal | PatchgymError) -> Refusal:
    if isinstance(problem, Refusal):
        return problem
    return Refusal("request" if isinstance(problem, InputError) else "fault", str(problem))


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def _admit(request: Request, token: str | None) -> None:
    headers = request.headers
    if token is None:
        # Without a key, any web page that the user opens could call, or rebind its name to us.
        if "origin" in headers or not is_loopback(request.url.hostname or ""):
            raise Refusal("key", "start the gateway with a key to call it from a page or by name")
        return
    offered = (headers.get("authorization", "").partition(" ")[2], headers.get("x-api-key", ""))
    if not any(hmac.compare_digest(key.strip().encode(), token.encode()) for key in offered):
        raise Refusal("key", "the API key is missing or wrong")


async def _bounded_body(request: Request, chunks: AsyncIterator[bytes]) -> bytes:
    too_large = Refusal("size", f"a request may have {MAX_REQUEST_BYTES // 2**20} MiB at most")
    if int(request.headers.get("content-length", 0)) > MAX_REQUEST_BYTES:
        raise too_large
    data = bytearray()
    async for chunk in chunks:
        data += chunk
        if len(data) > MAX_REQUEST_BYTES:
            raise too_large
    return bytes(data)


def _read(protocol: type[Body], data: bytes) -> tuple[Body, Query]:
    try:
        given = json.loads(data, parse_float=_finite, parse_constant=_finite)
        if not isinstance(given, dict):
            raise ValueError("it is not a JSON object")
        _check_size(given)
        check_depth(given, 2 * MAX_DEPTH)  # a call's arguments come back inside it
        body = protocol.model_validate(whole_characters(given))
        query = body.query()
        if len(query.messages) > MAX_MESSAGES:
            raise Refusal("size", f"a request may have {MAX_MESSAGES:,} messages at most")
        if not (messages := normalise(query.messages)):
            raise ValueError("there are no messages")
        _check_size(messages)  # with the JSON in their calls' arguments
        return body, replace(query, options=body.model_extra or {})
    except ValidationError as error:
        cause = explain(error)
    except KeyError as error:
        cause = f"the field {error} is missing"
    except (InputError, ValueError, TypeError, AttributeError, RecursionError) as error:
        cause = str(error)
    raise Refusal("request", f"the request cannot be read: {cause}")


def _check_size(given: object) -> None:
    values = [given]
    for value in values:  # which grows
        if isinstance(value, dict | list):
            values += value.values() if isinstance(value, dict) else value
        if len(values) > MAX_VALUES:
            raise Refusal("size", f"a request may have {MAX_VALUES:,} JSON values at most")


def _finite(text: str) -> float:
    """Parts of a request are echoed, and a client cannot read `NaN` or `Infinity`."""
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text[:20]} is not a finite number")
    return number


async def _while_connected(request: Request, answer: Awaitable[None]) -> None:
    answered, left = asyncio.ensure_future(answer), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([answered, left], return_when=asyncio.FIRST_COMPLETED)
        if not answered.done():
            raise ClientDisconnect
        answered.result()
    finally:
        answered.cancel()
        left.cancel()


def _model(name: str) -> Json:
    """With the fields of both OpenAI and Anthropic."""
    model = {"id": name, "object": "model", "created": 0, "owned_by": "patchgym", "type": "model"}
    model |= {"display_name": name, "created_at": "1970-01-01T00:00:00Z", "lifecycle": "active"}
    return model


async def _send_json(send: Send, content: Json, status: int = 200) -> None:
    text = json.dumps(content)
    headers = {"content-type": "application/json", "content-length": str(len(text))}
    await _begin(send, status, headers if status == 200 else headers | {"x-should-retry": "false"})
    await _write(send, text)


async def _begin(send: Send, status: int, headers: dict[str, str]) -> None:
    await send({"type": "http.response.start", "status": status, "headers": Headers(headers).raw})


async def _write(send: Send, text: str) -> None:
    await send({"type": "http.response.body", "body": text.encode(), "more_body": True})


def _event(event: Json | str) -> str:
    if isinstance(event, str):
        return f"data: {event}\n\n"
    head = f"event: {event['type']}\n" if "type" in event else ""
    return f"{head}data: {json.dumps(event)}\n\n"
