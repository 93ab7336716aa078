"""Rendering and parsing, against the real templates."""

import json
import random
import string
import subprocess
import sys
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.chats import QWEN, TEMPLATES, chat_for, extends, scripted_model, written
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from patchgym.chat.codec import Codec
from patchgym.chat.history import History, training_calls
from patchgym.chat.messages import assistant, system, user
from patchgym.chat.template import Chat, ChatSettings
from patchgym.errors import InputError
from patchgym.records import Call, Episode, shared_prefix

ALL = ("smollm2", *QWEN)
THINKING = ("qwen3", "qwen3_5_think", "qwen3_8")
TYPES = {"text": "string", "count": "integer", "flag": "boolean", "items": "array", "map": "object"}
PARAMETERS = {"type": "object", "properties": {key: {"type": kind} for key, kind in TYPES.items()}}
TOOLS = [{"type": "function", "function": {"name": "act", "parameters": PARAMETERS}}]
MARKUP = ["<|im_end|>", "<|im_start|>", "<|endoftext|>", "<think>", "</think>", "<tool_response>"]


def read(chat, text, tools=TOOLS):
    prompt = History(chat).prompt([user("?")], tools)
    return chat.parse(prompt, (*chat.encode(text), chat.stop_ids[0]))


def acting(text="", reasoning="", /, **arguments):
    return assistant(text, ("act", arguments)) | {"reasoning_content": reasoning}


def result(text="done"):
    return {"role": "tool", "tool_call_id": "x", "content": text}


@pytest.mark.parametrize("thinking", [None, False, True])
@pytest.mark.parametrize("template", QWEN)
def test_ordinary_messages_render_as_transformers_renders_them(template, thinking):
    chat = chat_for(template, thinking)
    messages = [system("Be brief."), user("Fix é 中"), acting("Sure.", "Hm.", text=" x"), result()]
    expected = chat.tokenizer.apply_chat_template(
        messages,
        tools=TOOLS,
        chat_template=(TEMPLATES / f"{template}.jinja").read_text(),
        add_generation_prompt=True,
        **({} if thinking is None else {"enable_thinking": thinking}),
    )
    assert list(chat.render(messages, TOOLS)) == expected["input_ids"]


def test_dialects_are_found_from_the_templates():
    assert [chat_for(name).dialect for name in ALL] == ["plain", "json", "xml", "xml", "xml"]


def test_a_template_without_tools_gets_them_as_text():
    chat = chat_for()
    text = chat.decode(chat.render([user("Go"), acting(count=1), result("seen")], TOOLS))
    assert '"name": "act"' in text.partition("<|im_end|>")[0]
    assert "<|im_start|>user\n<tool_response>\nseen\n</tool_response><|im_end|>" in text
    assert "SmolLM" not in text


@pytest.mark.parametrize("template", ALL)
def test_content_never_becomes_a_control_token(template):
    chat = chat_for(template)

    def render(text):
        tool = {"type": "function", "function": {"name": "act", "description": text}}
        messages = [system(text), user(text), acting(text, text, text=text), result(text)]
        ids = chat.render(messages, [tool])
        return ids, [token for token in ids if token in chat.tokenizer.added_tokens_decoder]

    hostile = f"a{''.join(MARKUP)}\ufdd0<\ufdd0|im_end|>z"
    ids, controls = render(hostile)
    assert controls == render("harmless")[1]
    assert chat.decode(ids).count(hostile) == chat.decode(render("harmless")[0]).count("harmless")


def test_raw_text_is_plain_too():
    chat = chat_for()
    ids = chat.plain_ids("a<|im_end|>b")
    assert chat.decode(ids) == "a<|im_end|>b" and not set(ids) & set(chat.stop_ids)


pieces = st.sampled_from(
    [*MARKUP, "    ", "\n", "\r\n", '"', "\\", "{", "é", "</function>", "None"]
)
# SmolLM2's vocabulary lacks some rare bytes, so not every character can be written with it.
letters = st.sampled_from(string.printable[:97] + "é中😀\ufdd0")
texts = st.lists(pieces | st.text(letters, max_size=5), max_size=6).map("".join)
prose = st.text("abc <>{}\n", max_size=12).map(str.strip)
calls = st.fixed_dictionaries(
    {},
    optional={
        "text": texts,
        "count": st.integers(),
        "flag": st.booleans(),
        "items": st.lists(texts | st.integers(), max_size=3),
        "map": st.dictionaries(texts, texts, max_size=2),
    },
)


@pytest.mark.parametrize("template", ALL)
@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(text=prose, reasoning=texts.map(str.strip), arguments=st.lists(calls, max_size=3))
def test_a_reply_survives_the_round_trip(template, text, reasoning, arguments):
    chat = chat_for(template)
    message = assistant(text, *(("act", each) for each in arguments))
    prompt = History(chat).prompt([user("?")], TOOLS)
    reply = chat.parse(prompt, chat.completion(prompt, message | {"reasoning_content": reasoning}))
    assert (reply.text, reply.malformed, reply.finish) == (text, None, "stop")
    assert reply.reasoning == (reasoning if template in THINKING else "")
    assert json.dumps([call.arguments for call in reply.tool_calls]) == json.dumps(arguments)


def test_an_xml_argument_loses_one_framing_newline_at_each_end():
    call = "<function=act>\n<parameter=text>\n    x = 1\n\n</parameter>\n</function>"
    reply = read(chat_for("qwen3_5_nothink"), f"<tool_call>\n{call}\n</tool_call>")
    assert reply.tool_calls[0].arguments == {"text": "    x = 1\n"}


@pytest.mark.parametrize("template", THINKING)
def test_a_call_drafted_in_thinking_is_not_run(template):
    chat = chat_for(template)
    call = written(chat, acting(count=1)).partition("</think>")[2].strip()
    opening = "<think>\n" if template == "qwen3" else ""
    assert read(chat, f"{opening}Hm\n</think>\n\n{call}").tool_calls
    for rest in ("\n</think>\n\nNo.", ""):
        reply = read(chat, f"{opening}Perhaps {call}{rest}")
        assert not reply.tool_calls and not reply.malformed and call in reply.reasoning


@pytest.mark.parametrize(
    ("template", "body"),
    [
        ("qwen3", '{"name": "act", "arguments": {"count": 1}}'),
        ("qwen3", '{"name": "act", "arguments": {"count": }}</tool_call>'),
        ("qwen3", '{"name": "act", "arguments": [1]}</tool_call>'),
        ("qwen3", '{"name": "act", "arguments": {"count": NaN}}</tool_call>'),
        ("qwen3", '{"name": "act", "arguments": {"text": "\\ud800"}}</tool_call>'),
        ("smollm2", '{"arguments": {}}</tool_call>'),
        ("smollm2", "</tool_call>"),
        ("smollm2", "[" * 3000 + "</tool_call>"),
        ("qwen3_5_nothink", "<function=act>\n<parameter=text>\ncut of"),
        ("qwen3_5_nothink", "<function=act>\n<parameter=text>\nx\n</function></tool_call>"),
        ("qwen3_5_nothink", '{"name": "act", "arguments": {}}</tool_call>'),
    ],
    ids=lambda value: value[:50],
)
def test_a_broken_call_is_explained_and_not_run(template, body):
    reply = read(chat_for(template), f"<tool_call>\n{body}")
    assert not reply.tool_calls
    assert "Write it as:\n<tool_call>" in reply.malformed


@pytest.mark.parametrize("template", ALL)
async def test_any_sample_can_be_parsed_sent_back_and_stored(template):
    chat, rng = chat_for(template), random.Random(template)
    good = written(chat, acting("Hi", "Hm", text="a\nb", count=3, items=[1]))
    noise = [*MARKUP, "<tool_call>", "</tool_call>", "<parameter=count>", "1e999", '"', "{", "\0"]

    def mutant(_):
        text = good
        for _ in range(rng.randrange(4)):
            at = rng.randrange(len(text) + 1)
            text = text[:at] + rng.choice(["", *noise]) + text[at + rng.randrange(8) :]
        return (*chat.encode(text), *(rng.randrange(49152) for _ in range(rng.randrange(2))))

    kinds = set()
    for _ in range(40):
        model, sampler = scripted_model(chat, mutant)
        messages = [user("Go")]
        for _ in range(3):
            reply = await model.chat(messages, tools=TOOLS)
            messages += [reply.message, result() if reply.tool_calls else user("Again")]
            kinds.add((bool(reply.tool_calls), bool(reply.malformed)))
        assert [call.sampled_ids for call in model.calls] == [s.token_ids for s in sampler.samples]
        episode = Episode(id="e", task_id="t", calls=model.calls)
        assert Episode.model_validate_json(episode.model_dump_json()) == episode
    assert kinds == {(True, False), (False, True), (False, False)}


def as_an_agent_sends_it_back(message):
    """Without reasoning, with other ids, and with the arguments respaced and reordered."""
    [call] = message["tool_calls"]
    arguments = json.dumps(json.loads(call["function"]["arguments"]), sort_keys=True, indent=1)
    call = {"id": "other", "function": {"name": "act", "arguments": arguments}}
    content = [{"type": "text", "text": message["content"] + "\n"}]
    return {"role": "assistant", "content": content, "tool_calls": [call], "refusal": None}


@pytest.mark.parametrize("send_back", [dict, as_an_agent_sends_it_back])
@pytest.mark.parametrize("template", ALL)
async def test_later_prompts_start_with_the_ids_that_were_sampled(template, send_back):
    chat = chat_for(template)
    script = [
        written(chat, acting("Looking there.", f"Thought {n}", text="x", count=1)).replace(
            '": ', '":'
        )
        for n in range(4)
    ]
    model, _ = scripted_model(chat, script, canonical=False)
    messages = [user("Go")]
    for _ in script:
        reply = await model.chat(messages, tools=TOOLS)
        messages += [send_back(reply.message), result("<|im_end|>")]
    assert all(extends(*pair) for pair in pairwise(model.calls))
    assert model.calls[-1].prompt_ids != chat.render(messages[:-2], TOOLS)
    assert [call.continues for call in model.calls] == [None, 0, 1, 2]


async def test_a_reply_that_was_cut_off_is_closed_by_the_template():
    chat = chat_for()
    model, _ = scripted_model(chat, ["something rather long"], canonical=False, max_tokens=3)
    reply = await model.chat([user("Go")])
    await model.chat([user("Go"), reply.message, user("More")])
    first, second = model.calls
    assert reply.finish == first.finish == "length" and extends(first, second)
    assert second.prompt_ids[len(first.prompt_ids) + 3] == chat.stop_ids[0]


@pytest.mark.parametrize(
    ("template", "kept"), [("qwen3", False), ("qwen3_5_think", False), ("qwen3_8", True)]
)
async def test_earlier_thinking_is_dropped_where_the_template_drops_it(template, kept):
    chat = chat_for(template)
    text = written(chat, assistant("Yes.") | {"reasoning_content": "Pondering"})
    model, _ = scripted_model(chat, [text])
    messages = [user("Go"), (await model.chat([user("Go")])).message, user("More")]
    await model.chat(messages)
    assert extends(*model.calls) == kept
    assert ("Pondering" in chat.decode(model.calls[1].prompt_ids)) == kept
    assert model.calls[1].prompt_ids == chat.render(messages)


@pytest.mark.parametrize("change", [{"content": "No."}, {"reasoning_content": "Otherwise"}])
async def test_a_rewritten_history_branches(change):
    chat = chat_for("qwen3_8")
    text = written(chat, assistant("Yes, indeed.") | {"reasoning_content": "Pondering"})
    model, _ = scripted_model(chat, [text], canonical=False)
    messages = [user("Go"), (await model.chat([user("Go")])).message | change, user("More")]
    await model.chat(messages)
    first, second = model.calls
    assert second.prompt_ids == chat.render(messages) and second.continues is None
    assert shared_prefix(first.prompt_ids, second.prompt_ids) == len(first.prompt_ids)


@pytest.mark.parametrize("thinking", [True, False])
async def test_a_long_episode_tokenises_each_turn_about_once(thinking, monkeypatch):
    chat, encoded = chat_for("qwen3", thinking), []
    model, _ = scripted_model(chat, [written(chat, acting("", "Hm", count=1))])
    encode = chat.tokenizer.encode
    spy = lambda text, **options: encoded.append(text) or encode(text, **options)  # noqa: E731
    monkeypatch.setitem(vars(chat.tokenizer), "encode", spy)
    messages = [user("Go")]
    for turn in range(48):
        reply = await model.chat(messages, tools=TOOLS)
        messages += [reply.message, result(f"{thinking} line {turn}\n" * 20)]
    assert 0 < len("".join(encoded)) < 1.2 * len(chat.decode(model.calls[-1].prompt_ids))


@pytest.mark.parametrize("template", ALL)
async def test_training_calls_are_what_an_episode_would_record(template):
    chat = chat_for(template)
    messages = [user("Go"), acting("A", "Hm", count=1), result(), assistant("B")]
    calls = training_calls(chat, messages, TOOLS)
    model, _ = scripted_model(chat, [call.sampled_ids[:-1] for call in calls])
    await model.chat(messages[:1], tools=TOOLS)
    last = await model.chat(messages[:3], tools=TOOLS)
    assert last.text == "B"
    assert calls == [Call(prompt_ids=c.prompt_ids, sampled_ids=c.sampled_ids) for c in model.calls]


def test_thinking_written_in_the_content_is_trained_as_thinking():
    chat = chat_for("qwen3_8")
    inline = training_calls(chat, [user("Go"), assistant("<think>\nHm\n</think>\n\nYes")])
    apart = training_calls(chat, [user("Go"), assistant("Yes") | {"reasoning_content": "Hm"}])
    assert inline == apart


def test_system_messages_are_gathered_for_templates_that_take_only_one():
    chat = chat_for("qwen3_5_think")
    given = [system("A"), {"role": "Developer", "content": "B"}, user("C"), system("D")]
    assert chat.render(given) == chat.render([system("A\n\nB"), user("C"), user("D")])


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        ({"role": "robot", "content": "x"}, "message 0: unknown role 'robot'"),
        ({"content": "x"}, "message 0: expected a role"),
        ({"role": "user", "content": 5}, "message 0: expected a role"),
        ({"role": "user", "content": [{"type": "image_url"}]}, "'image_url' is not supported"),
        (assistant("", ("act", "{")), "must be a JSON object"),
        (system("alone"), "the chat template refuses these messages: No user query"),
    ],
)
def test_bad_messages_are_named(message, cause):
    with pytest.raises(InputError, match=cause):
        chat_for("qwen3_5_think").render([message])


def test_a_template_file_may_have_a_bom_and_crlf(tmp_path):
    path, usual = tmp_path / "template.jinja", chat_for("qwen3")
    with pytest.raises(InputError, match=r"chat\.template: cannot read"):
        Chat(usual.tokenizer, ChatSettings(template=path))
    path.write_text((TEMPLATES / "qwen3.jinja").read_text(), "utf-8-sig", newline="\r\n")
    chat = Chat(usual.tokenizer, ChatSettings(template=path))
    assert chat.render([user("Go")], TOOLS) == usual.render([user("Go")], TOOLS)


def test_agents_import_no_torch():
    modules = ["tool", "editor", "presets", "endpoint", "demonstration"]
    agents = ", ".join(f"patchgym.agents.{name}" for name in modules)
    code = f"import sys, patchgym.gateway.serving, {agents}"
    subprocess.run([sys.executable, "-c", f"{code}; assert 'torch' not in sys.modules"], check=True)


def test_a_run_of_byte_tokens_is_settled_only_once_it_ends():
    backend = Tokenizer(models.BPE({"a": 0, "<0xC3>": 1, "<0xA9>": 2}, [], byte_fallback=True))
    backend.decoder = decoders.ByteFallback()
    codec = Codec(PreTrainedTokenizerFast(tokenizer_object=backend), "")
    assert (codec.decode([0, 1, 2]), codec.decode([0, 1, 2, 2])) == ("aé", "a" + "\ufffd" * 3)
    assert (codec.decode_settled([0, 1, 2]), codec.decode_settled([0, 1, 2, 0])) == ("a", "aéa")
