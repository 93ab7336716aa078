"""Builds a source's environment into an image, so that none of its code runs on this machine.

The image's build runs a copy of patchgym, which calls the language's ordinary `build` there. So a
language needs nothing for it but a base image.
"""

import io
import logging
import re
import shutil
import sys
import tarfile
from functools import cache
from importlib.metadata import version
from logging.handlers import BufferingHandler
from pathlib import Path

import patchgym
from patchgym.environments.prepared import Prepared
from patchgym.environments.sources import clean_tree, source_name
from patchgym.environments.tools import in_thread
from patchgym.errors import FaultError, InputError
from patchgym.languages.registry import language_named
from patchgym.records import Environment, SandboxSpec
from patchgym.records.base import Record
from patchgym.sandbox.pool import Sandboxes
from patchgym.settings import cache_dir

log = logging.getLogger(__name__)

# By the languages, which a build loads whole.
_IMPORTED = (
    "packaging", "psutil", "pydantic", "pyflakes", "uv",
    "tree-sitter", "tree-sitter-go", "tree-sitter-javascript", "tree-sitter-typescript",
)  # fmt: skip
_REPORT = "/opt/patchgym/report.json"
_REFUSED = re.compile(r"(?s)(?:.*<refused>)?(.*)</refused>")  # its start may be cut off
# All images share the first layers. The last leaves no copy of the tree but the working one.
_DOCKERFILE = """\
FROM {base}
USER root
RUN python3 -m venv /builder || (apt-get update && apt-get install -y python3-venv \\
    && python3 -m venv /builder)
RUN /builder/bin/pip install --quiet --no-cache-dir {packages}
COPY patchgym.tar /builder/
RUN tar -xf /builder/patchgym.tar -C /builder/lib/python3*/site-packages
COPY environment.json tree.tar /builder/
RUN export PATCHGYM_CACHE=/opt/patchgym XDG_CACHE_HOME=/builder/cache \\
    npm_config_cache=/builder/npm \\
    && mkdir -p /opt/patchgym/trees/{digest} \\
    && tar -xf /builder/tree.tar -C /opt/patchgym/trees/{digest} \\
    && /builder/bin/python -I -m patchgym.languages.containers /builder/environment.json \\
    && rm -rf /builder
"""


class _Report(Record):
    """What the build leaves in the image for us."""

    env: dict[str, str]
    digest: str
    warnings: list[str]


async def build_in_container(environment: Environment, sandboxes: Sandboxes) -> Prepared:
    base = sandboxes.base_image or language_named(environment.language).image
    context = await in_thread(_context, environment, base)
    try:
        image = await sandboxes.prepare_image(Environment(context=context))
    except FaultError as error:
        if refused := _REFUSED.match(error.cause):
            raise InputError(f"in the image {base}: {refused[1]}") from None
        raise
    async with sandboxes.lease(SandboxSpec(environment.workdir, image)) as sandbox:
        report = _Report.model_validate_json(await sandbox.read(_REPORT))
    for warning in report.warnings:
        log.warning("%s", warning)
    spec = SandboxSpec(environment.workdir, image, env=report.env)
    return Prepared(spec, spec, report.digest)


def _context(environment: Environment, base: str) -> dict[str, bytes]:
    assert environment.source is not None
    if not re.fullmatch(r"\w[\w.:/@-]*", base):
        raise InputError(f"sandbox.base_image is {base!r}; name an image, such as python:3.12")
    tree = clean_tree(environment.source, environment.tree_digest)
    # By its digest the tree is found in the cache there, wherever it came from.
    inside = {"source": source_name(environment.source), "tree_digest": tree.digest}
    packages = " ".join(f"{name}=={version(name)}" for name in _IMPORTED)
    return {
        "Dockerfile": _DOCKERFILE.format(base=base, packages=packages, digest=tree.digest).encode(),
        "patchgym.tar": _own_archive(),
        "environment.json": environment.model_copy(update=inside).model_dump_json().encode(),
        "tree.tar": _archive(tree.path, "."),
    }


@cache
def _own_archive() -> bytes:
    return _archive(Path(patchgym.__file__).parent, "patchgym", without="patchgym/bundled")


def _archive(folder: Path, name: str, without: str = "") -> bytes:
    """The same files give the same bytes, and so the same image."""

    def plain(entry: tarfile.TarInfo) -> tarfile.TarInfo | None:
        entry.mtime, entry.uid, entry.gid, entry.uname, entry.gname = 10**9, 0, 0, "", ""
        entry.mode = 0o755 if entry.mode & 0o100 else 0o644
        return None if entry.name.endswith("/__pycache__") or entry.name == without else entry

    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        tar.add(folder, name, filter=plain)
    return archive.getvalue()


def _build_here(environment: Environment) -> None:
    """In the container: what a sandbox would mount is put in its place for good."""
    if cache_dir() != Path(_REPORT).parent:
        sys.exit("this empties folders of the system, and is only for the build of an image")
    logging.getLogger().addHandler(logged := BufferingHandler(sys.maxsize))
    try:
        prepared = language_named(environment.language).build(environment)
    except InputError as error:
        sys.exit(f"<refused>{str(error)[:700]}</refused>")  # providers quote only a log's end
    spec = prepared.for_agent
    assert spec.tree is not None
    for place, folder in {spec.workdir: spec.tree, **spec.mounts}.items():
        if Path(place) != folder:
            shutil.rmtree(place, ignore_errors=True)
            shutil.copytree(folder, place, symlinks=True, dirs_exist_ok=True)
    for entry in cache_dir().glob("*/*"):  # others hold the clean tree, or what was made of it
        if entry.is_dir() and not any(Path(place).is_relative_to(entry) for place in spec.mounts):
            shutil.rmtree(entry)
    warnings = [record.getMessage() for record in logged.buffer]
    report = _Report(env=spec.env, digest=prepared.digest, warnings=warnings)
    Path(_REPORT).write_text(report.model_dump_json())


if __name__ == "__main__":
    _build_here(Environment.model_validate_json(Path(sys.argv[1]).read_bytes()))
