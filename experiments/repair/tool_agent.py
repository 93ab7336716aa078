"""Trains the `tool` agent on SWE-smith's rows of inflect, which run from its release on PyPI."""

from pathlib import Path

from commands import patchgym, sets

from patchgym.evaluation.gate import gate_run
from patchgym.tasks.store import TaskFile, write_tasks

ROWS = 6  # those with the shortest fixes
_INFLECT = (
    "--repo inflect --hint line --source pypi:inflect==7.5.0 --python 3.10 --require pytest==8.3.4 "
    "--require more-itertools==10.5.0 --require typeguard==4.4.1"
)


def train_tool_agent(out: Path, swe_smith: Path) -> str:
    if not (tasks := out / "tasks.jsonl").exists():
        if not (rows := out / "inflect.jsonl").exists():
            patchgym(rows, "tasks", "import", swe_smith, *_INFLECT.split())
        write_tasks(tasks, sorted(TaskFile(rows), key=lambda task: len(task.fix))[:ROWS])
    if not ((run := out / "run") / "model").exists():
        recipe = Path(__file__).with_name("tool.toml")
        patchgym(run, "train", recipe, "--resume", *sets({"tasks.path": tasks}))
    return "".join(
        f"{'pass' if check.passed else 'FAIL'}: {check.name}, {check.detail}\n"
        for check in gate_run(run)
    )
