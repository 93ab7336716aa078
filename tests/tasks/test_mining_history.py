from collections import Counter

import pytest
from support.histories import Repository

from patchgym.environments.sources import clean_tree, fetch_source, source_name
from patchgym.errors import InputError
from patchgym.languages.registry import language_named
from patchgym.patches import apply_patch, parse_patch, touched_paths
from patchgym.records import Task
from patchgym.tasks.mining.candidates import find_candidates
from patchgym.tasks.mining.history import History
from patchgym.tasks.mining.settings import MineSettings
from patchgym.tasks.splits import Shares, split_by_time


@pytest.fixture
def repo(tmp_path, monkeypatch):
    monkeypatch.setenv("PATCHGYM_CACHE", str(tmp_path / "cache"))
    return Repository(tmp_path / "shop", {"shop/core.py": "a = 0\n"}, day="2020-01-01")


def fix(name, lines=1):
    return {f"shop/{name}.py": f"{name} = 1\n" * lines, f"tests/test_{name}.py": "pass\n"}


def scan(repo, **settings):
    skipped, history = Counter(), History(str(repo.path))
    found = find_candidates(history, language_named("python"), MineSettings(**settings), skipped)
    return {candidate.commit.sha: candidate for candidate in found}, skipped


def test_every_commit_is_a_candidate_or_has_a_reason(repo):
    plain = repo.commit("Fix", fix("a"))
    repo.commit("Prose", {"README.md": "", "docs/conf.py": "", "tests/test_a.py": "more\n"})
    repo.commit("Untested", {"shop/a.py": "a = 2\n", "setup.py": "", "tox.ini": ""})
    repo.commit("Large", fix("b", lines=101))
    largest = repo.commit("Not too large", fix("c", lines=100))
    repo.commit("Empty", {})
    found, skipped = scan(repo)
    assert list(found) == [largest, plain]
    assert skipped == {
        "first_commit": 1,
        "no_source_change": 2,
        "no_test_change": 1,
        "too_large": 1,
    }


def test_a_small_branch_is_one_candidate_and_a_large_one_is_searched(repo):
    repo.git("checkout", "-b", "small")
    repo.commit("Test it", {"tests/test_a.py": "pass\n"})
    repo.commit("Fix it", {"shop/a.py": "a = 1\n"})
    small = repo.merge("small", "Merge it")
    repo.git("checkout", "-b", "large")
    inner = repo.commit("Inner", fix("b"))
    repo.git("checkout", "main")
    meanwhile = repo.commit("Meanwhile", fix("c"))
    repo.merge("main", "Catch up, which repeats a fix", into="large")
    repo.commit("Large", fix("d", lines=200))
    repo.merge("large", "Merge the large one")
    found, skipped = scan(repo)
    assert list(found) == [inner, meanwhile, small]
    assert found[small].messages == ("Merge it", "Fix it")
    assert skipped == {"first_commit": 1, "in_merged_branch": 2, "merge": 2, "too_large": 1}
    assert len(found) + skipped.total() == int(repo.git("rev-list", "--count", "HEAD"))


def test_since_goes_by_the_day_of_the_merge(repo):
    repo.git("checkout", "-b", "slow")
    written_early = repo.commit("Early", fix("a"))
    repo.commit("Large", fix("b", lines=200))
    repo.git("checkout", "main")
    repo.commit("Old", fix("c"))
    repo.day = "2021-06-01"
    repo.merge("slow", "Late")
    assert list(scan(repo, since="2021-06-01")[0]) == [written_early]


def test_a_fix_that_lands_twice_is_tried_once(repo):
    first = repo.commit("Fix", fix("a"))
    repo.git("revert", "--no-edit", first)
    again = repo.commit("Fix again", fix("a"))
    found, _ = scan(repo)
    assert (found[again].repeats, found[first].repeats) == (None, again)


def test_the_parts_keep_every_byte_and_leave_out_links_prose_and_configuration(repo):
    source = {"shop/é t.py": b"a = '\xe9'\r\nb", "shop/table.json": b"{}"}
    tests = {"tests/data.bin": bytes(range(256)), "conftest.py": b"pass\n"}
    for name, data in {**source, **tests, "shop/NEWS.md": b"", "pyproject.toml": b""}.items():
        (repo.path / name).parent.mkdir(exist_ok=True)
        (repo.path / name).write_bytes(data)
    (repo.path / "shop/link.py").symlink_to("core.py")
    (repo.path / "shop/core.py").unlink()
    commit = repo.commit("Awkward", {})
    found = scan(repo)[0][commit]
    fixed = apply_patch(parse_patch(found.fix), {"shop/core.py": b"a = 0\n"})
    assert fixed == {**source, "shop/core.py": None}
    assert apply_patch(parse_patch(found.test_patch), {}) == tests
    assert touched_paths(parse_patch(found.fix)[:1]) == {"shop/é t.py"}


def test_a_shallow_clone_ends_where_its_history_does(repo, tmp_path):
    repo.commit("Cut off", fix("a"))
    newest = repo.commit("Fix", fix("b"))
    repo.git("clone", "--depth=2", f"file://{repo.path}", tmp_path / "shallow")
    repo.path = tmp_path / "shallow"
    found, skipped = scan(repo)
    assert (list(found), skipped) == ([newest], {"first_commit": 1})
    for place in (repo.path, f"file://{repo.path}"):
        assert (clean_tree(f"{place}@{newest}").path / "shop/b.py").is_file()


def test_a_folder_at_a_commit_is_a_source(repo):
    repo.commit("Later", fix("a"))
    (repo.path / "shop/core.py").write_text("not committed")
    source, tree = fetch_source(f"{repo.path}@main~1")
    assert (source, source_name(source)) == (f"{repo.path}@{repo.first}", "shop")
    assert [path.read_text() for path in tree.path.rglob("*.py")] == ["a = 0\n"]
    assert clean_tree(f"file://{repo.path}@{repo.first}") == tree
    assert (repo.path / "shop/core.py").read_text() == "not committed"


def test_no_program_that_a_repository_configures_is_run(repo, tmp_path):
    commit = repo.commit("Fix", {**fix("a"), ".gitattributes": "* filter=own diff=own\n"})
    for key in ("filter.own.smudge", "diff.own.textconv", "diff.external", "core.fsmonitor"):
        repo.git("config", key, f"touch {tmp_path}/ran; cat")
    assert list(scan(repo)[0]) == [commit]
    clean_tree(f"{repo.path}@{commit}")
    assert not (tmp_path / "ran").exists()


def test_what_has_no_history_is_refused(repo, tmp_path):
    repo.git("init", tmp_path / "empty")
    for source, message in [
        (f"{repo.path}/shop", "top folder of a git repository"),
        (f"{repo.path}@nothing", "name a branch, tag or commit"),
        (str(tmp_path / "empty"), "name a branch, tag or commit"),
        (str(tmp_path / "missing"), "there is no folder"),
        ("pypi:toolz==1.2.0", "name the project's repository"),
        ("empty:", "name the project's repository"),
    ]:
        with pytest.raises(InputError, match=message):
            History(source)


@pytest.mark.parametrize(
    ("count", "validation", "test", "expected"),
    [(10, 0.1, 0.2, (7, 1, 2)), (3, 0.5, 0.5, (0, 1, 2)), (2, 0, 0, (2, 0, 0))],
)
def test_the_held_out_tasks_are_the_newest(count, validation, test, expected):
    tasks = [Task(id=str(number)) for number in range(count)]
    splits = [task.split for task in split_by_time(tasks, Shares(validation=validation, test=test))]
    assert splits == ["train"] * expected[0] + ["validation"] * expected[1] + ["test"] * expected[2]
