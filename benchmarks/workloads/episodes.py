"""All of an episode but the model: a sandbox, 20 commands, the frozen patch, and its grade."""

import asyncio
import json
import os
import re
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any, get_args

from benchmarks.side import Bench, Result, timed

SOURCE, EPISODES = "pypi:toolz==1.2.0", 5

_LOOKING = (
    "ls toolz/*.py",
    "wc -l toolz/*.py",
    "grep -c '^def ' toolz/itertoolz.py toolz/functoolz.py toolz/dicttoolz.py",
    "cat toolz/__init__.py",
    "grep -n 'def merge' toolz/*.py",
    "sed -n 1,80p toolz/dicttoolz.py",
    "sed -n 80,160p toolz/dicttoolz.py",
    "grep -n import toolz/itertoolz.py",
    "sed -n 1,120p toolz/itertoolz.py",
    "find toolz/sandbox -maxdepth 1 -name '*.py' | sort",
    "head -60 toolz/functoolz.py",
    "tail -40 toolz/recipes.py",
    "grep -n raise toolz/*.py",
    "cat toolz/utils.py",
    "python -c 'import toolz; print(toolz.first([1, 2]))'",
    "sed -n 180,260p toolz/functoolz.py",
    "grep -n 'class ' toolz/functoolz.py",
)
_AFTER_THE_FIX = (
    "python -c 'import toolz; print(toolz.merge({1: 2}, {3: 4}))'",
    "wc -c toolz/*.py",
)


async def _prepare(bench: Bench) -> None:
    """The task, and for the peer the same environment as a git repository."""
    from patchgym.languages.mutation import ClassicKind
    from patchgym.tasks.make import MakeSettings, make_tasks
    from patchgym.tasks.workbench import open_bench

    async with open_bench() as workbench:
        settings = MakeSettings(limit=1, kinds=get_args(ClassicKind), tests="all")
        [task] = await make_tasks(SOURCE, workbench, settings)
        spec = await workbench.prepare(task)
    bench.path("task.json").write_text(task.model_dump_json())
    repo = shutil.copytree(spec.tree, bench.path("repo"))
    commit = "git -c user.name=bench -c user.email=bench@localhost commit -qm bug"
    script = f"git init -q && git apply && git add -A && {commit}"
    subprocess.run(["sh", "-c", script], cwd=repo, input=task.bug, check=True)
    fix = f"printf %s {shlex.quote(task.fix.decode())} | git apply"
    plan = {
        "commands": [*_LOOKING, fix, *_AFTER_THE_FIX],
        "mounts": {inside: str(outside) for inside, outside in spec.mounts.items()},
        "env": spec.env | {"PATH": f"{spec.env['PATH']}:/usr/bin:/bin"},
        "required": len(task.tests.fail_to_pass + task.tests.pass_to_pass),
    }
    bench.path("plan.json").write_text(json.dumps(plan))


def _per_episode(seconds: list[float]) -> list[float]:
    return [each / EPISODES for each in seconds]


def ours(bench: Bench) -> Result:
    from patchgym import Task
    from patchgym.sandbox.pool import Sandboxes
    from patchgym.tasks.workbench import Workbench

    task = Task.model_validate_json(bench.path("task.json").read_bytes())
    commands = json.loads(bench.path("plan.json").read_text())["commands"]
    workbench, played = Workbench(Sandboxes()), []

    async def play() -> None:
        async with workbench.staged(task) as (staged, sandbox):
            outputs = [(await sandbox.run(command)).output for command in commands]
            submission = await workbench.freeze(staged, sandbox, None)
        grade = await workbench.grade(staged, submission)
        played.append({"outputs": outputs, "resolved": grade.reward == 1})

    with asyncio.Runner() as runner:
        runner.run(workbench.sandboxes.__aenter__())
        runner.run(play())  # warms up
        seconds = timed(lambda: [runner.run(play()) for _ in range(EPISODES)])
        runner.run(workbench.sandboxes.__aexit__(None, None, None))
    return {"seconds": _per_episode(seconds), "played": played}


def mini_swe_agent(bench: Bench) -> Result:
    """Bubblewrap is the faster of its isolated environments: Docker starts a client a command."""
    os.environ["MSWEA_GLOBAL_CONFIG_DIR"] = str(bench.path("mini-swe-agent"))
    from minisweagent.environments.extra import bubblewrap

    plan, played = json.loads(bench.path("plan.json").read_text()), []
    arguments = list(bubblewrap.BubblewrapEnvironmentConfig().wrapper_args)
    for inside, outside in plan["mounts"].items():
        arguments += ["--ro-bind", outside, inside]

    def in_a_copy(commands: list[str]) -> list[dict[str, Any]]:
        with tempfile.TemporaryDirectory() as folder:
            subprocess.run(["cp", "-a", bench.path("repo"), repo := Path(folder, "r")], check=True)
            environment = bubblewrap.BubblewrapEnvironment(
                cwd=str(repo), env=plan["env"], wrapper_args=arguments
            )
            results = [environment.execute({"command": command}) for command in commands]
            environment.cleanup()
        return results

    def play() -> None:
        *outputs, patch = (each["output"] for each in in_a_copy([*plan["commands"], "git diff"]))
        [tests] = in_a_copy([f"printf %s {shlex.quote(patch)} | git apply && python -m pytest -q"])
        passed = re.search(r"(\d+) passed", tests["output"])
        resolved = tests["returncode"] == 0 and passed and int(passed[1]) == plan["required"]
        played.append({"outputs": outputs, "resolved": bool(resolved)})

    play()  # warms up
    seconds = timed(lambda: [play() for _ in range(EPISODES)])
    return {"seconds": _per_episode(seconds), "played": played}


def measure(bench: Bench) -> dict[str, Any]:
    from benchmarks.compare import figures, require, run
    from benchmarks.installs import python_with

    asyncio.run(_prepare(bench))
    mine, theirs = (
        run(ours, bench),
        run(mini_swe_agent, bench, python_with("mini-swe-agent==2.4.6")),
    )
    for episode in mine["played"] + theirs["played"]:
        require(episode["resolved"], "the right fix did not pass the task's tests")
        require(episode["outputs"] == mine["played"][0]["outputs"], "the commands' outputs differ")
    return figures(mine, {"mini-swe-agent on bubblewrap, then pytest": theirs}, 0)
