"""Build contexts for images in the layouts of SWE-smith and SWE-bench, made from real rows.

Like the published images, they hold what an agent must not see: history, and bytecode of the fix.
"""

import shutil
import subprocess

import pytest

from patchgym.environments.cache import cached, key_of
from patchgym.environments.sources import clean_tree

PREFIX = "/opt/miniconda3/envs/testbed"
PACKAGES = (
    "pytest==8.3.4 more-itertools==10.5.0 typeguard==4.4.1 typing-extensions "  # inflect
    "asgiref==3.5.2 sqlparse==0.4.3 tzdata mpmath==1.3.0"  # Django and SymPy
)
SITE = f"{PREFIX}/lib/python3.9/site-packages"
TREE_DOCKERFILE = f"""\
ARG BASE
FROM $BASE
COPY testbed /testbed
RUN echo /testbed > {SITE}/editable.pth
WORKDIR /testbed
"""
VERSION = 1


def conda_context():
    """A real conda environment named `testbed`, which is on no PATH until it is activated."""
    if not shutil.which("micromamba"):
        pytest.skip("micromamba is needed to make the images' conda environment")

    def build(draft):
        env = draft / "testbed"
        create = ["micromamba", "create", "-qy", "-p", env, "--relocate-prefix", PREFIX]
        run(*create, "--override-channels", "-c", "conda-forge", "python=3.9", "pip")
        run(env / "bin" / "python", "-m", "pip", "install", *PACKAGES.split())
        script = env / "bin" / "pytest"
        script.write_text(script.read_text().replace(str(env), PREFIX))
        for unused in ("include", "share", "man"):
            shutil.rmtree(env / unused, ignore_errors=True)
        (draft / "Dockerfile").write_text(f"ARG BASE\nFROM $BASE\nCOPY testbed {PREFIX}\n")

    return cached("test-layouts", key_of("conda", PACKAGES, VERSION), build)


def swesmith_context(source, rows):
    """The clean tree, and a remote branch for each row: clean, then the bug, then fewer tests."""

    def build(draft):
        tree = _repository(draft, source)
        for row in rows:
            git(tree, "checkout", "--detach", "main")
            git(tree, "apply", stdin=row["patch"])
            git(tree, "commit", "-am", "Bug Patch")
            git(tree, "rm", *{test.partition("::")[0] for test in row["FAIL_TO_PASS"]})
            git(tree, "commit", "-m", "Remove F2P Tests")
            git(tree, "update-ref", f"refs/remotes/origin/{row['instance_id']}", "HEAD")
        git(tree, "checkout", "main")
        with (draft / "Dockerfile").open("a") as dockerfile:
            dockerfile.write(f"RUN {PREFIX}/bin/python -m compileall -q .\n")

    return cached("test-layouts", key_of("swesmith", source, rows, VERSION), build)


def swebench_context(source, row):
    """The tree before the fix, in a repository whose later history holds the fix and its tests."""

    def build(draft):
        tree = _repository(draft, source)
        git(tree, "checkout", "-b", "later")
        git(tree, "apply", "--index", stdin=row["patch"] + row["test_patch"])
        git(tree, "commit", "-m", "The fix")
        git(tree, "checkout", "main")
        git(tree, "gc")

    return cached("test-layouts", key_of("swebench", source, row, VERSION), build)


def _repository(draft, source):
    tree = draft / "testbed"
    shutil.copytree(
        clean_tree(source).path, tree, ignore=shutil.ignore_patterns("docs", "doc", "*.po")
    )
    (draft / "Dockerfile").write_text(TREE_DOCKERFILE)
    git(tree, "init", "-b", "main")
    git(tree, "remote", "add", "origin", "/nowhere")
    git(tree, "add", "--force", ".")
    git(tree, "commit", "-m", "Initial commit")
    return tree


def git(tree, *arguments, stdin=None):
    identity = ["-c", "user.name=tests", "-c", "user.email=tests@example.invalid"]
    run("git", "-C", tree, *identity, "-c", "gc.auto=0", *arguments, stdin=stdin)


def run(*argv, stdin=None):
    result = subprocess.run(argv, input=stdin, capture_output=True, text=True, timeout=1800)
    assert result.returncode == 0, result.stderr
