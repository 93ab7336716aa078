"""The command in a real process, forked from one that has paid for the imports already."""

import multiprocessing
import os
import subprocess
import sys
import tempfile
from pathlib import Path

PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(
    ["patchgym.training.launch", "patchgym.sampling.worker", "patchgym.cli.main"]
    + ["torch._dynamo", "tensorboard.summary.writer.record_writer", "pytest"]
    + [f"transformers.models.{name}.modeling_{name}" for name in ("llama", "qwen3_5")]
)


def run_forked(*arguments, first=None):
    """As `run_cli`. The new process calls `first` before the command, to set up its trouble."""
    words = list(map(str, arguments))
    with tempfile.TemporaryDirectory() as folder:
        streams = Path(folder, "stdout"), Path(folder, "stderr")
        process = PROCESSES.Process(target=_command, args=(words, streams, first))
        process.start()
        process.join()
        return subprocess.CompletedProcess(words, process.exitcode, *map(Path.read_text, streams))


def _command(words, streams, first):
    from patchgym.cli.main import main

    for number, path in enumerate(streams, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), number)
    if first:
        first()
    sys.argv = ["patchgym", *words]
    main()
