import pytest
from support.sample_repo import write_files

from patchgym.environments.sources import Tree
from patchgym.errors import InputError
from patchgym.languages.python.interpreters import find_interpreter
from patchgym.languages.python.legacy.project import import_roots, read_project
from patchgym.languages.python.legacy.requirements import requirements_of

HEAD = '[project]\nname = "shop"\nversion = "1"\n'


def found(folder, files, chosen=None):
    tree = Tree(write_files(folder, {"pyproject.toml": HEAD, **files}), "")
    return requirements_of(tree.path, read_project(tree, find_interpreter(None)), "3.11.0", chosen)


@pytest.mark.parametrize(
    "files",
    [
        {"pyproject.toml": HEAD + 'dependencies = ["a>1", "b; python_version < \'3.8\'"]'},
        {"pyproject.toml": HEAD + 'optional-dependencies = {test = ["a>1", "mypy"], doc = ["b"]}'},
        {"pyproject.toml": HEAD + 'optional-dependencies = {tests = ["shop[x]"], x = ["a>1"]}'},
        {"pyproject.toml": HEAD + '[dependency-groups]\ntest = [{include-group="x"}]\nx = ["a>1"]'},
        {"requirements-test.txt": "\ufeffa>1  # why\r\n--index-url x\r\n-e .\r\npytest-cov\r\n"},
        {"tests/requirements.txt": "-r ../base.txt", "base.txt": "a>1 \\\n  --hash=sha256:00"},
        {"test_requirements.txt": "a>1\n".encode("utf-16")},
        {"tox.ini": "[testenv]\ndeps =\n  -r{toxinidir}/x.txt\n  py27: b\n", "x.txt": "a>1"},
        {"requirements-dev.txt": "a>1\nb\npytest==3", "tests/test_it.py": "def f():\n  import a"},
        {"pyproject.toml": "", "requirements.txt": "a>1"},
        {
            "PKG-INFO": "Name: shop\nVersion: 1\n",
            "shop.egg-info/PKG-INFO": "Name: shop\nVersion: 1\n",
            "shop.egg-info/requires.txt": "[zones]\na>1\n\n[other]\nb\n",
            "test_it.py": "from a import c",
        },
    ],
)
def test_dependencies_are_found_wherever_they_are_declared(tmp_path, files):
    assert found(tmp_path, files) == ["a>1", "pytest"]


def test_chosen_requirements_replace_those_of_the_tests_and_override_the_projects(tmp_path):
    declared = 'dependencies = ["a>1", "b"]\noptional-dependencies = {test = ["c"]}'
    chosen = ["a==0.5", "pytest==8.3.4"]
    expected = ["a==0.5", "b", "pytest==8.3.4"]
    assert found(tmp_path, {"pyproject.toml": HEAD + declared}, chosen) == expected


@pytest.mark.parametrize("line", ["--index-url=x", "-r x.txt", "./folder", "a; rm x", ""])
def test_a_requirement_is_never_an_option_or_a_path(tmp_path, line):
    with pytest.raises(InputError, match="is not a requirement"):
        found(tmp_path, {}, [line])


@pytest.mark.parametrize(
    ("version", "message"), [("/bin/sh", "give a version"), ("3.99", "found: ")]
)
def test_a_python_that_is_not_there_is_explained(version, message):
    with pytest.raises(InputError, match=message):
        find_interpreter(version)


def test_import_roots(tmp_path):
    files = {"pyproject.toml": '[tool.setuptools]\npackage-dir = {"" = "code"}', "code/a.py": ""}
    assert import_roots(write_files(tmp_path / "declared", files)) == ["code", "."]
    assert import_roots(write_files(tmp_path / "package", {"src/__init__.py": ""})) == ["."]
