"""Runs patchgym's commands, and keeps each one's log and processor time."""

import json
import logging
import os
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path


def patchgym(out: Path, *arguments: object) -> None:
    """A command that writes `out`. Its log and its processor time lie beside that."""
    out.parent.mkdir(parents=True, exist_ok=True)
    logging.info("making %s", out)
    command = [sys.executable, "-m", "patchgym", *map(str, arguments), "--out", str(out)]
    with Path(log := f"{out}.log").open("a") as file:
        process = subprocess.Popen(command, stdout=file, stderr=file)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
    with Path(f"{out}.cpu_seconds").open("a") as account:
        print(round(usage.ru_utime + usage.ru_stime), file=account)
    if process.returncode:
        sys.exit(f"{out} was not made; see the end of {log}")


def cpu_seconds(out: Path) -> int:
    return sum(map(int, Path(f"{out}.cpu_seconds").read_text().split()))


def sets(values: Mapping[str, object]) -> list[str]:
    pairs = (f"{key}={json.dumps(value, default=str)}" for key, value in values.items())
    return [word for pair in pairs for word in ("--set", pair)]
