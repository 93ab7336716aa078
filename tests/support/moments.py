"""Kills a run at a chosen moment of a chosen part of its work.

A moment is a call of one of patchgym's functions, or of the operating system, counted from the
start of the run. So a seed gives the same moments on a quick machine and on a slow one.
"""

import json
import os
import signal
import sys
from collections import Counter
from functools import wraps
from pathlib import Path

import patchgym
from patchgym.runs.writer import RunWriter
from patchgym.sampling.worker import Worker
from patchgym.training.loop import Loop
from patchgym.training.run import Run

PARTS = {
    "creation": (RunWriter, "__init__"),
    "sampling": (Worker, "step"),
    "update": (Loop, "learn"),
    "publication": (Worker, "load"),
    "checkpoint": (Run, "checkpoint"),
    "finish": (Run, "finish"),
}
_SOURCE = str(Path(patchgym.__file__).parent)


def train_until(recipe, out, fatal=None):
    """Dies at `fatal`, a part and a moment. Without one, it writes each part's count of moments."""
    counts = Counter()
    for part, (owner, name) in PARTS.items():
        if fatal is None or fatal[0] == part:
            setattr(owner, name, _counted(getattr(owner, name), part, counts, fatal))
    patchgym.train_recipe(patchgym.load_recipe(recipe), out)
    out.with_suffix(".json").write_text(json.dumps(counts))


def _counted(method, part, counts, fatal):
    def watch(frame, event, function):
        ours = event == "call" and frame.f_code.co_filename.startswith(_SOURCE)
        if ours or (event == "c_call" and function.__module__ in ("posix", "io", "_io")):
            counts[part] += 1
            if (part, counts[part]) == fatal:
                os.kill(os.getpid(), signal.SIGKILL)

    @wraps(method)
    def watched(*arguments, **options):
        outer = sys.getprofile()
        sys.setprofile(outer or watch)
        try:
            return method(*arguments, **options)
        finally:
            sys.setprofile(outer)

    return watched
