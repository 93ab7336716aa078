"""What this machine can do, and the command that adds what it lacks."""

import importlib.metadata
import shutil
from typing import Any

import psutil
import torch

from patchgym.errors import PatchgymError, install_command
from patchgym.languages.registry import language_named, language_names
from patchgym.models.cuda import missing_delta_net_kernels, missing_for_triton, why_no_cuda
from patchgym.models.hardware import resolve_hardware
from patchgym.models.settings import ModelSettings
from patchgym.records import SandboxSpec
from patchgym.sampling.vllm.installing import HOW_TO_INSTALL, find_vllm
from patchgym.sandbox.pool import Sandboxes

EXTRAS = ("vllm", "ray", "modal", "wandb")


def get_device_info() -> dict[str, Any]:
    """The devices, and the device, dtype and threads that a run would choose."""
    chosen, cuda = resolve_hardware(ModelSettings()), torch.cuda.is_available()
    return {
        "cuda_available": cuda,
        "cuda_device_count": torch.cuda.device_count(),
        "cuda_device_name": torch.cuda.get_device_name() if cuda else None,
        "device": chosen.device,
        "dtype": chosen.dtype,
        "threads": chosen.threads,
        "memory_gb": round(psutil.virtual_memory().total / 2**30, 1),
        "torch": torch.__version__,
    }


def gpu_memories() -> list[float]:
    """In GiB, for each visible GPU."""
    usable = resolve_hardware(ModelSettings()).device != "cpu"
    devices = range(torch.cuda.device_count() if usable else 0)
    return [torch.cuda.get_device_properties(index).total_memory / 2**30 for index in devices]


async def examine() -> dict[str, Any]:
    """Each part is `{"ok": bool, "detail": its version, or its remedy}`."""
    return {
        "devices": get_device_info(),
        "gpu": _gpu_parts(),
        "sandboxes": {
            "bubblewrap": await _try_default_sandbox(),
            "docker": _program("docker", "docker.io", "client found; its engine was not contacted"),
        },
        "programs": {"git": _program("git", "git", "found"), **_toolchains()},
        "extras": {extra: _extra(extra) for extra in EXTRAS},
    }


def _gpu_parts() -> dict[str, Any]:
    if not torch.cuda.is_available():
        return {"cuda": {"ok": False, "detail": why_no_cuda()}}
    tools, kernels = " and ".join(missing_for_triton()), " ".join(missing_delta_net_kernels())
    remedy = kernels and f"Qwen3.5 and Qwen3.8 are slow until you run: pip install {kernels}"
    return {
        "cuda": {"ok": True, "detail": torch.version.cuda},
        "triton": {"ok": not tools, "detail": tools or "found, with a C compiler and Python.h"},
        "delta_net": {"ok": not kernels, "detail": remedy or "found its fast kernels"},
    }


async def _try_default_sandbox() -> dict[str, Any]:
    try:
        async with Sandboxes() as sandboxes, sandboxes.lease(SandboxSpec()) as sandbox:
            result = await sandbox.run("true")
    except PatchgymError as error:
        return {"ok": False, "detail": str(error)}
    return {"ok": result.status == 0, "detail": result.output or "started one and ran a command"}


def _program(name: str, package: str, found: str) -> dict[str, Any]:
    there = shutil.which(name) is not None
    return {"ok": there, "detail": found if there else f"run: sudo apt-get install {package}"}


def _toolchains() -> dict[str, Any]:
    report = {}
    for language in language_names():
        for program in language_named(language).programs:
            place = shutil.which(program.name)
            detail = place or f"only {language} projects need it; {program.remedy}"
            report[program.name] = {"ok": place is not None, "detail": detail}
    return report


def _extra(name: str) -> dict[str, Any]:
    if name == "vllm":
        python = find_vllm()
        return {"ok": python is not None, "detail": python or HOW_TO_INSTALL}
    try:
        return {"ok": True, "detail": importlib.metadata.version(name)}
    except importlib.metadata.PackageNotFoundError:
        return {"ok": False, "detail": f"in the patchgym checkout, run: {install_command(name)}"}
