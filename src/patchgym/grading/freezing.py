"""Copies an agent's work out of its sandbox, as bytes."""

import asyncio
from itertools import filterfalse
from posixpath import join, normpath, relpath

from patchgym.grading.paths import is_plain_path
from patchgym.grading.readers import Reader, after_the_agent
from patchgym.grading.staging import Baseline
from patchgym.patches import Changes, make_patch
from patchgym.protocols import Sandbox
from patchgym.records import Submission

MAX_SUBMISSION_BYTES = 64 << 20
_MAX_NEW_FILES = 2000
_MAX_DROPPED_NAMES = 100


async def freeze_patch(baseline: Baseline, sandbox: Sandbox) -> Submission:
    async def freeze(reader: Reader) -> Submission:
        before, after = baseline.digests, await reader.digests()
        changed = {path for path in after if path not in before or after[path] != before[path]}
        deleted = before.keys() - after
        unread = await asyncio.to_thread(_candidates, baseline, {at for at in changed if after[at]})
        changes: Changes = dict.fromkeys(deleted & baseline.sources.keys())
        room = MAX_SUBMISSION_BYTES
        # A stray log or scratch file is read only once changed source names it.
        while wanted := await asyncio.to_thread(baseline.paths.in_use, unread, changes):
            contents = await reader.read(wanted, room)
            room -= sum(map(len, contents.values()))
            changes |= contents
            unread = list(filterfalse(set(wanted).__contains__, unread))
        diffs = await asyncio.to_thread(_diffs, baseline, changes)
        dropped = shown((changed | deleted) - diffs.keys())
        return Submission(patch=b"".join(diffs.values()), dropped=dropped)

    return await after_the_agent(sandbox, [sandbox.workdir], freeze)


def _candidates(baseline: Baseline, changed: set[str]) -> list[str]:
    """In the order in which they get room: edited source, then new files, shallow ones first."""
    new = sorted(changed - baseline.digests.keys(), key=lambda path: (path.count("/"), path))
    new = [path for path in new if baseline.paths.is_source(path)]
    return [*sorted(changed & baseline.sources.keys()), *new[:_MAX_NEW_FILES]]


def _diffs(baseline: Baseline, changes: Changes) -> dict[str, bytes]:
    kept = baseline.paths.select(changes)
    return {path: make_patch(path, baseline.sources.get(path), kept[path]) for path in kept}


async def freeze_files(artifacts: tuple[str, ...], sandbox: Sandbox) -> Submission:
    """The regular files at or under the declared paths."""
    places = [normpath(join(sandbox.workdir, path)) for path in artifacts]

    async def freeze(reader: Reader) -> Submission:
        names = sorted(await reader.files(places))[:_MAX_NEW_FILES]
        wanted = [name for name in names if is_declared(name, artifacts, sandbox.workdir)]
        files = await reader.read(wanted, MAX_SUBMISSION_BYTES)
        return Submission(files=files, dropped=shown(set(wanted) - files.keys()))

    return await after_the_agent(sandbox, places, freeze)


def is_declared(path: str, artifacts: tuple[str, ...], workdir: str) -> bool:
    return (path[:1] == "/" and is_plain_path(path[1:])) and any(
        relpath(path, normpath(join(workdir, place))).split("/")[0] != ".." for place in artifacts
    )


def shown(paths: set[str]) -> tuple[str, ...]:
    """A bounded list of names that survives JSON, whatever bytes the agent named its files with."""
    return tuple(
        path.encode(errors="replace").decode() for path in sorted(paths)[:_MAX_DROPPED_NAMES]
    )
