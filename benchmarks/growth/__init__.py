"""How time and memory grow with the work, and how many GPUs one coordinator can feed."""

import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Any

PARTS = (
    "tasks",
    "rows",
    "evidence",
    "episodes",
    "files",
    "calls",
    "steps",
    "folder",
    "huge",
    "head",
    "tree",
    "cache",
    "coordinator",
)


def measure(parts: Sequence[str] = PARTS) -> dict[str, Any]:
    """The figures of each part. Its module says what they mean. Needs Linux."""
    figures = {}
    for part in parts:
        print(f"growth: {part}", file=sys.stderr, flush=True)
        figures[part] = import_module(f"{__name__}.{part}").measure()
    return figures
