"""The entry point inside the sandbox."""

import gc
import importlib
import importlib.util
import json
import os
import resource
import shutil
import sys
import types

from .channel import open_channel
from .referee import Referee


def load(runner: str) -> types.ModuleType:
    gc.disable()  # importing a framework makes many objects and no garbage
    module = importlib.import_module(
        ".run_pytest" if runner == "pytest" else ".run_unittest", __package__
    )
    if hasattr(gc, "freeze"):  # from Python 3.7
        gc.freeze()
    gc.enable()
    return module


def main() -> None:
    tools = sys.path.pop(0)
    with open(os.path.join(tools, "job.json"), encoding="utf-8") as file:
        job = json.load(file)
    if job["runner"] == "pytest" and not importlib.util.find_spec("pytest"):
        sys.exit("pytest is not installed in the task's environment")
    job["scratch"] = os.path.dirname(tools)
    send = open_channel(job.pop("key").encode())
    send("started")
    if job["cpu_s"]:  # for a fork, which has no shell before it
        resource.setrlimit(resource.RLIMIT_CPU, (job["cpu_s"], job["cpu_s"] + 1))
    runner = load(job["runner"])
    # Leave the project's code nothing to read or import.
    shutil.rmtree(job["scratch"])
    for name in [name for name in sys.modules if name.partition(".")[0] == __package__]:
        del sys.modules[name]
    sys.modules["__main__"] = types.ModuleType("__main__")
    runner.run(Referee(job, send))
