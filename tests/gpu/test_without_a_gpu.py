"""The CUDA branches on a stand-in for the device: right values, on one device, and few waits."""

import random
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import pytest
import torch
from support.fake_cuda import fake_cuda
from support.forked import PROCESSES
from support.plain import gradients, make_learner, random_rows, stir, wavy_terms
from support.sampling import ModelWeights, largest_gap, perturb
from support.tiny_models import tiny_settings

from patchgym.models import attention
from patchgym.models.forest import Forest
from patchgym.models.loading import load_text_model
from patchgym.records import Sample, SampleRequest
from patchgym.sampling.settings import EmbeddedSettings
from patchgym.sampling.worker import Worker

pytestmark = pytest.mark.skipif(bool(torch.version.cuda), reason="needs a CPU build of torch")


def apart(work, *arguments):
    with ProcessPoolExecutor(1, PROCESSES) as pool:
        return pool.submit(work, *arguments).result()


def mixing_devices():
    with fake_cuda():
        return torch.ones(2, device="cuda") + torch.ones(2)


def test_the_stand_in_refuses_a_tensor_on_the_wrong_device():
    with pytest.raises(RuntimeError, match="two devices"):
        apart(mixing_devices)


def update(folder, lora, dtype):
    """The gradient's error against the CPU's, and the waits of a step on few and on many rows."""

    def gradient(learner):
        stir(learner).backward(wavy_terms(random_rows(1)))
        return torch.cat([each.cpu().flatten() for each in gradients(learner).values()])

    wanted, waits = gradient(make_learner(folder, lora=lora, head="both")), []
    with fake_cuda() as device:
        learner = make_learner(folder, lora=lora, head="both", device="cuda", dtype=dtype)
        error = (gradient(learner) - wanted).norm() / wanted.norm()
        before = learner.digest()
        for count in (3, 12):
            device.waits.clear()
            learner.backward(wavy_terms(random_rows(2, count)))
            learner.apply()
            waits.append(device.waits.total())
        assert learner.digest() != before
    return error.item(), waits


@pytest.mark.parametrize(
    ("family", "lora", "dtype", "tolerance"),
    [
        ("qwen3", True, "bfloat16", 0.1),
        ("qwen3_5", False, "float32", 1e-3),
        pytest.param("qwen3_moe", False, "float32", 1e-3, marks=pytest.mark.full),
    ],
)
def test_an_update_equals_the_cpus_and_waits_a_few_times(saved, family, lora, dtype, tolerance):
    error, (few, many) = apart(update, saved(family), lora, dtype)
    assert error < tolerance
    assert few == many <= 5


def sampling(folder):
    """The log-probs' gap after a publication, and the most waits in one step."""
    perturb(plain := load_text_model(tiny_settings(folder)), 0)
    requests = [SampleRequest((*range(20 + seed % 3), 7), 4, seed) for seed in range(6)]
    with fake_cuda() as device:
        worker, waits = Worker(EmbeddedSettings(), tiny_settings(folder, device="cuda")), []
        worker.load(ModelWeights(plain))
        drafts = list(map(worker.draft, requests))
        while running := [draft for draft in drafts if not draft.is_over]:
            device.waits.clear()
            worker.step(running)
            waits.append(device.waits.total())
    assert [draft.error for draft in drafts if draft.error] == []
    samples = [Sample(tuple(d.tokens), tuple(d.logprobs), d.finish, 0) for d in drafts]
    return largest_gap(plain, requests, samples), max(waits), worker.limits.cache_tokens


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5"])
def test_a_token_for_every_call_costs_two_waits_and_the_cache_fills_the_memory(saved, family):
    gap, waits, cache_tokens = apart(sampling, saved(family))
    assert gap < 1e-4 and waits == 2
    assert cache_tokens > 200_000


def test_attention_is_compiled_twice_whatever_the_lengths(monkeypatch):
    """Once for the first length, and once for all others. Only the kernel itself is left out."""
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    monkeypatch.setattr(attention, "_compiled_flex", attention._compiled_flex.__wrapped__)
    torch.compiler.reset()
    for length in [1, 128, 129, *random.Random(0).sample(range(257, 900), 5)]:
        forest, _ = Forest.grow([range(length)], [()])
        query, key = torch.randn(1, 4, length, 16), torch.randn(1, 2, length, 16)
        attention.by_flex_blocks(query, key, key.clone(), forest, 0.25)
    assert len(graphs) == 2
