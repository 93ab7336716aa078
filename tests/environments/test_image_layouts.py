"""The command, on Docker images that are built here in each dataset's layout from real rows."""

import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import layouts, services
from support.swe_rows import write_folder, write_rows

from patchgym.data import read_rows
from patchgym.environments.sources import clean_tree
from patchgym.tasks.store import TaskFile

pytestmark = pytest.mark.full

CONDA_IMAGE = "patchgym-test-conda:1"
INFLECT = "pypi:inflect==7.5.0"
IN_NUM = "jaraco__inflect.c079a96a.func_basic__j8j8cji9"
IN_COMPOUNDS = "jaraco__inflect.c079a96a.combine_file__1m7cawal"  # fails doctests too
UNBUILT = "jaraco__inflect.c079a96a.func_basic__gzh5u1tc"


def build(context, tag, base=CONDA_IMAGE):
    services.dockerd().docker(
        "build", "--network=none", f"--build-arg=BASE={base}", f"--tag={tag}", context
    )


@pytest.fixture(scope="module", autouse=True)
def conda_image(shared_data):
    build(layouts.conda_context(), CONDA_IMAGE, services.BASE_IMAGE)


@pytest.fixture(scope="module")
def rows(shared_data):
    files = (*shared_data.glob("swe*.parquet"), *shared_data.glob("swe*.json"))
    found = (row.fields for path in files for row in read_rows(path))
    return {
        row["instance_id"]: row for row in found if "inflect" in row["repo"] or "version" in row
    }


def patchgym(*arguments, command=()):
    table = services.open_place("docker").table
    settings = [f"--set=sandbox.{key}={json.dumps(value)}" for key, value in table.items()]
    argv = [sys.executable, "-m", "patchgym", *arguments, *settings, *command]
    result = subprocess.run(argv, capture_output=True, text=True, timeout=1200)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def imported(dataset, *options):
    out = dataset.parent / "tasks.jsonl"
    patchgym("tasks", "import", dataset, "--out", out, *options)
    assert json.loads(patchgym("tasks", "prepare", out, "--json"))["prepared"] == 1
    return out


def checked(tasks):
    return json.loads(patchgym("tasks", "check", tasks, "--json"))


def seen_by_agent(tasks, task_id, script):
    return patchgym("sandbox", "run", tasks, task_id, command=["--", "bash", "-c", script])


def finding(text):
    """A script that names each file and git object which holds the text, and counts commits."""
    return f"""
    grep -rlF -- {shlex.quote(text)} . /tmp {layouts.SITE}
    git cat-file --batch-all-objects --batch | grep -aF -- {shlex.quote(text)}
    find . -name '*.pyc'
    git cat-file --batch-all-objects --batch-check | grep -c commit
    """


def in_image(image, script):
    return services.dockerd().docker("run", "--rm", "--network=none", image, "bash", "-c", script)


def longest_line(patch, sign):
    return max((line[1:] for line in patch.splitlines() if line[:2] == f"{sign} "), key=len).strip()


def test_a_swesmith_image(rows, tmp_path):
    row = rows[IN_NUM]
    build(layouts.swesmith_context(INFLECT, [row, rows[IN_COMPOUNDS]]), row["image_name"])
    chosen = [row, rows[IN_COMPOUNDS] | {"problem_statement": ""}, rows[UNBUILT]]
    tasks = imported(write_rows(tmp_path / "rows.jsonl", chosen), "--state-from-tests")
    assert "tests fail" in TaskFile(tasks).get(IN_COMPOUNDS).statement

    assert checked(tasks)["valid"] == 3  # the last has no branch, but its row holds the bug

    hidden = {test.partition("::")[0] for test in rows[IN_COMPOUNDS]["FAIL_TO_PASS"]}
    files = seen_by_agent(tasks, IN_COMPOUNDS, "git ls-files; find . -type f -printf '%P\n'")
    assert hidden & set(files.splitlines()) == {"inflect/__init__.py"} != hidden
    python = seen_by_agent(tasks, IN_NUM, "python -c 'import sys, inflect; print(sys.prefix)'")
    assert python == f"{layouts.PREFIX}\n"

    # The history holds the fix, and so does the copy of inflect that setuptools carries.
    fix = finding(longest_line(row["patch"], "-"))
    assert "inflect/__init__.py" in in_image(row["image_name"], fix)
    assert seen_by_agent(tasks, IN_NUM, fix) == "1\n"


@pytest.mark.parametrize(
    ("task_id", "source"),
    [("django__django-16255", "pypi:django==4.1.3"), ("sympy__sympy-13031", "pypi:sympy==1.1")],
)
def test_a_swebench_image(rows, tmp_path, task_id, source):
    row, image = rows[task_id], f"swebench/sweb.eval.x86_64.{task_id.replace('__', '_1776_')}"
    build(layouts.swebench_context(source, row), image)
    # Django 4.1.3 has a typo in a docstring that the row names a test by.
    typo = ("index.lastmod is omitted", "index.lastmod is ommitted")
    listed = [test.replace(*typo) for test in row["PASS_TO_PASS"]]
    tasks = imported(write_rows(tmp_path / "rows.jsonl", [row | {"PASS_TO_PASS": listed}]))
    assert checked(tasks)["valid"] == 1

    new_test = re.search(r"(?m)^\+ *(def test_\w+)", row["test_patch"])
    text = new_test[1] if new_test else longest_line(row["test_patch"], "+")
    hidden = finding(text)
    assert text in in_image(image, hidden)
    assert seen_by_agent(tasks, task_id, hidden) == "1\n"


ARTIFACTS = 'artifacts = ["/app/inflect"]\n'
SEPARATE = ARTIFACTS + '[verifier]\nenvironment_mode = "separate"\n'


@pytest.mark.parametrize(
    "config", ["", ARTIFACTS, SEPARATE], ids=["patch", "artifacts", "separate"]
)
def test_a_harbor_dockerfile(rows, tmp_path, config):
    row, folder = rows[IN_NUM], tmp_path / "num"
    tree = clean_tree(INFLECT).path
    shutil.copytree(tree / "inflect", folder / "environment" / "inflect")
    shutil.copytree(tree / "tests", folder / "tests")
    layouts.run("patch", "-p1", "-d", folder / "environment", stdin=row["patch"])
    failing = shlex.join(f"/{test}" for test in row["FAIL_TO_PASS"] if test.startswith("tests/"))
    files = {
        "instruction.md": row["problem_statement"],
        "task.toml": config,
        "environment/Dockerfile": f"FROM {CONDA_IMAGE}\nENV PATH={layouts.PREFIX}/bin:$PATH\n"
        "WORKDIR /app\nCOPY inflect inflect\n",
        "solution/bug.diff": row["patch"],
        "solution/solve.sh": "patch -R -p1 < /solution/bug.diff\n",
        "tests/test.sh": f"python -m pytest {failing}; echo $((!$?)) > /logs/verifier/reward.txt\n",
    }
    if config == SEPARATE:
        image = files["environment/Dockerfile"].replace("COPY inflect inflect", "COPY . /tests")
        files["tests/Dockerfile"] = image
    tasks = imported(write_folder(folder, files))
    assert checked(tasks)["valid"] == 1
    assert (
        seen_by_agent(tasks, "num", "ls -A . /tests /solution 2>&-; pwd") == ".:\ninflect\n/app\n"
    )


def test_the_flag_examples_under_docker(tmp_path):
    examples = shutil.copytree(Path(__file__).parents[2] / "examples" / "flags", tmp_path / "flags")
    assert checked(imported(examples))["valid"] == 3
