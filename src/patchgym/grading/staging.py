"""Builds the tree that the agent works on, and keeps a copy of its source."""

import asyncio
import hashlib
from dataclasses import dataclass, replace

from pydantic import Field, InstanceOf

from patchgym.environments import layouts, trees
from patchgym.errors import FaultError
from patchgym.grading import script as script_runner
from patchgym.grading.paths import SourcePaths, files_of_targets, is_plain_path
from patchgym.grading.readers import Digests, Reader, reader_of
from patchgym.patches import (
    Changes,
    PatchError,
    apply_patch,
    parse_patch,
    touched_paths,
)
from patchgym.protocols import Sandbox
from patchgym.records import Task

_REMEMBERED_BYTES = 256 << 20
_REMEMBERED_TREES = 32


@dataclass(frozen=True)
class Baseline:
    """The tree as the agent found it, kept where the agent cannot reach."""

    paths: SourcePaths
    digests: Digests
    sources: dict[str, bytes]


class StagedTask(Task):
    baseline: InstanceOf[Baseline] = Field(exclude=True, repr=False)


def apply_trusted(patch: bytes, tree: Changes, name: str) -> Changes:
    """`tree` with one of the task's own diffs. If that does not fit, the task is broken."""
    try:
        files = [file for file in parse_patch(patch) if file.is_text]
        if outside := [path for path in touched_paths(files) if not is_plain_path(path)]:
            raise PatchError(f"{outside[0]!r} is not a path in the tree")
        return tree | apply_patch(files, tree)
    except PatchError as error:
        raise FaultError("setup", f"the task's {name} does not apply: {error}") from None


def buggy_files(task: Task, found: trees.Survey) -> Changes:
    """The files that were read, with the task's own files and then its bug."""
    if outside := [path for path in task.files if not is_plain_path(path)]:
        raise FaultError("setup", f"the task's file {outside[0]!r} is not a path in the tree")
    return apply_trusted(task.bug, {**found.contents, **task.files}, "bug")


def paths_of(*patches: bytes) -> set[str]:
    try:
        return {path for patch in patches for path in touched_paths(parse_patch(patch))}
    except PatchError as error:
        raise FaultError("setup", f"a diff of the task cannot be read: {error}") from None


def files_with(files: set[str], changes: Changes) -> set[str]:
    return files.union(changes) - {path for path, data in changes.items() if data is None}


class Surveyor:
    """Looks at fresh sandboxes. A tree that is pinned by its digest is the same in all of them."""

    def __init__(self) -> None:
        self._known: dict[str, trees.Survey] = {}

    async def survey(self, task: Task, sandbox: Sandbox, wanted: set[str]) -> trees.Survey:
        if layouts.arrive(task) or not task.environment.tree_digest:
            return await trees.survey(sandbox, wanted, layouts.arrive(task))
        key = task.environment.model_dump_json()
        known = self._known.get(key)
        if known is None or (wanted & known.files) - known.contents.keys():
            found = await trees.survey(sandbox, wanted, layouts.arrive(task))
            known = replace(found, contents=(known.contents if known else {}) | found.contents)
            if len(self._known) >= _REMEMBERED_TREES:
                self._known.clear()
            self._known[key] = known
        contents = {path: data for path, data in known.contents.items() if path in wanted}
        return replace(known, contents=contents)


class Stager:
    def __init__(self, surveyor: Surveyor) -> None:
        self._surveyor = surveyor
        self._by_digest: dict[str | None, bytes] = {}  # a repository's episodes share most files

    async def stage(self, task: Task, sandbox: Sandbox) -> StagedTask:
        wanted = paths_of(task.bug, task.fix, task.tests.test_patch)
        found = await self._surveyor.survey(task, sandbox, wanted)
        buggy = buggy_files(task, found)
        if task.tests.visible and task.tests.runner != "script":
            buggy = apply_trusted(task.tests.test_patch, buggy, "test patch") | task.tests.files
        changes = {path: data for path, data in buggy.items() if data != found.contents.get(path)}
        present = files_with(found.files, changes)
        paths = SourcePaths(task, present, found.links)
        # With a test patch, the failing tests are not in the tree anyway.
        if not (task.tests.visible or task.tests.test_patch):
            hidden = files_of_targets(task) - wanted
            changes |= dict.fromkeys(hidden & {*found.files, *task.files})
        script, archive = trees.delivery(changes)
        script += 'rm -rf "$box"\n' + layouts.activate(task) + layouts.hide_tests(task)
        if script_runner.PUBLISHED in task.tests.artifacts:
            script += f"mkdir -p {script_runner.PUBLISHED}\n"
        await trees.set_up(sandbox, script + layouts.clear_copies(task, bytecode=True), archive)
        reader = reader_of(sandbox, "setup")
        digests = await reader.digests()
        wanted = await asyncio.to_thread(paths.sources)
        # Set-up may have added files, as the built parts of an installed copy.
        wanted |= set(filter(paths.is_source, digests.keys() - present))
        sources = await self._read(reader, {at: digests[at] for at in wanted if digests.get(at)})
        if (
            task.environment.layout != "plain"
            and (await sandbox.run(layouts.activate(task))).status
        ):
            raise FaultError("setup", "the shell ended while the task's environment was activated")
        fields = {name: getattr(task, name) for name in Task.model_fields}
        return StagedTask.model_construct(**fields, baseline=Baseline(paths, digests, sources))

    async def _read(self, reader: Reader, digests: Digests) -> dict[str, bytes]:
        known = self._by_digest
        files = {path: known[digest] for path, digest in digests.items() if digest in known}
        if fresh := await reader.read(sorted(digests.keys() - files), trees.MAX_TREE_BYTES):
            if sum(map(len, known.values())) > _REMEMBERED_BYTES:
                known.clear()
            known |= {hashlib.sha1(data).hexdigest(): data for data in fresh.values()}
        if missing := digests.keys() - files - fresh.keys():  # edits to them would be dropped
            raise FaultError("setup", f"cannot read {min(missing)} of the task's tree")
        return files | fresh
