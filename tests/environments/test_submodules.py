import shutil
import subprocess

import pytest
from support.sample_repo import write_files

from patchgym.environments import sources
from patchgym.environments.sources import clean_tree, fetch_source
from patchgym.environments.submodules import _origin


def git(folder, *arguments):
    options = (
        "-c",
        "user.name=t",
        "-c",
        "user.email=t@localhost",
        "-c",
        "protocol.file.allow=always",
    )
    subprocess.run(["git", *options, *arguments], cwd=folder, check=True, capture_output=True)


def commit(folder, files):
    git(write_files(folder, files), "init")
    git(folder, "add", ".")
    git(folder, "commit", "-m", "change")


@pytest.fixture
def shop(tmp_path, monkeypatch):
    """It names the first of two commits of its submodule."""
    monkeypatch.setenv("PATCHGYM_CACHE", str(tmp_path / "cache"))
    commit(tmp_path / "data", {"cases.txt": "old"})
    commit(tmp_path / "shop", {"shop.py": ""})
    git(tmp_path / "shop", "submodule", "add", "../data", "tests/the data")
    commit(tmp_path / "shop", {})
    commit(tmp_path / "data", {"cases.txt": "new"})
    return tmp_path / "shop"


@pytest.mark.parametrize("form", ["file://{}", "{}@HEAD", "{}"])
def test_a_submodule_is_there_at_the_commit_that_is_named(shop, form):
    _, tree = fetch_source(form.format(shop))
    assert [path.name for path in (tree.path / "tests/the data").iterdir()] == ["cases.txt"]
    assert (tree.path / "tests/the data/cases.txt").read_text() == "old"


@pytest.mark.parametrize("form", ["{}@HEAD", "{}"])
def test_a_missing_submodule_is_named_and_taken_once_it_is_there(shop, form, caplog):
    name = f"case{len(form)}"  # each is named only once
    git(shop, "mv", "tests/the data", name)
    commit(shop, {})
    git(shop.parent, "clone", "shop", "clone")
    assert not (fetch_source(form.format(shop.parent / "clone"))[1].path / name).exists()
    assert f"the submodule {name} (../data) is missing" in caplog.text
    git(shop.parent / "clone", "submodule", "update", "--init")
    assert (fetch_source(form.format(shop.parent / "clone"))[1].path / name / "cases.txt").exists()


def test_tasks_get_the_tree_that_they_were_made_from_with_or_without_submodules(shop, tmp_path):
    source, whole = fetch_source(f"file://{shop}")
    without = sources._fetched(source, submodules=False)
    assert without.digest != whole.digest
    for tree in (whole, without):
        shutil.rmtree(tmp_path / "cache")
        assert clean_tree(source, tree.digest) == tree


@pytest.mark.parametrize(
    ("stated", "parent", "origin"),
    [
        ("../data.git", "https://localhost/team/shop", "https://localhost/team/data.git"),
        ("../data", "git@localhost:team/shop", "git@localhost:team/data"),
        ("https://localhost/data", None, None),
        ("/home/me/private", "https://localhost/shop", None),
        ("file:///home/me/private", "https://localhost/shop", None),
        ("ext::sh -c id", "https://localhost/shop", None),
    ],
)
def test_where_a_submodule_may_come_from(stated, parent, origin):
    assert _origin(stated, parent) == origin
