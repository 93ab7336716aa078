import codecs
import json
import pickle
import random
from pathlib import Path

import pytest

from patchgym.errors import InputError
from patchgym.records import Environment, Location, Task, TestPlan
from patchgym.tasks.splits import SplitSettings
from patchgym.tasks.store import Entry, TaskFile, write_tasks

FORMAT_1 = Path(__file__).parent / "samples" / "format-1.jsonl"
TASKS = [
    Task(
        id="shop.total.1",
        repo="shop",
        split="test",
        statement='The total is wrong,\tand "é" is lost.\u2028',
        location=Location(file="shop.py", function="total", lines=(3, 3)),
        environment=Environment(source="pypi:shop==1.0", requirements=()),
        bug=b"-caf\xe9\r\n",
        fix=b"+a\r\n",
        tests=TestPlan(fail_to_pass=("test_shop.py::test_total[a b]",)),
    ),
    Task(id="puzzle", kind="flag", setup={"setup.sh": b"true\n"}),
    Task(id="bare"),
]


@pytest.fixture
def path(tmp_path):
    write_tasks(tmp_path / "tasks.jsonl", TASKS, {"seed": 1})
    return tmp_path / "tasks.jsonl"


def test_tasks_come_back_as_they_went_in(path):
    tasks = TaskFile(path)
    assert list(tasks) == TASKS == list(pickle.loads(pickle.dumps(tasks)))
    assert (tasks[-1], tasks[1:], tasks.get("puzzle")) == (TASKS[-1], TASKS[1:], TASKS[1])
    assert tasks.entries[0] == Entry("shop.total.1", "shop", "test", TASKS[0].cluster, "repair")
    assert tasks.manifest == {"seed": 1}


def test_format_1_stays_readable_and_keeps_its_digest():
    tasks = TaskFile(FORMAT_1)
    assert list(tasks) == TASKS
    assert tasks.digest == json.loads(FORMAT_1.read_bytes().splitlines()[0])["digest"]


def test_the_digest_depends_on_the_tasks_alone(path, tmp_path):
    write_tasks(tmp_path / "same", TASKS, lambda: {"seed": 2})
    write_tasks(tmp_path / "other", TASKS[:2], {"seed": 1})
    assert TaskFile(tmp_path / "same").digest == TaskFile(path).digest == TaskFile(FORMAT_1).digest
    assert TaskFile(tmp_path / "other").digest != TaskFile(path).digest


def reserialised(data):
    rows = [json.dumps(json.loads(line), sort_keys=True) for line in data.splitlines()]
    return "\n".join(rows).encode()


@pytest.mark.parametrize(
    "edit",
    [
        lambda data: codecs.BOM_UTF8 + data,
        lambda data: data.replace(b"\n", b"\r\n"),
        lambda data: b"\n" + data.replace(b"\n", b"\n \n"),
        lambda data: codecs.BOM_UTF8 + data.partition(b"\n")[2],
        lambda data: data + data.partition(b"\n")[0],
        reserialised,
    ],
    ids=["bom", "crlf", "blank lines", "no header", "two headers", "keys sorted"],
)
def test_a_respelled_file_holds_the_same_tasks(path, edit):
    before = TaskFile(path)
    path.write_bytes(edit(path.read_bytes()))
    after = TaskFile(path)
    assert (list(after), after.entries, after.digest) == (TASKS, before.entries, before.digest)


def test_an_edit_behind_the_front_of_a_line_is_noticed(path):
    before = TaskFile(path)
    path.write_bytes(path.read_bytes().replace(b'"split":"test",', b"").replace(
        b'"fix":', b'"split":"validation","fix":'
    ))  # fmt: skip
    after = TaskFile(path)
    assert after.entries[0].split == "validation"
    assert after.digest != before.digest
    with pytest.raises(InputError, match="changed while it was in use"):
        before[0]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b'"format": 1', b'"format": 2', "line 1: format 2 is newer .* upgrade patchgym"),
        (b'"fail_to_pass"', b'"fail_to_pas"', r"line 2: tests\.fail_to_pas"),
        (b'"fail_to_pass"', b'"timeout_s":1e999,"fail_to_pass"', "line 2: tests.timeout_s"),
        (b'"kind":"flag"', b'"kind":"flog"', "line 3: kind"),
        (b'"id":"bare"', b'"id":"puzzle"', "line 4: line 3 has the id 'puzzle' too"),
        (b'"id":"bare"', b'"id":bare', "line 4: Invalid JSON"),
    ],
)
def test_errors_name_the_line(path, old, new, message):
    path.write_bytes(path.read_bytes().replace(old, new))
    with pytest.raises(InputError, match=message):
        TaskFile(path)


def test_a_dataset_is_sent_to_the_importer(path):
    path.write_text('{"instance_id": "a", "patch": ""}\n')
    with pytest.raises(InputError, match="patchgym tasks import"):
        TaskFile(path)


def test_a_mistyped_id_gets_a_suggestion(path):
    with pytest.raises(InputError, match=r"did you mean 'shop\.total\.1'"):
        TaskFile(path).get("shop.totl.1")


def test_a_failed_write_leaves_the_old_file_and_nothing_else(path):
    before = path.read_bytes()
    with pytest.raises(InputError, match="two tasks have the id 'bare'"):
        write_tasks(path, [*TASKS, TASKS[-1]])
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


def test_a_file_can_be_rewritten_from_itself(path):
    assert write_tasks(path, (task for task in TaskFile(path) if task.kind == "flag")) == 1
    assert list(TaskFile(path)) == [TASKS[1]]


def test_a_damaged_file_is_refused_or_read_consistently(path):
    whole, digest, chance = path.read_bytes(), TaskFile(path).digest, random.Random(0)
    opened = 0
    for _ in range(1000):
        start = chance.randrange(len(whole))
        junk = chance.choice([b"", b"\n", b'"', b",\t", b"{", b"x", chance.randbytes(2)])
        path.write_bytes(whole[:start] + junk + whole[start + chance.choice([0, 1, 30]) :])
        try:
            tasks = TaskFile(path)
        except InputError as error:
            assert "line" in str(error)
            continue
        opened += 1
        assert [entry.cluster for entry in tasks.entries] == [task.cluster for task in tasks]
        assert (tasks.digest == digest) == (list(tasks) == TASKS)
    assert 50 < opened < 950


@pytest.mark.parametrize(
    ("validation", "test", "empty"), [(0.1, 0.1, ["validation"]), (0, 0.1, []), (0, 0, [])]
)
def test_a_split_with_a_share_and_no_task_is_warned_of(tmp_path, caplog, validation, test, empty):
    splits = SplitSettings(validation=validation, test=test).splits
    write_tasks(tmp_path / "tasks.jsonl", TASKS, splits=splits)
    assert [message.split()[1] for message in caplog.messages] == empty


def test_shares_that_add_up_to_one_leave_no_train_split():
    assert SplitSettings(validation=0.7, test=0.3).splits == ["validation", "test"]
