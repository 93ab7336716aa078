import io
import os
import subprocess
import tarfile
import threading
from contextvars import copy_context

import pytest
from support.sample_repo import FILES, MODULE, write_files, write_sample_repo

from patchgym.environments.cache import REFUSAL, cached
from patchgym.environments.sources import clean_tree, fetch_source, source_name
from patchgym.errors import InputError
from patchgym.records import Task
from patchgym.runs.writer import RunWriter
from patchgym.tasks.store import write_tasks


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("PATCHGYM_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def repo(tmp_path):
    return write_sample_repo(tmp_path / "my shop")


def git(repo, *arguments):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    done = subprocess.run(
        ["git", "-C", repo, *identity, *arguments], check=True, capture_output=True
    )
    return done.stdout.decode().strip()


def commit(repo):
    git(repo, "init", "-b", "main")
    git(repo, "add", ".")
    git(repo, "commit", "-m", "Change")
    return git(repo, "rev-parse", "HEAD")


def names(tree):
    return {str(path.relative_to(tree.path)) for path in tree.path.rglob("*") if not path.is_dir()}


@pytest.mark.parametrize("is_repository", [False, True])
def test_a_folder_loses_what_is_ignored_and_every_copy_of_the_code(repo, is_repository):
    write_files(repo, {".gitignore": "secret.env\n"})
    if is_repository:
        commit(repo)
    extras = [
        "secret.env", "any/pyvenv.cfg", "any/lib/shop/prices.py", "build/lib/shop/prices.py",
        "dist/shop-1.whl", "src/shop/__pycache__/prices.cpython-311.pyc", ".tox/py/shop.py",
    ]  # fmt: skip
    write_files(repo, dict.fromkeys([*extras, f"{MODULE}.orig", "not committed.py"], ""))
    (repo / "outside").symlink_to(write_files(repo.parent, {"private": "x"}) / "private")
    (repo / "inside.py").symlink_to(MODULE)
    os.mkfifo(repo / "pipe")
    assert names(clean_tree(str(repo))) == {*FILES, ".gitignore", "not committed.py", "inside.py"}


def test_what_patchgym_writes_into_a_folder_is_no_part_of_its_tree(repo, monkeypatch):
    monkeypatch.setenv("PATCHGYM_CACHE", str(repo / "cache"))
    before = clean_tree(str(repo))
    write_tasks(repo / "tasks.jsonl", [Task(id="t", fix=b"the fix")])
    with RunWriter.create(repo / "runs" / "first", {}):
        assert clean_tree(str(repo)) == before


def test_the_digest_follows_the_content_and_not_the_place(repo, tmp_path):
    digest = clean_tree(str(repo)).digest
    assert clean_tree(str(write_sample_repo(tmp_path / "elsewhere"))).digest == digest
    write_files(repo, {MODULE: "changed"})
    assert clean_tree(str(repo)).digest != digest


def test_tasks_keep_their_tree_or_notice_that_it_changed(repo, tmp_path, monkeypatch):
    digest = clean_tree(str(repo)).digest
    write_files(repo, {MODULE: "changed"})
    assert (clean_tree(str(repo), digest).path / MODULE).read_text() == FILES[MODULE]
    monkeypatch.setenv("PATCHGYM_CACHE", str(tmp_path / "another cache"))
    with pytest.raises(InputError, match="has changed since"):
        clean_tree(str(repo), digest)


def test_a_git_url_is_pinned_to_a_commit(tmp_path):
    repo = write_sample_repo(tmp_path / "shop.git")
    first, url = commit(repo), f"file://{repo}"
    git(repo, "tag", "-a", "v1", "-m", "One")
    write_files(repo, {"new.py": ""})
    second = commit(repo)
    pinned = [fetch_source(source)[0] for source in (url, f"git+{url}@main", f"{url}@v1")]
    assert pinned == [f"{url}@{second}", f"{url}@{second}", f"{url}@{first}"]
    assert fetch_source(f"{url}@{first}")[0] == f"{url}@{first}"
    assert names(clean_tree(f"{url}@v1")) == set(FILES)
    assert names(clean_tree(url)) == {*FILES, "new.py"}
    assert source_name(pinned[0]) == "shop"
    with pytest.raises(InputError, match="cannot check out nothing"):
        clean_tree(f"{url}@nothing")


OWN_BACKEND = '[build-system]\nrequires = []\nbuild-backend = "setup"\nbackend-path = ["."]\n'


@pytest.mark.parametrize("more", [{}, {"pyproject.toml": OWN_BACKEND}], ids=["usual", "own build"])
def test_a_release_comes_through_pips_configuration_and_its_code_does_not_run(
    tmp_path, monkeypatch, more
):
    files = {
        "PKG-INFO": "Metadata-Version: 2.1\nName: my-shop\nVersion: 1.0\n",
        "setup.py": f"open({str(tmp_path / 'ran')!r}, 'w')",
        **more,
    }
    with tarfile.open(tmp_path / "my_shop-1.0.tar.gz", "w:gz") as archive:
        for name, text in files.items():
            member = tarfile.TarInfo(f"my_shop-1.0/{name}")
            member.size = len(text)
            archive.addfile(member, io.BytesIO(text.encode()))
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    assert names(clean_tree("PyPI:My_Shop==1.0")) == set(files)
    assert not (tmp_path / "ran").exists()
    with pytest.raises(InputError, match="no source distribution"):
        clean_tree("pypi:my-shop==2.0")


@pytest.mark.parametrize("source", ["", "missing", "--help", "pypi:toolz", "pypi:--pre==1"])
def test_anything_else_is_refused_with_the_right_forms(source):
    with pytest.raises(InputError, match=r"pypi:\w+=="):
        clean_tree(source)


def test_a_folder_of_the_cache_is_built_once_and_never_seen_in_part():
    def fail(draft):
        (draft / "half").touch()
        raise InputError("no")

    with pytest.raises(InputError):
        cached("things", "key", fail)
    assert not cached("things", "key").exists()

    builds = []
    build = lambda draft: builds.append((draft / "whole").touch())  # noqa: E731
    threads = [threading.Thread(target=cached, args=("things", "key", build)) for _ in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(builds) == 1
    assert os.listdir(cached("things", "key")) == ["whole"]


def test_a_refusal_stops_builds_but_not_the_use_of_what_is_built(repo):
    tree, context = clean_tree(str(repo)), copy_context()
    context.run(REFUSAL.set, "not trusted")
    assert context.run(clean_tree, str(repo)) == tree
    with pytest.raises(InputError, match="not trusted"):
        context.run(clean_tree, str(write_files(repo, {"new.py": ""})))
