import pytest
from support.sample_repo import MODULE, PRICES, diff, sample_tasks

from patchgym.errors import FaultError
from patchgym.grading.repair import RepairGrader
from patchgym.records import Grade, Submission, Task
from patchgym.tasks.controls import check_task
from patchgym.tasks.workbench import Workbench, open_bench


@pytest.fixture
async def bench():
    async with open_bench() as bench:
        yield bench


@pytest.fixture
async def task(tmp_path):
    return (await sample_tasks(tmp_path))[0]


async def reason(task, bench, **changes):
    return (await check_task(task.model_copy(update=changes), bench)).reason


async def test_a_right_task_is_valid(task, bench):
    assert await reason(task, bench) == "valid"


@pytest.mark.parametrize(
    ("wanted", "found"), [("amount += price", "valid"), ("def", "passes_without_fix")]
)
async def test_a_grader_of_ones_own_gets_the_fix_through_its_own_freeze(task, bench, wanted, found):
    class Reads(RepairGrader):
        async def freeze(self, task, sandbox, answer):
            return Submission(text=(await sandbox.read(MODULE)).decode())

        async def grade(self, task, submission, fresh):
            paid = wanted in submission.text
            return Grade(reward=paid, reason="resolved" if paid else "absent")

    assert await reason(task, Workbench(bench.sandboxes, Reads())) == found


async def test_a_wrong_fix_is_found(task, bench):
    buggy = PRICES.replace("amount += price", "amount -= price")
    wrong = diff(buggy, PRICES.replace("amount += price", "amount *= price"))
    control = await check_task(task.model_copy(update={"fix": wrong}), bench)
    assert control.reason == "fix_fails"
    assert "test_total" in control.detail


async def test_a_bug_that_no_test_catches_is_found(task, bench):
    harmless = PRICES.replace("value < low", "value <= low")
    changes = {"bug": diff(PRICES, harmless), "fix": diff(harmless, PRICES)}
    assert await reason(task, bench, **changes) == "passes_without_fix"


async def test_a_script_can_be_the_solution(task, bench):
    right = {
        "solve.sh": b'bash "$(dirname "$0")/edit"',
        "edit": f"sed -i s/-=/+=/ {MODULE}".encode(),
    }
    assert await reason(task, bench, fix=b"", solution=right) == "valid"
    assert await reason(task, bench, fix=b"", solution={"solve.sh": b"true"}) == "fix_fails"


async def test_without_a_gold_patch_one_control_runs_and_a_right_patch_is_paid(task, bench):
    assert await reason(task, bench, fix=b"") == "no_solution"
    assert await reason(task, bench, fix=b"", bug=b"") == "passes_without_fix"
    bare = task.model_copy(update={"fix": b"", "location": None})
    assert (await bench.grade(bare, Submission(patch=task.fix))).resolved


async def test_a_flag_task_is_checked_with_its_script(bench):
    task = Task(id="flag", kind="flag", setup={"setup.sh": b"base64 > note"})
    assert await reason(task, bench, solution={"solve.sh": b"ls; base64 -d note"}) == "valid"
    assert await reason(task, bench, solution={"solve.sh": b"cat note"}) == "fix_fails"


class Unsteady(RepairGrader):
    """The real grader, but one of its gradings goes another way."""

    def __init__(self, at, change):
        super().__init__()
        self.at, self.change, self.count = at, change, 0

    async def grade(self, task, submission, fresh):
        self.count += 1
        grade = await super().grade(task, submission, fresh)
        return self.change(grade) if self.count == self.at else grade


async def test_repeats_find_a_flaky_test(task, bench):
    def fail_one(grade):
        return grade.model_copy(update={"tests": grade.tests | {"test_lucky": "failed"}})

    control = await check_task(task, Workbench(bench.sandboxes, Unsteady(3, fail_one)), repeats=2)
    assert control.reason == "flaky"
    assert "test_lucky" in control.detail


async def test_a_passing_fault_does_not_make_a_task_invalid(task, bench):
    def lose(grade):
        raise FaultError("transport", "gone")

    assert (await check_task(task, Workbench(bench.sandboxes, Unsteady(1, lose)))).valid


async def test_controls_run_without_a_sandbox_too(task):
    script = {"solve.sh": f'[ "$0" != /solution/solve.sh ] && sed -i s/-=/+=/ {MODULE}'.encode()}
    async with open_bench(["sandbox.name=unsafe-host"]) as bench:
        assert await reason(task, bench, fix=b"", solution=script) == "valid"
