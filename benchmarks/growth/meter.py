"""CPU time and peak memory, in a process that has done nothing else.

CPU time, on one thread, because the figures should hold on a busy machine.
"""

import ctypes
import gc
import multiprocessing
import os
import re
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

Figures = dict[str, Any]

# Imported once, by the process from which the measured ones are forked.
_SLOW_IMPORTS = [
    "patchgym.training.launch",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.qwen3_5.modeling_qwen3_5",
]


def apart(work: Callable[..., Figures], *arguments: Any) -> Figures:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_SLOW_IMPORTS)
    with ProcessPoolExecutor(1, context, initializer=_one_thread) as pool:
        return pool.submit(work, *arguments).result()


@contextmanager
def metered(figures: Figures, phase: str) -> Iterator[None]:
    """Note the block's CPU time, and how far resident memory rose above its start."""
    gc.collect()
    with suppress(AttributeError):  # memory that glibc has kept would hide as much new use
        ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, began = _resident_mb("VmRSS"), time.process_time()
    yield
    figures[f"{phase}_cpu_s"] = round(time.process_time() - began, 4)
    figures[f"{phase}_mb"] = round(_resident_mb("VmHWM") - before, 1)


def tenfold(work: Callable[[int], Figures], size: int) -> Figures:
    """The figures at `size` and at ten times that. Growth of 10 is in step with the work."""
    small, large = apart(work, size), apart(work, 10 * size)
    growth = {key: round(large[key] / small[key], 1) for key in small if small[key] > 0}
    return {"small": small, "large": large, "growth": growth}


def _one_thread() -> None:
    os.environ |= {"OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}


def _resident_mb(field: str) -> float:
    [kib] = re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kib) * 1024 / 1e6
