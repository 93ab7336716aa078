"""Growing episodes in a cache that cannot hold them all: the tokens that go through the model.

The sampler is the real one, on a tiny model. The ideal computes each token of each episode once.
"""

import asyncio
import tempfile
from pathlib import Path

from benchmarks.growth.meter import Figures, apart
from benchmarks.growth.models import tiny
from patchgym.records import SampleRequest
from patchgym.sampling.admission import Admission
from patchgym.sampling.embedded import EmbeddedSampler
from patchgym.sampling.settings import EmbeddedSettings

EPISODES, TURNS, GROWTH, SAMPLED = 32, 20, 760, 2
CACHE_TOKENS = 131_072  # about what a GPU of 24 GB has room for beside Qwen3-0.6B's learner


def measure() -> Figures:
    return apart(_measure)


def _measure() -> Figures:
    with tempfile.TemporaryDirectory() as scratch:
        sampler = EmbeddedSampler(EmbeddedSettings(cache_tokens=CACHE_TOKENS), tiny(Path(scratch)))
        asyncio.run(_play(sampler))
    computed, ideal = sampler.counters.computed, EPISODES * TURNS * GROWTH
    return {"computed": computed, "ideal": ideal, "ratio": round(computed / ideal, 2)}


async def _play(sampler: EmbeddedSampler) -> None:
    admission = Admission(sampler)

    async def episode(number: int) -> None:
        with admission.seat(number, calls=48, context=32768) as seat:
            tokens: tuple[int, ...] = ()
            for turn in range(TURNS):
                tokens += (number,) * (GROWTH - SAMPLED)
                tokens += (await seat.sample(SampleRequest(tokens, SAMPLED, turn))).token_ids

    await sampler.start()
    await asyncio.gather(*map(episode, range(EPISODES)))
    await sampler.close()
