"""A dataset's row as token ids: each turn exactly as the model's own template writes it.

An agent's conversation goes through a `History` instead, which keeps the ids that were sampled.
"""

import re
from collections.abc import Sequence
from typing import Any

from patchgym.chat import dialects
from patchgym.chat.messages import arguments_of, normalise, system, text_of, user
from patchgym.chat.template import Chat, Prompt
from patchgym.errors import InputError
from patchgym.records import Call, Ids, Message

_THINK, _THOUGHT = _THINK_TAGS = ("<think>", "</think>")
_REASONING = ("reasoning_content", "reasoning", "thinking")
_READS_REASONING = re.compile(r"reasoning_content|[.'\"](reasoning|thinking)\b")
_CHAT_MARKUP = re.compile(r"<[|\uff5c][^\s<>]+>|<(?:bos|start_of_turn)>|\[/?INST\]")


class RowMessages(list[Message]):
    """The messages of a row, as a model's `chat` is given them."""

    def __init__(self, messages: Sequence[Message], template_arguments: dict[str, Any]) -> None:
        super().__init__(messages)
        self.template_arguments = template_arguments


class RowWriter:
    """For one row. `left_out` gathers what the template found no place for."""

    def __init__(self, chat: Chat, template_arguments: dict[str, Any]) -> None:
        self.chat, self.left_out = chat, set[str]()
        self._tools = template_arguments.get("tools", ())
        self._arguments = chat.codec.escape(template_arguments)
        knows_tools = "tool_calls" in chat.template and "tools" in chat.template
        self._plain = chat.dialect == "plain" and not (
            knows_tools and chat.settings.dialect == "auto"
        )

    def prompt(self, messages: Sequence[Message]) -> Prompt:
        """For sampling. A last message of the assistant is the start of its reply."""
        if (text := self._as_templated(messages)) is None:
            turns = list(map(self._turn, messages))
            if turns[-1]["role"] == "assistant":
                text = self._prefilled(turns[:-1], text_of(messages[-1]["content"]))
            else:
                text = self._write(turns, add_generation_prompt=True)
            self._notice_losses(turns, text)
        return Prompt(self._ids(text), text, list(messages), self._tools, 0, None, b"")

    def calls(self, prompt: Sequence[Message], answer: Sequence[Message]) -> list[Call]:
        """One for each reply in `answer` that is trained on."""
        if (text := self._as_templated(prompt)) is not None and len(answer) == 1:
            ending = self._with_end(answer[0]["content"])
            return [Call(prompt_ids=self._ids(text), sampled_ids=self.chat.encode(ending))]
        messages = [*prompt, *answer]
        turns, calls = list(map(self._turn, messages)), []
        for at, message in enumerate(messages[len(prompt) :], len(prompt)):
            if message["role"] == "assistant" and message.get("weight", 1):
                if at:
                    calls.append(self._call(turns[:at], turns[at]))
                else:
                    self.left_out.add("a reply that opens the conversation is not trained on")
        return calls

    def text(self, text: str) -> tuple[int, ...]:
        """A whole text. One that opens with a control token means all those that it spells."""
        chat, tokenizer = self.chat, self.chat.tokenizer
        end = tokenizer.eos_token or ""
        if chat.codec.control.match(text.lstrip()):
            ended = any(stop and stop in text for stop in (chat.end_of_turn, end))
            return chat.encode(self._with_start(text) + end * (not ended))
        body = chat.plain_ids(text.removesuffix(end))
        return (*chat.encode(self._with_start("")), *body, *chat.encode(end))

    def _call(self, before: list[Message], reply: Message) -> Call:
        bare = {key: value for key, value in reply.items() if key not in _REASONING}
        # A template that thinks only on request is asked to, unless the user has decided.
        free = self.chat.settings.thinking is None and "enable_thinking" not in self._arguments
        tries = [(reply, {}), *[(reply, {"enable_thinking": bare != reply})] * free, (bare, {})]
        for form, more in tries:
            prompt = self._write(before, add_generation_prompt=True, **more)
            whole = self._write([*before, form], **more)
            if whole.startswith(prompt):
                written = whole[len(prompt) :]
                self._notice_losses([*before, reply], whole)
                if _is_lost(reply.get("reasoning_content", ""), written):
                    self.left_out.add("the chat template leaves out the reasoning")
                ending = self.chat.encode(self._with_end(written, "tool_calls" in reply))
                return Call(prompt_ids=self._ids(prompt), sampled_ids=ending)
        raise InputError(
            "the chat template writes a finished reply otherwise than it prompts for one, so "
            "given replies cannot be trained on; set chat.template to one that does not"
        )

    def _turn(self, message: Message) -> Message:
        """Escaped, and with its reasoning wherever this template looks for it."""
        escape, template = self.chat.codec.escape, self.chat.template
        turn = {key: message[key] for key in message if key not in ("weight", "tagged")}
        turn["content"] = content = text_of(turn.get("content"))
        if turn["role"] == "developer" and "developer" not in template:
            turn["role"] = "system"
        if turn["role"] != "assistant":
            return escape(turn)
        if turn.get("tool_calls"):
            turn["tool_calls"] = [
                call
                | {"function": call["function"] | {"arguments": arguments_of(call["function"])}}
                for call in turn["tool_calls"]
            ]
        thought, inline = turn.get("reasoning_content"), not _READS_REASONING.search(template)
        if _THINK in template and inline and thought:
            content = f"{_THINK}\n{thought}\n{_THOUGHT}\n\n{content}"
        elif _THOUGHT in template and not inline and not thought and _THOUGHT in content:
            thought, _, content = content.partition(_THOUGHT)
            thought, content = thought.strip().removeprefix(_THINK).strip(), content.lstrip("\n")
        turn = escape(turn | (dict.fromkeys(_REASONING, thought) if thought else {}))
        return turn | {"content": escape(content, keep=(*dialects.CALL_TAGS, *_THINK_TAGS))}

    def _write(self, turns: list[Message], **more: Any) -> str:
        arguments = self._arguments | more
        if self._plain:
            turns = dialects.without_tool_roles(turns, arguments.pop("tools", ()))
        try:
            return self.chat.apply(turns, **arguments)
        except InputError:
            if all(turn["role"] != "system" for turn in turns[1:]):
                raise
        self.left_out.add("the chat template takes one system message, so later ones are merged")
        return self.chat.apply(normalise(turns), **arguments)

    def _prefilled(self, turns: list[Message], start: str) -> str:
        start = self.chat.codec.escape(start, keep=(*dialects.CALL_TAGS, *_THINK_TAGS))
        prompt = self._write(turns, add_generation_prompt=True)
        if not start.lstrip().startswith(_THINK):
            reply = {"role": "assistant", "content": start}
            return self._write([*turns, reply], continue_final_message=True) if start else prompt
        # A template would close the thinking, or drop it.
        opened = prompt.rstrip().endswith(_THINK)
        return (prompt.rstrip().removesuffix(_THINK) if opened else prompt) + start

    def _as_templated(self, messages: Sequence[Message]) -> str | None:
        """The prompt itself, if it is this template's output already."""
        if not (messages and messages[-1].get("tagged")):
            return None
        chat, text = self.chat, messages[-1]["content"]
        head = chat.apply([user("\a")]).partition("\a")[0]
        openings = set(chat.codec.control.findall(head)) - {chat.end_of_turn, *_THINK_TAGS}
        openings |= {head.removeprefix(chat.tokenizer.bos_token or "").strip()} - {""}
        foreign = [tag for tag in _CHAT_MARKUP.findall(text) if tag not in chat.template]
        if len(foreign) > 2 and chat.end_of_turn not in text:
            raise InputError(
                f"the prompt, {text[:40]!r}..., has been through another model's chat template; "
                "give its messages instead, or set chat.template to that template"
            )
        if not text.lstrip().startswith((*openings, *_system_opening(chat))):
            return None
        if len(messages) > 1 or self._tools:
            raise InputError(
                "the prompt has been through the chat template already, so a system message "
                "or tools cannot be added to it; remove those columns"
            )
        return self._with_start(text)

    def _with_start(self, text: str) -> str:
        tokenizer = self.chat.tokenizer
        adds = tokenizer.bos_token and tokenizer.bos_token_id in tokenizer.encode("")
        return tokenizer.bos_token + text.removeprefix(tokenizer.bos_token) if adds else text

    def _with_end(self, reply: str, is_call: bool = False) -> str:
        """Up to the token that ends it. What a template writes after that is never sampled."""
        chat = self.chat
        body, end, _ = reply.rpartition(chat.end_of_turn)
        if end:
            return body + end
        last = set(chat.encode(reply.rstrip())[-1:])
        # A call may have an end token of its own, where the template ends turns at all.
        own = is_call and chat.end_of_turn in chat.template
        ends = chat.codec.controls.values() if own else chat.stop_ids
        return reply.rstrip() if last.intersection(ends) else reply + chat.end_of_turn

    def _ids(self, text: str) -> Ids:
        return Ids(*map(self.chat.encode, self.chat.turns(text)))

    def _notice_losses(self, turns: list[Message], text: str) -> None:
        for turn in turns:
            if _is_lost(turn["content"].rpartition(_THOUGHT)[2], text):
                self.left_out.add(f"the chat template leaves out text of the {turn['role']}")
            if any(_is_lost(call["function"]["name"], text) for call in turn.get("tool_calls", ())):
                self.left_out.add("the chat template leaves out a tool call")
        if any(_is_lost(str(t.get("function", t).get("name", "")), text) for t in self._tools):
            self.left_out.add("the chat template leaves out the tools")


def _system_opening(chat: Chat) -> list[str]:
    try:
        head = chat.apply([system("\a"), user("?")]).partition("\a")[0]
    except InputError:
        return []
    return [tag for tag in chat.codec.control.findall(head) if tag != chat.end_of_turn]


def _is_lost(part: str, text: str) -> bool:
    """By its longest word, as templates trim and quote."""
    return max(re.findall("[A-Za-z0-9]+", part[:200]), key=len, default="") not in text
