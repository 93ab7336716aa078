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
    if process.returncode:
        last = Path(log).read_text(errors="replace").strip().rpartition("\n")[2]
        sys.exit(f"{out} was not made. {log} ends with:\n{last}")
    _account(out).write_text(str(round(usage.ru_utime + usage.ru_stime)))


def cpu_seconds(out: Path) -> int:
    """Of the command that finished `out`, or 0 if none has."""
    return int(_account(out).read_text()) if _account(out).exists() else 0


def _account(out: Path) -> Path:
    return Path(f"{out}.cpu_seconds")


def sets(values: Mapping[str, object]) -> list[str]:
    pairs = (f"{key}={json.dumps(value, default=str)}" for key, value in values.items())
    return [word for pair in pairs for word in ("--set", pair)]
