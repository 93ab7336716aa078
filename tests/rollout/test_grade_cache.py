import pytest
from support.chats import chat_for, scripted_episode
from support.sample_repo import sample_tasks

from patchgym.errors import FaultError
from patchgym.grading.repair import RepairGrader
from patchgym.records import Grade
from patchgym.rollout import grade_cache

EDITOR = {"agent": {"name": "editor"}}
RIGHT, WRONG = "amount += price", "amount *= price"


@pytest.fixture
async def task(tmp_path, monkeypatch):
    monkeypatch.setattr(grade_cache, "cache_dir", lambda: tmp_path / "cache")
    return (await sample_tasks(tmp_path / "shop"))[0]


async def played(task, reply, **tables):
    """Its reward, and whether tests ran for it."""
    outcome, _ = await scripted_episode(EDITOR | tables, task, chat_for(), [reply])
    return outcome.grade and outcome.grade.reward, "grade" in outcome.seconds


async def test_a_patch_is_tested_again_only_if_something_that_decides_its_grade_differs(task):
    assert await played(task, RIGHT) == (1, True)
    assert await played(task.model_copy(update={"statement": "Mend it."}), RIGHT) == (1, False)
    assert await played(task, WRONG) == (0, True)
    assert await played(task, RIGHT, sandbox={"limits": {"memory_mb": 999}}) == (1, True)
    assert await played(task, RIGHT, rollout={"cache_grades": False}) == (1, True)
    stricter = task.tests.model_copy(update={"pass_to_pass": ("tests/test_prices.py::absent",)})
    assert await played(task.model_copy(update={"tests": stricter}), RIGHT) == (0, True)


async def test_neither_a_fault_nor_a_timeout_is_kept(task, monkeypatch):
    endings = [Grade(reward=0, reason="timed_out"), *[None] * 3]

    async def troubled(*unused):
        if not (grade := endings.pop()):
            raise FaultError("grader", "the sandbox was lost")
        return grade

    with monkeypatch.context() as patch:
        patch.setattr(RepairGrader, "grade", troubled)
        assert [await played(task, RIGHT), await played(task, RIGHT)] == [(None, True), (0, True)]
    assert await played(task, RIGHT) == (1, True)
