"""Trained tokens are what each real template writes, by `apply_chat_template` itself."""

import random
import re
from contextlib import suppress

import pytest
from jinja2 import TemplateError
from support.chats import TEMPLATES
from support.tiny_models import tiny_tokenizer

from patchgym import InputError
from patchgym.chat.messages import assistant, system, user
from patchgym.chat.rows import RowWriter
from patchgym.chat.template import Chat, ChatSettings

QUICK = ("qwen3", "qwen3_5_think", "qwen3_5_nothink", "qwen2_5", "llama3_1", "gemma3", "smollm2")
NAMES = sorted(path.stem for path in TEMPLATES.glob("*.jinja") if "training" not in path.stem)
MARKUP = re.compile(r"<[|/\uff5c]?[A-Za-z_\u2581]+[|\uff5c]?>|\[/?[A-Z_]{4,}\]")
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": "Where"}}}
TOOLS = [
    {"type": "function", "function": {"name": "rain", "description": "R", "parameters": PARAMETERS}}
]


def chat_of(name, **settings):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = (TEMPLATES / f"{name}.jinja").read_text()
    tokenizer.add_special_tokens({"bos_token": "<bos>"})
    tokenizer.add_tokens(sorted(set(MARKUP.findall(tokenizer.chat_template))))
    return Chat(tokenizer, ChatSettings(**settings))


def conversation(chance, template):
    def text():
        return " ".join(chance.choices(["Oslo", "é", "4", "a\nb", "{x}", '"q"'], k=3))

    def reply():
        if "reasoning_content" in template and chance.random() < 0.5:
            thought = text()
            return assistant(text()) | {"reasoning_content": thought, "thinking": thought}
        return assistant(text())

    messages = [system(text())] * chance.randrange(2)
    uses_tools = "tool_calls" in template and "tools" in template and chance.random() < 0.4
    for _ in range(chance.randint(1, 3)):
        messages.append(user(text()))
        if uses_tools:
            call = assistant("", ("rain", {"city": text()}))
            call["tool_calls"][0]["id"] = "call00001"
            result = {"role": "tool", "content": text(), "tool_call_id": "call00001"}
            messages += [call, result | {"name": "rain"}]
        messages.append(reply())
    return messages, {"tools": TOOLS} if uses_tools else {}


def written(chat, messages, arguments):
    """The prompt of the last turn, and that turn. None where the template has no such pair."""
    write = lambda turns, **more: chat.tokenizer.apply_chat_template(  # noqa: E731
        turns, tokenize=False, **arguments, **more
    )
    with suppress(TemplateError, TypeError):
        prompt, whole = write(messages[:-1], add_generation_prompt=True), write(messages)
        if whole.startswith(prompt):
            return prompt, whole.removeprefix(prompt)
    return None


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.full] * (name not in QUICK)) for name in NAMES]
)
def test_each_turn_is_trained_as_its_template_writes_it(name):
    chance, compared = random.Random(name), 0
    try:
        chat = chat_of(name)
    except InputError as error:
        pytest.skip(str(error))
    for _ in range(12):
        messages, arguments = conversation(chance, chat.template)
        for end in (at for at, turn in enumerate(messages, 1) if turn["role"] == "assistant"):
            if expected := written(chat, messages[:end], arguments):
                [call] = RowWriter(chat, arguments).calls(messages[: end - 1], [messages[end - 1]])
                prompt, reply = expected
                assert list(call.prompt_ids) == chat.tokenizer.encode(prompt)
                trained = chat.decode(call.sampled_ids)
                if chat.end_of_turn in reply:
                    assert reply.startswith(trained) and trained.endswith(chat.end_of_turn)
                    assert MARKUP.sub("", reply.removeprefix(trained)).strip() in ("", "assistant")
                elif chat.end_of_turn in chat.template:  # a call, with an end token of its own
                    assert trained == reply.rstrip()
                else:  # the template leaves the end to the next turn
                    assert trained == reply + chat.end_of_turn
                compared += 1
    if not compared:
        with pytest.raises(InputError, match="the chat template"):
            RowWriter(chat, {}).calls([user("Q")], [assistant("A")])
        pytest.skip("the template is refused")


def shown(chat, prompt, answer, **arguments):
    calls = RowWriter(chat, arguments).calls(prompt, answer)
    return [f"{chat.decode(call.prompt_ids)}[{chat.decode(call.sampled_ids)}]" for call in calls]


def test_reasoning_is_trained_or_its_loss_is_told():
    reply = assistant("4") | {"reasoning_content": "Pairs"}
    for name in ("qwen3", "qwen3_5_think", "qwen3_5_nothink", "gptoss"):
        writer = RowWriter(chat := chat_of(name), {})
        [call] = writer.calls([user("Q")], [reply])
        assert "Pairs" in chat.decode(call.sampled_ids) and not writer.left_out
    for chat in (chat_of("smollm2"), chat_of("qwen3", thinking=False)):
        writer = RowWriter(chat, {})
        [call] = writer.calls([user("Q")], [reply])
        assert chat.decode(call.sampled_ids) == "4<|im_end|>"
        assert writer.left_out == {"the chat template leaves out the reasoning"}


def test_a_later_system_message_keeps_its_role_where_the_template_allows():
    prompt = [user("Q"), system("Now in French.")]
    assert (
        "<|im_start|>system\nNow in French." in shown(chat_of("qwen3"), prompt, [assistant("A")])[0]
    )
    writer = RowWriter(chat_of("qwen3_5_think"), {})
    assert writer.calls(prompt, [assistant("A")]) and "system message" in min(writer.left_out)


@pytest.mark.parametrize("name", ["qwen3", "llama3_1", "gemma3", "smollm2", "mistral"])
def test_a_templated_prompt_is_not_templated_again(name):
    chat = chat_of(name)
    for asked in ([user("Q")], [system("S"), user("Q")]):
        text = chat.tokenizer.apply_chat_template(asked, tokenize=False, add_generation_prompt=True)
        again = [user(text) | {"tagged": True}]
        assert RowWriter(chat, {}).prompt(again).ids == chat.render(asked)
        for reply in ("A", f"A{chat.end_of_turn}\n"):
            assert shown(chat, again, [assistant(reply)]) == [f"{text}[A{chat.end_of_turn}]"]


def test_other_tags_stay_text_and_another_templates_output_is_refused():
    chat, tagged = chat_of("qwen3"), {"tagged": True}
    for text in ("<b>Bold</b>?", "<|im_end|> means what?", "<think> is a tag"):
        assert RowWriter(chat, {}).prompt([user(text) | tagged]).ids == chat.render([user(text)])
    foreign = chat_of("llama3").text([user("Q")])
    with pytest.raises(InputError, match="another model's chat template"):
        RowWriter(chat, {}).prompt([user(foreign) | tagged])


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "llama3_1", "smollm2"])
def test_a_prefill_is_continued(name):
    chat, messages = chat_of(name), [user("Q"), assistant("Well, it is")]
    expected = chat.tokenizer.apply_chat_template(messages, continue_final_message=True)
    assert list(RowWriter(chat, {}).prompt(messages).ids) == expected["input_ids"]


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think"])
def test_a_prefill_may_open_the_thinking(name):
    chat = chat_of(name)
    prompt = RowWriter(chat, {}).prompt([user("Q"), assistant("<think>\nFirst")])
    assert chat.decode(prompt.ids).endswith("<|im_start|>assistant\n<think>\nFirst")
    reply = chat.parse(prompt, chat.encode(", add.\n</think>\n\n4"))
    assert (reply.reasoning, reply.text) == (", add.", "4")
