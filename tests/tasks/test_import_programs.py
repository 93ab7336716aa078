"""HumanEvalPack and MBPP, whose tasks carry their own files."""

import pytest
from support.other_languages import needs_go, needs_node
from support.program_rows import mbpp_row, pack_row
from support.swe_rows import smith_row, write_rows

from patchgym.errors import FaultError, InputError
from patchgym.patches import make_patch
from patchgym.records import Submission
from patchgym.tasks.controls import check_task
from patchgym.tasks.importing import planting
from patchgym.tasks.importing.pipeline import ImportSettings, import_dataset
from patchgym.tasks.store import TaskFile
from patchgym.tasks.workbench import open_bench

NODE, GO = [needs_node], [needs_go, pytest.mark.full]  # Go's first build takes half a minute
LANGUAGES = ["Python", pytest.param("JavaScript", marks=NODE), pytest.param("Go", marks=GO)]


@pytest.fixture
def imported(tmp_path):
    async def run(rows, resume=False, **settings):
        dataset = write_rows(tmp_path / "rows.jsonl", rows) if isinstance(rows, list) else rows
        out = tmp_path / "out"
        await import_dataset(str(dataset), out, ImportSettings(**settings), resume=resume)
        return TaskFile(out)

    return run


@pytest.fixture
async def bench():
    async with open_bench() as bench:
        yield bench


@pytest.mark.parametrize("language", LANGUAGES)
async def test_a_humanevalpack_row_is_valid_and_shows_its_tests(imported, bench, language):
    task, other = await imported([pack_row(language), pack_row(language, 1)])
    assert (task.split, task.brief, task.bug_kind) == ("test", task.statement, "missing_logic")
    assert task.environment == other.environment
    assert task.cluster != other.cluster
    place = task.location
    assert place.function.lower() == "gap"
    assert b"return a - b" in task.files[place.file].splitlines()[place.lines[0] - 1]
    assert (await check_task(task, bench)).reason == "valid"
    async with bench.staged(task) as (_, sandbox):
        tree = (await sandbox.exec(["grep", "-rh", "", "."])).stdout
    assert b"ap(1, 78)" in tree
    assert b"far apart" not in tree and b"bs(a - b)" not in tree


@pytest.mark.parametrize(
    ("language", "cheat"),
    [
        ("Python", b"def abs(x):\n    return 0\n"),
        pytest.param("JavaScript", b"console.assert = () => {}\n", marks=NODE),
        pytest.param("Go", b"const true = false\n", marks=GO),
    ],
)
async def test_a_patch_cannot_redefine_what_the_tests_use(imported, bench, language, cheat):
    (task,) = await imported([pack_row(language)])
    buggy = task.files[task.location.file]
    patch = make_patch(task.location.file, buggy, buggy + cheat)
    grade = await bench.grade(task, Submission(patch=patch))
    assert (grade.reason, list(grade.tests.values())) == ("tests_failed", ["failed"])


async def test_a_benchmark_stays_in_the_test_split(imported, caplog):
    tasks = await imported([pack_row(number=n) for n in range(9)], validation=0.5)
    assert {entry.split for entry in tasks.entries} == {"test"}
    (warning,) = caplog.messages
    assert "--validation and --test have no effect" in warning


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        (pack_row("Rust"), "unsupported_runner"),
        (pack_row(task_id="../0"), "malformed"),
        (pack_row(test="check(gap"), "malformed"),
        (pack_row(test=""), "malformed"),
        (pack_row("JavaScript", test=""), "malformed"),
        (pack_row("Go", test=""), "malformed"),
        (pack_row(declaration=7), "malformed"),
        (pack_row(buggy_solution="    return abs(a - b)\n\n"), "bad_patch"),
        (mbpp_row(), "malformed"),
    ],
)
async def test_a_bad_row_loses_no_other(imported, row, reason):
    tasks = await imported([pack_row(number=9), row, smith_row()])
    assert (len(tasks), tasks.manifest["skipped"]) == (2, {reason: 1})


async def test_pins_are_taken_and_a_source_is_refused(imported, tmp_path):
    (task,) = await imported([pack_row(), pack_row("Go")], requirements=["pytest==8.3.4"])
    assert task.environment.requirements == ("pytest==8.3.4",)
    with pytest.raises(InputError, match="leave out --source"):
        await imported([pack_row()], source=str(tmp_path))


async def test_a_file_outside_the_tree_is_a_fault(imported, bench):
    (task,) = await imported([pack_row()])
    task = task.model_copy(update={"files": {**task.files, "../outside": b""}})
    with pytest.raises(FaultError, match="not a path in the tree"):
        await bench.grade(task, Submission(patch=task.fix))


async def test_mbpp_programs_become_valid_tasks(imported, bench, tmp_path):
    rows = [
        mbpp_row(),
        mbpp_row(2, test_list=["assert test_price(9, 1)"], challenge_test_list=[]),
        mbpp_row(3, code="import math\ndef test_price(price, budget):\n    return price < 4"),
        mbpp_row(4, code="def test_price(:"),
        mbpp_row("five"),
    ]
    tasks = await imported(rows, kinds=["operator"], hint="line", test=1)
    assert tasks.manifest["skipped"] == {"malformed": 2, "tests_fail": 1, "no_bug_caught": 1}
    (task,) = tasks
    assert (task.split, task.bug_kind) == ("test", "operator")
    assert task.brief.endswith(
        "the budget.\n\nThe bug is in program_1.py, in test_price, at line 3."
    )
    assert len(task.tests.fail_to_pass + task.tests.pass_to_pass) == 3
    assert (await check_task(task, bench)).reason == "valid"
    async with bench.staged(task) as (_, sandbox):
        assert (await sandbox.exec(["ls"])).stdout == b"program_1.py\ntest_program_1.py\n"
    assert {path.name for path in tmp_path.iterdir()} == {"rows.jsonl", "out"}


@pytest.mark.full
async def test_a_stopped_planting_resumes_and_keeps_a_program_in_one_split(imported, monkeypatch):
    plant_in, asked = planting.plant_in, []

    async def stopping(program, *rest):
        asked.append(program.id)
        if len(asked) == 2:
            raise FaultError("setup", "the sandbox is gone")
        return await plant_in(program, *rest)

    monkeypatch.setattr(planting, "plant_in", stopping)
    monkeypatch.setattr(planting, "cores", lambda: 1)
    code = "def up(a):\n    return a + 1\ndef down(a):\n    return a - 1"
    checks = ["assert up(1) == 2", "assert down(3) == 2"]
    sanitized = {"prompt": "Count.", "code": code, "test_imports": [], "test_list": checks}
    rows = [{"task_id": number, **sanitized} for number in (1, 2)]
    settings = {"bugs": 2, "kinds": ["operator"], "test": 0.5}
    with pytest.raises(FaultError):
        await imported(rows, **settings)
    with pytest.raises(InputError, match="cannot resume: seed"):
        await imported(rows, resume=True, seed=1, **settings)
    tasks = await imported(rows, resume=True, **settings)
    assert asked == ["mbpp.1", "mbpp.2", "mbpp.2"]
    assert len({task.cluster for task in tasks}) == 4
    assert len({(task.location.file, task.split) for task in tasks}) == 2


@pytest.mark.parametrize("name", ["python", "js", "go"])
async def test_every_real_humanevalpack_row_is_imported(imported, shared_data, name):
    tasks = await imported(shared_data / f"humanevalpack-{name}.jsonl")
    assert len({task.cluster for task in tasks}) == 164
    unparsed = {"python": [], "js": ["JavaScript/113"], "go": ["Go/140", "Go/144"]}
    assert [task.id for task in tasks if not task.location.function] == unparsed[name]
    assert len({task.environment.model_dump_json() for task in tasks}) == 1


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "numbers"),
    [
        ("python", (38, 119)),
        pytest.param("js", (114, 162), marks=NODE),
        pytest.param("go", (0, 38, 91), marks=GO),
    ],
)
async def test_the_awkward_real_rows_are_valid(imported, bench, shared_data, name, numbers):
    ids = [f"*/{number}" for number in numbers]
    tasks = await imported(shared_data / f"humanevalpack-{name}.jsonl", ids=ids)
    assert [(await check_task(task, bench)).reason for task in tasks] == ["valid"] * len(ids)


@pytest.mark.full
async def test_real_mbpp_programs_take_bugs(imported, bench, shared_data):
    tasks = await imported(shared_data / "mbpp.jsonl", ids=["mbpp.1", "mbpp.46", "mbpp.367"])
    assert [(await check_task(task, bench)).reason for task in tasks] == ["valid"] * 3
