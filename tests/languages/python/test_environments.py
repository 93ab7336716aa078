import asyncio
import zipfile
from pathlib import Path
from uuid import uuid4

import pytest
from support.sample_repo import FILES, sample_tasks, write_files, write_sample_repo

from patchgym.environments.sources import Tree
from patchgym.errors import InputError
from patchgym.languages.python import project
from patchgym.languages.python.environment import build_environment
from patchgym.languages.python.installing import Installer
from patchgym.languages.python.interpreters import find_interpreter
from patchgym.records import Environment, Task
from patchgym.tasks.workbench import open_bench


def task_of(folder, **environment):
    return Task(id="t", environment=Environment(source=str(folder), **environment))


async def run(task, command, *overrides):
    async with open_bench(overrides) as bench, bench.fresh(task) as sandbox:
        result = await sandbox.run(command)
    assert result.status == 0, result.output
    return result.output


def write_wheel(folder, name, files, requires=""):
    info = f"{name}-1.0.dist-info"
    files = files | {
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n{requires}",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{info}/RECORD": "",
    }
    with zipfile.ZipFile(folder / f"{name}-1.0-py3-none-any.whl", "w") as wheel:
        for path, text in files.items():
            wheel.writestr(path, text)
    return f"{name} @ file://{wheel.filename}"


async def test_the_project_imports_from_the_tree_and_has_its_metadata_and_scripts(tmp_path):
    write_sample_repo(tmp_path)
    scripts = FILES["pyproject.toml"] + 'scripts = {shop = "shop:main"}\n'
    main = "from importlib.metadata import version\ndef main(): print(version('shop'), __file__)"
    write_files(tmp_path, {"pyproject.toml": scripts, "src/shop/__init__.py": main})
    assert "1.2.3 /testbed/src/shop/__init__.py" in await run(task_of(tmp_path), "cd / && shop")


async def test_nothing_where_the_agent_stands_holds_the_fix(tmp_path):
    task, *_ = await sample_tasks(tmp_path)
    async with open_bench() as bench, bench.staged(task) as (_, sandbox):
        search = "grep -rlF 'amount += price' /testbed \"$VIRTUAL_ENV\" /tmp"
        copies = "find /testbed \"$VIRTUAL_ENV\" -name 'prices*' ! -path '*/src/shop/prices.py'"
        assert (await sandbox.run(f"{search}; {copies}")).output == ""
        assert b"amount -= price" in await sandbox.read(task.location.file)
        base = find_interpreter(None)
        assert (await sandbox.run(f"ls {base.prefix / base.site_packages} 2>&-")).output == ""


@pytest.mark.full
async def test_a_copy_that_a_dependency_pulls_in_is_removed(tmp_path):
    released = write_wheel(tmp_path, "shop", {"shop/__init__.py": "", "shop/prices.py": ""})
    helper = write_wheel(tmp_path, "helper", {"helper.py": ""}, f"Requires-Dist: {released}\n")
    task = task_of(write_sample_repo(tmp_path / "shop"), requirements=(helper,))
    command = "find $VIRTUAL_ENV -name 'prices*'; python -c 'import helper, shop; print(shop)'"
    assert (await run(task, command)).startswith("<module 'shop' from '/testbed/src/")


async def test_options_of_absent_plugins_are_dropped_and_the_others_kept(tmp_path):
    options = "--cov shop --cov-report=xml -n 4 -x --strict-config --own -k 'not clamp'"
    files = {
        "pytest.ini": f"[pytest]\naddopts = {options}\nrequired_plugins = pytest-cov\n"
        "asyncio_mode = auto\nfilterwarnings = error\n",
        "conftest.py": "def pytest_addoption(parser): parser.addoption('--own', action='count')",
    }
    task = task_of(write_files(write_sample_repo(tmp_path), files))
    assert "6 passed, 2 deselected" in await run(task, "pytest -q")


@pytest.mark.full
async def test_a_project_with_dynamic_metadata_is_built_for_it(tmp_path):
    setup = (
        "from setuptools import setup\n"
        "open('src/shop/_version.py', 'w').write('VERSION = 7')\n"
        "setup(name='shop', version='7', install_requires=['six'])"
    )
    write_files(write_sample_repo(tmp_path), {"setup.py": setup, "pyproject.toml": ""})
    script = "import six, shop._version as v; print(v.VERSION)"
    assert (await run(task_of(tmp_path), f"python -c '{script}'")).strip() == "7"


@pytest.mark.full
@pytest.mark.parametrize("version", ["3.8", "3.13"])
async def test_another_python(tmp_path, version):
    try:
        find_interpreter(version)
    except InputError:
        pytest.skip(f"Python {version} is not installed")
    output = await run(task_of(write_sample_repo(tmp_path), python=version), "pytest")
    assert f"Python {version}." in output
    assert "8 passed" in output


def test_projects_with_equal_dependencies_share_their_files(tmp_path):
    def pytest_file(folder):
        spec = build_environment(Environment(source=str(folder))).for_agent
        return next(Path(spec.env["VIRTUAL_ENV"]).glob("lib/*/site-packages/pytest/__init__.py"))

    one = pytest_file(write_sample_repo(tmp_path / "one"))
    renamed = {"pyproject.toml": FILES["pyproject.toml"].replace("shop", "store")}
    other = pytest_file(write_files(write_sample_repo(tmp_path / "other"), renamed))
    assert one != other
    assert one.samefile(other)


async def test_an_environment_is_prepared_once_and_its_digest_follows_the_tree(tmp_path):
    one = task_of(write_sample_repo(tmp_path / "one"))
    other = task_of(write_files(write_sample_repo(tmp_path / "other"), {"more.py": ""}))
    async with open_bench() as bench:
        first, second = await asyncio.gather(bench.prepare(one), bench.prepare(one))
        assert first is second
        assert await bench.environment_digest(one) != await bench.environment_digest(other)


async def test_a_provider_that_runs_no_images_says_so():
    async with open_bench() as bench:
        with pytest.raises(InputError, match="runs no images"):
            await bench.prepare(Task(id="t", environment=Environment(image="example.invalid/x")))


@pytest.mark.parametrize(
    ("pyproject", "message"),
    [
        ('[project]\nrequires-python = "3.8"', "no version range"),
        ('[tool.pytest.ini_options]\naddopts = "-k \'a"', "addopts"),
    ],
)
def test_broken_metadata_is_bad_input(tmp_path, pyproject, message):
    write_files(tmp_path, {"pyproject.toml": pyproject})
    with pytest.raises(InputError, match=message):
        build_environment(task_of(tmp_path).environment)


def test_a_failed_build_is_not_remembered_by_a_later_command(tmp_path, monkeypatch):
    def interrupted(*arguments, **options):
        raise InputError("the project does not build")

    def built(installer, *arguments, **options):
        metadata = "Name: shop\nVersion: 1"
        wheel = arguments[arguments.index("--target") + 1]
        write_files(wheel, {"_version.py": "V = 1", "shop-1.dist-info/METADATA": metadata})

    pyproject = f'[project]\nname = "shop"\ndynamic = ["version"]\n# {uuid4()}'
    tree = Tree(write_files(write_sample_repo(tmp_path), {"pyproject.toml": pyproject}), "")
    for build in (interrupted, built):
        monkeypatch.setattr(project, "_failed_builds", set())
        monkeypatch.setattr(Installer, "uv_pip", build)
        found = project.read_project(tree, Path(), Installer(find_interpreter(None), None))
        assert ("src/_version.py" in found.generated) == (build is built)


@pytest.mark.parametrize(
    ("version", "message"), [("/bin/sh", "give a version"), ("3.99", "found: ")]
)
def test_a_python_that_is_not_there_is_explained(version, message):
    with pytest.raises(InputError, match=message):
        find_interpreter(version)
