"""Scripts that survey and change a sandbox's tree, with nothing but bash, find and tar."""

import asyncio
import io
import os
import shlex
import tarfile
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from posixpath import basename, dirname, join

from patchgym.errors import FaultError, Stage
from patchgym.patches import Changes
from patchgym.protocols import Sandbox
from patchgym.records import ProcessResult

MAX_FILE_BYTES = 8 << 20
MAX_TREE_BYTES = 512 << 20
TIMEOUT_S = 300

SKIPPED = (".git", "__pycache__")
FIND = rf"find . \( -name {' -o -name '.join(SKIPPED)} \) -prune -o"
# Reads names, each ended by a NUL. Some may be missing, so only a signal is a failure.
PACK = "tar -cf - --null --no-recursion -T - 2>/dev/null || (($? < 128)) || exit 137"


@dataclass(frozen=True)
class Survey:
    files: set[str]
    links: set[str]
    """Symbolic links, and whatever else is neither a file nor a folder."""
    contents: dict[str, bytes]
    """Of the files that were asked for and exist."""


def strictly(script: str) -> list[str]:
    """A command line on which the script ends at its first failure. `-p` ignores `BASH_ENV`."""
    return ["bash", "-pe", "-o", "pipefail", "-c", script]


async def run_script(
    sandbox: Sandbox, script: str, stdin: bytes = b"", max_bytes: int | None = None
) -> ProcessResult:
    room = MAX_TREE_BYTES if max_bytes is None else max_bytes
    return await sandbox.exec(strictly(script), stdin=stdin, timeout_s=TIMEOUT_S, max_bytes=room)


async def set_up(sandbox: Sandbox, script: str, stdin: bytes = b"") -> bytes:
    """For a sandbox that nothing untrusted has touched, where any failure is a fault."""
    result = await run_script(sandbox, script, stdin)
    if result.status or result.timed_out or result.truncated:
        raise failure("setup", result)
    return result.stdout


def failure(stage: Stage, result: ProcessResult) -> FaultError:
    if result.timed_out or result.truncated:
        return FaultError(stage, "the task's tree is too large or too slow to read")
    cause = result.stderr.decode(errors="replace").strip()[-500:]
    return FaultError(stage, cause or f"a command on the tree ended with status {result.status}")


async def survey(sandbox: Sandbox, wanted: Iterable[str], first: str = "") -> Survey:
    """Run the script `first`, then list the tree and read some files, in one round trip."""
    script = (
        f"{{\n:\n{first}\n}} </dev/null >&2\n"
        f"{FIND} -type f -print0; printf '//'; {FIND} ! -type f ! -type d -print0; printf '//'\n"
        f"{PACK}"
    )
    *lists, archive = (await set_up(sandbox, script, names(sorted(wanted)))).split(b"//", 2)
    files, links = ({os.fsdecode(name[2:]) for name in part.split(b"\0")[:-1]} for part in lists)
    return Survey(files, links, await asyncio.to_thread(unpack, archive))


def delivery(changes: Changes, tools: Mapping[str, bytes] = {}) -> tuple[str, bytes]:
    """A script and its input, which make the changes and leave `tools` in the folder `$tools`.

    The bytecode of a changed file goes too: it may hold the fix, and Python takes it for
    current when the size and the second of the edit are the same.
    """
    removals = [f"rm -f -- {shlex.quote(path)}" for path, data in changes.items() if data is None]
    for path in changes:
        if path.endswith(".py"):
            cached = join(dirname(path), "__pycache__", basename(path).removesuffix("py"))
            removals.append(f"rm -f -- {shlex.quote(path + 'c')} {shlex.quote(cached)}*pyc")
    members = {f"tools/{name}": data for name, data in tools.items()}
    members |= {f"tree/{path}": data for path, data in changes.items() if data is not None}
    members["remove"] = os.fsencode("\n".join(removals))
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w", format=tarfile.GNU_FORMAT) as tar:
        for name, data in members.items():
            member = tarfile.TarInfo(name)
            is_program = data.startswith((b"#!", b"\x7fELF"))
            member.size, member.mode = len(data), 0o755 if is_program else 0o644
            tar.addfile(member, io.BytesIO(data))
    script = (
        'box=$(mktemp -d); tools="$box/tools"; tar -xmof - -C "$box"; . "$box/remove"\n'
        '[ ! -d "$box/tree" ] || cp -R "$box/tree/." .\n'  # cp keeps a file's mode
    )
    return script, archive.getvalue()


def names(paths: Iterable[str]) -> bytes:
    return b"".join(os.fsencode(join(".", path)) + b"\0" for path in paths)


def unpack(archive: bytes) -> dict[str, bytes]:
    """Nothing is extracted to disk, and a damaged archive gives what came before the damage."""
    files: dict[str, bytes] = {}
    room = MAX_TREE_BYTES
    try:
        with tarfile.open(fileobj=io.BytesIO(archive), mode="r:") as tar:
            for member in tar:
                if tar.offset <= member.offset or member.size < 0:  # tarfile would go in circles
                    break
                name, twin = (path.removeprefix("./") for path in (member.name, member.linkname))
                if member.islnk() and twin in files:  # a hard link is stored as a reference
                    files[name] = files[twin]
                elif member.isreg() and member.size <= min(MAX_FILE_BYTES, room):
                    stream = tar.extractfile(member)
                    assert stream  # true of every regular file
                    files[name] = stream.read()
                    room -= member.size
    except (tarfile.TarError, ValueError, IndexError, OverflowError, RecursionError):
        pass
    return files
