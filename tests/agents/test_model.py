"""Budgets, seeds and records, for a sampler of ours and for an endpoint."""

import asyncio
import json
from contextlib import asynccontextmanager

import httpx
import pytest
from support.chats import chat_for, scripted_model, written

from patchgym.agents import endpoint
from patchgym.agents.endpoint import EndpointModel
from patchgym.agents.model import Budgets
from patchgym.agents.tool import TOOLS
from patchgym.chat.messages import assistant, user
from patchgym.errors import BudgetSpent, FaultError, InputError
from patchgym.gateway.episode import EpisodeResponder
from patchgym.gateway.server import Gateway
from patchgym.records import Episode, Task, derive_seed
from patchgym.rollout.runner import answer_once
from patchgym.sampling.settings import SamplingSettings

GO = [user("Go")]
LONG = "one two three four five six seven eight nine ten"


async def test_a_call_keeps_what_the_sampler_had():
    model, sampler = scripted_model(chat_for(), ["Something else"], canonical=False)
    sampler.version = 3
    await model.chat(GO)
    await model.chat(GO)
    for number, call in enumerate(model.calls):
        request, sample = sampler.requests[number], sampler.samples[number]
        assert request.seed == derive_seed(7, number)
        assert (call.prompt_ids, call.sampled_ids) == (request.prompt_ids, sample.token_ids)
        assert (call.logprobs, call.policy_version) == (sample.logprobs, 3)
        assert call.turn == (*GO, assistant("Something else"))


@pytest.mark.parametrize(
    ("budget", "lengths"), [({"calls": 2}, [11, 11]), ({"tokens": 15}, [11, 4])]
)
async def test_a_budget_is_never_overdrawn(budget, lengths):
    model, _ = scripted_model(chat_for(), [LONG], max_tokens=11, **budget)
    results = await asyncio.gather(*(model.chat(GO) for _ in range(4)), return_exceptions=True)
    assert [len(call.sampled_ids) for call in model.calls] == lengths
    assert {error.budget for error in results[2:]} == set(budget)


async def test_the_context_holds_prompt_and_reply():
    size = len(chat_for().render(GO))
    model, _ = scripted_model(chat_for(), [LONG], context=size + 4)
    assert model.room(GO) == 4
    assert (await model.chat(GO)).sampled_tokens == 4
    with pytest.raises(BudgetSpent, match="context"):
        await model.chat([user(LONG)])
    assert len(model.calls) == 1


async def test_any_failure_of_the_sampler_is_a_fault():
    model, _ = scripted_model(chat_for(), [RuntimeError("out of memory")])
    with pytest.raises(FaultError, match="sampler fault: RuntimeError: out of memory"):
        await model.chat(GO)
    assert model.calls == []


async def test_a_prompt_task_is_one_call():
    model, _ = scripted_model(chat_for(), ["4"])
    assert await answer_once(Task(id="t", kind="prompt", messages=GO), None, model) == "4"
    assert [call.prompt_ids for call in model.calls] == [chat_for().render(GO)]


@asynccontextmanager
async def endpoint_model(url="http://127.0.0.1/v1", **options):
    async with httpx.AsyncClient(base_url=url, trust_env=False, **options) as client:
        yield EndpointModel(SamplingSettings(), Budgets(calls=2), 1, client, "m")


async def test_an_endpoint_model_works_through_a_real_server():
    chat = chat_for("qwen3")
    call = assistant("On it.", ("shell", {"command": "ls"})) | {"reasoning_content": "Hm"}
    served, _ = scripted_model(chat, [written(chat, call), "Done."])
    async with Gateway(EpisodeResponder(served), None) as gateway:
        port = await gateway.listen()
        async with endpoint_model(f"http://127.0.0.1:{port}/v1") as model:
            reply = await model.chat(GO, tools=TOOLS)
            [asked] = reply.tool_calls
            messages = [
                *GO,
                reply.message,
                {"role": "tool", "tool_call_id": asked.id, "content": "a"},
            ]
            last = await model.chat(messages, tools=TOOLS)
            with pytest.raises(BudgetSpent, match="calls"):
                await model.chat(GO)
    assert (reply.text, reply.reasoning, asked.arguments) == ("On it.", "Hm", {"command": "ls"})
    assert [call.token_counts for call in model.calls] == [c.token_counts for c in served.calls]
    assert all(call.policy_version is None for call in model.calls)
    assert model.room(messages, tools=TOOLS) == Budgets().context - last.prompt_tokens
    episode = Episode(id="e", task_id="t", calls=model.calls)
    assert episode.conversations() == [[*messages, last.message]]


@pytest.mark.parametrize(
    ("status", "text", "error", "requests"),
    [
        (400, "This model's maximum context length is 8192 tokens", BudgetSpent, 1),
        (401, "bad key", InputError, 1),
        (400, "unknown field", FaultError, 1),
        (429, "slow down", FaultError, 3),
        (503, "busy", FaultError, 3),
        (200, "<html>", FaultError, 1),
    ],
)
async def test_an_endpoint_that_refuses(status, text, error, requests, monkeypatch):
    monkeypatch.setattr(endpoint, "_WAITS_S", (0, 0))
    seen = []
    transport = httpx.MockTransport(lambda r: seen.append(r) or httpx.Response(status, text=text))
    async with endpoint_model(transport=transport) as model:
        with pytest.raises(error):
            await model.chat(GO)
    assert (len(seen), model.calls) == (requests, [])


async def test_an_endpoints_unreadable_call_is_feedback():
    call = {"id": "a", "function": {"name": "shell", "arguments": '{"command": '}}
    body = json.dumps({"choices": [{"message": {"content": None, "tool_calls": [call]}}]})
    transport = httpx.MockTransport(lambda _: httpx.Response(200, text=body))
    async with endpoint_model(transport=transport) as model:
        reply = await model.chat(GO, tools=TOOLS)
    assert "must be a JSON object" in reply.malformed and "tool_calls" not in reply.message
