"""What a model samples and what an agent requests: neither can cause a fault."""

import io
import json
from contextlib import asynccontextmanager

import httpx
import pytest
from support.chats import chat_for, responder_for, scripted_model, written
from support.fuzzing import chances, damaged_bytes, damaged_value, nested
from support.scripted import StreamingSampler

from patchgym.chat.history import History
from patchgym.chat.messages import assistant, system, user
from patchgym.gateway.server import Gateway
from patchgym.records import Call

TEMPLATES = ["smollm2", "qwen3", "qwen3_5_think"]  # one for each dialect
KINDS = {"text": "string", "count": "integer", "share": "number", "items": "array"}
SCHEMA = {"type": "object", "properties": {key: {"type": kind} for key, kind in KINDS.items()}}
FUNCTION = {"name": "act", "description": "Acts.", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": FUNCTION}]
ARGUMENTS = {"text": "a", "count": 2, "share": 0.5, "items": [{"b": None}]}
CALLING = assistant("So.", ("act", ARGUMENTS)) | {"reasoning_content": "Hm."}


def strict_json(text):
    return json.loads(text, parse_constant=lambda name: pytest.fail(f"{name} is not JSON"))


def assert_storable(calls):
    for call in calls:
        assert Call.model_validate_json(call.model_dump_json()).sampled_ids == call.sampled_ids


async def reply_to(template, text):
    """The reply that this sample makes, once it has been sent back and stored."""
    model, _ = scripted_model(chat_for(template), [text, "Done."], max_tokens=20_000)
    reply = await model.chat([user("Go")], tools=TOOLS)
    await model.chat([user("Go"), reply.message, user("More")], tools=TOOLS)
    await model.chat([user("Anew"), reply.message, user("More")], tools=TOOLS)
    assert_storable(model.calls)
    assert not (reply.malformed and reply.tool_calls)
    for call in reply.message.get("tool_calls", ()):
        assert isinstance(strict_json(call["function"]["arguments"]), dict)
    return reply


@pytest.mark.parametrize("template", TEMPLATES)
async def test_any_sample_is_a_reply_that_can_be_sent_back(template):
    whole, outcomes = written(chat_for(template), CALLING), set()
    items = json.dumps(ARGUMENTS["items"])
    for chance in chances(80):
        text = damaged_bytes(whole.encode(), chance).decode(errors="replace")
        if chance.random() < 0.2:
            text = whole.replace(items, json.dumps(damaged_value(ARGUMENTS["items"], chance)))
        reply = await reply_to(template, text)
        outcomes.add((bool(reply.tool_calls), bool(reply.malformed)))
    assert outcomes >= {(True, False), (False, True)}


PIECES = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<|im_start|>", "\ufdd0", "\ufffd"]
PIECES += ["\n", " ", "\u2003", "\0", "<", "a", "é", "🦊"]


@pytest.mark.parametrize("template", TEMPLATES)
def test_what_is_settled_of_a_sample_only_grows_and_begins_its_reply(template):
    chat, ahead = chat_for(template), 0
    call = written(chat, CALLING).rpartition("So.")[2]
    for chance in chances(150):
        prompt = History(chat).prompt([user("Go")], chance.choice([TOOLS, TOOLS, []]))
        ids = []
        for piece in chance.choices([*PIECES, call], k=chance.randrange(12)):
            spelled = chance.random() < 0.3  # letter by letter, so that it is no control token
            ids += [id for part in (piece if spelled else [piece]) for id in chat.encode(part)]
            if ids and chance.random() < 0.1:
                ids.pop()  # which may leave half a character
        reply, before = chat.parse(prompt, ids), ("", "")
        settled = [chat.parse_settled(prompt, ids[:end]) for end in range(len(ids) + 1)]
        for now in (*settled, (reply.reasoning, reply.text)):
            assert all(map(str.startswith, now, before)), chat.decode(ids)
            assert not before[1] or now[0] == before[0], "thinking went on after the text began"
            before = now
        ahead += any(settled[len(ids) // 2])
    assert ahead > 30


TEXT = [{"type": "text", "text": "x"}]
CALL = {"name": "act", "arguments": json.dumps(ARGUMENTS)}
ANTHROPIC = {
    "system": TEXT,
    "messages": [
        user("Go"),
        assistant(
            [
                {"type": "thinking", "thinking": "Hm."},
                {"type": "tool_use", "id": "a", "name": "act", "input": ARGUMENTS},
            ]
        ),
        user([{"type": "tool_result", "tool_use_id": "a", "content": TEXT}]),
    ],
    "tools": [{"name": "act", "input_schema": SCHEMA}],
    "tool_choice": {"type": "auto"},
    "thinking": {"type": "enabled"},
    "stop_sequences": ["END"],
    "max_tokens": 999,
}
REQUESTS = {
    "chat/completions": {
        "messages": [
            *(system("Be brief."), user(TEXT), CALLING),
            {"role": "assistant", "tool_calls": [{"id": "a", "function": CALL}]},
            {"role": "tool", "tool_call_id": "a", "content": "x"},
        ],
        "tools": TOOLS,
        "stop": ["END"],
        "stream_options": {"include_usage": True},
    },
    "responses": {
        "instructions": "Be brief.",
        "input": [
            *(user(TEXT), {"type": "reasoning", "summary": TEXT}, assistant(TEXT)),
            {"type": "function_call", "call_id": "a", "namespace": "group", **CALL},
            {"type": "function_call_output", "call_id": "a", "output": "x"},
        ],
        "tools": [
            {"type": "function", **FUNCTION},
            {"type": "namespace", "name": "group", "tools": [{"type": "function", "name": "b"}]},
        ],
        "tool_choice": {"type": "function"},
    },
    "messages": ANTHROPIC,
    "messages/count_tokens": ANTHROPIC,
}


@asynccontextmanager
async def served(template):
    chat = chat_for(template)
    sampler, log = StreamingSampler(chat, [written(chat, CALLING)]), io.StringIO()
    sampler.stride = 5
    async with Gateway(responder_for(sampler, log=log), None) as gateway:
        url = f"http://127.0.0.1:{await gateway.listen()}/v1"
        async with httpx.AsyncClient(base_url=url, trust_env=False, timeout=60) as http:
            yield http
    assert_storable(map(Call.model_validate_json, log.getvalue().split("\n")[:-1]))


@pytest.mark.parametrize("template", TEMPLATES)
async def test_any_request_is_answered_or_refused_as_the_clients_mistake(template):
    statuses = set()
    async with served(template) as http:
        for chance in chances(150):
            path, body = chance.choice(list(REQUESTS.items()))
            body = body | {"stream": chance.random() < 0.3, "temperature": 1, "top_k": 0}
            content = json.dumps(damaged_value(body, chance)).encode()
            if chance.random() < 0.2:
                content = damaged_bytes(json.dumps(body).encode(), chance)
            answer = await http.post(path, content=content)
            assert answer.status_code in (200, 400), (answer.text, content[:3000])
            statuses.add(answer.status_code)
            for line in answer.text.splitlines():
                if line.startswith(("{", "data: {")):
                    strict_json(line.removeprefix("data: "))
    assert statuses == {200, 400}


@pytest.mark.parametrize("template", TEMPLATES)
@pytest.mark.parametrize(("depth", "runs"), [(48, True), (300, False), (600, False)])
async def test_a_call_that_nests_too_deep_is_malformed(template, depth, runs):
    text = written(chat_for(template), assistant("", ("act", {"items": [7]})))
    reply = await reply_to(template, text.replace("[7]", json.dumps(nested(depth))))
    assert (bool(reply.tool_calls), bool(reply.malformed)) == (runs, not runs)


def offering(parameters):
    return {"tools": [{"type": "function", "name": "act", "parameters": parameters}]}


@pytest.mark.parametrize(
    ("change", "status"),
    [
        (offering({"maximum": float("inf")}), 400),
        (offering({"items": nested(300)}), 400),
        (offering({"properties": {"count": {"anyOf": 1}}}), 200),
        (offering({"properties": ["count"]}), 200),
        ({"input": [{"type": "function_call", "call_id": "a", "name": "act",
                     "arguments": json.dumps({"items": nested(600)})}]}, 400),
    ],
)  # fmt: skip
async def test_odd_json_in_a_request_is_no_fault(change, status):
    async with served("qwen3_5_think") as http:
        answer = await http.post("responses", content=json.dumps({"input": "Go"} | change))
    assert answer.status_code == status


@pytest.mark.parametrize("content", ["", "{", "[]", "[" * 100_000, b"\xff"], ids=range(5))
async def test_a_body_that_is_no_json_object_is_refused(content):
    async with served("smollm2") as http:
        for path in REQUESTS:
            assert (await http.post(path, content=content)).status_code == 400


@pytest.mark.parametrize("host", ["[", "[x]", "a:b:c", "a/b?c#d", ""])
async def test_a_garbled_host_is_no_error_of_the_server(host):
    async with served("smollm2") as http:
        assert (await http.get("models", headers={"host": host})).status_code in (200, 400, 401)
