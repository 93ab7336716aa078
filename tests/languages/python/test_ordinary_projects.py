"""Projects that pass plain pytest with what they declare, built with the real tools."""

import json
import logging
import platform
import subprocess
import sys
import tarfile
from datetime import date
from pathlib import Path
from uuid import uuid4

import pytest
from support.sample_repo import FILES, PRICES, TESTS, diff, write_files, write_sample_repo
from uv import find_uv_bin

from patchgym.errors import InputError
from patchgym.languages.python import installing, interpreters
from patchgym.languages.python.environment import build_environment
from patchgym.languages.python.locks import pinned_python
from patchgym.patches import make_patch
from patchgym.records import Environment, Submission, Task
from patchgym.tasks.controls import check_task
from patchgym.tasks.make import MakeSettings, make_tasks
from patchgym.tasks.workbench import open_bench

full = pytest.mark.full
HEAD = FILES["pyproject.toml"]


def backend(package, module):
    return f'[build-system]\nrequires = ["{package}"]\nbuild-backend = "{module}"\n'


def project(package="src/shop", **files):
    code = {f"{package}/__init__.py": "", f"{package}/prices.py": PRICES}
    return code | {"tests/test_prices.py": TESTS, "pyproject.toml": files.get("pyproject", HEAD)}


def build(folder, files, **fields):
    return build_environment(Environment(source=str(write_files(folder, files)), rules=2, **fields))


def installed(prepared):
    found = Path(prepared.for_agent.env["VIRTUAL_ENV"]).glob("lib/*/site-packages/*.dist-info")
    return dict(path.stem.lower().split("-") for path in found)


async def run(folder, command, **fields):
    task = Task(id="t", environment=Environment(source=str(folder), rules=2, **fields))
    async with open_bench() as bench, bench.fresh(task) as sandbox:
        return (await sandbox.run(command)).output


def needs_python(version):
    try:
        interpreters.find_interpreter(version)
    except InputError:
        pytest.skip(f"Python {version} is not installed")


SETUP = "from setuptools import setup\nsetup(name='shop', packages=['shop'], package_dir={!r})"
LAYOUTS = {
    "hatch": project(
        "python/shop",
        pyproject=HEAD
        + backend("hatchling", "hatchling.build")
        + '[tool.hatch.build.targets.wheel]\npackages = ["python/shop"]',
    ),
    "poetry": project(
        "code/shop",
        pyproject=backend("poetry-core", "poetry.core.masonry.api")
        + '[tool.poetry]\nname = "shop"\nversion = "1"\npackages = [{include="shop", from="code"}]',
    ),
    "pdm": project(
        "a/b/shop",
        pyproject=HEAD
        + backend("pdm-backend", "pdm.backend")
        + '[tool.pdm.build]\npackage-dir="a/b"',
    ),
    "setup.py": project("code/shop", pyproject="") | {"setup.py": SETUP.format({"": "code"})},
    "renamed": project("code", pyproject="") | {"setup.py": SETUP.format({"shop": "code"})},
    "workspace": project(
        "libs/shop/src/shop", pyproject='[tool.uv.workspace]\nmembers = ["libs/*"]'
    )
    | {"libs/shop/pyproject.toml": HEAD + backend("uv_build", "uv_build")},
}


@pytest.mark.parametrize(
    "layout", [name if name == "hatch" else pytest.param(name, marks=full) for name in LAYOUTS]
)
async def test_the_package_is_imported_from_where_its_backend_says(tmp_path, layout):
    write_files(tmp_path, LAYOUTS[layout])
    [module] = [name for name in LAYOUTS[layout] if name.endswith("/prices.py")]
    script = "import shop.prices as p; print(p.__file__)"
    command = f"cd /; python -c '{script}'; find $VIRTUAL_ENV -name 'prices*'"
    assert await run(tmp_path, command) == f"/testbed/{module}\n"


@full
async def test_an_extension_module_is_built_from_each_commits_own_source(tmp_path):
    setup = "from setuptools import *\nsetup(name='n', ext_modules=[Extension('n', ['n.c'])])"
    source = """#include <Python.h>
    static PyModuleDef module = {PyModuleDef_HEAD_INIT, "n", "%s"};
    PyMODINIT_FUNC PyInit_n(void) { return PyModule_Create(&module); }"""
    for text in ("first", "second"):
        write_files(tmp_path, {"setup.py": setup, "n.c": source % text})
        assert await run(tmp_path, "python -c 'import n; print(n.__doc__)'") == f"{text}\n"


PLUGINS = {
    "pyproject.toml": HEAD
    + '[dependency-groups]\ndev = ["pytest-asyncio", "pytest-mock", "pytest-rerunfailures", '
    + '"pytest-cov", "pytest-xdist", "pytest-randomly"]\n[tool.pytest.ini_options]\n'
    + 'asyncio_mode = "auto"\naddopts = "--strict-markers --reruns 1 --cov shop -n 2"',
    "tests/test_prices.py": "import pytest\n"
    + TESTS.replace("def test_", "@pytest.mark.flaky(reruns=2)\nasync def test_").replace(
        "():", "(mocker):"
    ),
}
# It would make every test pass, if it were loaded.
PLUGIN = """\
import pytest
@pytest.fixture
def mocker(): pass
@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem): return pyfuncitem.name.count("_") > 1 or None
"""


@full
async def test_declared_plugins_serve_the_tests_and_a_patch_adds_none(tmp_path):
    write_files(write_sample_repo(tmp_path), PLUGINS)
    async with open_bench() as bench:
        [task] = await make_tasks(str(tmp_path), bench, MakeSettings(limit=1))
        assert len(task.tests.fail_to_pass + task.tests.pass_to_pass) == 8
        assert (await check_task(task, bench)).reason == "valid"
        naming = diff("", "# pytest_mock extra entry_points METADATA\n", "src/shop/__init__.py")
        for files, counts in (
            ({"pytest_mock.py": PLUGIN}, False),
            (
                {"src/extra.py": PLUGIN, "x-1.dist-info/entry_points.txt": "[pytest11]\nx=extra\n"},
                True,
            ),
        ):
            added = b"".join(make_patch(path, None, text.encode()) for path, text in files.items())
            grade = await bench.grade(task, Submission(patch=naming + added))
            assert grade.reward == 0
            # With the fix too, only a plugin that was never loaded leaves the reward whole.
            grade = await bench.grade(task, Submission(patch=task.fix + naming + added))
            assert grade.resolved == counts, grade


@full
def test_a_project_that_locks_an_old_pytest_gets_it(tmp_path):
    pyproject = HEAD + 'requires-python = ">=3.9"\n[dependency-groups]\ndev = ["pytest"]'
    write_files(tmp_path, project(pyproject=pyproject))
    subprocess.run([find_uv_bin(), "lock", "-P", "pytest==7.4.4"], cwd=tmp_path, check=True)
    assert installed(build(tmp_path, {}))["pytest"] == "7.4.4"
    assert installed(build(tmp_path, {}, requirements=("pytest==8.0.0",)))["pytest"] == "8.0.0"


@full
@pytest.mark.parametrize(
    ("day", "python", "version"),
    [
        ("2015-01-01", "3.7", "3.8.1"),
        ("2021-06-15", "3.9", "6.2.4"),
        ("2024-01-02", "3.11", "8.0.0"),
    ],
)
async def test_an_old_commit_gets_the_python_and_pytest_of_its_time(tmp_path, day, python, version):
    needs_python(python)
    if python == "3.11" and sys.version_info[:2] != (3, 11):
        pytest.skip("patchgym's own Python would be chosen, if it is old enough")
    write_files(tmp_path, project() | {"pytest.ini": "[pytest]\naddopts = -ra"})
    output = await run(tmp_path, "pytest", as_of=date.fromisoformat(day))
    assert f"Python {python}." in output
    assert f"pytest-{version}," in output
    assert "8 passed" in output


async def test_a_neighbouring_commit_builds_and_installs_nothing(tmp_path, monkeypatch):
    first = build(tmp_path, LAYOUTS["hatch"], as_of=date(2025, 3, 2))
    monkeypatch.setattr(installing, "run_tool", None)
    changed = {"python/shop/prices.py": PRICES + f"LATER = '{uuid4()}'\n"}
    second = build(tmp_path, changed, as_of=date(2025, 3, 30))
    assert first.for_agent.mounts == second.for_agent.mounts
    assert first.digest != second.digest
    for prepared, holds in ((first, False), (second, True)):
        [compiled] = prepared.for_grading.tree.rglob("prices.*.pyc")
        assert (b"LATER" in compiled.read_bytes()) == holds


@full
def test_a_dynamic_version_is_never_that_of_another_commit(tmp_path):
    pyproject = LAYOUTS["hatch"]["pyproject.toml"].replace(
        'version = "1.2.3"', 'dynamic=["version"]'
    )
    pyproject += '\n[tool.hatch.version]\npath = "python/shop/prices.py"'
    for version in ("1.0", "2.0"):
        files = {"pyproject.toml": pyproject, "python/shop/prices.py": f"__version__ = '{version}'"}
        venv = Path(build(tmp_path, LAYOUTS["hatch"] | files).for_agent.env["VIRTUAL_ENV"])
        assert f"Version: {version}\n" in next(venv.rglob("shop-*/METADATA")).read_text()


@full
def test_a_development_tool_that_cannot_be_installed_is_given_up_aloud(tmp_path, caplog):
    lost = f"lost @ file://{tmp_path}/{uuid4().hex}/lost-1-py3-none-any.whl"
    groups = f'[dependency-groups]\ndev = ["{lost}", "pytest==8.0.0"]'
    with caplog.at_level(logging.WARNING):
        assert installed(build(tmp_path, project(pyproject=HEAD + groups)))["pytest"] == "8.0.0"
    assert "lost-1-py3" in caplog.text
    assert "Going on with only those test dependencies" in caplog.text


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"pyproject.toml": "[project]\ndependencies = 3"}, "wrong type"),
        ({"pyproject.toml": "tool = 3"}, "wrong type"),
        ({"uv.lock": "[[package]]\nversion = '1'"}, "lacks an entry"),
        ({"poetry.lock": "<<<<<<< HEAD"}, "poetry.lock is not valid TOML"),
        ({"Pipfile.lock": "{"}, "Pipfile.lock is not valid JSON"),
    ],
)
def test_a_broken_declaration_is_bad_input(tmp_path, files, message):
    with pytest.raises(InputError, match=message):
        build(tmp_path, files)


def test_uv_asks_the_index_that_pip_is_configured_with(tmp_path, monkeypatch):
    write_files(tmp_path, {"pip.conf": f"[install]\nindex-url = file://{tmp_path}/simple\n"})
    (tmp_path / "simple").mkdir()
    monkeypatch.setenv("PIP_CONFIG_FILE", str(tmp_path / "pip.conf"))
    monkeypatch.setenv("PATCHGYM_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(installing, "_pip_configuration", installing._pip_configuration.__wrapped__)
    # PyPI has this release, so only the empty index can lack it.
    with pytest.raises(InputError, match=r"(?s)cannot resolve.*six"):
        build(tmp_path / "shop", project(), requirements=("six==1.11.0",))


def test_the_pinned_python_is_taken(tmp_path):
    version = "3.10"
    needs_python(version)
    assert interpreters.choose_interpreter(None, ">=3.9", 10, None).minor == 10
    assert interpreters.choose_interpreter(None, ">=3.11", 10, None).minor >= 11
    assert pinned_python(write_files(tmp_path, {".python-version": f"{version}.4\n"})) == 10


@full
def test_uv_provides_a_python_that_is_not_installed(tmp_path, monkeypatch):
    """Its download is a stand-in: pyenv's Python 3.9, packed as uv's builds are."""
    needs_python("3.9")
    real = interpreters.find_interpreter("3.9")
    with tarfile.open(tmp_path / "python.tar.gz", "w:gz", compresslevel=1) as archive:
        unneeded = ("/test", "/site-packages", "/__pycache__", ".a")
        archive.add(
            real.prefix, "python", filter=lambda x: None if x.name.endswith(unneeded) else x
        )
    major, minor, patch = map(int, real.version.split("."))
    download = {
        "name": "cpython", "os": "linux", "libc": "gnu", "major": major, "minor": minor,
        "patch": patch, "arch": {"family": platform.machine(), "variant": None}, "prerelease": "",
        "url": f"file://{tmp_path}/python.tar.gz", "sha256": None, "variant": None,
    }  # fmt: skip
    (tmp_path / "downloads.json").write_text(json.dumps({"stand-in": download}))
    variables = {"PATH": "/nowhere", "PYENV_ROOT": "/nowhere", "UV_PYTHON_DOWNLOADS": "manual"}
    variables["UV_PYTHON_DOWNLOADS_JSON_URL"] = str(tmp_path / "downloads.json")
    variables["UV_PYTHON_INSTALL_DIR"] = str(tmp_path / "pythons")
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(interpreters, "_provided", interpreters._provided.__wrapped__)
    found = interpreters.choose_interpreter.__wrapped__(None, "", None, date(2021, 6, 1))
    assert found.version == real.version
    assert found.executable.is_relative_to(tmp_path / "pythons")
