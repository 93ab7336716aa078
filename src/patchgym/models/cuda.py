"""What keeps this machine's GPUs from working, or from working fast. Each answer has its remedy."""

import ctypes
import importlib.util
import os
import shutil
import sysconfig
from collections.abc import Iterator
from pathlib import Path

import torch

_DELTA_NET_KERNELS = {"fla": "flash-linear-attention", "causal_conv1d": "causal-conv1d"}


def driver_version() -> tuple[int, int] | None:
    """The newest CUDA that NVIDIA's driver runs, if there is a driver."""
    version = ctypes.c_int()
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return None
    return (version.value // 1000, version.value % 1000 // 10) if version.value else None


def why_no_cuda() -> str:
    """For a machine on which torch finds no device."""
    if not (driver := driver_version()):
        return "this machine has no NVIDIA driver. Install one, or start the container with --gpus"
    runs = "CUDA {}.{}".format(*driver)
    if not (built := torch.version.cuda):
        return f"torch {torch.__version__} is built without CUDA. Install a build for {runs}"
    if int(built.partition(".")[0]) > driver[0]:  # any driver of the same major version will do
        return (
            f"torch {torch.__version__} is built for CUDA {built}, and the driver runs only "
            f"{runs}. Upgrade the driver, or install a build of torch for {runs}"
        )
    return "torch sees no CUDA device. Check `nvidia-smi` and CUDA_VISIBLE_DEVICES"


def missing_for_triton() -> Iterator[str]:
    """Attention runs in Triton kernels, and Triton compiles a launcher for each in C."""
    if not importlib.util.find_spec("triton"):
        yield "Triton (it comes with a CUDA build of torch: install that again)"
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if not any(map(shutil.which, compilers)):
        yield f"the C compiler {compilers[0]} (sudo apt-get install build-essential)"
    if not Path(sysconfig.get_path("include", "posix_prefix"), "Python.h").is_file():
        yield f"Python.h (sudo apt-get install python{sysconfig.get_python_version()}-dev)"


def missing_delta_net_kernels() -> list[str]:
    """As pip names them."""
    return [name for each, name in _DELTA_NET_KERNELS.items() if not importlib.util.find_spec(each)]
