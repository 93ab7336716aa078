"""The gateway, through the official clients, which check every answer against their types."""

import asyncio
import io
import json
import socket
import urllib.error
import urllib.request
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace
from types import SimpleNamespace
from unittest.mock import ANY, AsyncMock

import anthropic
import httpx
import openai
import pytest
from support.chats import chat_for, responder_for, scripted_model, written
from support.scripted import ScriptedSampler, StreamingSampler

from patchgym.chat.messages import assistant, system, user
from patchgym.errors import FaultError, InputError
from patchgym.gateway.app import MAX_MESSAGES, MAX_REQUEST_BYTES, MAX_VALUES
from patchgym.gateway.episode import EpisodeResponder
from patchgym.gateway.server import Gateway, bind
from patchgym.gateway.serving import CALLS_AT_ONCE
from patchgym.gateway.wire import Query
from patchgym.records import Call

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}, "days": {"type": "integer"}}}
FUNCTION = {"name": "weather", "description": "The forecast.", "parameters": SCHEMA}
ARGUMENTS = [{"city": " Zürich", "days": 2}, {"city": "Oslo"}]
CALLING = assistant("Let me look.", *(("weather", each) for each in ARGUMENTS))
CALLING["reasoning_content"] = "Two cities."
GO = {"messages": [user("Go")], "input": "Go", "max_tokens": 99}  # suits all three protocols
PATHS = ("/v1/chat/completions", "/v1/responses", "/v1/messages")


@dataclass
class Seen:
    """What a client made of an answer."""

    text: str
    reasoning: str
    arguments: list
    finish: str
    usage: tuple
    follow_up: list = field(repr=False)


def openai_client(url, key):
    return openai.AsyncOpenAI(base_url=f"{url}/v1", api_key=key, _strict_response_validation=True)


def anthropic_client(url, key):
    return anthropic.AsyncAnthropic(base_url=url, api_key=key, _strict_response_validation=True)


async def completions(url, key, items, stream=False, limit=999):
    request = {"model": "m", "messages": [system("Be brief."), *items], "temperature": 0}
    request |= {"tools": [{"type": "function", "function": FUNCTION}], "max_tokens": limit}
    async with openai_client(url, key) as client:
        if stream:
            options = {"include_usage": True}
            async with client.chat.completions.stream(**request, stream_options=options) as events:
                try:
                    answer = await events.get_final_completion()
                except openai.LengthFinishReasonError as cut:
                    answer = cut.completion
        else:
            answer = await client.chat.completions.create(**request)
    [choice] = answer.choices
    calls = choice.message.tool_calls or []
    results = [{"role": "tool", "tool_call_id": call.id, "content": "rain"} for call in calls]
    return Seen(
        choice.message.content,
        getattr(choice.message, "reasoning_content", ""),
        [json.loads(call.function.arguments) for call in calls],
        {"tool_calls": "calls", "stop": "stop", "length": "length"}[choice.finish_reason],
        (answer.usage.prompt_tokens, answer.usage.completion_tokens),
        [choice.message.model_dump(include={"role", "content", "tool_calls"}), *results],
    )


async def responses(url, key, items, stream=False, limit=999):
    request = {"model": "m", "instructions": "Be brief.", "input": items, "temperature": 0}
    tools = [{"type": "function", **FUNCTION}, {"type": "web_search"}]
    request |= {"tools": tools, "max_output_tokens": limit}
    async with openai_client(url, key) as client:
        if stream:
            async with client.responses.stream(**request) as source:
                events = [event async for event in source]
            answer = events[-1].response
            deltas = [e.delta for e in events if e.type == "response.output_text.delta"]
            assert "".join(deltas) == answer.output_text
        else:
            answer = await client.responses.create(**request)
    calls = [item for item in answer.output if item.type == "function_call"]
    results = [
        {"type": "function_call_output", "call_id": c.call_id, "output": "rain"} for c in calls
    ]
    return Seen(
        answer.output_text,
        "".join(item.content[0].text for item in answer.output if item.type == "reasoning"),
        [json.loads(call.arguments) for call in calls],
        "calls" if calls else {"completed": "stop", "incomplete": "length"}[answer.status],
        (answer.usage.input_tokens, answer.usage.output_tokens),
        [*(item.model_dump(warnings=False) for item in answer.output), *results],
    )


async def messages(url, key, items, stream=False, limit=999):
    tool = {"name": "weather", "description": "The forecast.", "input_schema": SCHEMA}
    request = {"model": "m", "system": "Be brief.", "messages": items, "tools": [tool]}
    request |= {"max_tokens": limit, "thinking": {"type": "adaptive"}}
    async with anthropic_client(url, key) as client:
        if stream:
            async with client.messages.stream(**request) as events:
                answer = await events.get_final_message()
        else:
            answer = await client.messages.create(**request)
    calls = [block for block in answer.content if block.type == "tool_use"]
    results = [{"type": "tool_result", "tool_use_id": call.id, "content": "rain"} for call in calls]
    return Seen(
        "".join(block.text for block in answer.content if block.type == "text"),
        "".join(block.thinking for block in answer.content if block.type == "thinking"),
        [call.input for call in calls],
        {"tool_use": "calls", "end_turn": "stop", "max_tokens": "length"}[answer.stop_reason],
        (answer.usage.input_tokens, answer.usage.output_tokens),
        [{"role": "assistant", "content": answer.content}, {"role": "user", "content": results}],
    )


each_protocol = pytest.mark.parametrize("ask", [completions, responses, messages])
each_way = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
REFUSED = (openai.APIStatusError, anthropic.APIStatusError)


@asynccontextmanager
async def listening(responder, key, **parts):
    async with Gateway(responder, key) as gateway:
        url = f"http://127.0.0.1:{await gateway.listen()}"
        options = {"headers": {"x-api-key": key}, "timeout": 60, "trust_env": False}
        async with httpx.AsyncClient(base_url=url, **options) as http:
            yield SimpleNamespace(**parts, gateway=gateway, http=http, url=url, key=key)


def serving(script=("Hello there.",), template="smollm2", **budgets):
    """An episode's gateway."""
    model, sampler = scripted_model(chat_for(template), list(script), canonical=False, **budgets)
    episode = EpisodeResponder(model)
    return listening(episode, episode.token, model=model, sampler=sampler, episode=episode)


def standalone(text="Hello there.", template="smollm2", kind=StreamingSampler, **options):
    """The gateway of `serve`."""
    sampler, log = kind(chat_for(template), [text], canonical=False), io.StringIO()
    return listening(responder_for(sampler, log=log, **options), "key", sampler=sampler, log=log)


@each_protocol
@each_way
@pytest.mark.parametrize("template", ["qwen3", "qwen3_5_think"])
async def test_a_tool_exchange_is_token_exact(ask, stream, template):
    chat = chat_for(template)
    script = [written(chat, CALLING), written(chat, assistant("Rain."))]
    async with serving(script, template) as at:
        first = await ask(at.url, at.key, [user("Weather?")], stream)
        second = await ask(at.url, at.key, [user("Weather?"), *first.follow_up], stream)
    one, two = at.model.calls
    assert first == Seen("Let me look.", "Two cities.", ARGUMENTS, "calls", one.token_counts, ANY)
    assert second == Seen("Rain.", "", [], "stop", two.token_counts, ANY)
    tools = [{"type": "function", "function": FUNCTION}]
    assert one.prompt_ids == chat.render([system("Be brief."), user("Weather?")], tools)
    whole = one.prompt_ids + at.sampler.samples[0].token_ids
    assert two.prompt_ids[: len(whole)] == whole
    assert chat.decode(two.prompt_ids).count("<tool_response>\nrain\n</tool_response>") == 2
    assert {request.temperature for request in at.sampler.requests} == {1.0}


@each_protocol
@each_way
async def test_a_reply_cut_at_the_limit_says_so(ask, stream):
    async with serving() as at:
        seen = await ask(at.url, at.key, [user("Go")], stream, limit=2)
    assert (seen.text, seen.finish, seen.usage[1]) == ("Hello", "length", 2)


async def test_stop_strings_cut_the_text_but_not_the_call():
    async with serving(["Act: ls\nSeen: x"]) as at:
        chat = await at.http.post(PATHS[0], json=GO | {"stop": "\nSeen"})
        message = await at.http.post(PATHS[2], json=GO | {"stop_sequences": ["x", "\nSeen"]})
    assert chat.json()["choices"][0]["message"]["content"] == "Act: ls"
    assert message.json()["content"] == [{"type": "text", "text": "Act: ls"}]
    assert message.json()["stop_sequence"] == "\nSeen"
    assert at.model.calls[0].sampled_ids == at.sampler.samples[0].token_ids


async def test_a_namespace_of_tools_is_flattened_and_restored():
    call = written(chat_for(), assistant("", ("sky.weather", {"city": "Oslo"})))
    members = [{"type": "function", **FUNCTION}]
    tools = [{"type": "namespace", "name": "sky", "description": "", "tools": members}]
    async with serving([call]) as at, openai_client(at.url, at.key) as client:
        [item] = (await client.responses.create(model="m", input="Go", tools=tools)).output
        result = {"type": "function_call_output", "call_id": item.call_id, "output": "rain"}
        await client.responses.create(model="m", input=[user("Go"), item, result], tools=tools)
    assert (item.namespace, item.name) == ("sky", "weather")
    assert at.model.calls[1].continues == 0


@pytest.mark.parametrize("connect", [openai_client, anthropic_client])
async def test_models_are_listed(connect):
    async with serving() as at, connect(at.url, at.key) as client:
        assert [model.id async for model in client.models.list()] == ["policy"]
        assert (await client.models.retrieve("policy")).id == "policy"
        with pytest.raises((openai.NotFoundError, anthropic.NotFoundError), match="only model"):
            await client.models.retrieve("another")


@pytest.mark.parametrize("connect", [openai_client, anthropic_client])
@pytest.mark.parametrize("name", ["Qwen/Qwen3-0.6B", "/runs/my run/", "runs/#1?"])
async def test_a_served_model_is_found_by_its_hub_name_or_path(connect, name):
    async with (
        Gateway(responder_for(ScriptedSampler(chat_for(), [])), None, name) as gateway,
        connect(f"http://127.0.0.1:{await gateway.listen()}", "any") as client,
    ):
        assert (await client.models.retrieve(name)).id == name


async def test_counting_tokens_is_no_call_and_agrees_with_one():
    request = {"model": "m", "system": "Be brief.", "messages": [user("Weather?")]}
    request |= {"tools": [{"name": "weather", "input_schema": SCHEMA}]}
    async with serving(calls=1, context=500) as at, anthropic_client(at.url, at.key) as client:
        before = await client.messages.count_tokens(**request)
        assert at.model.calls == []
        used = (await client.messages.create(**request, max_tokens=99)).usage.input_tokens
        assert (await client.messages.count_tokens(**request)).input_tokens == used
        assert before.input_tokens == used - len(chat_for().render([user("")]))
        long = await client.messages.count_tokens(model="m", messages=[user("word " * 600)])
    assert long.input_tokens > 600 and at.episode.spent is None


@each_protocol
async def test_a_token_opens_its_own_episode_only(ask):
    async with serving() as ours, serving() as theirs:
        with pytest.raises((openai.AuthenticationError, anthropic.AuthenticationError)):
            await ask(ours.url, theirs.key, [user("Go")])
    assert ours.model.calls == theirs.model.calls == []


async def test_a_token_dies_with_its_episode_even_on_an_open_connection():
    model, _ = scripted_model(chat_for(), ["Hi"])
    gateway = Gateway(EpisodeResponder(model), "key")
    async with await asyncio.start_server(gateway.handle, "127.0.0.1") as relay:
        url = f"http://127.0.0.1:{relay.sockets[0].getsockname()[1]}{PATHS[0]}"
        async with httpx.AsyncClient(headers={"x-api-key": gateway.token}, trust_env=False) as http:
            async with gateway:
                assert (await http.post(url, json=GO, timeout=60)).is_success
            for _ in range(2):
                with pytest.raises(httpx.TransportError):
                    await http.post(url, json={"messages": [user("More")]})
    assert len(model.calls) == 1


async def test_a_retried_request_is_one_call():
    async with serving(["First", "Second"]) as at:
        answers = await asyncio.gather(*(completions(at.url, at.key, [user("Go")]) for _ in "ab"))
        answers.append(await completions(at.url, at.key, [user("Go")], stream=True))
    assert [answer.text for answer in answers] == ["First"] * 3
    assert len(at.model.calls) == len(at.sampler.requests) == 1


async def test_repeating_one_request_for_ever_spends_the_budget():
    async with serving() as at:
        statuses = [(await at.http.post(PATHS[0], json=GO)).status_code for _ in range(18)]
    assert statuses == [200] * 16 + [429] * 2 and at.episode.over.is_set()


async def test_a_client_that_leaves_frees_its_slot():
    async with serving(calls=1) as at:
        started, cancelled, sample = asyncio.Event(), asyncio.Event(), at.sampler.sample

        async def never(request):
            started.set()
            try:
                await asyncio.Future()
            finally:
                cancelled.set()

        at.sampler.sample = never
        leaving = asyncio.create_task(at.http.post(PATHS[0], json=GO))
        await asyncio.wait_for(started.wait(), 60)
        leaving.cancel()
        await asyncio.wait_for(cancelled.wait(), 60)
        at.sampler.sample = sample
        assert (await at.http.post(PATHS[0], json=GO)).is_success
    assert len(at.model.calls) == 1


@each_protocol
@each_way
async def test_an_overflow_is_the_protocols_own_error_and_can_be_recovered_from(ask, stream):
    async with serving(context=300) as at:
        with pytest.raises((openai.BadRequestError, anthropic.BadRequestError)) as refused:
            await ask(at.url, at.key, [user("word " * 300)], stream)
        assert at.episode.spent.budget == "context" and not at.episode.over.is_set()
        await ask(at.url, at.key, [user("Go")], stream)
    known_by = "prompt is too long" if ask is messages else "context_length_exceeded"
    assert known_by in refused.value.response.text and at.episode.spent is None


@each_protocol
async def test_a_spent_budget_is_the_protocols_own_error(ask):
    async with serving(calls=1) as at:
        await ask(at.url, at.key, [user("Go")])
        with pytest.raises(REFUSED) as refused:
            await ask(at.url, at.key, [user("More")])
    status, kind = (402, "billing_error") if ask is messages else (429, "insufficient_quota")
    assert refused.value.status_code == status and kind in refused.value.response.text
    assert at.episode.spent.budget == "calls" and at.episode.over.is_set()


@each_protocol
async def test_a_fault_of_the_sampler_ends_the_episode(ask):
    fault = FaultError("sampler", "gone")
    async with serving([fault]) as at:
        with pytest.raises((openai.InternalServerError, anthropic.InternalServerError)):
            await ask(at.url, at.key, [user("Go")])
    assert at.episode.fault is fault and at.episode.over.is_set()


@pytest.mark.parametrize(
    ("path", "change", "cause"),
    [
        (0, {"messages": []}, "messages: List should have at least 1 item"),
        (0, {"messages": [{"role": "robot"}]}, "unknown role 'robot'"),
        (0, {"messages": [system("alone")]}, "No user query"),
        (0, {"n": 2}, "n: Input should be 1"),
        (0, {"tools": [{"type": "function"}]}, "the field 'function' is missing"),
        (1, {"previous_response_id": "resp_1"}, "send the earlier items"),
        (1, {"input": [{"type": "item_reference"}]}, "'item_reference' are not supported"),
        (1, {"input": []}, "no messages"),
        (1, {"tools": [{}], "tool_choice": "none"}, "the field 'type' is missing"),
        (2, {"max_tokens": 0}, "max_tokens: Input should be greater than 0"),
        (2, {"messages": [user([{"type": "image"}])]}, "'image' is not supported"),
        (2, {"messages": [user("Go"), assistant("I")]}, "cannot be prefilled"),
    ],
)
async def test_a_bad_request_is_explained_and_ends_nothing(path, change, cause):
    async with serving(template="qwen3_5_think") as at:
        answer = await at.http.post(PATHS[path], json=GO | change)
    assert (answer.status_code, answer.json()["error"]["type"]) == (400, "invalid_request_error")
    assert cause in answer.json()["error"]["message"]
    assert not at.episode.over.is_set() and at.model.calls == []


async def test_size_and_routes_are_limited():
    async def chunks():
        yield b" " * (MAX_REQUEST_BYTES + 1)

    async with serving() as at:
        for content in (b" " * (MAX_REQUEST_BYTES + 1), chunks()):
            answer = await at.http.post(PATHS[2], content=content)
            assert (answer.status_code, answer.json()["error"]["type"]) == (
                413,
                "request_too_large",
            )
        assert (await at.http.post("/v1/embeddings")).json()["error"]["code"] == "unknown_url"


@pytest.mark.parametrize(
    ("path", "key", "status"), [(0, "key", 413), (0, "no", 401), (9, "key", 404)]
)
async def test_a_client_that_sends_all_before_it_reads_gets_the_refusal(path, key, status):
    async with standalone() as at:
        url = at.url + ("/v1/embeddings" if path else PATHS[0])
        request = urllib.request.Request(url, b" " * 8 * MAX_REQUEST_BYTES, {"x-api-key": key})
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with pytest.raises(urllib.error.HTTPError) as refused:
            await asyncio.to_thread(opener.open, request, timeout=60)
    with refused.value as answer:
        assert answer.code == status


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize(
    ("count", "cause"), [(MAX_MESSAGES + 1, "messages at most"), (MAX_VALUES, "values at most")]
)
async def test_too_many_messages_are_refused(path, count, cause):
    many = {"input" if path == PATHS[1] else "messages": [user("")] * count}
    async with standalone() as at:
        answer = await at.http.post(path, json=GO | many)
    assert answer.status_code == 413 and cause in answer.text


async def test_json_in_a_calls_arguments_counts_too():
    call = assistant("", ("weather", json.dumps({"days": [0] * MAX_VALUES})))
    async with standalone() as at:
        answer = await at.http.post(PATHS[0], json={"messages": [user("Go"), call, user("On")]})
    assert answer.status_code == 413


async def test_without_a_key_only_local_programs_are_served():
    async with Gateway(responder_for(ScriptedSampler(chat_for(), [])), None) as gateway:
        url = f"http://127.0.0.1:{await gateway.listen()}/v1/models"
        async with httpx.AsyncClient(trust_env=False, timeout=60) as http:
            headers = [{}, {"origin": "http://page.invalid"}, {"host": "page.invalid"}]
            statuses = [(await http.get(url, headers=each)).status_code for each in headers]
    assert statuses == [200, 401, 401]


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1", "trainer.invalid"])
async def test_any_other_address_needs_a_key(host, monkeypatch):
    create = AsyncMock()
    monkeypatch.setattr(asyncio.get_running_loop(), "create_server", create)  # nothing may bind
    await bind(asyncio.Protocol, host, 0, "key")
    async with Gateway(responder_for(ScriptedSampler(chat_for(), [])), None) as gateway:
        with pytest.raises(InputError, match="PATCHGYM_API_KEY"):
            await gateway.listen(host)
    create.assert_awaited_once()


async def test_a_port_in_use_is_bad_input():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        async with serving() as at:
            with pytest.raises(InputError, match=r"cannot listen on 127\.0\.0\.1"):
                await at.gateway.listen(port=taken.getsockname()[1])


@pytest.mark.parametrize("path", PATHS)
async def test_outside_an_episode_the_clients_settings_win(path):
    plain = {"messages": [user("Go")], "input": "Go"} | (
        {"max_tokens": 5} if path == PATHS[2] else {}
    )
    own = {"temperature": 0.5, "top_p": 0.25, "seed": -3, "max_tokens": 70, "max_output_tokens": 70}
    tiny = [{"temperature": 0}, {"temperature": 1e-40}, {"top_p": 0}]
    async with standalone(temperature=0.9, top_p=0.8, max_tokens=5) as at, serving() as episode:
        for change in ({}, {"temperature": None, "top_k": 0}, own, own, own | {"seed": 0}, *tiny):
            assert (await at.http.post(path, json=plain | change)).is_success
        for change in (own, own | {"seed": 0, "temperature": "hot", "top_k": 3}):
            assert (await episode.http.post(path, json=plain | change)).is_success
    settings = [(each.temperature, each.top_p, each.max_tokens) for each in at.sampler.requests]
    assert settings[:5] == [(0.9, 0.8, 5)] * 2 + [(0.5, 0.25, 70)] * 3
    assert settings[5:] == [(0, 1, 5)] * 3
    seeds = [each.seed for each in at.sampler.requests]
    assert seeds[2] == seeds[3] and len(set(seeds)) == len(seeds) - 1
    assert [(each.temperature, each.top_p) for each in episode.sampler.requests] == [(1, 1)]


@pytest.mark.parametrize("path", PATHS)
async def test_a_setting_that_cannot_be_kept_is_refused_by_name(path):
    wrong = {"top_k": 5, "presence_penalty": 1, "logprobs": True, "temperature": -1, "seed": "x"}
    async with standalone() as at:
        for name, value in wrong.items():
            answer = await at.http.post(path, json=GO | {name: value})
            assert answer.status_code == 400 and name in answer.json()["error"]["message"]
    assert at.sampler.requests == []


async def test_calls_beyond_the_limit_wait_their_turn():
    sampler, running, most = ScriptedSampler(chat_for(), ["Hi"]), 0, 0
    sample, responder = sampler.sample, responder_for(sampler)

    async def counted(request):
        nonlocal running, most
        most = max(most, running := running + 1)
        try:
            return await sample(request)
        finally:
            running -= 1

    sampler.sample, query = counted, Query([user("Go")], [], None)
    asked = [responder.reply(query, None) for _ in range(CALLS_AT_ONCE + 20)]
    assert {reply.text for reply in await asyncio.gather(*asked)} == {"Hi"}
    assert most == CALLS_AT_ONCE


WIDE = assistant("Zürich 🦊 <b> 東京", *(("weather", each) for each in ARGUMENTS))
WIDE["reasoning_content"] = "Größe 🦊 < 3"


@each_protocol
@pytest.mark.parametrize("template", ["smollm2", "qwen3", "qwen3_5_think"])
async def test_streamed_pieces_add_up_to_the_whole_reply(ask, template):
    text = written(chat_for(template), WIDE)
    async with standalone(text, template) as at:
        seen = await ask(at.url, at.key, [user("Go")], True)
        assert (seen.text, seen.arguments) == (WIDE["content"], ARGUMENTS)
        for limit in (999, 1, 7, 18, seen.usage[1] - 4):  # also in a character, and in a call
            both = [await ask(at.url, at.key, [user("Go")], way, limit) for way in (False, True)]
            assert vars(both[0]) | {"follow_up": ANY} == vars(both[1])


def pieces(lines):
    """The text in a stream's events, whatever the protocol."""
    for event in (json.loads(line[6:]) for line in lines if line.startswith("data: {")):
        delta = event["choices"][0]["delta"] if "choices" in event else event.get("delta", {})
        if text := delta if isinstance(delta, str) else delta.get("content") or delta.get("text"):
            yield text


class Stalling(StreamingSampler):
    """Shows two tokens, and then waits to be told how to fail."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.error, self.ended = asyncio.Future(), asyncio.Event()

    async def sample_stream(self, request):
        try:
            yield await self.sample(replace(request, max_tokens=2))
            raise await self.error
        finally:
            self.ended.set()


@pytest.mark.parametrize("path", PATHS)
async def test_a_stream_begins_before_the_sample_ends_and_leaving_it_ends_the_call(path):
    async with standalone(kind=Stalling) as at:
        async with at.http.stream("POST", path, json=GO | {"stream": True}) as answer:
            async for line in answer.aiter_lines():
                if shown := list(pieces([line])):
                    break
            assert shown == ["Hello"] and not at.sampler.ended.is_set()
        await asyncio.wait_for(at.sampler.ended.wait(), 60)


@each_protocol
async def test_a_fault_in_the_middle_of_a_stream_is_an_error_for_the_client(ask):
    async with standalone(kind=Stalling) as at:
        at.sampler.error.set_result(RuntimeError("out of memory"))
        with pytest.raises((openai.APIError, anthropic.APIError), match="out of memory"):
            await ask(at.url, at.key, [user("Go")], True)


@each_protocol
async def test_a_sampler_that_cannot_stream_is_streamed_whole(ask):
    async with standalone(kind=ScriptedSampler) as at:
        assert (await ask(at.url, at.key, [user("Go")], True)).text == "Hello there."


@pytest.mark.parametrize(("path", "name"), [(PATHS[0], "stop"), (PATHS[2], "stop_sequences")])
async def test_a_stop_string_ends_the_call_and_no_part_of_it_is_streamed(path, name):
    request = GO | {name: ["\nSeen: x", "never"]}
    async with standalone("Act: ls\nSee\nSeen: x and on, and on, and on") as at:
        for at.sampler.stride in (1, 4, 99):
            answer = await at.http.post(path, json=request | {"stream": True})
            assert "".join(pieces(answer.text.splitlines())) == "Act: ls\nSee"
        assert '"Act: ls\\nSee"' in (await at.http.post(path, json=request)).text
    calls = map(Call.model_validate_json, at.log.getvalue().splitlines())
    assert [chat_for().decode(call.sampled_ids) for call in calls] == ["Act: ls\nSee\nSeen: x"] * 4
