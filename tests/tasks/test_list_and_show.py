import json

import pytest
from typer.testing import CliRunner

from patchgym.cli.main import app
from patchgym.errors import InputError
from patchgym.records import Environment, Location, Task, TestPlan
from patchgym.tasks.store import TaskFile, write_tasks

REPAIR = Task(
    id="shop.1",
    repo="shop",
    split="test",
    hint="file",
    statement="The total is wrong.\x1b[2J",
    location=Location(file="shop.py", function="total", lines=(3, 4)),
    environment=Environment(source="pypi:shop==1.0"),
    fix=b"-caf\xe9\r\n+tea\r\n",
    tests=TestPlan(fail_to_pass=("test_total",), pass_to_pass=[f"test_{n}" for n in range(25)]),
)
PROMPT = Task(id="two\nlines", kind="prompt", messages=[{"role": "user", "content": "Hello."}])


@pytest.fixture
def tasks(tmp_path):
    path = str(tmp_path / "tasks.jsonl")
    write_tasks(path, [REPAIR, PROMPT], {"seed": 1})

    def run(command, *arguments):
        return CliRunner().invoke(app, ["tasks", command, path, *arguments], catch_exceptions=False)

    return run


def test_a_list_has_one_line_for_each_task_and_loads_none(tasks, monkeypatch):
    monkeypatch.delattr(TaskFile, "__getitem__")
    assert [line.split() for line in tasks("list").stdout.splitlines()] == [
        ["shop.1", "test", "repair", "shop", "shop.py::total"],
        ["two\\nlines", "train", "prompt"],
        ["2", "of", "2", "tasks:", "1", "test,", "1", "train"],
    ]


def test_a_list_of_one_split(tasks):
    listed = json.loads(tasks("list", "--split", "TEST", "--json").stdout)
    assert [task["id"] for task in listed["tasks"]] == ["shop.1"]
    assert (listed["splits"], listed["manifest"]) == ({"test": 1}, {"seed": 1})
    assert tasks("list", "--split", "validation").stdout == "0 of 2 tasks\n"
    assert tasks("list", "--split", "dev").exit_code == 2


def test_a_task_is_shown_as_plain_text(tasks):
    shown = tasks("show", "shop.1").stdout
    assert "shop.py, total, lines 3 to 4" in shown
    assert "The total is wrong.\\x1b[2J\n\nThe bug is in shop.py." in shown
    assert "== fix\n-caf\\xe9\n+tea\n" in shown
    assert "and 15 more" in shown
    prompt = tasks("show", PROMPT.id).stdout
    assert prompt.endswith("== user\nHello.\n")
    assert "runner" not in prompt


def test_the_json_of_a_task_is_all_of_it(tasks):
    shown = json.loads(tasks("show", "shop.1", "--json").stdout)
    assert shown.pop("brief") == REPAIR.brief
    assert Task.model_validate(shown) == REPAIR


def test_a_mistyped_id_gets_a_suggestion(tasks):
    with pytest.raises(InputError, match=r"no task 'shop1'.*shop\.1"):
        tasks("show", "shop1")
