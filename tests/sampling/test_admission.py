"""Growing episodes on the real tree engine, in a cache that holds a quarter of them."""

import asyncio

import pytest
from support.tiny_models import tiny_settings

from patchgym.records import SampleRequest
from patchgym.sampling.admission import Admission
from patchgym.sampling.embedded import EmbeddedSampler
from patchgym.sampling.settings import EmbeddedSettings

EPISODES, TURNS, GROWTH = 16, 8, 12


async def computed(model, admits):
    """As a multiple of the tokens that the episodes hold in the end."""
    whole = TURNS * GROWTH
    settings = EmbeddedSettings(cache_tokens=EPISODES * whole // 4)
    sampler = EmbeddedSampler(settings, tiny_settings(model))
    admission = Admission(sampler)

    async def episode(number):
        with admission.seat(number, TURNS, 4096) as seat:
            tokens = ()
            for turn in range(TURNS):
                tokens += (number,) * (GROWTH - 2)
                drawn = await (seat if admits else sampler).sample(SampleRequest(tokens, 2, turn))
                tokens += drawn.token_ids

    await sampler.start()
    await asyncio.gather(*map(episode, range(EPISODES)))
    await sampler.close()
    return sampler.counters.computed / (EPISODES * whole)


@pytest.mark.parametrize(("admits", "least", "most"), [(False, 2, 9), (True, 0.9, 1.3)])
async def test_the_cache_thrashes_unless_whole_episodes_are_admitted(model, admits, least, most):
    assert least < await computed(model, admits) < most
