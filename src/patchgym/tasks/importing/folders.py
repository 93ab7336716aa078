"""Task folders: Harbor's, and flag tasks, which have `setup/` in the place of `tests/`."""

import codecs
import hashlib
import os
import posixpath
import re
import shlex
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, ValidationError

from patchgym.files import encoding_of
from patchgym.grading.flag import SETUP_SCRIPT
from patchgym.grading.script import PUBLISHED
from patchgym.records import Environment, Task, TestPlan
from patchgym.settings import explain
from patchgym.tasks.importing.reasons import Skip

MAX_FOLDER_BYTES = 64 * 2**20
MARKERS = {"instruction.md", "task.toml"}
_PARTS = ("environment", "setup", "solution", "tests")
_CLUTTER = {"__pycache__", ".DS_Store"}
_STARTS_SERVICE = re.compile(
    rb"^[^#\n]*\b(nohup\s|systemctl\s+(re)?start\b|service\s+\S+\s+(re)?start\b)", re.MULTILINE
)
_CALLS_SERVICE = re.compile(rb"\b(localhost|127\.0\.0\.1|pgrep|pidof)\b")
_BACKGROUND = re.compile(rb"[^&]&[ \t]*$", re.MULTILINE)


# The parts of task.toml that bear on grading. Harbor adds keys often, so others pass.
class _Solution(BaseModel):
    env: dict[str, str] = {}


class _Container(_Solution):
    docker_image: str | None = None
    workdir: str | None = None
    os: str = "linux"
    gpus: int = 0
    mcp_servers: list[Any] = []
    healthcheck: dict[str, Any] | None = None


class _Verifier(_Solution):
    timeout_sec: float = Field(600.0, gt=0, allow_inf_nan=False)
    environment_mode: str | None = None
    environment: _Container | None = None
    collect: list[Any] = []


class _Artifact(BaseModel):
    source: str
    service: str = "main"
    exclude: list[str] = []


class _Config(BaseModel):
    environment: _Container = _Container()
    verifier: _Verifier = _Verifier()
    solution: _Solution = _Solution()
    artifacts: list[str | _Artifact] = []
    steps: list[Any] = []


def task_folders(root: Path) -> Iterator[Path]:
    """`root` itself if it is a task, else the tasks at any depth below it."""
    for folder, inner, files in os.walk(root):
        inner[:] = sorted(name for name in inner if not name.startswith("."))
        if not MARKERS.isdisjoint(name.lower() for name in files):
            inner.clear()
            yield Path(folder)


def read_folder(folder: Path) -> dict[str, bytes]:
    """The files that make up the task. A link may not bring in other files of this machine."""
    files: dict[str, bytes] = {}
    size = 0
    for path in sorted(folder.rglob("*")):
        first, *rest = path.relative_to(folder).parts
        name = "/".join([first.lower(), *rest])
        if first.lower() not in (*MARKERS, *_PARTS) or not _CLUTTER.isdisjoint(rest):
            continue
        if path.is_dir() and not path.is_symlink():
            continue
        if not (path.is_file() and path.resolve().is_relative_to(folder.resolve())):
            raise Skip("malformed", f"{name} is not a file of this folder; put a copy in its place")
        if (size := size + path.stat().st_size) > MAX_FOLDER_BYTES:
            raise Skip("malformed", f"over {MAX_FOLDER_BYTES >> 20} MiB; keep the data in an image")
        files[name] = path.read_bytes()
    return files


def digest_of(files: dict[str, bytes]) -> str:
    digest = hashlib.sha256()
    for name, content in files.items():
        digest.update(os.fsencode(name) + b"\0" + hashlib.sha256(content).digest())
    return digest.hexdigest()


def task_from_folder(name: str, files: dict[str, bytes]) -> Task:
    config = _config(files)
    if config.steps:
        raise Skip("unsupported_harbor", "it has several steps")
    if "instruction.md" not in files:
        raise Skip("malformed", "instruction.md is missing")
    context, setup, solution, tests = (_part(files, part) for part in _PARTS)
    _check_supported(config, context, tests)
    image, dockerfile = config.environment.docker_image, _text(files, "environment/Dockerfile")
    workdir = config.environment.workdir or _last_workdir(dockerfile)
    task = Task(
        id=name,
        repo=name,
        statement=_text(files, "instruction.md").strip(),
        environment=Environment(image=image, context={} if image else context),
        solution=_with_script(solution, "solve.sh", config.solution.env),
    )
    if SETUP_SCRIPT in setup:
        change: dict[str, Any] = {"kind": "flag", "setup": _with_script(setup, SETUP_SCRIPT, {})}
    elif "test.sh" not in tests and not _verifier_image(config, tests):
        raise Skip("malformed", f"it has neither tests/test.sh nor setup/{SETUP_SCRIPT}")
    elif not (image or dockerfile):
        raise Skip("malformed", "it has neither environment/Dockerfile nor a docker_image")
    else:
        workdir = workdir or "/"
        change = {"tests": _plan(config, tests, solution, workdir)}
    if workdir:
        change["environment"] = task.environment.model_copy(update={"workdir": workdir})
    return task.model_copy(update=change)


def _plan(
    config: _Config, tests: dict[str, bytes], solution: dict[str, bytes], workdir: str
) -> TestPlan:
    """Only files travel to the grader's fresh sandbox: the artifacts, or the working folder."""
    artifacts = [_Artifact(source=a) if isinstance(a, str) else a for a in config.artifacts]
    own, verifier = _verifier_image(config, tests), config.verifier
    script = solution.get("solve.sh", b"")
    watched = any(_CALLS_SERVICE.search(content) for content in tests.values())
    live = {
        "the verifier collects the state of running services": config.verifier.collect,
        "an artifact is in another service": any(a.service != "main" for a in artifacts),
        "it declares no artifacts and no working folder": workdir == "/" and not (artifacts or own),
        "the tests call a service that the solution starts": watched
        and (_STARTS_SERVICE.search(script) or _BACKGROUND.search(script)),
    }
    for cause in filter(live.get, live):
        raise Skip("needs_live_container", cause)
    env = (verifier.environment.env if verifier.environment else {}) | verifier.env
    files, places = _with_script(tests, "test.sh", env), [a.source for a in artifacts]
    if own:
        if any(artifact.exclude for artifact in artifacts):
            raise Skip("unsupported_harbor", "an artifact has `exclude`; declare its parts instead")
        files = {"env.sh": _exports(env)}
        places = [posixpath.normpath(posixpath.join(workdir, at)) for at in (*places, PUBLISHED)]
    return TestPlan(
        runner="script",
        files=files,
        artifacts=tuple(dict.fromkeys(places)),
        environment=own,
        source_paths=("*",),
        timeout_s=verifier.timeout_sec,
    )


def _verifier_image(config: _Config, tests: dict[str, bytes]) -> Environment | None:
    """Of a separate verifier. One without an image of its own runs in the agent's."""
    container = config.verifier.environment
    if container is None and config.verifier.environment_mode != "separate":
        return None
    workdir = (container or config.environment).workdir
    if container and container.docker_image:
        return Environment(image=container.docker_image, workdir=workdir or "/")
    if "Dockerfile" not in tests:
        return None
    workdir = workdir or _last_workdir(_text(tests, "Dockerfile")) or "/"
    return Environment(context=_with_script(tests, "test.sh", {}), workdir=workdir)


def _check_supported(config: _Config, context: dict[str, bytes], tests: dict[str, bytes]) -> None:
    verifier, own = config.verifier, config.verifier.environment
    containers = [config.environment, *filter(None, [own])]
    built = [*context, *(tests if own or verifier.environment_mode == "separate" else ())]
    composed = any(re.fullmatch(r"(docker-)?compose\.ya?ml", name) for name in built)
    if composed or any(each.mcp_servers or each.healthcheck for each in containers):
        raise Skip("needs_live_container", "it depends on services that run beside the agent")
    variables = (part.env for part in (verifier, config.solution, *containers))
    unsupported = {
        "it needs a GPU": any(each.gpus for each in containers),
        "it is not for Linux": any(each.os.lower() != "linux" for each in containers),
        "it sets environment.env; use ENV in the Dockerfile": config.environment.env,
        "it asks for variables of this machine": any(
            "${" in value for env in variables for value in env.values()
        ),
    }
    for cause in filter(unsupported.get, unsupported):
        raise Skip("unsupported_harbor", cause)


def _config(files: dict[str, bytes]) -> _Config:
    try:
        return _Config.model_validate(_lowered(tomllib.loads(_text(files, "task.toml"))))
    except ValidationError as error:
        raise Skip("malformed", f"task.toml: {explain(error)}") from None
    except (ValueError, RecursionError) as error:
        raise Skip("malformed", f"task.toml: {error}") from None


def _lowered(table: dict[str, Any]) -> dict[str, Any]:
    return {
        key.lower(): _lowered(value) if isinstance(value, dict) and key.lower() != "env" else value
        for key, value in table.items()
    }


def _text(files: dict[str, bytes], name: str) -> str:
    data = files.get(name, b"")
    try:
        return re.sub("\r\n?", "\n", data.decode(encoding_of(data)))
    except UnicodeDecodeError:
        raise Skip("malformed", f"{name} is not UTF-8; save it as UTF-8") from None


def _part(files: dict[str, bytes], part: str) -> dict[str, bytes]:
    prefix = f"{part}/"
    return {name.removeprefix(prefix): files[name] for name in files if name.startswith(prefix)}


def _with_script(files: dict[str, bytes], name: str, env: dict[str, str]) -> dict[str, bytes]:
    """The files, with the script as bash can read it, and its variables set at the top."""
    if name not in files:
        return files
    script = files[name].removeprefix(codecs.BOM_UTF8)
    if script.partition(b"\n")[0].endswith(b"\r"):  # a later CRLF alone is data, in a here-document
        script = script.replace(b"\r\n", b"\n")
    return files | {name: _exports(env) + script}


def _exports(env: dict[str, str]) -> bytes:
    return "".join(f"export {shlex.quote(f'{k}={v}')}\n" for k, v in env.items()).encode()


def _last_workdir(dockerfile: str) -> str | None:
    last_stage = re.split(r"(?im)^\s*FROM\s", dockerfile)[-1]
    steps = [step.strip("\"' \t") for step in re.findall(r"(?im)^\s*WORKDIR\s+(.+)", last_stage)]
    workdir = posixpath.normpath(posixpath.join("/", *steps))
    if "$" in workdir:
        raise Skip("unsupported_harbor", "WORKDIR has a variable; set environment.workdir")
    return workdir if steps else None
