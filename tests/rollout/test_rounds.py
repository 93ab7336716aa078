import asyncio
from types import SimpleNamespace

from patchgym.records import Sample, SampleRequest
from patchgym.rollout.actors import Rounds


async def test_a_round_is_sorted_and_looks_at_each_call_only_a_few_times():
    sent, looks = [], []

    class Watched(SampleRequest):
        def __getattribute__(self, name):
            looks.append(name)
            return super().__getattribute__(name)

    async def sample(request):
        sent.append(request.seed)
        return Sample((1,), (0.0,), "stop", 0)

    async def episode(number):
        with rounds.seat(f"{number:03}"):
            for _ in range(100 - number):  # they arrive one by one, the last first
                await asyncio.sleep(0)
            await rounds.sample(Watched((1,), 1, seed=number, episode=f"{number:03}"))

    rounds = Rounds(SimpleNamespace(sample=sample))
    await asyncio.gather(*map(episode, range(100)))
    assert sent == list(range(100)) and len(looks) < 10 * 100
