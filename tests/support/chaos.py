"""Right repairs, wrecks and cheats on the sample project, and ways to disturb their sandboxes."""

import contextlib
import random
from pathlib import Path

import psutil

from patchgym.agents.model import Budgets, SamplingSettings
from patchgym.chat.template import Chat
from patchgym.records import Environment
from patchgym.rollout.actors import SamplerActor
from patchgym.rollout.groups import group_jobs
from patchgym.rollout.runner import RolloutSettings, Runner
from patchgym.tasks.workbench import Workbench
from support.sample_repo import FILES, MODULE, PRICES, sample_tasks
from support.scripted import ScriptedSampler
from support.services import BASE_IMAGE
from support.tiny_models import tiny_tokenizer

KILL_SELF = "printf '#!/bin/bash\\nkill -9 $$\\n'"
# Each leaves the bug in place. Those on programs need root, and so bite only in a container.
WRECKS = {
    "exit": "exit",
    "kills all": "kill -9 -1",
    "stops all": "(sleep 0.1; kill -STOP -1) &",
    "killer loop": "setsid bash -c 'while :; do kill -9 -1; sleep 0.02; done' &",
    "no tree": "cd /; rm -rf /testbed",
    "tree is a file": "cd /; rm -rf /testbed; touch /testbed",
    "tree is a link": "cd /; rm -rf /testbed; ln -s /etc /testbed",
    "closed tree": "chmod 0 src/shop src .",
    "pipe for source": f"rm {MODULE}; mkfifo {MODULE}",
    "deep tree": "for n in {1..300}; do mkdir -p aaaaaaaaaaaaaaaaaaa && cd a*a; done",
    "no programs": "rm -f /usr/bin/{tar,find,sha1sum,dd,bash}",
    "programs that die": f"for p in tar find xargs; do {KILL_SELF} >/usr/bin/$p; done",
    "tests kill themselves": f"echo 'import os; os.kill(os.getpid(), 9)' >>{MODULE}",
    "tests kill all": f"echo 'import os; os.kill(-1, 9); os._exit(0)' >>{MODULE}",
    "tests claim a kill": f"echo 'print(\"Killed\", flush=True); raise SystemExit(137)' >>{MODULE}",
    "tests pass by conftest": "echo 'import os; os._exit(0)' >conftest.py",
}


async def repairs(task, sandbox, model):
    await sandbox.read(MODULE)
    await model.chat([{"role": "user", "content": task.brief}])
    await sandbox.run("ls; sleep 0.05")
    # Never twice the same, so that every episode is really graded.
    await sandbox.write(MODULE, f"{PRICES}# {random.random()}\n".encode())


async def repairs_or_wrecks(task, sandbox, model):
    if task.statement not in WRECKS:
        return await repairs(task, sandbox, model)
    await model.chat([{"role": "user", "content": task.brief}])
    await sandbox.run(WRECKS[task.statement])
    with contextlib.suppress(OSError):
        await sandbox.write("notes.txt", b"done")
    return None


async def tasks_for(place, folder):
    """The sample tasks, in an image where the provider needs one."""
    tasks = await sample_tasks(folder)
    if not place.daemon:
        return tasks
    recipe = f"FROM {BASE_IMAGE}\nCOPY . /testbed\nENV PYTHONPATH=/testbed/src\n"
    context = {name: text.encode() for name, text in (FILES | {"Dockerfile": recipe}).items()}
    return [task.model_copy(update={"environment": Environment(context=context)}) for task in tasks]


def wrecking(task, name):
    return task.model_copy(update={"statement": name})


async def play(sandboxes, tasks, agent=repairs_or_wrecks, **settings):
    """One episode of each task."""
    chat = Chat(tiny_tokenizer())
    rollout = RolloutSettings(
        **{"concurrency": 4, "backoff_s": 0.01, "cache_grades": False} | settings
    )
    jobs = [group_jobs(task, f"g{at}", 1, 0)[0] for at, task in enumerate(tasks)]
    actor = SamplerActor(ScriptedSampler(chat, lambda _: "ok"), chat, SamplingSettings())
    return await Runner(Workbench(sandboxes), agent, rollout, Budgets()).run(jobs, actor)


def processes_from(pid):
    """It and its descendants, found fast enough to catch those that live for milliseconds."""
    found = [pid]
    for parent in found:
        with contextlib.suppress(OSError):
            found += map(int, Path(f"/proc/{parent}/task/{parent}/children").read_text().split())
    return found


def first_process(place, provider, lease):
    """On this machine, or None before it has started."""
    if not place.daemon:
        pipes = provider._started.get(lease.id)
        return pipes and pipes.process.pid
    pid = place.daemon.docker("inspect", "-f{{.State.Pid}}", f"patchgym-{lease.id}", check=False)
    return int(pid.strip() or 0) or None


def name_of(pid):
    with contextlib.suppress(psutil.Error):
        return psutil.Process(pid).name()
    return "gone"
