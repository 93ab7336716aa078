"""What is asked of uv, for each way in which a project can declare it."""

import pytest
from support.sample_repo import write_files

from patchgym.environments.sources import Tree
from patchgym.errors import InputError
from patchgym.languages.python import poetry
from patchgym.languages.python.installing import Installer, Wanted
from patchgym.languages.python.interpreters import find_interpreter
from patchgym.languages.python.locks import supported_pythons
from patchgym.languages.python.requirements import Workspace

HEAD = '[project]\nname = "shop"\nversion = "1"\n'
EXTRA = HEAD + 'optional-dependencies = {x = ["a>1"], y = ["b"]}\n'
MEMBER = {"libs/till/pyproject.toml": EXTRA.replace("shop", "till")}


def attempts(folder, files, chosen=None, **options):
    tree = Tree(write_files(folder, {"pyproject.toml": HEAD, **files}), "")
    workspace = Workspace(tree, Installer(find_interpreter(None), None), **options)
    return [*workspace.attempts(chosen).values()]


def toml(text):
    return {"pyproject.toml": text}


@pytest.mark.parametrize(
    "files",
    [
        toml(HEAD + 'dependencies = ["a>1", "b; python_version < \'3.8\'"]'),
        toml(HEAD + 'optional-dependencies = {test = ["a>1", "mypy"], doc = ["b"]}'),
        toml(HEAD + 'optional-dependencies = {tests = ["shop[x]"], x = ["a>1", "shop[tests]"]}'),
        toml(HEAD + '[dependency-groups]\ntest = [{include-group="x"}]\nx = ["a>1"]\ny = ["b"]'),
        toml(HEAD + '[dependency-groups]\ndev = ["a>1", "ruff"]'),
        toml(HEAD + '[dependency-groups]\nx = ["a>1"]\n[tool.uv]\ndefault-groups = ["x"]'),
        toml(HEAD + '[tool.uv]\ndev-dependencies = ["a>1"]'),
        toml(HEAD + '[tool.pdm.dev-dependencies]\ntest = ["a>1"]\ndoc = ["b"]'),
        toml(EXTRA + '[tool.hatch.envs.hatch-test]\nfeatures = ["x"]'),
        toml(EXTRA + '[tool.tox.env_run_base]\nextras = ["x"]'),
        toml(HEAD + '[tool.pytest.ini_options]\nrequired_plugins = "a>1 pytest-mypy"'),
        toml('[tool.poetry]\nname = "shop"\ndependencies = {python = "^3.8", a = ">1"}'),
        toml('[tool.poetry.group.dev.dependencies]\na = ">1"\nb = {version="*", python="<3"}'),
        toml('[tool.poetry.dev-dependencies]\na = [{version = ">1", python = "^3.8"}]'),
        {"Pipfile": '[dev-packages]\na = ">1"'},
        {"requirements-test.txt": "\ufeffa>1  # why\r\n--no-binary x\r\n-e .\r\nflake8\r\n"},
        {"requirements-dev.txt": "-e .[x]", **toml(EXTRA)},
        {"requirements/tests.txt": "-e file:.[x]\n-r tests.txt", **toml(EXTRA)},
        {"requirements.txt": "-e ./libs/till[x]", **MEMBER},
        {"tests/requirements.txt": "-r ../base.txt", "base.txt": "a>1 \\\n  --hash=sha256:00"},
        {"test_requirements.txt": "a>1\n".encode("utf-16"), "docs/requirements.txt": "b"},
        {"tox.ini": "[testenv]\ndeps =\n  -r{toxinidir}/x.txt\n  py27: b\n", "x.txt": "a>1"},
        {"tox.ini": "[testenv]\nextras = x\n", **toml(EXTRA)},
        {"setup.cfg": "[options]\ntests_require =\n  a>1"},
        {"tests/test_it.py": "a = pytest.importorskip('a')", **toml(EXTRA)},
        {"requirements.txt": "a>1", **toml("")},
        toml(HEAD + 'dependencies = ["till[x]"]\n[tool.uv.workspace]\nmembers = ["libs/*"]')
        | MEMBER,
        toml('[tool.poetry.dependencies]\ntill = {path = "libs/till", extras = ["x"]}') | MEMBER,
    ],
)
def test_dependencies_are_found_wherever_they_are_declared(tmp_path, files):
    assert attempts(tmp_path, files)[0].requirements == ["a>1", "pytest"]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("uv.lock", '[[package]]\nname = "a"\nversion = "2"\nsource = {registry = "x"}'),
        (
            "poetry.lock",
            '[[package]]\nname = "a"\nversion = "2"\nsource = {type="legacy", url="x"}',
        ),
        ("pdm.lock", '[[package]]\nname = "a"\nversion = "2"'),
        ("pylock.toml", '[[packages]]\nname = "a"\nversion = "2"'),
        ("Pipfile.lock", '{"develop": {"a": {"version": "==2"}}}'),
    ],
)
def test_each_kind_of_lock_file_is_read(tmp_path, name, text):
    wanted = attempts(tmp_path, {name: text})[0]
    assert (wanted.locked, wanted.constraints) == (["a==2"], [])


@pytest.mark.parametrize(
    "files",
    [
        {"uv.lock": '[[package]]\nname = "a"\nsource = {git = "file:///a?branch=main#0f"}'},
        {
            "poetry.lock": '[[package]]\nname = "a"\n'
            'source = {type = "git", url = "file:///a", resolved_reference = "0f"}'
        },
        toml('[tool.uv.sources]\na = {git = "file:///a", rev = "0f"}'),
        {"requirements.txt": "-c limits.txt", "limits.txt": "git+file:///a@0f#egg=a"},
    ],
)
def test_a_package_from_git_keeps_its_commit(tmp_path, files):
    [constraint] = attempts(tmp_path, files)[0].constraints
    assert constraint.replace(" ", "") == "a@git+file:///a@0f"


def test_chosen_requirements_replace_those_of_the_tests_and_override_the_projects(tmp_path):
    declared = 'dependencies = ["a>1", "b"]\noptional-dependencies = {test = ["c"]}\n'
    declared += '[tool.uv]\nconstraint-dependencies = ["a<9", "b<9"]'
    [wanted] = attempts(tmp_path, toml(HEAD + declared), ["a==0.5"])
    assert (wanted.requirements, wanted.constraints) == (["a==0.5", "b", "pytest"], ["b<9"])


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
        {"pyproject.toml": HEAD + '[dependency-groups]\ntest = ["a>1"]\ndev = ["pytest-mock"]'},
        {"pyproject.toml": "", "requirements.txt": "a>1"},
        {
            "PKG-INFO": "Name: shop\nVersion: 1\n",
            "shop.egg-info/PKG-INFO": "Name: shop\nVersion: 1\n",
            "shop.egg-info/requires.txt": "[zones]\na>1\n\n[other]\nb\n",
            "test_it.py": "from a import c",
        },
    ],
)
def test_tasks_of_the_first_rules_get_what_they_were_validated_with(tmp_path, files):
    lock = {"uv.lock": '[[package]]\nname = "pytest"\nversion = "7"'}
    assert attempts(tmp_path, files | lock, first_rules=True)[0] == Wanted(
        ["a>1", "pytest"], [], [], []
    )


@pytest.mark.parametrize("line", ["--index-url=x", "-r x.txt", "./folder", "a; rm x", ""])
def test_a_requirement_is_never_an_option_or_a_path(tmp_path, line):
    with pytest.raises(InputError, match="is not a requirement"):
        attempts(tmp_path, {}, [line])


def test_what_cannot_be_followed_is_named(tmp_path, caplog):
    attempts(tmp_path, {"requirements.txt": "-e ../other\n-r ../secret.txt"})
    assert "../other, which is no folder of it" in caplog.text
    assert "../secret.txt" in caplog.text


@pytest.mark.parametrize(
    ("constraint", "standard"),
    [
        ("^1.2.3", ">=1.2.3,<2"),
        ("^0.2.3", ">=0.2.3,<0.3"),
        ("^0.0", ">=0.0,<0.1"),
        ("~1.2.3", ">=1.2.3,<1.3"),
        ("~1", ">=1,<2"),
        ("1.2.*", "==1.2.*"),
        (">= 1.2, < 1.5", ">=1.2,<1.5"),
        ("~=1.2", "~=1.2"),
        ("*", ""),
        ("~2.7 || ^3.5", ""),
    ],
)
def test_poetrys_constraints(constraint, standard):
    assert poetry.specifier(constraint) == standard


@pytest.mark.parametrize(
    "files",
    [
        toml('[project]\nrequires-python = ">=3.6"'),
        toml('[tool.poetry.dependencies]\npython = ">=3.6"'),
        {"setup.cfg": "[options]\npython_requires = >=3.6.*"},
        {"setup.py": "setup(python_requires='>=3.6')"},
        {"PKG-INFO": "Requires-Python: >=3.6\n"},
    ],
)
def test_the_supported_pythons_are_found(tmp_path, files):
    assert supported_pythons(write_files(tmp_path, files)) == ">=3.6"
