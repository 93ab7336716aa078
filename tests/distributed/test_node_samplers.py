"""Publication to several nodes. Plain objects stand in for Ray's actors, which test_ray.py runs."""

import asyncio
from pathlib import Path
from types import SimpleNamespace

import pytest

from patchgym import FaultError
from patchgym.records import SampleRequest, derive_seed

ray = pytest.importorskip("ray")

from patchgym.distributed.on_ray.node import Node, NodeSamplers  # noqa: E402


class AdapterReader:
    """Reads an adapter in a thread, as the vLLM sampler does."""

    def __init__(self, folder):
        self.folder, self.calls = folder, 0

    async def publish(self, weights, version):
        await asyncio.to_thread(weights.save_adapter, self.folder / str(version))
        if (self.folder / "refuse").exists():
            raise FaultError("sampler", "no such layer")

    async def sample(self, request):
        self.calls += 1


class Handle:
    def __init__(self, sampler):
        self._node = Node(Path.cwd())
        self._node._sampler = sampler

    def __getattr__(self, method):
        return SimpleNamespace(remote=getattr(self._node, method))


@pytest.fixture
def readers(tmp_path):
    return [AdapterReader(tmp_path / name) for name in "ab"]


@pytest.fixture
def samplers(readers, monkeypatch):
    monkeypatch.setattr(ray, "put", lambda piece: piece)  # the real one would start Ray
    return NodeSamplers([Handle(reader) for reader in readers], None, None)


async def test_an_adapter_reaches_every_node_and_any_refusal_is_raised(samplers, readers):
    weights = SimpleNamespace(is_adapter=True, save_adapter=lambda at: (at / "a").write_text("1"))
    await samplers.publish(weights, 1)
    assert [(reader.folder / "1" / "a").read_text() for reader in readers] == ["1", "1"]
    (readers[1].folder / "refuse").touch()
    with pytest.raises(FaultError, match="no such layer"):
        await samplers.publish(weights, 2)


async def test_an_episode_stays_with_one_node_and_probes_reach_them_all(samplers, readers):
    for version in range(16):
        await samplers.sample(SampleRequest((1,), 1, derive_seed(version), episode="000001.0"))
    assert sorted(reader.calls for reader in readers) == [0, 16]
    for version in range(16):
        await samplers.sample(SampleRequest((1,), 1, derive_seed("probe", version)))
    assert all(reader.calls not in (0, 16) for reader in readers)
