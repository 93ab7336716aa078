"""What needs no real vLLM: settings, the command line, and the life of the server's process."""

import asyncio
import json
import signal
import subprocess
import sys
import time

import httpx
import psutil
import pytest
from support.tiny_models import tiny_model, tiny_settings

from patchgym.errors import FaultError, InputError, PatchgymError
from patchgym.models.settings import ModelSettings
from patchgym.records import SampleRequest
from patchgym.sampling.vllm import replica as replica_module
from patchgym.sampling.vllm.replica import Replica
from patchgym.sampling.vllm.sampler import VllmSampler
from patchgym.sampling.vllm.server import arguments, environment
from patchgym.sampling.vllm.settings import VllmSettings

ON_GPU = ModelSettings(name="Qwen/Qwen3-0.6B", device="cuda", dtype="bfloat16")
URL = "http://127.0.0.1:8000"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_settings(tiny_model(tmp_path_factory.mktemp("model")))


def stand_in(folder, script):
    """A program in place of the server's interpreter."""
    (path := folder / "a python").write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)
    return str(path)


@pytest.mark.parametrize(
    ("table", "words"),
    [
        ({"urls": [URL], "replicas": 2}, "replicas is for servers that the run starts"),
        ({"urls": ["localhost:8000"]}, "urls.0"),
        ({"devices": [4, 5, 6], "tensor_parallel": 2}, "2 different devices"),
        ({"devices": [4, 4], "replicas": 2}, "2 different devices"),
        ({"tensor_paralel": 2}, "did you mean 'tensor_parallel'"),
    ],
)
def test_bad_settings_are_explained(table, words):
    with pytest.raises(InputError, match=words):
        VllmSettings.check(table, "sampler")


def test_replicas_get_their_own_devices_and_none_of_the_trainers_variables(monkeypatch):
    for name in ("MODAL_TOKEN_ID", "WANDB_API_KEY", "RANK", "MASTER_ADDR", "PYTHONPATH"):
        monkeypatch.setenv(name, "the trainer's")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,3,4,5,6,7")
    for devices, expected in [((), ["2,3", "4,5"]), ((2, 3, 4, 5), ["4,5", "6,7"])]:
        settings = VllmSettings(tensor_parallel=2, replicas=2, devices=devices)
        found = [environment(settings, ON_GPU, replica) for replica in (0, 1)]
        assert [variables["CUDA_VISIBLE_DEVICES"] for variables in found] == expected
        assert "the trainer's" not in found[0].values()
    with pytest.raises(InputError, match="lists only 6"):
        environment(VllmSettings(devices=(6,)), ON_GPU, 0)


def test_only_a_colocated_server_sleeps_and_leaves_room():
    colocated = {"--enable-sleep-mode", "--gpu-memory-utilization=0.4"}
    assert colocated <= set(arguments(VllmSettings(), ON_GPU))
    assert not colocated & set(arguments(VllmSettings(devices=(1,)), ON_GPU))


async def test_a_call_beyond_the_context_stops_the_run():
    with pytest.raises(InputError, match=r"9 tokens exceeds 8; raise sampler\.context"):
        await VllmSampler(VllmSettings(context=8), ON_GPU).sample(SampleRequest((1,) * 5, 4, 0))


async def test_a_refused_cache_reset_is_a_fault(monkeypatch):
    """A stand-in gives the refusal, which a real server gives only under another client's load."""
    monkeypatch.setattr(replica_module, "_RESET_WAIT_S", 0)
    refusing = httpx.MockTransport(lambda _: httpx.Response(200, json={"success": False}))
    replica = Replica(URL)
    replica._client = httpx.AsyncClient(base_url=URL, transport=refusing)
    with pytest.raises(FaultError, match="would not drop its prefix cache"):
        await replica.reset_cache()


@pytest.mark.parametrize(
    ("script", "kind", "words"),
    [
        (f'exec {sys.executable} -S "$@"', InputError, "vLLM is not installed"),
        ("echo 'ValueError: no memory'; seq 50; exit 7", PatchgymError, "(?s)status 7.*no memory"),
        (None, InputError, "sampler.python: .* is no program"),
    ],
)
async def test_a_server_that_cannot_start_is_explained(model, tmp_path, script, kind, words):
    python = stand_in(tmp_path, script) if script else str(tmp_path / "absent")
    with pytest.raises(kind, match=words):
        await VllmSampler(VllmSettings(python=python, folder=tmp_path), model).start()
    assert not list(tmp_path.glob("patchgym-*"))


def stubborn(folder):
    """A server that never comes up, and that ignores SIGTERM, as does its worker."""
    pids = folder / "pids"
    return stand_in(folder, f"trap '' TERM; sleep 600 & echo $$ $! >{pids}; wait"), pids


def processes_in(pids):
    deadline = time.monotonic() + 60
    while not (pids.exists() and pids.read_text()) and time.monotonic() < deadline:
        time.sleep(0.05)
    return [psutil.Process(int(pid)) for pid in pids.read_text().split()]


def survivors(processes):
    alive = psutil.wait_procs(processes, timeout=30)[1]
    return [process for process in alive if process.status() != psutil.STATUS_ZOMBIE]


async def test_a_cancelled_start_leaves_nothing(model, tmp_path, monkeypatch):
    monkeypatch.setattr("patchgym.sampling.vllm.server._GRACE_S", 0.1)
    python, pids = stubborn(tmp_path)
    sampler = VllmSampler(VllmSettings(python=python, folder=tmp_path), model)
    starting = asyncio.create_task(sampler.start())
    processes = await asyncio.to_thread(processes_in, pids)
    starting.cancel()
    with pytest.raises(asyncio.CancelledError):
        await starting
    assert not survivors(processes)
    assert not list(tmp_path.glob("patchgym-*"))


def test_the_server_ends_when_the_trainer_is_killed(model, tmp_path):
    python, pids = stubborn(tmp_path)
    (scratch := tmp_path / "scratch").mkdir()
    code = f"""
import pathlib, time
from patchgym.models.settings import ModelSettings
from patchgym.sampling.vllm.server import Server, VllmSettings
model = ModelSettings(**{json.dumps({"name": model.name, "device": "cpu"})})
server = Server(VllmSettings(python={python!r}), model, 0, pathlib.Path({str(scratch)!r}))
time.sleep(600)
"""
    with subprocess.Popen([sys.executable, "-c", code]) as trainer:
        try:
            processes = processes_in(pids)
        finally:
            trainer.send_signal(signal.SIGKILL)
    assert not survivors(processes)
    assert not scratch.exists()
