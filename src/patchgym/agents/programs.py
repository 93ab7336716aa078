"""Brings a program of this machine into the sandbox, and with it nothing that holds a fix."""

import shutil
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from patchgym.environments.cache import cached, key_of
from patchgym.errors import InputError
from patchgym.languages.python.environment import interpreter_mounts
from patchgym.languages.python.interpreters import Interpreter
from patchgym.patches import parse_patch
from patchgym.records import Task
from patchgym.settings import cache_dir


def locate(program: str, install: str) -> Path:
    found = shutil.which(Path(program).expanduser())
    if found is None:
        raise InputError(
            f"agent.program: {program} is not on this machine. Install it ({install}), give its "
            "path, or set agent.in_image = true if the tasks' images have it"
        )
    return Path(found).resolve()


def alone(program: Path) -> Path:
    """A copy in a folder of its own, since its neighbours must not be mounted with it."""
    stat = program.stat()
    key = key_of(str(program), stat.st_size, stat.st_mtime_ns)
    return cached("programs", key, lambda draft: shutil.copy(program, draft)) / program.name


def with_interpreters(folders: Sequence[Path]) -> dict[str, Path]:
    """Mounts for these folders, and for the Python behind each that is a virtual environment."""
    mounts: dict[str, Path] = {}
    for folder in (folder.expanduser().absolute() for folder in folders):
        if not folder.is_dir():
            raise InputError(f"agent.mounts: {folder} is not a folder; name the program's folder")
        if (folder / "pyvenv.cfg").is_file():
            mounts |= _python_mounts(folder / "bin" / "python")
        mounts[str(folder)] = folder
    return mounts


def _python_mounts(python: Path) -> dict[str, Path]:
    empty = cache_dir() / "empty"
    empty.mkdir(parents=True, exist_ok=True)
    prefix = python.resolve().parents[1]
    wanted = interpreter_mounts(Interpreter(python.resolve(), prefix, ""), empty)
    # In an image, /usr holds the task's own packages.
    mounts = {at: source for at, source in wanted.items() if not at.startswith("/usr/")}
    while python.is_symlink():
        python = python.parent / python.readlink()
    # The last link may lead through another name for the prefix, as uv's do.
    alias = str(python.parents[1])
    return mounts | {at.replace(str(prefix), alias, 1): source for at, source in mounts.items()}


def refuse_installed_copy(task: Task, folders: Sequence[Path]) -> None:
    """An agent's own dependencies may include the very project that it is to repair."""
    sites = [site for top in folders for site in top.expanduser().glob("lib/python*/site-packages")]
    for file in parse_patch(task.fix) if sites and task.fix else ():
        parts = PurePosixPath(file.path).parts
        installed = parts[1:] if parts[0] in ("src", "lib") else parts
        for copy in (site.joinpath(*installed) for site in sites):
            if copy.is_file():
                raise InputError(
                    f"task {task.id}: the agent's own installation has a copy of the file to "
                    f"repair, {copy}, so the model could read the fix. Leave the tasks of "
                    f"{task.repo or 'this repository'} out, or use another agent"
                )
