"""What the protocols have in common: one request for the model, and one set of refusals."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, Protocol

from pydantic import BaseModel, ConfigDict, Field, PrivateAttr

from patchgym.records import Message, Reply, Tool

Json = dict[str, Any]
Kind = Literal["request", "context", "budget", "key", "route", "model", "size", "fault"]
Stops = Annotated[list[str], Field(max_length=256)]
Show = Callable[[Reply], Awaitable[None]]

OVERFLOW = "this model's maximum context length is exceeded. Shorten the messages"


class Refusal(Exception):
    def __init__(self, kind: Kind, message: str) -> None:
        super().__init__(message)
        self.kind: Kind = kind


@dataclass(frozen=True)
class Query:
    messages: list[Message]
    tools: list[Tool]
    max_tokens: int | None
    stops: Sequence[str] = ()
    options: Json = field(default_factory=dict)
    """The request's other fields, such as temperature, unchecked."""


class Responder(Protocol):
    """What stands behind a gateway: an episode's model, or that of `serve`."""

    async def reply(self, query: Query, show: Show | None) -> Reply:
        """`show` may get the reply's beginning, as it grows. Cancelled if the client leaves."""

    def count(self, query: Query) -> int:
        """The tokens of a prompt."""


class Body(BaseModel, ABC):
    """A protocol's request."""

    model_config = ConfigDict(extra="allow")

    model: str = ""
    stream: bool | None = None
    _id: str = PrivateAttr(default_factory=lambda: secrets.token_hex(12))
    _created: int = PrivateAttr(default_factory=lambda: int(time.time()))

    @abstractmethod
    def query(self) -> Query:
        """What it asks of the model."""

    @abstractmethod
    def response(self, reply: Reply, whole: bool) -> Json:
        """The answer, or as much of it as has been sampled."""

    @abstractmethod
    def events(self, before: Json | None, response: Json, whole: bool) -> Iterator[Json | str]:
        """What takes a stream on from the response `before`, or from its start, to this one."""

    def error_event(self, refusal: Refusal) -> Json:
        """Ends a stream that has begun."""
        return self.error(refusal)[1]

    @staticmethod
    def error(refusal: Refusal) -> tuple[int, Json]:
        """The status and body of a refusal. This is OpenAI's form."""
        status, kind, code = _OPENAI_ERRORS[refusal.kind]
        return status, {
            "error": {"message": str(refusal), "type": kind, "param": None, "code": code}
        }


_OPENAI_ERRORS: dict[Kind, tuple[int, str, str | None]] = {
    "request": (400, "invalid_request_error", None),
    "context": (400, "invalid_request_error", "context_length_exceeded"),
    "key": (401, "invalid_request_error", "invalid_api_key"),
    "route": (404, "invalid_request_error", "unknown_url"),
    "model": (404, "invalid_request_error", "model_not_found"),
    "size": (413, "invalid_request_error", "request_too_large"),
    "budget": (429, "insufficient_quota", "insufficient_quota"),
    "fault": (500, "server_error", None),
}


class _Function(BaseModel):
    name: str
    description: str | None = None
    parameters: Json | None = None


def function_tool(fields: Json) -> Tool:
    """A tool in Chat Completions' shape, which is what templates expect."""
    function = _Function.model_validate(fields).model_dump(exclude_none=True)
    return {"type": "function", "function": function}


def growth(
    before: list[Json], blocks: list[Json], whole: bool
) -> Iterator[tuple[int, Json | None, Json, bool]]:
    """Each block that is still open: its index, what it was, what it is, and whether it ends."""
    for index in range(max(len(before) - 1, 0), len(blocks)):
        earlier = before[index] if index < len(before) else None
        yield index, earlier, blocks[index], whole or index < len(blocks) - 1


def until_stop(text: str, stops: Sequence[str]) -> tuple[str, str | None]:
    """The text before the first stop string, and that string."""
    found = sorted((text.index(stop), stop) for stop in stops if stop and stop in text)
    return (text[: found[0][0]], found[0][1]) if found else (text, None)
