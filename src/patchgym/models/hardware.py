"""Chooses device, precision and threads from the machine, and sets the process up for them."""

import ctypes
import logging
import math
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import psutil
import torch

from patchgym import concurrency
from patchgym.errors import InputError
from patchgym.models.cuda import driver_version, why_no_cuda
from patchgym.models.settings import ModelSettings

log = logging.getLogger(__name__)

_CGROUP = Path("/sys/fs/cgroup")
_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8  # from glibc's malloc.h


def resolve_hardware(settings: ModelSettings) -> ModelSettings:
    """The same settings, with a definite device, dtype and number of threads."""
    device = _best_device() if settings.device == "auto" else settings.device
    if device != "cpu" and not torch.cuda.is_available():
        raise InputError(
            f'model.device is {device!r}, but {why_no_cuda()}; or set model.device = "cpu"'
        )
    if device != "cpu" and (torch.device(device).index or 0) >= torch.cuda.device_count():
        raise InputError(
            f"model.device is {device!r}, but torch sees {torch.cuda.device_count()} CUDA "
            "devices. Name one of them"
        )
    dtype = _best_dtype(device) if settings.dtype == "auto" else settings.dtype
    threads = settings.threads or _usable_cores()
    return settings.model_copy(update={"device": device, "dtype": dtype, "threads": threads})


def apply_hardware(settings: ModelSettings, deterministic: bool) -> ModelSettings:
    """Set threads, allocator and kernels for the whole process. Returns the resolved settings."""
    settings = resolve_hardware(settings)
    torch.set_num_threads(settings.threads or 1)
    if settings.device == "cpu":
        _keep_freed_memory()  # the CPU kernels in use are deterministic as they are
    else:
        if deterministic:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(deterministic, warn_only=True)
        # cuDNN compiles its attention anew for each shape, and so for each sampled token.
        torch.backends.cuda.enable_cudnn_sdp(False)
    return settings


@contextmanager
def without_denormals() -> Iterator[None]:
    """Sharp attention makes many, and Intel's processors take a hundred times as long over one.

    The mode is a thread's own, and OpenMP's threads get it as they start.
    """
    concurrency.release_math_threads()
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(False)
        concurrency.release_math_threads()


def return_freed_memory() -> None:
    """To the system. Using it again then costs page faults, so this is not for every step."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def free_gpu_bytes(device: torch.device) -> int:
    """With what torch's allocator keeps for reuse."""
    kept = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + kept


def torch_dtype(settings: ModelSettings) -> torch.dtype:
    return getattr(torch, resolve_hardware(settings).dtype)


@cache  # so that it warns once
def _best_device() -> str:
    if torch.cuda.is_available():
        return "cuda"
    if driver_version() and os.environ.get("CUDA_VISIBLE_DEVICES") != "":
        log.warning("using the CPU, because %s", why_no_cuda())
    return "cpu"


def _best_dtype(device: str) -> str:
    if device != "cpu":
        return "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float16"
    # Without these instructions bfloat16 is emulated, at a tenth of float32's speed or less.
    features = torch.cpu.get_capabilities()
    return "bfloat16" if features.get("avx512_bf16") or features.get("amx_bf16") else "float32"


def _usable_cores() -> int:
    if (chosen := os.environ.get("OMP_NUM_THREADS", "")).isdecimal() and int(chosen):
        return int(chosen)
    cores = os.cpu_count() or 1
    if cores > 4:  # a second thread on a core slows large matrix products
        cores = psutil.cpu_count(logical=False) or cores
    cores = min(cores, concurrency.cores())
    with suppress(OSError, ValueError):  # no cgroup, or no quota
        quota, period = map(int, (_CGROUP / "cpu.max").read_text().split())
        cores = min(cores, math.ceil(quota / period))
    return max(1, cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


def _keep_freed_memory() -> None:
    """By default glibc unmaps each large tensor, and the next one pays for fresh pages."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_ARENA_MAX, 1)  # so that the sampler and the learner reuse the same pages
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
