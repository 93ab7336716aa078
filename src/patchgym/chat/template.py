"""Messages to token ids through the model's own chat template, and sampled ids to a Reply."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from jinja2 import TemplateError

from patchgym.chat import dialects
from patchgym.chat.codec import Codec, unescape
from patchgym.chat.messages import assistant, normalise, reply_message, split_thinking, user
from patchgym.errors import InputError
from patchgym.records import Call, Ids, Message, Reply, Sample, Tool, ToolCall
from patchgym.settings import Settings

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

_FEW_CHARS_A_TOKEN = 6  # code and prose take fewer
_PROBE_CHARS = 20_000


class ChatSettings(Settings):
    template: Path | None = None
    """A Jinja file to use in place of the model's own chat template."""
    thinking: bool | None = None
    """Whether the model thinks before it answers. Unset keeps the template's default."""
    dialect: Literal["auto", "json", "xml", "plain"] = "auto"
    """How tool calls are written. `plain` serves templates that know no tools."""


@dataclass(frozen=True)
class Prompt:
    ids: Ids
    """Of a prompt that is far over the context, only as many as it takes to show that."""
    text: str
    """As the template wrote it, escaped."""
    messages: list[Message]
    tools: Sequence[Tool]
    seen: int
    """How many of the messages belong to an earlier exchange."""
    continues: int | None
    """The number of that exchange."""
    key: bytes
    """Stands for the messages."""

    def call(self, sample: Sample) -> Call:
        return Call(
            prompt_ids=self.ids,
            sampled_ids=sample.token_ids,
            logprobs=sample.logprobs,
            policy_version=sample.policy_version,
            finish=sample.finish,
        )


class Chat:
    """Holds no state of any episode; that is in a `History`."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerFast,
        settings: ChatSettings | None = None,
        stop_ids: Sequence[int] = (),
    ) -> None:
        """`stop_ids` are those of the model's generation config."""
        self.tokenizer = tokenizer
        self.settings = settings = settings or ChatSettings()
        self.template = _template(tokenizer, settings.template)
        """Empty for a model without one, which can still be trained on whole texts."""
        self.codec = Codec(tokenizer, self.template)
        self._thinks = "</think>" in self.template
        self.dialect: dialects.Dialect = (
            dialects.dialect_of(self.template) if settings.dialect == "auto" else settings.dialect
        )
        exchange = self.template and self.text([user("?"), assistant("\a")], reply=False)
        _, is_written, ending = exchange.rpartition("\a")  # a template for images may drop it
        found = self.codec.control.search(ending) if is_written else None
        if not (found or tokenizer.eos_token):
            raise InputError("the chat template ends a reply with no token; set chat.template")
        self.end_of_turn: str = found[0] if found else tokenizer.eos_token
        stops = (self.end_of_turn, tokenizer.eos_token, "<|endoftext|>")
        controls = self.codec.controls
        ours = [controls[stop] for stop in stops if stop in controls]
        theirs = [stop for stop in stop_ids if stop in controls.values()]
        self.stop_ids = tuple(dict.fromkeys([*ours, *theirs]))

    def as_saved(self) -> dict[str, Any]:
        """What a saved model needs beside its tokenizer, to be prompted and stopped as here."""
        template = self.template
        if self.settings.thinking is not None and "enable_thinking" in template:
            thinking = str(self.settings.thinking).lower()
            template = (
                f"{{% set enable_thinking = enable_thinking | default({thinking}) %}}{template}"
            )
        own = template == self.tokenizer.chat_template
        return {"template": None if own else template, "stop_ids": list(self.stop_ids)}

    def require_template(self) -> None:
        if not self.template:
            raise InputError(
                f"{self.tokenizer.name_or_path} has no chat template. "
                "Use an instruction-tuned model, or set chat.template to a Jinja file"
            )

    def render(self, messages: Sequence[Message], tools: Sequence[Tool] = ()) -> tuple[int, ...]:
        """The prompt for the next reply."""
        return self.encode(self.text(normalise(messages), tools))

    def decode(self, ids: Sequence[int]) -> str:
        """For readers, with control tokens spelled out."""
        return unescape(self.codec.decode(ids))

    def written(self, sampled_ids: Sequence[int]) -> str:
        """A sample as TRL hands it to a reward function."""
        return self.tokenizer.decode(self.without_stop(sampled_ids), skip_special_tokens=True)

    def plain_ids(self, text: str) -> tuple[int, ...]:
        """Text without a template. What spells a control token stays text."""
        return self.encode(self.codec.escape(text))

    def encode(self, escaped: str) -> tuple[int, ...]:
        """Turn by turn, so that a turn that was seen before comes from the cache."""
        return tuple(chain.from_iterable(map(self.codec.encode, self.turns(escaped))))

    def turns(self, escaped: str) -> list[str]:
        """The text, cut in front of each end of a turn."""
        first, *rest = escaped.split(self.end_of_turn)
        return [first, *(self.end_of_turn + turn for turn in rest)]

    def overflow(self, escaped: str, context: int) -> tuple[int, ...]:
        """For a text that is far too long, roughly its first ids, and more than `context`.

        To tokenise megabytes whole, only to refuse them, would hold the event loop for seconds.
        """
        ids: list[int] = []
        if len(escaped) > _FEW_CHARS_A_TOKEN * context:
            for start in range(0, len(escaped), _PROBE_CHARS):
                ids += self.codec.encode(escaped[start : start + _PROBE_CHARS])
                if len(ids) > 2 * context + 64:  # far more than the cuts can have added
                    return tuple(ids)
        return ()

    def text(
        self, messages: Sequence[Message], tools: Sequence[Tool] = (), *, reply: bool = True
    ) -> str:
        """The template's output for normalised messages, with their content escaped."""
        escaped = [self.escape(message) for message in messages]
        return self.write(escaped, self.escape_tools(tools), reply=reply)

    def write(
        self, messages: Sequence[Message], tools: Sequence[Tool], *, reply: bool = True
    ) -> str:
        """The same for messages and tools that are escaped already."""
        if self.dialect == "plain":
            messages, tools = dialects.without_tool_roles(messages, tools), ()
        return self.apply(messages, tools=tools or None, add_generation_prompt=reply)

    def apply(self, messages: Sequence[Message], **arguments: Any) -> str:
        self.require_template()
        if self.settings.thinking is not None:
            arguments = {"enable_thinking": self.settings.thinking} | arguments
        try:
            return self.tokenizer.apply_chat_template(
                messages, chat_template=self.template, tokenize=False, **arguments
            )
        except (TemplateError, TypeError, ValueError) as error:
            raise InputError(f"the chat template refuses these messages: {error}") from None

    def escape_tools(self, tools: Sequence[Tool]) -> list[Tool]:
        return self.codec.escape(tools)

    def escape(self, message: Message) -> Message:
        if message.get("feedback") and self._thinks and "<tool_response>" in self.template:
            message = message | {"role": "tool"}  # a user's turn would drop all earlier thinking
        if message["role"] != "assistant":
            return self.codec.escape(message)
        if self._thinks and "reasoning_content" not in message:
            thinking, rest = split_thinking(message["content"])
            message = message | {"reasoning_content": thinking, "content": rest}
        # A call that could not be read stays in the content, with the tags that the model wrote.
        content = self.codec.escape(message["content"], keep=dialects.CALL_TAGS)
        return self.codec.escape(message) | {"content": content}

    def parse(self, prompt: Prompt, sampled_ids: Sequence[int], number: int = 0) -> Reply:
        """Read a sample. `number` makes the ids of its tool calls unique in the episode."""
        body = self.without_stop(sampled_ids)
        thinking, text = self._split_thinking(prompt, self.codec.decode(body))
        malformed = None
        found: list[tuple[str, dict[str, Any]]] = []
        try:
            if prompt.tools:
                text, found = dialects.split_calls(text, self.dialect, prompt.tools)
        except ValueError as error:
            malformed = unescape(str(error))
        text, thinking = _trimmed(text), unescape(thinking)
        calls = tuple(
            ToolCall(f"call_{number}_{index}", name, arguments)
            for index, (name, arguments) in enumerate(unescape(found))
        )
        return Reply(
            message=reply_message(text, thinking, calls),
            text=text,
            reasoning=thinking,
            tool_calls=calls,
            malformed=malformed,
            finish="stop" if len(body) < len(sampled_ids) else "length",
            prompt_tokens=len(prompt.ids),
            sampled_tokens=len(sampled_ids),
        )

    def parse_settled(self, prompt: Prompt, sampled_ids: Sequence[int]) -> tuple[str, str]:
        """The thinking and the text that `parse` will begin with, however this sample goes on."""
        text = self.codec.decode_settled(self.without_stop(sampled_ids))
        thinking, text = self._split_thinking(prompt, dialects.UNFINISHED_TAG.sub("", text))
        if prompt.tools:  # only at the end is it known whether the calls can be read, or stay text
            text = text.partition(dialects.OPEN)[0]
        return unescape(thinking), _trimmed(text)

    def _split_thinking(self, prompt: Prompt, text: str) -> tuple[str, str]:
        if not self._thinks:
            return "", text
        reply = prompt.text.rstrip()
        if prompt.messages and prompt.messages[-1]["role"] == "assistant":  # the row began it
            reply = reply.rpartition(self.end_of_turn)[2].rpartition("</think>")[2]
            reply = "<think>" * ("<think>" in reply)
        return split_thinking("<think>" * reply.endswith("<think>") + text)

    def without_stop(self, ids: Sequence[int]) -> tuple[int, ...]:
        return tuple(ids[:-1] if ids and ids[-1] in self.stop_ids else ids)

    def completion(self, prompt: Prompt, reply: Message) -> tuple[int, ...]:
        """The ids that a model would sample to give this reply, with the stop token."""
        [reply] = normalise([reply])
        answer = split_thinking(reply["content"])[1]
        # Where the prompt has closed the thinking already, the reply goes without its own.
        for form in (reply, reply | {"reasoning_content": "", "content": answer}):
            whole = self.text([*prompt.messages, form], prompt.tools, reply=False)
            if whole.startswith(prompt.text):
                body = whole[len(prompt.text) :].partition(self.end_of_turn)[0]
                return self.encode(body + self.end_of_turn)
        raise InputError(
            "the chat template writes a finished reply otherwise than it prompts for one, so "
            "given replies cannot be trained on; set chat.template to one that does not"
        )


def _trimmed(escaped: str) -> str:
    return unescape(escaped).lstrip("\n").rstrip()


def _template(tokenizer: PreTrainedTokenizerFast, path: Path | None) -> str:
    if path is not None:
        try:
            return path.read_text(encoding="utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise InputError(f"chat.template: cannot read {path}: {error}") from None
    return tokenizer.get_chat_template() if tokenizer.chat_template else ""
