"""Source environments on Docker and Modal, where they are built inside the image."""

import subprocess
import sys
from importlib.metadata import packages_distributions

import pytest
from packaging.utils import canonicalize_name
from support.sample_repo import sample_tasks, write_files, write_sample_repo
from support.services import building_image, open_place

from patchgym.errors import InputError
from patchgym.languages import containers
from patchgym.records import Environment, Task
from patchgym.sandbox.pool import Sandboxes
from patchgym.tasks.controls import check_task
from patchgym.tasks.make import MakeSettings, make_tasks
from patchgym.tasks.workbench import Workbench, open_bench

SETUP = """\
from setuptools import setup
open({trace!r}, "w").close()
open("src/shop/_version.py", "w").write("VERSION = 7")
setup(name="shop", version="7", install_requires=["six"])
"""


def pool(name):
    return Sandboxes(open_place(name).settings(base_image=building_image()))


@pytest.mark.full
@pytest.mark.parametrize("name", ["docker", "modal"])
async def test_a_project_is_built_in_the_container_and_nothing_there_holds_the_fix(tmp_path, name):
    trace = f"/tmp/{tmp_path.parent.name}-{tmp_path.name}-built"
    files = {"setup.py": SETUP.format(trace=trace), "pyproject.toml": ""}
    source = write_files(write_sample_repo(tmp_path), files)
    async with pool(name) as sandboxes:
        bench = Workbench(sandboxes)
        [task] = await make_tasks(str(source), bench, MakeSettings(limit=1))
        assert (await check_task(task, bench)).reason == "valid"
        async with bench.staged(task) as (_, sandbox):
            script = "import six, shop._version as v; print(v.VERSION)"
            assert (await sandbox.run(f"cd / && python -c '{script}'")).output == "7\n"
            assert (await sandbox.run(f"test -e {trace}")).status == 0
            search = "find / -xdev ! -path '/testbed/*' '(' -name 'prices*' -o -name tree.tar ')'"
            assert (await sandbox.run(search)).output == ""
    with pytest.raises(FileNotFoundError):
        open(trace).close()


@pytest.mark.full
async def test_tasks_that_were_made_on_this_machine_run_on_docker(tmp_path):
    task, *_ = await sample_tasks(tmp_path)
    async with pool("docker") as sandboxes:
        assert (await check_task(task, Workbench(sandboxes))).reason == "valid"


@pytest.mark.full
@pytest.mark.parametrize("name", ["docker", "modal"])
async def test_a_project_that_cannot_be_built_is_bad_input_there_too(tmp_path, name):
    source = str(write_sample_repo(tmp_path))
    environment = Environment(source=source, rules=2, requirements=("pytest==0.0.1",))
    async with pool(name) as sandboxes:
        with pytest.raises(InputError, match=r"(?s)in the image .*cannot resolve.*pytest==0\.0\.1"):
            await Workbench(sandboxes).prepare(Task(id="t", environment=environment))


async def test_a_base_image_is_only_a_name(tmp_path):
    task = Task(id="t", environment=Environment(source=str(write_sample_repo(tmp_path))))
    async with open_bench(["sandbox.name=docker", "sandbox.base_image=a RUN b"]) as bench:
        with pytest.raises(InputError, match=r"sandbox\.base_image is 'a RUN b'"):
            await bench.prepare(task)


def test_the_builder_installs_all_that_the_languages_import():
    code = """
import sys
before = set(sys.modules)
from patchgym.languages import containers, registry
list(map(registry.language_named, registry.language_names()))
print(*{name.partition(".")[0] for name in sys.modules.keys() - before})
"""
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    owners = packages_distributions()
    needed = {canonicalize_name(owner) for name in loaded for owner in owners.get(name, ())}
    with_pydantic = {"pydantic-core", "annotated-types", "typing-extensions", "typing-inspection"}
    assert "pyflakes" in needed
    assert needed <= {"patchgym", *containers._IMPORTED, *with_pydantic}
