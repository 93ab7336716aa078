"""What a side of a comparison is given, and how it is timed. Standard library only."""

import json
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

REPEATS = 3
ENOUGH_S = 120

Result = dict[str, Any]
"""`seconds` lists the time of each run. The rest is evidence for the workload's check."""


@dataclass(frozen=True)
class Bench:
    """The same for every side."""

    model: str
    device: str
    dtype: str
    threads: int
    folder: str
    shrink: int = 1
    """Divides the token counts, so that a test can run the workloads."""
    installs: bool = True
    """Whether a missing peer is installed. If not, the others must do."""

    def path(self, name: str) -> Path:
        return Path(self.folder, name)

    def tokens(self, count: int) -> int:
        return max(2, count // self.shrink)

    @property
    def tolerance(self) -> float:
        """For a relative difference that only rounding should cause."""
        return 2e-3 if self.dtype == "float32" else 0.15


def is_enough(seconds: list[float]) -> bool:
    return len(seconds) >= REPEATS or sum(seconds) > ENOUGH_S


def timed(work: Callable[[], object]) -> list[float]:
    seconds: list[float] = []
    while not is_enough(seconds):
        began = now()
        work()
        seconds.append(now() - began)
    return seconds


def now() -> float:
    if cuda := _cuda():
        cuda.synchronize()
    return time.perf_counter()


def _cuda() -> Any:
    torch = sys.modules.get("torch")
    return torch.cuda if torch and torch.cuda.is_initialized() else None


def _main(side: str, given: str, out: str) -> None:
    module, _, function = side.partition(":")
    result = getattr(import_module(module), function)(Bench(**json.loads(given)))
    # Unlike getrusage, this does not inherit the parent's peak.
    status = Path("/proc/self/status").read_text()
    result["peak_bytes"] = int(status.partition("VmHWM:")[2].split()[0]) * 1024
    if cuda := _cuda():
        result["peak_gpu_bytes"] = cuda.max_memory_allocated()
    Path(out).write_text(json.dumps(result))


if __name__ == "__main__":
    _main(*sys.argv[1:])
