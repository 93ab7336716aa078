"""HumanEvalPack, whose tasks carry their own files."""

import pytest
from support.program_rows import pack_row
from support.swe_rows import smith_row, write_rows

from patchgym.errors import FaultError, InputError
from patchgym.patches import make_patch
from patchgym.records import Submission
from patchgym.tasks.controls import check_task
from patchgym.tasks.importing.pipeline import ImportSettings, import_dataset
from patchgym.tasks.store import TaskFile
from patchgym.tasks.workbench import open_bench

LANGUAGES = ["Python"]


@pytest.fixture
def imported(tmp_path):
    async def run(rows, **settings):
        dataset = write_rows(tmp_path / "rows.jsonl", rows) if isinstance(rows, list) else rows
        out = tmp_path / "out"
        await import_dataset(str(dataset), out, ImportSettings(**settings))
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
        (pack_row("Go", test=""), "malformed"),
        (pack_row(declaration=7), "malformed"),
        (pack_row(buggy_solution="    return abs(a - b)\n\n"), "bad_patch"),
    ],
)
async def test_a_bad_row_loses_no_other(imported, row, reason):
    tasks = await imported([pack_row(number=9), row, smith_row()])
    assert (len(tasks), tasks.manifest["skipped"]) == (2, {reason: 1})


async def test_pins_are_taken_and_a_source_is_refused(imported, tmp_path):
    (task,) = await imported([pack_row()], requirements=["pytest==8.3.4"])
    assert task.environment.requirements == ("pytest==8.3.4",)
    with pytest.raises(InputError, match="leave out --source"):
        await imported([pack_row()], source=str(tmp_path))


async def test_a_file_outside_the_tree_is_a_fault(imported, bench):
    (task,) = await imported([pack_row()])
    task = task.model_copy(update={"files": {**task.files, "../outside": b""}})
    with pytest.raises(FaultError, match="not a path in the tree"):
        await bench.grade(task, Submission(patch=task.fix))


@pytest.mark.parametrize("name", ["python"])
async def test_every_real_humanevalpack_row_is_imported(imported, shared_data, name):
    tasks = await imported(shared_data / f"humanevalpack-{name}.jsonl")
    assert len({task.cluster for task in tasks if task.location.function}) == 164
    assert len({task.environment.model_dump_json() for task in tasks}) == 1


@pytest.mark.full
@pytest.mark.parametrize(("name", "numbers"), [("python", (38, 119))])
async def test_the_awkward_real_rows_are_valid(imported, bench, shared_data, name, numbers):
    ids = [f"*/{number}" for number in numbers]
    tasks = await imported(shared_data / f"humanevalpack-{name}.jsonl", ids=ids)
    assert [(await check_task(task, bench)).reason for task in tasks] == ["valid"] * len(ids)
