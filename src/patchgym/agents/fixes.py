"""What the trusted fix changes, for demonstrations."""

from patchgym.patches import PatchError, apply_patch, parse_patch
from patchgym.protocols import Sandbox
from patchgym.records import Task


async def trusted_changes(task: Task, sandbox: Sandbox) -> dict[str, tuple[bytes, bytes]]:
    """Path -> the file before and after, a new file being empty before.

    Nothing, if the fix does not apply, or removes a file.
    """
    try:
        files = parse_patch(task.fix)
        before = {
            file.old_path: await sandbox.read(file.old_path) for file in files if file.old_path
        }
        after = apply_patch(files, before)
    except (PatchError, OSError):
        return {}
    kept = {path: (before.get(path, b""), data) for path, data in after.items() if data is not None}
    return kept if len(kept) == len(after) else {}
