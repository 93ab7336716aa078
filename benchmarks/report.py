"""Runs workloads by name, and holds their figures against the targets."""

import json
import platform
import sys
import time
from importlib import import_module
from importlib.metadata import distributions
from typing import Any

import torch

from benchmarks import growth, subject
from benchmarks.compare import BenchError
from benchmarks.peak import matrix_peak
from benchmarks.side import Bench

# Each with the function that measures it, and the speed-up that it aims for.
WORKLOADS = {
    "grpo_step": ("grpo_step:measure", 9),
    "repair_step": ("repair_step:measure", 12),
    "agent_update": ("agent_update:measure", 7),
    "agent_update_merged": ("agent_update:measure_merged", 2.5),
    "sampling": ("sampling:measure", 3),
    "sft": ("sft:measure", 2),
    "episodes": ("episodes:measure", 3),
    "planting": ("planting:measure", 5),
    "async": ("overlap:measure", 1.5),
}
NAMES = [*WORKLOADS, "growth"]
GRPO_MEMORY_SHARE = 1 / 3
_LIBRARIES = ("torch", "transformers", "peft", "trl")


def measure(bench: Bench, names: list[str]) -> dict[str, Any]:
    """A workload that fails is told under `errors`, and the others still run."""
    began = time.monotonic()
    torch.set_num_threads(bench.threads)
    subject.prepare(bench)
    result: dict[str, Any] = {"machine": _machine(bench), "workloads": {}, "errors": {}}
    for name in (name for name in WORKLOADS if name in names):
        place, target = WORKLOADS[name]
        module, _, function = place.partition(":")
        workload = getattr(import_module(f"benchmarks.workloads.{module}"), function)
        try:
            result["workloads"][name] = figures = workload(bench) | {"target": target}
            print(f"{name}: {json.dumps(figures)}", file=sys.stderr)
        except BenchError as error:
            result["errors"][name] = str(error)
            print(f"{name}: {error}", file=sys.stderr)
    if "growth" in names:
        result["growth"] = growth.measure()
    return result | {"seconds": round(time.monotonic() - began)}


def report(result: dict[str, Any]) -> None:
    """Ends the program, with a failure if a workload had one."""
    for name, figures in result["workloads"].items():
        verdict = "met" if figures["speedup"] >= figures["target"] else "missed"
        print(f"{name:20} {figures['speedup']:5.2f}x  {figures['peer']}; target {verdict}")
    if step := result["workloads"].get("grpo_step"):
        verdict = "met" if step["memory_share"] <= GRPO_MEMORY_SHARE else "missed"
        print(f"grpo_step takes {step['memory_share']:.0%} of its peer's memory; target {verdict}")
    print(json.dumps(result))
    sys.exit(bool(result["errors"]))


def _machine(bench: Bench) -> dict[str, Any]:
    if bench.device == "cpu":
        name = torch.cpu.get_capabilities().get("cpu_name") or platform.machine()
        name = f"{name}, {torch.backends.cpu.get_cpu_capability()}"
    else:
        name = torch.cuda.get_device_name(bench.device)
    return {
        "device": name,
        "dtype": bench.dtype,
        "threads": bench.threads,
        "matrix_peak_gflops": round(matrix_peak(bench) / 1e9),
        "versions": {
            each.name: each.version for each in distributions() if each.name in _LIBRARIES
        },
    }
