"""The one-shot editor."""

import pytest
from support.chats import chat_for, scripted_episode, scripted_model
from support.sample_repo import sample_tasks

from patchgym.agents.demonstration import demonstration
from patchgym.agents.editor import Editor
from patchgym.agents.model import Budgets
from patchgym.errors import InputError
from patchgym.patches import make_patch
from patchgym.records import Location, SandboxSpec, Task
from patchgym.sandbox.pool import Sandboxes

FIXED = '''\
# coding: latin-1
ELSEWHERE = "é"


class Counter:
    def step(self, by):
        """The docstring."""
        if by:
            self.count += by
        self.steps += 1
        return self.count'''
PLACE = Location(file="m.py", function="step", function_lines=(6, 11), lines=(9, 9))
BUGGY = FIXED.replace("+= by", "-= by")


@pytest.fixture
async def sandbox():
    async with Sandboxes() as sandboxes, sandboxes.lease(SandboxSpec()) as leased:
        yield leased


async def edit(sandbox, answer, hint="line", place=PLACE):
    """The prompt, and the file afterwards."""
    await sandbox.write("m.py", BUGGY.encode("latin-1"))
    model, _ = scripted_model(chat_for(), [answer])
    await Editor()(Task(id="t", statement="Wrong.", hint=hint, location=place), sandbox, model)
    prompt = chat_for().decode(model.calls[0].prompt_ids)
    return prompt, (await sandbox.read("m.py")).decode("latin-1")


async def test_a_corrected_line_is_graded(tmp_path):
    [task, *_] = await sample_tasks(tmp_path)
    settings = {"agent": {"name": "editor"}}
    outcome, _ = await scripted_episode(settings, task, chat_for(), ["amount += price"])
    assert outcome.grade.reward == 1 and len(outcome.episode.calls) == 1


@pytest.mark.parametrize(
    "answer",
    ["self.count += by", "        self.count += by\n", "So:\n```py\nself.count += by\n```"],
)
async def test_the_answer_takes_the_wrong_lines_place(sandbox, answer):
    prompt, edited = await edit(sandbox, answer)
    assert edited == FIXED
    assert "def step" in prompt and "docstring" not in prompt and "ELSEWHERE" not in prompt


async def test_an_answer_that_cannot_be_placed_changes_nothing(sandbox):
    assert (await edit(sandbox, "- not there\n+ x", "function"))[1] == BUGGY


@pytest.mark.parametrize(
    ("hint", "withheld"),
    [("function", {"lines": (8, 8)}), ("file", {"lines": (2, 2), "function_lines": (1, 2)})],
)
async def test_it_uses_no_more_than_the_hint_allows(sandbox, hint, withheld):
    answer = "- self.count -= by\n+ self.count += by"
    seen = await edit(sandbox, answer, hint)
    assert seen == await edit(sandbox, answer, hint, PLACE.model_copy(update=withheld))
    assert seen[1] == FIXED


async def test_it_refuses_a_task_without_a_hint(sandbox):
    with pytest.raises(InputError, match="use the agent 'repair'"):
        await edit(sandbox, "", "none")


@pytest.mark.parametrize("ending", ["\n", "\r\n"])
@pytest.mark.parametrize("hint", ["line", "function"])
@pytest.mark.parametrize(
    ("right", "wrong", "line"),
    [
        ("+= by", "-= by", 9),
        ("        self.steps += 1\n", "", 9),
        ("return self", "return -self", 11),
    ],
)
async def test_a_demonstration_restores_the_file_byte_for_byte(
    sandbox, right, wrong, line, hint, ending
):
    texts = (FIXED.replace(right, wrong), FIXED)
    buggy, fixed = (text.replace("\n", ending).encode("latin-1") for text in texts)
    place = PLACE.model_copy(update={"lines": (line, line)})
    task = Task(id="t", hint=hint, location=place, fix=make_patch("m.py", buggy, fixed))
    await sandbox.write("m.py", buggy)
    assert len(await demonstration(Editor(), task, sandbox, chat_for(), Budgets())) == 1
    assert await sandbox.read("m.py") == fixed


async def test_the_neighbour_of_a_deleted_line_is_not_called_wrong(sandbox):
    fixed = FIXED.encode("latin-1")
    buggy = fixed.replace(b"        self.steps += 1\n", b"")
    place = Location(file="m.py", function="step", function_lines=(6, 10), lines=(10, 10))
    task = Task(id="t", hint="line", location=place, fix=make_patch("m.py", buggy, fixed))
    await sandbox.write("m.py", buggy)
    [call] = await demonstration(Editor(), task, sandbox, chat_for(), Budgets())
    prompt = chat_for().decode(call.prompt_ids)
    assert "missing next to:\nreturn self.count" in prompt and "Wrong" not in prompt
    assert await sandbox.read("m.py") == fixed
