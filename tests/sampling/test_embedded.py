import asyncio
import random
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import cache

import psutil
import pytest
import torch
import transformers
from support.sampling import ModelWeights, largest_gap, perturb, plain_logprobs
from support.tiny_models import FAMILIES, tiny_model, tiny_settings

from patchgym import plugins
from patchgym.concurrency import release_math_threads
from patchgym.errors import FaultError, InputError
from patchgym.models.loading import load_text_model
from patchgym.records import SampleRequest
from patchgym.sampling.draw import Draft, draw

PROMPT = tuple(range(40))


@pytest.fixture(scope="module")
def serve(tmp_path_factory):
    """`async with serve(family, **options) as (sampler, plain_model)`."""

    @cache
    def folder(family):
        return tiny_model(tmp_path_factory.mktemp(family), family)

    @asynccontextmanager
    async def serving(family="llama", dtype="float32", **options):
        settings = tiny_settings(folder(family), dtype=dtype)
        sampler = plugins.build("sampler", plugins.Choice(name="embedded", **options), settings)
        await sampler.start()
        try:
            yield sampler, load_text_model(settings)
        finally:
            await sampler.close()

    return serving


def together(sampler, requests):
    return asyncio.gather(*map(sampler.sample, requests))


def group(size, prompt=PROMPT, max_tokens=6, **options):
    return [SampleRequest(prompt, max_tokens, seed, **options) for seed in range(size)]


def branching(rng, known, count, longest):
    """Requests that repeat, cut short, continue or branch off the sequences seen so far."""
    requests = []
    for _ in range(count):
        stem = rng.choice(known)
        stem = stem[: rng.choice([len(stem), rng.randint(0, len(stem))])]
        tail = rng.choices(range(4), k=rng.choice([0, 0, 1, 2, 9, longest // 2]))
        known.append(prompt := (*stem, *tail)[:longest] or (0,))
        temperature = rng.choice([0, 0.05, 0.7, 1])
        stop_ids = tuple(rng.sample(range(259), 20))
        seed = rng.randrange(3)
        requests.append(SampleRequest(prompt, rng.randint(1, 6), seed, stop_ids, temperature))
    return requests


@pytest.mark.parametrize(
    ("longest", "options"),
    [(300, {}), (40, {"cache_tokens": 90, "max_calls": 3, "chunk_tokens": 7})],
    ids=["roomy", "cramped"],
)
@pytest.mark.parametrize("family", FAMILIES)
async def test_random_trees_match_plain_transformers(serve, family, longest, options):
    rng, known = random.Random(family), [()]

    async def late(request):
        await asyncio.sleep(rng.choice([0, 0, 0.005, 0.02]))
        return await sampler.sample(request)

    async with serve(family, **options) as (sampler, plain):
        for _ in range(3):
            requests = branching(rng, known, 12, longest)
            samples = await asyncio.gather(*map(late, requests))
            assert largest_gap(plain, requests, samples) < 5e-4
            for request, sample in zip(requests, samples, strict=True):
                *body, last = sample.token_ids
                assert not set(body) & set(request.stop_ids)
                assert sample.finish == ("stop" if last in request.stop_ids else "length")
                assert sample.finish == "stop" or len(sample.token_ids) == request.max_tokens
                known.append(request.prompt_ids + sample.token_ids)


@pytest.mark.parametrize(
    "config",
    [
        transformers.GPT2Config(vocab_size=259, n_embd=16, n_layer=2, n_head=2),
        transformers.MambaConfig(vocab_size=259, hidden_size=16, num_hidden_layers=2),
    ],
    ids=lambda config: config.model_type,
)
async def test_any_causal_model_is_sampled_and_said_to_be_slow(config, tmp_path, caplog):
    plain = transformers.AutoModelForCausalLM.from_config(config).eval()
    perturb(plain, 0, scale=0.2)
    plain.generation_config.update(do_sample=True, top_k=2, repetition_penalty=5.0)  # to ignore
    plain.save_pretrained(tmp_path)
    sampler = plugins.build("sampler", plugins.Choice(name="embedded"), tiny_settings(tmp_path))
    await sampler.start()
    assert largest_gap(plain, group(3), await together(sampler, group(3))) < 1e-4
    assert sampler.counters.computed == len(PROMPT) + 3 * 5
    assert "which is slow" in caplog.text
    await sampler.close()


@pytest.mark.parametrize("family", ["llama", "qwen3_5"])
async def test_each_distinct_token_is_computed_once(serve, family):
    async with serve(family) as (sampler, _):
        requests = group(4) + group(4, temperature=0) + group(4, (*PROMPT[:25], 99, 98))
        rows = []
        for _turn in range(3):
            samples = await together(sampler, requests)
            pairs = list(zip(requests, samples, strict=True))
            rows += [request.prompt_ids + sample.token_ids[:-1] for request, sample in pairs]
            requests = [replace(r, prompt_ids=(*r.prompt_ids, *s.token_ids, 7)) for r, s in pairs]
        distinct = {row[:end] for row in rows for end in range(1, len(row) + 1)}
        assert sampler.counters.computed == len(distinct)
        assert sampler.counters.requested == sum(map(len, rows))


@pytest.mark.parametrize("family", ["llama", "qwen3_5"])
async def test_rounds_after_forget_repeat_bit_for_bit(serve, family):
    rng, known = random.Random(1), [()]
    rounds = [branching(rng, known, 10, 60) for _ in range(3)]
    async with serve(family, cache_tokens=200, max_calls=6) as (sampler, _):
        first = [await together(sampler, requests) for requests in rounds]
        await together(sampler, branching(rng, known, 10, 60))
        await sampler.forget()
        assert [await together(sampler, requests) for requests in rounds] == first


async def test_a_seed_gives_the_same_tokens_in_any_batch(serve):
    async with serve() as (sampler, _):
        batch = [sample.token_ids for sample in await together(sampler, group(6))]
        await sampler.forget()
        assert [(await sampler.sample(r)).token_ids for r in group(6)[::-1]] == batch[::-1]
        assert len(set(batch)) == 6


@pytest.mark.parametrize(
    ("temperature", "top_p", "expected"),
    [
        (1, 1, [0.1, 0.6, 0, 0.3]),
        (0.5, 1, [1 / 46, 36 / 46, 0, 9 / 46]),
        (1, 0.8, [0, 2 / 3, 0, 1 / 3]),
    ],
)
def test_tokens_are_drawn_as_often_as_their_logprobs_say(temperature, top_p, expected):
    drafts = [Draft(r) for r in group(4000, temperature=temperature, top_p=top_p)]
    logits = torch.tensor([[1, 0, 0, 0], [0.1, 0.6, 0, 0.3]]).log()
    draw(drafts, [1] * len(drafts), logits, [()] * len(drafts))
    counts = Counter(draft.tokens[0] for draft in drafts)
    assert [counts[token] / 4000 for token in range(4)] == pytest.approx(expected, abs=0.025)
    assert all(expected[token] for token in counts)
    for draft in drafts[:50]:
        assert torch.e ** draft.logprobs[0] == pytest.approx(expected[draft.tokens[0]], abs=1e-6)


async def test_greedy_takes_the_likeliest_token(serve):
    async with serve() as (sampler, plain):
        sample = await sampler.sample(SampleRequest(PROMPT, 5, 0, temperature=0))
        row = torch.tensor([PROMPT + sample.token_ids])
        assert tuple(plain(row).logits[0, -6:-1].argmax(-1).tolist()) == sample.token_ids


async def test_bfloat16_stays_near_plain_transformers(serve):
    async with serve("qwen3_5", "bfloat16") as (sampler, plain):
        assert largest_gap(plain, group(3), await together(sampler, group(3))) < 0.1


@pytest.mark.parametrize("family", FAMILIES)
async def test_published_weights_are_served_with_no_stale_prefix(serve, family):
    async with serve(family) as (sampler, plain):
        before = await together(sampler, group(2))
        perturb(plain, 0)
        assert largest_gap(plain, group(2), before) > 0.01
        await sampler.pause()
        with pytest.raises(FaultError, match="paused"):
            await together(sampler, group(1))
        await sampler.publish(ModelWeights(plain), 1)
        after = await together(sampler, group(2))
        assert largest_gap(plain, group(2), after) < 1e-4
        assert [sample.policy_version for sample in before + after] == [0, 0, 1, 1]


async def test_the_base_model_scores_as_before_any_training(serve):
    reply = (7, 8, 9)
    requests = [SampleRequest((*PROMPT, *reply), 1, 0, scored=3, base=base) for base in (1, 0)]
    async with serve() as (sampler, plain):
        before = plain_logprobs(plain, PROMPT, reply)
        perturb(plain, 0)
        await sampler.publish(ModelWeights(plain), 1)
        base, trained = await together(sampler, requests)
    assert base.logprobs == pytest.approx(before, abs=1e-4)
    assert trained.logprobs == pytest.approx(plain_logprobs(plain, PROMPT, reply), abs=1e-4)
    assert trained.logprobs != pytest.approx(before, abs=1e-3)


async def test_a_call_never_spans_two_versions(serve):
    async with serve() as (sampler, old), serve() as (_, new):
        perturb(new, 0)
        request = SampleRequest(PROMPT, 30, 0)
        early = asyncio.create_task(sampler.sample(request))
        publication = asyncio.create_task(sampler.publish(ModelWeights(new), 1))
        late = asyncio.create_task(sampler.sample(request))
        await publication
        for model, version, sample in [(old, 0, await early), (new, 1, await late)]:
            assert sample.policy_version == version
            assert largest_gap(model, [request], [sample]) < 1e-4


async def test_a_failed_publication_keeps_the_version_and_closes_sampling(serve):
    async with serve() as (sampler, plain), serve("qwen3") as (_, other):
        for weights, cause in [
            (ModelWeights(plain, fail_after=3), "a rank is gone"),
            (ModelWeights(other), r"has no model\..*q_norm"),
        ]:
            with pytest.raises(FaultError, match=cause):
                await sampler.publish(weights, 1)
            assert sampler.version == 0
            with pytest.raises(FaultError, match="version 1 was not published"):
                await together(sampler, group(1))
        await sampler.publish(ModelWeights(plain), 1)
        assert largest_gap(plain, group(1), await together(sampler, group(1))) < 1e-4


async def test_a_cancelled_call_frees_its_place(serve):
    async with serve(max_calls=1) as (sampler, plain):
        endless = asyncio.create_task(sampler.sample(SampleRequest(PROMPT, 30000, 0)))
        waiting = together(sampler, group(1))
        while sampler.counters.computed <= len(PROMPT):
            await asyncio.sleep(0.001)
        assert not waiting.done()
        endless.cancel()
        assert largest_gap(plain, group(1), await waiting) < 1e-4
        assert sampler.counters.computed < 10000


async def test_a_failure_of_the_model_hits_only_the_running_calls(serve):
    async with serve(max_calls=2) as (sampler, plain):

        def fail_once(*_):
            hook.remove()
            raise torch.OutOfMemoryError("out of memory")

        hook = sampler._worker._served.model.model.layers[1].register_forward_pre_hook(fail_once)
        results = await asyncio.gather(*map(sampler.sample, group(3)), return_exceptions=True)
        assert [str(error) for error in results[:2]] == [
            "sampler fault: OutOfMemoryError: out of memory"
        ] * 2
        assert largest_gap(plain, group(3)[2:], results[2:]) < 1e-4


async def test_logits_that_are_not_finite_are_a_fault(serve):
    async with serve() as (sampler, plain):
        plain.model.norm.weight[0] = torch.nan
        await sampler.publish(ModelWeights(plain), 1)
        for temperature in (0, 1):
            with pytest.raises(FaultError, match="not finite"):
                await together(sampler, group(1, temperature=temperature))


@pytest.mark.parametrize(
    ("bad", "kind", "words"),
    [
        (SampleRequest((), 1, 0), FaultError, "ids from 0 to 258"),
        (SampleRequest((259,), 1, 0), FaultError, "ids from 0 to 258"),
        (SampleRequest(PROMPT, 0, 0), FaultError, "max_tokens"),
        (SampleRequest(PROMPT, 61, 0), InputError, "raise sampler.cache_tokens"),
    ],
)
async def test_a_bad_call_fails_alone(serve, bad, kind, words):
    async with serve(cache_tokens=100) as (sampler, plain):
        calls = map(sampler.sample, [bad, *group(1)])
        error, sample = await asyncio.gather(*calls, return_exceptions=True)
        assert isinstance(error, kind) and words in str(error)
        assert largest_gap(plain, group(1), [sample]) < 1e-4


async def test_closing_ends_the_calls_in_flight(serve):
    async with serve() as (sampler, _):
        endless = asyncio.create_task(sampler.sample(SampleRequest(PROMPT, 30000, 0)))
        await asyncio.sleep(0.05)
    with pytest.raises(FaultError, match="closed"):
        await endless


def test_settings_are_checked_without_torch():
    code = (
        "import sys; from patchgym.plugins import Choice, settings_of;"
        "[settings_of('sampler', Choice(name=name)) for name in ('embedded', 'vllm')];"
        "sys.exit('torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_releasing_math_threads_ends_the_team_and_keeps_its_size():
    def team_before_and_after():
        torch.set_num_threads(3)
        torch.ones(1 << 20).sum()
        before = {thread.id for thread in psutil.Process().threads()}
        release_math_threads()
        time.sleep(0.2)  # a joined thread leaves /proc a moment later
        ended = before - {thread.id for thread in psutil.Process().threads()}
        return len(ended), torch.get_num_threads()

    threads = torch.get_num_threads()
    with ThreadPoolExecutor(1) as other:
        ended, size = other.submit(team_before_and_after).result()
    torch.set_num_threads(threads)
    assert ended >= 2 and size == 3


async def test_a_stream_grows_into_the_sample_and_closing_it_ends_the_call(serve):
    request = SampleRequest(PROMPT, 30, seed=3)
    async with serve() as (sampler, _):
        *parts, last = [sample async for sample in sampler.sample_stream(request)]
        await sampler.forget()
        assert last == await sampler.sample(request) and len(parts) > 1
        for part in parts:
            size = len(part.token_ids)
            assert (part.token_ids, part.logprobs) == (last.token_ids[:size], last.logprobs[:size])

        before, stream = (
            sampler.counters.computed,
            sampler.sample_stream(replace(request, max_tokens=400)),
        )
        await anext(stream)
        await stream.aclose()
        await sampler.sample(request)
        assert sampler.counters.computed - before < 10

        stream = sampler.sample_stream(replace(request, max_tokens=400))
        await anext(stream)
        await sampler.close()
        with pytest.raises(FaultError, match="closed"):
            await anext(stream)


@pytest.mark.parametrize("family", ["llama", "qwen3_5"])
async def test_given_replies_are_scored_in_one_prefix_tree(serve, family):
    replies = [(7, 8, 9), (7, 8), (7, 8, 10, 11), (12,)]
    requests = [SampleRequest((*PROMPT, *ids), 1, 0, scored=len(ids)) for ids in replies]
    async with serve(family) as (sampler, model):
        *scored, drawn = await asyncio.gather(
            *map(sampler.sample, [*requests, SampleRequest(PROMPT, 3, 0)])
        )
        assert sampler.can_score and sampler.counters.computed <= len(PROMPT) + 6 + 2
    for sample, ids in zip([*scored, drawn], [*replies, drawn.token_ids], strict=True):
        assert sample.logprobs == pytest.approx(plain_logprobs(model, PROMPT, ids), abs=1e-4)
