"""Compiles a folder's modules. Bytecode is kept by content, so no file is compiled twice."""

from pathlib import Path

from patchgym.environments.cache import cached, key_of
from patchgym.environments.tools import run_tool
from patchgym.languages.python.interpreters import Interpreter

# It is checked against a hash of its source, and so can never be stale. It is copied and not
# linked, because a new link counts as a change to a file that a running test suite may be guarding.
_COMPILE = """
import contextlib, hashlib, os, py_compile, shutil, sys, time
from pathlib import Path

def plain(path, out):
    mode = py_compile.PycInvalidationMode.CHECKED_HASH
    py_compile.compile(str(path), str(out), doraise=True, invalidation_mode=mode)

def rewritten(path, out):
    if time.process_time() < 15:  # rewriting is slow, so a huge suite gets only a start
        from _pytest.assertion.rewrite import _rewrite_test, _write_pyc_fp
        code = _rewrite_test(path, None)
        with open(out, "wb") as file:
            _write_pyc_fp(file, *code)

def place(path, tail, make):
    kept = Path(store, hashlib.sha256(bytes(path) + path.read_bytes()).hexdigest() + tail)
    if not kept.exists():
        draft = kept.with_suffix(".%d" % os.getpid())
        make(path, draft)
        draft.replace(kept)
    (path.parent / "__pycache__").mkdir(exist_ok=True)
    shutil.copyfile(kept, path.parent / "__pycache__" / (path.stem + tail))

store, pytest = sys.argv[1:]
tag = sys.implementation.cache_tag
for path in sorted(Path().rglob("*.py")):
    with contextlib.suppress(Exception):  # not every file is meant to compile
        place(path, ".%s.pyc" % tag, plain)
        if pytest and any(map(path.match, ["test_*", "*_test.py", "conftest.py"])):
            place(path, ".%s-pytest-%s.pyc" % (tag, pytest), rewritten)
"""


def precompile(folder: Path, python: Interpreter, packages: Path | None = None) -> None:
    """With the `packages` that hold pytest, test modules get its rewritten bytecode as well."""
    store = cached("bytecode", key_of(python.executable, python.version), lambda draft: None)
    program = packages / "bin/python" if packages else python.executable
    pytest = _movable_pytest(packages / python.site_packages) if packages else ""
    # A failure only costs time later.
    run_tool([program, "-I", "-B", "-c", _COMPILE, store, pytest], failure=None, cwd=folder)


def _movable_pytest(site: Path) -> str:
    """Its version, if it can move its bytecode. One that can also checks the source's hash."""
    rewrite = site / "_pytest/assertion/rewrite.py"
    if not rewrite.is_file() or b"_fix_code_filename" not in rewrite.read_bytes():
        return ""
    return next(site.glob("pytest-[0-9]*.dist-info")).stem.removeprefix("pytest-")
