import csv
import hashlib
import json
import random
import signal
from collections import Counter

import pytest
from support.swe_rows import BUGGY, CLEAN, FAILING, PASSING, bench_row, smith_row, write_rows

from patchgym.errors import FaultError, InputError
from patchgym.patches import apply_patch, make_patch, parse_patch
from patchgym.records import Location
from patchgym.stopping import run_to_end
from patchgym.tasks.importing.pipeline import ImportSettings, import_dataset
from patchgym.tasks.store import TaskFile


@pytest.fixture
def imported(tmp_path, monkeypatch):
    monkeypatch.setenv("PATCHGYM_CACHE", str(tmp_path / "cache"))

    async def run(rows, state=None, **settings):
        dataset = write_rows(tmp_path / "rows.jsonl", rows) if isinstance(rows, list) else rows
        await import_dataset(str(dataset), tmp_path / "out", ImportSettings(**settings), state)
        tasks = TaskFile(tmp_path / "out")
        assert tasks.manifest["rows"] == len(tasks) + sum(tasks.manifest["skipped"].values())
        return tasks

    return run


@pytest.fixture
def source(tmp_path):
    (tmp_path / "shop").mkdir()
    (tmp_path / "shop" / "shop.py").write_bytes(b"# A near tree, one line longer.\n" + CLEAN)
    return str(tmp_path / "shop")


def patched(patch, content):
    return apply_patch(parse_patch(patch), {"shop.py": content})["shop.py"]


async def test_a_swesmith_patch_adds_the_bug_and_a_swebench_patch_fixes_it(imported):
    smith, bench = await imported([smith_row(), bench_row()])
    assert (patched(smith.bug, CLEAN), patched(smith.fix, BUGGY)) == (BUGGY, CLEAN)
    assert (bench.bug, patched(bench.fix, BUGGY)) == (b"", CLEAN)
    assert (smith.environment.layout, smith.bug_kind) == ("swesmith", "func_basic")
    assert bench.environment.image == "swebench/sweb.eval.x86_64.lab_1776_shop-7:latest"
    assert bench.tests.test_patch.decode() == bench_row()["test_patch"]


@pytest.mark.parametrize(
    "spell",
    [json.dumps, repr, lambda ids: repr(tuple(ids)), lambda ids: repr(ids).replace(", ", "\n ")],
    ids=["json", "python", "tuple", "numpy"],
)
async def test_every_spelling_of_a_test_list_gives_the_same_task(imported, spell):
    (plain,) = await imported([smith_row()])
    row = smith_row(FAIL_TO_PASS=spell(FAILING), PASS_TO_PASS=spell(PASSING))
    assert list(await imported([row])) == [plain]
    assert plain.tests.fail_to_pass == tuple(FAILING)


async def test_a_spreadsheet_from_windows_gives_the_same_task(imported, tmp_path):
    (plain,) = await imported([smith_row()])
    row = {key.title().replace("_", " "): value for key, value in smith_row().items()}
    with (tmp_path / "rows.csv").open("w", encoding="utf-8-sig", newline="") as file:
        cells = [str(value).replace("\n", "\r\n") for value in row.values()]
        csv.writer(file, delimiter=";").writerows([row, cells])
    assert list(await imported(tmp_path / "rows.csv")) == [plain]


def without(row, name):
    return {key: value for key, value in row.items() if key != name}


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ('{"instance_id": "cut', "unreadable"),
        (without(smith_row("2"), "PASS_TO_PASS"), "malformed"),
        (without(bench_row(), "test_patch"), "malformed"),
        (smith_row("2", image_name=None), "malformed"),
        (smith_row("2", FAIL_TO_PASS="['a' ... 'z']"), "malformed"),
        (smith_row("2", FAIL_TO_PASS="[__import__('os').getpid()]"), "malformed"),
        (smith_row("2", FAIL_TO_PASS=[]), "no_failing_tests"),
        (smith_row("2", patch="not a diff"), "bad_patch"),
        (smith_row("2", patch=None), "bad_patch"),
        (smith_row("2", problem_statement=" \n"), "empty_statement"),
        (smith_row("2", problem_statement=float("nan")), "empty_statement"),
        (smith_row("1"), "duplicate_id"),
    ],
)
async def test_a_bad_row_is_counted_and_loses_no_other(imported, row, reason):
    tasks = await imported([smith_row("1"), row, smith_row("3")])
    assert (len(tasks), tasks.manifest["skipped"]) == (2, {reason: 1})
    assert "rows.jsonl, line 2: " in tasks.manifest["skipped_examples"][reason][0]


async def test_no_value_in_any_field_ends_the_import(imported):
    chance = random.Random(0)
    values = [None, 7, True, "", "[", "\0", "[[]]", "['\\ud800']", '["\\ud800"]', [1], [[]], {}]
    rows = [smith_row("good")]
    for number in range(600):
        row = smith_row(str(number)) if number % 2 else bench_row(instance_id=str(number))
        field, cut = chance.choice(list(row)), chance.randrange(len(row["patch"]))
        damaged = row["patch"][:cut] + row["patch"][cut + chance.randrange(20) :]
        rows.append(row | {field: chance.choice([*values, damaged])} | {"patch": damaged})
    assert 1 < len(await imported(rows)) < len(rows)


@pytest.mark.parametrize(
    ("repo", "path", "test", "runner"),
    [
        ("django/django", "a.py", "A docstring's first line.", "django"),
        ("sympy/sympy", "a.py", "test_sparse", "sympy"),
        ("swesmith/sympy__sympy.2ab64612", "a.py", "sympy/test_a.py::test_sparse", "pytest"),
        ("lab/web", "a.py", "test_get (web.test.GetTest)", "unittest"),
        ("lab/fast", "a.pyx", "tests/test_a.py::test_b", "pytest"),
        ("lab/prompt", "a.go", "TestBuffer/empty", "go"),
        ("lab/crate", "a.rs", "parser::tests::empty", None),
    ],
)
async def test_each_repository_gets_its_runner(imported, repo, path, test, runner):
    patch = make_patch(path, b"a\n", b"b\n").decode()
    row = bench_row(repo=repo, image="a", patch=patch, FAIL_TO_PASS=[test], PASS_TO_PASS=[])
    tasks = await imported([smith_row(), row])
    assert [task.tests.runner for task in tasks[1:]] == [runner] * bool(runner)
    assert tasks.manifest["skipped"] == ({} if runner else {"unsupported_runner": 1})


async def test_subsets_and_the_manifest(imported, tmp_path):
    rows = [smith_row("a1"), smith_row("b1"), smith_row("a2", PASS_TO_PASS=FAILING), bench_row()]
    tasks = await imported(rows, repos=["Lab__Shop"], ids=["*__A?"], max_tests=3)
    assert [task.id for task in tasks] == [rows[0]["instance_id"]]
    assert tasks.manifest["skipped"] == {"other_id": 1, "too_many_tests": 1, "other_repo": 1}
    digest = hashlib.sha256((tmp_path / "rows.jsonl").read_bytes()).hexdigest()
    assert tasks.manifest["inputs"] == [{"path": str(tmp_path / "rows.jsonl"), "sha256": digest}]


async def test_the_draw_depends_on_the_seed_and_not_on_the_order(imported):
    rows = [smith_row(str(number)) for number in range(60)]

    async def drawn(rows, seed):
        return {entry.id for entry in (await imported(rows, limit=7, seed=seed)).entries}

    first = await drawn(rows, 1)
    assert len(first) == 7
    assert first == await drawn(rows[::-1], 1) != await drawn(rows, 2)


async def test_a_repository_stays_on_one_side_of_a_split(imported):
    rows = [smith_row(str(n), repo=f"swesmith/{n % 20}") for n in range(60)]
    tasks = await imported(rows, test=0.3, validation=0.3, split_by="repo")
    assert {entry.split for entry in tasks.entries} == {"train", "validation", "test"}
    assert len({(entry.repo, entry.split) for entry in tasks.entries}) == 20


async def test_nothing_to_import_is_an_error_that_keeps_the_old_file(imported, tmp_path):
    before = (await imported([smith_row()])).digest
    with pytest.raises(InputError, match=r"none of the 1 rows(.|\n)*1 other_repo"):
        await imported([smith_row()], repos=["other"])
    with pytest.raises(InputError, match="part of the dataset"):
        await imported(tmp_path / "out")
    assert TaskFile(tmp_path / "out").digest == before


async def test_empty_statements_are_written_on_request(imported):
    async def state(task):
        if task.id.endswith("dead"):
            raise FaultError("setup", "its branch is missing")
        return task.model_copy(update={"statement": "From the tests."})

    rows = [smith_row(name, problem_statement="") for name in ("bare", "dead")]
    tasks = await imported([*rows, smith_row()], state)
    assert [task.statement for task in tasks] == ["From the tests.", "The total is too low."]
    assert tasks.manifest["skipped"] == {"not_stated": 1}


async def test_passing_tests_that_the_source_lacks_are_left_out(imported, source, tmp_path):
    (tmp_path / "shop" / "test_shop.py").write_text("def test_area(): ...\n")
    kept, absent = [*PASSING, "test_gone.py::test_a"], "test_shop.py::Pager::test_new[1]"
    tasks = await imported([smith_row(PASS_TO_PASS=[*kept, absent])], source=source)
    assert tasks[0].tests.pass_to_pass == tuple(kept)
    assert tasks[0].tests.fail_to_pass == tuple(FAILING)
    assert tasks.manifest["absent_tests"] == {absent: 1}


async def test_a_source_replaces_the_image_and_keeps_the_rows_that_fit(imported, source):
    outside = make_patch("../rows.jsonl", b"", b"x\n").decode()
    rows = [smith_row(), bench_row(), smith_row("2", patch=outside)]
    tasks = await imported(rows, source=source, requirements=["pytz == 2024.1"], hint="line")
    assert tasks.manifest["skipped"] == {"patch_does_not_apply": 1, "bad_patch": 1}
    environment = tasks[0].environment
    assert (environment.source, environment.image, environment.layout) == (source, None, "plain")
    assert environment.requirements == ("pytz==2024.1",)
    assert tasks[0].brief.endswith("The bug is in shop.py, in Cart.total, at line 9.")


@pytest.mark.parametrize(
    ("old", "new", "function", "function_lines", "lines"),
    [
        (b"+ tax", b"- tax", "Cart.total", (6, 9), (9, 9)),
        (b"        tax = 1\n", b"", "Cart.total", (6, 8), (7, 7)),
        (b"        return sum(prices) + tax\n\n", b"", "Cart.total", (6, 8), (8, 8)),
        (b"\n    def empty(self):\n        return True\n", b"", None, None, (9, 9)),
        (b"import math", b"import cmath", None, None, (2, 2)),
        (b"return", b"yield", None, None, (9, 16)),
    ],
)
async def test_the_tree_locates_the_bug(
    imported, source, old, new, function, function_lines, lines
):
    (task,) = await imported([smith_row(buggy=CLEAN.replace(old, new))], source=source)
    assert task.location == Location(
        file="shop.py", function=function, function_lines=function_lines, lines=lines
    )


async def test_the_real_shard_is_accounted_for(imported, shared_data):
    tasks = await imported(shared_data / "swesmith-shard.parquet")
    assert (len(tasks), tasks.manifest["skipped"]) == (3567 - 988, {"empty_statement": 988})
    kinds = {(task.location.file.rpartition(".")[2], task.tests.runner) for task in tasks}
    assert kinds == {("py", "pytest"), ("go", "go")}
    go = tasks.get("c-bata__go-prompt.82a91227.lm_modify__2z762u0o")
    assert go.location == Location(file="document.go", function="TextBeforeCursor", lines=(65, 68))


async def test_the_real_old_schema_and_lite_rows(imported, shared_data):
    (old,) = await imported(shared_data / "swesmith-old-schema.json")
    assert (old.environment.layout, old.bug_kind, old.location.function) == (
        "swesmith",
        "pr",
        "Index",
    )
    assert b'\n-        if keyarr.dtype.kind in "mM":' in old.fix
    lite = await imported(shared_data / "swebench-lite-5.json")
    assert Counter(task.tests.runner for task in lite) == {"django": 2, "pytest": 2, "sympy": 1}
    assert lite.get("sympy__sympy-13031").tests.fail_to_pass == ("test_sparse_matrix",)


def test_a_stopped_import_writes_nothing(tmp_path):
    dataset = write_rows(tmp_path / "rows.jsonl", [smith_row()])

    async def stopped():
        signal.raise_signal(signal.SIGTERM)
        await import_dataset(str(dataset), tmp_path / "out", ImportSettings())

    with pytest.raises(KeyboardInterrupt):
        run_to_end(stopped())
    assert list(tmp_path.iterdir()) == [dataset]


async def test_a_row_needs_no_gold_patch(imported, caplog):
    rows = [
        without(bench_row(), "patch"),
        without(bench_row(instance_id="b", patch=""), "test_patch"),
        bench_row(instance_id="c", patch=None, FAIL_TO_PASS=["test_a (t.T)"], PASS_TO_PASS=[]),
    ]
    tasks = await imported(rows, hint="file")
    assert [task.tests.runner for task in tasks] == ["pytest", "pytest", "unittest"]
    assert {(task.fix, task.bug, task.brief) for task in tasks} == {(b"", b"", tasks[0].statement)}
    assert "3 tasks have no gold patch" in caplog.text
