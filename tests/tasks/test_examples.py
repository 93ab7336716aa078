import fractions
import inspect
import json
import shlex
import shutil
import subprocess
import tarfile
from pathlib import Path

import pytest
from support.histories import Repository
from support.other_languages import GO, javascript
from support.sample_repo import MODULE, PRICES, sample_tasks, write_files, write_sample_repo
from support.training import run_cli

from patchgym.errors import InputError
from patchgym.evaluation.settings import BaselineSettings, chosen_tasks
from patchgym.languages.registry import language_of
from patchgym.patches import apply_patch, make_patch, parse_patch
from patchgym.records import Location, Submission, Task
from patchgym.tasks.batch import check_all, prepare_all
from patchgym.tasks.examples.files import buggy_files
from patchgym.tasks.examples.pipeline import write_examples
from patchgym.tasks.examples.settings import ExampleSettings
from patchgym.tasks.splits import SplitSettings, split_of
from patchgym.tasks.store import TaskFile
from patchgym.tasks.workbench import open_bench


@pytest.fixture
def make(tmp_path):
    def make(source, held_out=(), **settings):
        out = tmp_path / "examples.jsonl"
        write_examples(str(source), out, ExampleSettings(**settings), held_out)
        return TaskFile(out)

    return make


def fixed(example):
    return apply_patch(parse_patch(example.fix), buggy_files(example))[example.location.file]


def test_the_fix_of_each_planted_bug_gives_back_the_file_and_git_agrees(tmp_path, make):
    files = {
        "a.py": inspect.getsource(shlex).encode(),
        "b/c.py": inspect.getsource(fractions).replace("\n", "\r\n").encode(),
    }
    root = write_files(tmp_path / "no tests", files)
    examples = make(root, per_function=2, seed=3)
    assert len(examples) > 80 and len({example.bug_kind for example in examples}) > 15
    for example in examples:
        path = example.location.file
        assert buggy_files(example)[path] != fixed(example) == files[path]
        assert example.kind == "unvalidated"
        assert example.split == split_of(example, SplitSettings(seed=3))  # as in `tasks make`
    for example in examples[::8]:
        subprocess.run(["git", "apply", "--check"], input=example.bug, cwd=root, check=True)
    assert examples.digest == make(root, per_function=2, seed=3).digest


def test_bugs_go_into_the_source_of_each_language_and_nowhere_else(tmp_path, make):
    aside = dict.fromkeys(["tests/helper.py", "docs/conf.py", "setup.py", "test_a.py"], PRICES)
    files = GO | javascript("node") | aside | {"shop.py": PRICES, "old.py": "print 'two'"}
    examples = make(write_files(tmp_path / "shop", files))
    paths = {example.location.file for example in examples}
    assert {"shop.go", "src/shop.js", "shop.py"} <= paths and not paths & aside.keys()
    assert all(language_of(each).is_code(each.location.file) for each in examples)


@pytest.fixture
def repo(tmp_path):
    return Repository(tmp_path / "shop", {MODULE: PRICES})


def test_a_history_gives_its_small_fixes_and_a_reason_for_every_other_commit(repo, make):
    oldest = repo.commit("Fix rounding (#3)", {MODULE: ("// 100", "/ 100"), "NEWS.md": "a"})
    repo.commit("Add a floor", {MODULE: ("amount = 0", "amount = 1")})
    repo.commit("Fix a typo", {MODULE: ("amount = 1", "amount = 2")})
    repo.commit("Fix the layout", {MODULE: ("price == 0", "(price==0)  # free")})
    repo.commit("Fix two", {MODULE: ("low", "least"), "src/shop/b.py": "a = 1"})
    repo.commit("Fix the name", {MODULE: ("least", "low")})
    repo.commit("Fix with an import", {MODULE: ("price==0)  # free\n", "not price)\nimport os\n")})
    repo.commit("Fix at length", {MODULE: ("amount = 2\n", "amount = 0\n" + "    pass\n" * 9)})
    guard = "    if high is None:\n        return value\n"
    repo.commit("Handle None", {MODULE: ("    return min", guard + "    return min")})
    old, new = examples = make(repo.path, origin="history", test=0.5, validation=0)
    assert examples.manifest["skipped"] == {
        "not_one_function": 3, "not_a_fix": 2, "no_source_change": 1, "new_signature": 1,
        "too_large": 1,
    }  # fmt: skip
    assert (old.split, new.split, old.statement) == ("train", "test", "Fix rounding")
    place = {"function_lines": (11, 12), "lines": (12, 12), "commit": oldest}
    assert old.location == Location(file=MODULE, function="discount", **place)
    assert buggy_files(old) == {MODULE: PRICES.encode()}
    shutil.copy(repo.path / MODULE, head := repo.path.parent / "head")
    shutil.rmtree(repo.path)  # such an example carries its file
    assert fixed(new) == head.read_bytes()
    assert buggy_files(new)[MODULE].splitlines()[new.location.lines[0] - 1].strip() == b"return low"


def test_no_example_shows_a_held_out_task_or_what_came_after_it(repo, make):
    before = repo.commit("Fix rounding", {MODULE: ("// 100", "/ 100")})
    buggy = (repo.path / MODULE).read_bytes()
    held = repo.commit("Fix the sum", {MODULE: ("+= price", "+= max(price, 0) or 0")})
    fix = make_patch(MODULE, buggy, (repo.path / MODULE).read_bytes())
    repo.commit("Fix refunds", {MODULE: ("price == 0", "price <= 0")})
    mined = Task(id="a", split="test", fix=fix, location=Location(file=MODULE, commit=held))
    [example] = make(repo.path, [mined], origin="history")
    assert example.location.commit == before

    planted = Task(id="b", split="validation", location=Location(file=MODULE, function="clamp"))
    trained = Task(id="c", location=Location(file=MODULE, function="is_free"))
    examples = make(repo.path, [mined, planted, trained])
    assert {example.location.function for example in examples} == {"discount", "is_free"}


@pytest.mark.full
def test_successive_releases_give_the_functions_that_changed_a_little(tmp_path, make, monkeypatch):
    second = PRICES.replace("// 100", "/ 100").replace("price == 0", "price == FREE") + "FREE = 0\n"
    third = second.replace("value < low", "value <= low")
    for version, code in {"1.0": PRICES, "1.9": second, "1.10": third}.items():
        info = f"Metadata-Version: 2.1\nName: my-shop\nVersion: {version}\n"
        root = write_files(tmp_path / version, {MODULE: code, "PKG-INFO": info, "setup.py": ""})
        with tarfile.open(tmp_path / f"my_shop-{version}.tar.gz", "w:gz") as archive:
            archive.add(root, f"my_shop-{version}")
    (tmp_path / "my_shop-1.5-py3-none-any.whl").touch()
    monkeypatch.setenv("PATCHGYM_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    newer, older = examples = make("pypi:My_Shop", origin="releases")
    assert fixed(newer) == third.encode()
    assert fixed(older) == PRICES.replace("// 100", "/ 100").encode()
    assert examples.manifest["skipped"] == {"part_of_more": 1, "release_without_source": 1}
    assert list(make("pypi:my-shop==1.9", origin="releases")) == [older]
    with pytest.raises(InputError, match=r"no release 1\.11"):
        make("pypi:my-shop==1.11", origin="releases")


async def test_all_but_sft_refuses_examples(tmp_path, make):
    [*_, held_out] = tasks = await sample_tasks(tmp_path / "shop")
    examples = make(tmp_path / "shop", test=1, validation=0)
    settings = BaselineSettings.check({"model": {"name": "any"}}, "eval")
    assert chosen_tasks([*examples, *tasks], settings) == [held_out]
    with pytest.raises(InputError, match='serve only algorithm = "sft"'):
        chosen_tasks(examples, settings)
    async with open_bench() as bench:
        for work in (
            check_all(examples, bench, repeats=1, workers=1),
            prepare_all(examples, bench, 1),
            bench.grade(examples[0], Submission(patch=examples[0].fix)),
            bench.staged(examples[0]).__aenter__(),
        ):
            with pytest.raises(InputError, match='serve only algorithm = "sft"'):
                await work


def test_an_edited_example_reads_no_file_outside_its_tree(tmp_path, make):
    example = make(write_sample_repo(tmp_path / "shop"))[0]
    outside = example.model_copy(update={"fix": example.fix.replace(b"/src/", b"/../")})
    with pytest.raises(InputError, match="make the examples again"):
        buggy_files(outside)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"origin": "history", "kinds": ["operator"]}, "kinds has no effect with --from history"),
        ({"kinds": ["model"]}, "use `tasks make`"),
        ({"origin": "releases"}, "needs pypi:name"),
        ({"kinds": ["wrong_exception"]}, "gives no example .1 file_without_a_place"),
    ],
)
def test_what_gives_nothing_is_explained_and_leaves_no_file(tmp_path, settings, message):
    source, out = write_files(tmp_path / "a", {"a.py": PRICES}), tmp_path / "out.jsonl"
    with pytest.raises(InputError, match=message):
        write_examples(str(source), out, ExampleSettings.check(settings, "tasks examples"))
    assert not out.exists()


def test_the_command(tmp_path):
    source, out = write_sample_repo(tmp_path / "my shop"), Path(tmp_path, "new", "out.jsonl")
    command = ["tasks", "examples", source, "--out", out, "--json"]
    made = json.loads(run_cli(*command, "--limit", 2, "--kind", "Operator").stdout)
    assert (made["examples"], made["kinds"]) == (2, {"operator": 2})
    refused = run_cli(*command, "--held-out", out)
    assert refused.returncode == 2 and len(TaskFile(out)) == 2
