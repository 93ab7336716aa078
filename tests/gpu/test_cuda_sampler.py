"""The embedded sampler on CUDA. tests/sampling has the same checks, and more, on the CPU."""

import asyncio

import pytest
import torch
from support.sampling import ModelWeights, largest_gap, perturb
from support.tiny_models import FAMILIES, tiny_model, tiny_settings

from patchgym.models.loading import load_text_model
from patchgym.records import SampleRequest
from patchgym.sampling.embedded import EmbeddedSampler
from patchgym.sampling.settings import EmbeddedSettings

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA"),
]


@pytest.mark.parametrize(("dtype", "limit"), [("float32", 1e-3), ("bfloat16", 0.25)])
@pytest.mark.parametrize("family", FAMILIES)
def test_samples_match_plain_transformers(tmp_path, family, dtype, limit):
    settings = tiny_settings(tiny_model(tmp_path, family), device="cuda", dtype=dtype)
    plain = load_text_model(settings)
    perturb(plain, 0)
    stem = tuple(range(200))
    requests = [
        SampleRequest((*stem[:length], 7, 7), 8, seed)
        for length in (200, 131, 3)
        for seed in range(4)
    ]

    async def twice():
        sampler = EmbeddedSampler(EmbeddedSettings(chunk_tokens=150), settings)
        await sampler.start()
        rounds = []
        for _ in range(2):
            await sampler.pause()
            await sampler.publish(ModelWeights(plain), 1)
            rounds.append(await asyncio.gather(*map(sampler.sample, requests)))
        await sampler.close()
        return rounds

    first, second = asyncio.run(twice())
    assert largest_gap(plain, requests, first) < limit
    assert first == second
