"""The vLLM sampler against real servers, with tiny models. A server takes a minute to start."""

import asyncio
from contextlib import asynccontextmanager
from dataclasses import replace

import httpx
import psutil
import pytest
from safetensors.torch import load_file, save_file
from support.sampling import AdapterWeights, ModelWeights, largest_gap, perturb
from support.tiny_models import tiny_model, tiny_settings
from support.vllm_server import SIZES, vllm_python

from patchgym import plugins
from patchgym.errors import FaultError, InputError, PatchgymError
from patchgym.learner.settings import LearnerSettings
from patchgym.learner.terms import Row
from patchgym.models.families import family_of
from patchgym.models.loading import load_text_model
from patchgym.records import SampleRequest
from patchgym.sampling.vllm import server as servers
from patchgym.sampling.vllm.replica import Replica
from patchgym.sampling.vllm.server import Server
from patchgym.sampling.vllm.settings import VllmSettings
from patchgym.training.teacher import open_teacher

pytestmark = pytest.mark.full

REQUESTS = [
    SampleRequest(tuple(range(150)), 20, seed, temperature=temperature, episode=f"episode {seed}")
    for seed, temperature in enumerate([1, 0.6, 0, 1, 1, 1])
]


@asynccontextmanager
async def serving(model, **options):
    sampler = plugins.build("sampler", plugins.Choice(name="vllm", **options), model)
    await sampler.start()
    try:
        yield sampler
    finally:
        await sampler.close()


def owned(model, **options):
    return serving(model, python=str(vllm_python()), context=512, **options)


async def gap(sampler, model, version):
    samples = await asyncio.gather(*map(sampler.sample, REQUESTS))
    assert {(s.policy_version, len(s.token_ids), s.finish) for s in samples} == {
        (version, 20, "length")
    }
    return largest_gap(model, REQUESTS, samples)


def adapter_for(plain, seed):
    return AdapterWeights(plain, list(family_of(plain.config).lora_targets), seed)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tiny_model(tmp_path_factory.mktemp("llama"), **SIZES)
    (folder / "generation_config.json").write_text(
        '{"do_sample": true, "top_k": 2, "eos_token_id": 258}'
    )
    return tiny_settings(folder)


@pytest.fixture
def plain(llama):
    return load_text_model(llama)


@pytest.fixture(scope="module")
def url(llama, tmp_path_factory):
    """A running server. Each test finds it as the one before left it."""
    settings = VllmSettings(python=str(vllm_python()), context=512)
    server = Server(settings, llama, 0, tmp_path_factory.mktemp("server"))
    try:
        asyncio.run(Replica(server.url, server).wait_until_up())
        yield server.url
    finally:
        asyncio.run(server.stop())


async def test_samples_match_plain_transformers(llama, plain, url):
    async with serving(llama, urls=[f"{url}/v1/"]) as sampler:
        assert await gap(sampler, plain, 0) < 1e-4
        free = await sampler.sample(REQUESTS[0])
        stop = free.token_ids[5]
        stopped = await sampler.sample(replace(REQUESTS[0], stop_ids=(stop,)))
        assert stopped.token_ids == free.token_ids[: free.token_ids.index(stop) + 1]
        assert stopped.finish == "stop"
        long = [SampleRequest((seed,) * 500, 2, seed) for seed in range(24)]  # more than one step's
        assert largest_gap(plain, long, await asyncio.gather(*map(sampler.sample, long))) < 1e-4
        with pytest.raises(FaultError, match="400"):
            await sampler.sample(SampleRequest((1,) * 600, 1, 0))


async def test_a_stream_grows_into_the_sample_and_its_weights_are_confirmed(llama, plain, url):
    async def streamed(request):
        return [sample async for sample in sampler.sample_stream(request)]

    async with serving(llama, urls=[url]) as sampler:
        await sampler.publish(adapter := adapter_for(plain, 1), 1)
        *parts, last = await streamed(REQUESTS[0])
        assert last.token_ids == (await sampler.sample(REQUESTS[0])).token_ids and parts
        assert all(last.token_ids[: len(part.token_ids)] == part.token_ids for part in parts)
        assert largest_gap(adapter.model, REQUESTS[:1], [last]) < 1e-4
        stopped = await streamed(replace(REQUESTS[0], stop_ids=(last.token_ids[5],)))
        assert (stopped[-1].finish, stopped[-1].token_ids[-1]) == ("stop", last.token_ids[5])

        stream = sampler.sample_stream(replace(REQUESTS[0], max_tokens=350))
        await anext(stream)
        await stream.aclose()
        await sampler.forget()  # which vLLM refuses while a call runs

        await sampler.replicas[0].ask("/update_weight_version", {"new_version": "another"})
        with pytest.raises(FaultError, match="missed a publication"):
            await streamed(REQUESTS[0])


async def test_each_adapter_is_served_under_a_name_of_its_own(llama, plain, url, tmp_path):
    async with serving(llama, urls=[url], folder=tmp_path) as sampler:
        for seed, version in enumerate([1, 2, 2]):
            weights = adapter_for(plain, seed)
            await sampler.publish(weights, version)
            assert await gap(sampler, weights.model, version) < 1e-4
        assert await gap(sampler, plain, 2) > 0.05
        assert len(httpx.get(f"{url}/v1/models").json()["data"]) == 2
        assert len(list(tmp_path.rglob("*.safetensors"))) == 1
    assert not list(tmp_path.iterdir())


async def test_an_adapter_folder_is_version_zero(llama, plain, url, tmp_path):
    (weights := adapter_for(plain, 0)).save_adapter(tmp_path)
    async with serving(tiny_settings(tmp_path), urls=[url]) as sampler:
        assert await gap(sampler, weights.model, 0) < 1e-4


async def test_an_adapter_for_other_layers_is_refused(llama, plain, url):
    class Misnamed(AdapterWeights):
        def save_adapter(self, folder):
            super().save_adapter(folder)
            tensors = load_file(path := folder / "adapter_model.safetensors")
            save_file(
                {k.replace("layers.1", "text.1"): t.clone() for k, t in tensors.items()}, path
            )

    async with serving(llama, urls=[url]) as sampler:
        with pytest.raises(FaultError, match=r"has no layer for .* model\.text\.1"):
            await sampler.publish(Misnamed(plain, ["q_proj"], 0), 1)
        with pytest.raises(FaultError, match="version 1 was not published"):
            await sampler.sample(REQUESTS[0])


async def test_full_weights_are_streamed_a_bucket_at_a_time(llama, plain, url, tmp_path):
    class Watched(ModelWeights):
        def buckets(self, max_bytes):
            assert max_bytes == 128 << 20
            for bucket in super().buckets(max_bytes):
                assert not list(tmp_path.rglob("*.safetensors"))
                yield bucket

    async with serving(llama, urls=[url], folder=tmp_path) as sampler:
        for version in (1, 2):
            perturb(plain, version)
            assert await gap(sampler, plain, version - 1) > 0.05
            await sampler.publish(Watched(plain), version)
            assert await gap(sampler, plain, version) < 1e-4


async def test_a_failed_transfer_keeps_the_version_and_closes_sampling(llama, plain, url):
    class Partial(ModelWeights):
        def buckets(self, max_bytes):
            return (b for b in super().buckets(max_bytes) if "model.norm.weight" not in b)

    class Foreign(ModelWeights):
        def buckets(self, max_bytes):
            yield {"model.other.weight": self.model.model.norm.weight}

    async with serving(llama, urls=[url]) as sampler:
        for weights, cause in [
            (Partial(plain), "lacks 1 weights"),
            (Foreign(plain), "other"),
            (ModelWeights(plain, fail_after=3), "a rank is gone"),  # inside a fused layer
        ]:
            perturb(plain, 0)
            with pytest.raises(FaultError, match=cause):
                await sampler.publish(weights, 1)
            assert sampler.version == 0
            with pytest.raises(FaultError, match="version 1 was not published"):
                await sampler.sample(REQUESTS[0])
        perturb(plain, 1)
        await sampler.publish(ModelWeights(plain), 1)
        assert await gap(sampler, plain, 1) < 1e-4


async def test_a_new_run_starts_from_the_checkpoint_whatever_the_last_one_left(llama, plain, url):
    perturb(changed := load_text_model(llama), 0)
    async with serving(llama, urls=[url], colocated=True) as sampler:
        await sampler.publish(ModelWeights(changed), 1)
        await sampler.pause()
        with pytest.raises(FaultError):
            await sampler.publish(ModelWeights(changed, fail_after=3), 2)
    async with serving(llama, urls=[url]) as sampler:
        assert await gap(sampler, plain, 0) < 1e-4


async def test_a_publication_that_the_server_missed_is_detected(llama, plain, url, monkeypatch):
    async with serving(llama, urls=[url]) as sampler:
        ask = Replica.ask

        async def lossy(replica, path, *arguments, **options):
            return None if "weight" in path else await ask(replica, path, *arguments, **options)

        monkeypatch.setattr(Replica, "ask", lossy)
        await sampler.publish(ModelWeights(plain), 1)
        with pytest.raises(FaultError, match=r"patchgym-v0.*not patchgym-v1"):
            await sampler.sample(REQUESTS[0])


async def test_a_server_in_another_dtype_is_refused(llama, url):
    with pytest.raises(InputError, match="runs without --dtype bfloat16"):
        async with serving(llama.model_copy(update={"dtype": "bfloat16"}), urls=[url]):
            pass


async def test_owned_replicas_sleep_share_the_episodes_and_end(tmp_path, monkeypatch):
    model = tiny_settings(tiny_model(tmp_path, "qwen3", **SIZES), lora={"enabled": False})
    plain, before = load_text_model(model), set(psutil.Process().children(recursive=True))
    generate, visits = Replica.generate, set()

    def counted(replica, request, *arguments):
        visits.add((request.episode, replica.url))
        return generate(replica, request, *arguments)

    monkeypatch.setattr(Replica, "generate", counted)
    async with owned(model, replicas=2) as sampler:
        processes = set(psutil.Process().children(recursive=True)) - before
        listening = [c for p in processes for c in p.net_connections() if c.status == "LISTEN"]
        assert {connection.laddr.ip for connection in listening} == {"127.0.0.1"}
        assert await gap(sampler, plain, 0) < 1e-4
        await sampler.pause()
        assert all(
            httpx.get(f"{r.url}/is_sleeping").json()["is_sleeping"] for r in sampler.replicas
        )
        perturb(plain, 0)
        await sampler.publish(ModelWeights(plain), 1)
        assert await gap(sampler, plain, 1) < 1e-4
        assert len(visits) == len(REQUESTS) and len({url for _, url in visits}) == 2

        (process := sampler.replicas[0].server._process).kill()
        process.wait()
        with pytest.raises(PatchgymError, match="ended with status -9"):
            await sampler.forget()
    assert not psutil.wait_procs(processes, timeout=60)[1]


async def test_experts_are_published_to_a_tensor_parallel_server(tmp_path):
    folder = tiny_model(tmp_path, "qwen3_moe", **SIZES, moe_intermediate_size=64)
    model = tiny_settings(folder, lora={"enabled": False})  # with LoRA, vLLM's experts need CUDA
    plain = load_text_model(model)
    async with owned(model, tensor_parallel=2) as sampler:
        assert await gap(sampler, plain, 0) < 1e-4
        perturb(plain, 0)
        await sampler.publish(ModelWeights(plain), 1)
        assert await gap(sampler, plain, 1) < 1e-4


async def test_a_text_models_weights_reach_the_multimodal_class(tmp_path):
    heads = {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
    folder = tiny_model(tmp_path, "qwen3_5_multimodal", **SIZES, **heads)
    plain, noise = load_text_model(tiny_settings(folder)), 0.25  # the largest gap, in bfloat16
    uncached = [
        "--no-enable-prefix-caching"
    ]  # a delta net's cache needs chunks, and they need CUDA
    async with owned(tiny_settings(folder, dtype="bfloat16"), arguments=uncached) as sampler:
        assert await gap(sampler, plain, 0) < noise
        await sampler.publish(adapter := adapter_for(plain, 0), 1)
        assert await gap(sampler, adapter.model, 1) < noise < await gap(sampler, plain, 1)
        perturb(changed := load_text_model(tiny_settings(folder)), 0)
        await sampler.publish(ModelWeights(changed), 2)
        assert await gap(sampler, changed, 2) < noise < await gap(sampler, plain, 2)


async def test_a_server_teaches_as_the_same_model_does_here(llama, tmp_path, monkeypatch):
    ours = servers.arguments  # with them a server has no tokenizer, and a usual one has
    monkeypatch.setattr(
        servers, "arguments", lambda *given: [a for a in ours(*given) if a != "--tokens-only"]
    )
    rows = [Row(tuple(range(start, 259, 7)), tuple(range(5, 30))) for start in range(3)]
    other = tiny_model(tmp_path)
    (other / "tokenizer.json").write_text(
        (other / "tokenizer.json").read_text().replace("<|im_start|>", "<|begin|>")
    )
    # With LoRA enabled, vLLM's CPU build crashes on a prompt's log-probs.
    async with owned(tiny_settings(llama.name, lora={"enabled": False})) as sampler:
        url, scores = sampler.replicas[0].url, []
        for teacher in (url, llama.name):
            with open_teacher(teacher, llama, LearnerSettings()) as score:
                scores.append([value for each in score(rows) for value in each.logprobs.tolist()])
        with (
            pytest.raises(InputError, match="another vocabulary"),
            open_teacher(url, tiny_settings(other), LearnerSettings()),
        ):
            pass
    assert scores[0] == pytest.approx(scores[1], abs=1e-3)
