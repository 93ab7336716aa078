"""Starts vLLM servers that end with the run, however it ends."""

import asyncio
import json
import os
import re
import shutil
import signal
import socket
import subprocess
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from patchgym.errors import InputError, PatchgymError
from patchgym.models.locating import ADAPTER_CONFIG, locate_model
from patchgym.models.settings import ModelSettings
from patchgym.sampling.vllm.installing import HOW_TO_INSTALL
from patchgym.sampling.vllm.settings import VllmSettings
from patchgym.sandbox.variables import allowed

# torchrun's variables stay out, or vLLM would join the trainer's process group.
_INHERITED = (
    "PATH", "HOME", "LANG", "TMPDIR", "XDG_CACHE_HOME", "LD_LIBRARY_PATH", "OMP_NUM_THREADS",
    "CUDA_*", "NCCL_*", "TRITON_*", "VLLM_*", "HF_*", "SSL_CERT_FILE", "HTTPS_PROXY", "NO_PROXY",
)  # fmt: skip
_FIXED = {
    "VLLM_SERVER_DEV_MODE": "1",  # the endpoints for sleep and weight updates
    "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}
_ON_CPU = {"VLLM_CPU_KVCACHE_SPACE": "2", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
_GRACE_S = 5
_LOGGED_ERROR = re.compile(r"(?:^|(?<= ))(?:[\w.]+Error|error): .*", re.MULTILINE)

# Standard input is a pipe from the trainer, so it ends when the trainer does, also by kill -9.
# A watcher in the server's process group then ends that group, and removes the folder in $0.
_GUARDED = f"""
exec 3<&0
(trap '' TERM; read -r _ <&3; kill -TERM 0; sleep {_GRACE_S}; rm -rf -- "$0"; kill -KILL 0) &
exec "$@" </dev/null 3<&-
"""


class Server:
    """One replica, on a loopback port. `folder` is the run's scratch folder for its servers."""

    def __init__(
        self, settings: VllmSettings, model: ModelSettings, replica: int, folder: Path
    ) -> None:
        python = settings.interpreter()
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        self.url = f"http://127.0.0.1:{port}"
        self._log = folder / f"server-{replica}.log"
        if not replica:
            shutil.copy(Path(__file__).with_name("extension.py"), folder / "patchgym_extension.py")
        variables = environment(settings, model, replica) | {"PYTHONPATH": str(folder)}
        variables["PATH"] = os.pathsep.join(
            [str(Path(python).parent), variables.get("PATH", os.defpath)]
        )
        # -P keeps the current folder off the server's import path.
        command = [python, "-P", "-m", "vllm.entrypoints.openai.api_server"]
        command += [*arguments(settings, model), "--host=127.0.0.1", f"--port={port}"]
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(
                ["/bin/sh", "-c", _GUARDED, str(folder), *command],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=subprocess.STDOUT,
                env=variables,
                start_new_session=True,
            )

    def check_alive(self) -> None:
        if (status := self._process.poll()) is not None:
            raise self.failure(f"ended with status {status}")

    def failure(self, what: str) -> PatchgymError:
        """No FaultError, as a retry cannot help. It quotes the log's first errors, the causes."""
        log = self._log.read_text(errors="replace")
        if "No module named 'vllm'" in log:
            return InputError(f"vLLM is not installed. {HOW_TO_INSTALL}")
        grave = "\n".join(line for line in log.splitlines() if " WARNING " not in line)
        lines = list(dict.fromkeys(_LOGGED_ERROR.findall(grave)))[:5] or log.splitlines()[-10:]
        said = "\n".join(line[:500] for line in lines)
        return PatchgymError(f"the vLLM server {what}. It said:\n{said}")

    async def stop(self) -> None:
        try:
            self._process.terminate()
            with suppress(subprocess.TimeoutExpired):
                await asyncio.to_thread(self._process.wait, _GRACE_S)
        finally:
            with suppress(ProcessLookupError):  # the watcher has kept the group's id taken
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.communicate()


def needs_lora(model: ModelSettings) -> bool:
    return model.lora.enabled or locate_model(model).adapter is not None


def arguments(settings: VllmSettings, model: ModelSettings) -> list[str]:
    source, on_gpu = locate_model(model), model.device != "cpu"
    tunable = {
        "max-model-len": settings.context,
        "gpu-memory-utilization": on_gpu
        and (settings.gpu_memory or (0.4 if settings.sleeps else 0.9)),
        "enforce-eager": not on_gpu,
        "no-enable-chunked-prefill": not on_gpu,  # on a CPU, a seeded call in chunks crashes it
        "max-num-seqs": on_gpu and 128,  # its cache must hold a delta net state for each call
        "enable-prefix-caching": True,
        "language-model-only": True,
        "disable-uvicorn-access-log": True,
    }
    required = {
        "model": source.base,
        "revision": source.revision,
        "dtype": model.dtype,
        "tensor-parallel-size": settings.tensor_parallel,
        "tokens-only": True,
        "generation-config": "vllm",
        "logprobs-mode": "processed_logprobs",
        "worker-extension-cls": "patchgym_extension.Extension",
        "weight-transfer-config": json.dumps({"backend": "patchgym"}),
        "enable-sleep-mode": on_gpu and settings.sleeps,
        "enable-lora": needs_lora(model),
        "max-lora-rank": needs_lora(model) and _lora_rank(model, source.adapter),
    }
    return [*_flags(tunable), *settings.arguments, *_flags(required)]  # the last one wins


def environment(settings: VllmSettings, model: ModelSettings, replica: int) -> dict[str, str]:
    variables = allowed(os.environ, _INHERITED) | _FIXED
    if model.device == "cpu":
        return _ON_CPU | variables | {"OMP_NUM_THREADS": str(model.threads or 1)}
    size = settings.tensor_parallel
    devices = (settings.devices or range(size * settings.replicas))[replica * size :][:size]
    visible = variables.get("CUDA_VISIBLE_DEVICES", "").replace(",", " ").split()
    if visible and max(devices) >= len(visible):
        raise InputError(
            f"vLLM needs CUDA device {max(devices)}, but CUDA_VISIBLE_DEVICES lists only "
            f"{len(visible)}; change sampler.devices, tensor_parallel or replicas"
        )
    chosen = [visible[device] if visible else str(device) for device in devices]
    return variables | {"CUDA_VISIBLE_DEVICES": ",".join(chosen)}


def _flags(values: Mapping[str, object]) -> list[str]:
    return [f"--{k}" if value is True else f"--{k}={value}" for k, value in values.items() if value]


def _lora_rank(model: ModelSettings, adapter: Path | None) -> int:
    rank = model.lora.rank
    if adapter:
        rank = max(rank, json.loads((adapter / ADAPTER_CONFIG).read_bytes())["r"])
    if rank > _LORA_RANKS[-1]:
        raise InputError(f"vLLM serves LoRA ranks up to {_LORA_RANKS[-1]}; lower model.lora.rank")
    return next(size for size in _LORA_RANKS if size >= rank)
