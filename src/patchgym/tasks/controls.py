"""The two controls of a task: doing nothing must fail, and the trusted solution must pass."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

from patchgym.environments import trees
from patchgym.errors import FaultError, InputError, faults_as
from patchgym.grading.repair import RepairGrader
from patchgym.patches import apply_patch, parse_patch
from patchgym.protocols import Sandbox
from patchgym.records import Grade, Submission, Task
from patchgym.sandbox.session import was_killed
from patchgym.tasks.workbench import Workbench

log = logging.getLogger(__name__)

ATTEMPTS = 3


@dataclass(frozen=True)
class Control:
    task: Task
    reason: str = "valid"
    detail: str = ""

    @property
    def valid(self) -> bool:
        return self.reason == "valid"


async def check_task(task: Task, bench: Workbench, repeats: int = 1) -> Control:
    """Run both controls `repeats` times, through the grader that training uses."""
    for attempt in range(1, ATTEMPTS + 1):
        try:
            return await _check(task, bench, repeats)
        except InputError as error:
            return Control(task, "unusable", str(error))
        except FaultError as fault:
            if attempt == ATTEMPTS:
                return Control(task, f"{fault.stage}_fault", fault.cause)
    raise AssertionError("the last attempt returns")


async def _check(task: Task, bench: Workbench, repeats: int) -> Control:
    idle, solved = [], []
    for _ in range(repeats):
        if task.fix or "solve.sh" in task.solution:
            solved.append(await _grade_solution(task, bench))
        idle.append(await _grade_episode(task, bench, solve=False))
    for name, grades in (("with the fix", solved), ("without a patch", idle)):
        if any(
            (grade.reason, grade.tests) != (grades[0].reason, grades[0].tests) for grade in grades
        ):
            return Control(task, "flaky", f"{name}, {_differences(grades)}")
    if solved and not solved[0].resolved:
        return Control(task, "fix_fails", f"{solved[0].reason}: {solved[0].detail}")
    if idle[0].resolved or (solved and idle[0].reward >= solved[0].reward):
        return Control(task, "passes_without_fix", f"no patch earns {idle[0].reward}")
    if not solved:
        detail = "doing nothing fails, but with no fix or solve.sh nothing shows that it can pass"
        return Control(task, "no_solution", detail)
    return Control(task)


async def _grade_solution(task: Task, bench: Workbench) -> Grade:
    # Any other grader may stage and freeze in its own way, so the fix takes the agent's.
    if task.fix and type(bench.grader_for(task)) is RepairGrader:
        return await bench.grade(task, Submission(patch=task.fix))
    return await _grade_episode(task, bench, solve=True)


async def _grade_episode(task: Task, bench: Workbench, *, solve: bool) -> Grade:
    """The way of a real episode, with the solution's script, or nobody, as the agent."""
    async with bench.staged(task) as (staged, sandbox):
        answer = await (_fix if task.fix else _solve)(task, sandbox) if solve else None
        submission = await bench.freeze(staged, sandbox, answer)
    return await bench.grade(staged, submission)


async def _fix(task: Task, sandbox: Sandbox) -> None:
    with faults_as("setup"):
        files = parse_patch(task.fix)
        before = {
            file.old_path: await sandbox.read(file.old_path) for file in files if file.old_path
        }
        await trees.set_up(sandbox, *trees.delivery(apply_patch(files, before)))


async def _solve(task: Task, sandbox: Sandbox) -> str:
    """Run `solve.sh`. The last line that it prints is its answer."""
    # Harbor's scripts expect /solution, but without a sandbox that would be this machine's.
    has_own_root = sandbox.workdir == task.environment.workdir
    folder = "/solution" if has_own_root else f"{sandbox.workdir}/../solution"
    with faults_as("setup"):
        for name, content in task.solution.items():
            await sandbox.write(f"{folder}/{name}", content)
    result = await sandbox.exec(["bash", f"{folder}/solve.sh"], timeout_s=task.tests.timeout_s)
    if was_killed(result.status) and not result.timed_out:
        raise FaultError("setup", "solve.sh was killed")
    if result.status:
        ending = result.stderr.decode(errors="replace").strip()[-300:]
        log.warning("%s: solve.sh ended with status %d: %s", task.id, result.status, ending)
    return result.stdout.decode(errors="replace").strip().rpartition("\n")[2]


def _differences(grades: Sequence[Grade]) -> str:
    tests = sorted({test for grade in grades for test in grade.tests})
    varying = [test for test in tests if len({grade.tests.get(test) for grade in grades}) > 1]
    if varying:
        return f"these tests vary: {', '.join(varying[:5])}"
    return f"the runs end as {', '.join(grade.reason for grade in grades)}"
