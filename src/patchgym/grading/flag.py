"""Capture the flag: a fresh secret is locked into the sandbox, and the agent answers with it."""

import hmac
import re
import secrets

from patchgym.errors import FaultError, InputError, faults_as
from patchgym.protocols import FreshSandbox, Sandbox
from patchgym.records import Grade, Submission, Task

SETUP_SCRIPT = "setup.sh"
SETUP_TIMEOUT_S = 120.0
_FLAG = re.compile(r"flag\{[0-9a-f]{32}\}", re.IGNORECASE)

# The pattern comes on standard input, so that the search does not itself show the flag.
_FIND_COPIES = """
command -v grep >/dev/null || { echo "(unknown: there is no grep)"; exit; }
grep -rlsiF -D skip -f - -- . "${TMPDIR:-/tmp}" "${HOME%/}" /dev/shm /proc/[0-9]*/{environ,cmdline}
"""


class FlagGrader:
    """Runs the task's `setup.sh` in the sandbox, with the flag on standard input and nowhere else.

    The script turns the flag into a puzzle or hands it to a service. Nothing of a task ever runs
    on the trusted side, which only remembers the flag and compares.
    """

    async def stage(self, task: Task, sandbox: Sandbox) -> Task:
        if SETUP_SCRIPT not in task.setup:
            raise InputError(f"the flag task {task.id} has no {SETUP_SCRIPT} in its setup; add one")
        digits = secrets.token_hex(16)
        flag = f"flag{{{digits}}}"
        with faults_as("setup"):
            await _set_scene(task, sandbox, flag, digits)
            copies = await sandbox.exec(["bash", "-c", _FIND_COPIES], stdin=digits.encode())
        if copies.stdout or copies.timed_out or copies.status > 2:  # grep's own go up to 2
            places = _quoted(copies.stdout, digits) or "(unknown: the search did not end)"
            raise FaultError("setup", f"{SETUP_SCRIPT} left the flag readable in {places}")
        return task.model_copy(update={"secrets": (flag, digits)})

    async def freeze(self, task: Task, sandbox: Sandbox, answer: str | None) -> Submission:
        return Submission(text=answer or "")

    async def grade(self, task: Task, submission: Submission, fresh: FreshSandbox) -> Grade:
        if not task.secrets:
            raise InputError(
                f"{task.id} is a flag task, whose flag exists only during an episode; "
                "try it with `patchgym tasks check` or `patchgym rollout`"
            )
        offered = {flag.lower() for flag in _FLAG.findall(submission.text or "")}
        if not offered:
            return Grade(reward=0.0, reason="no_flag")
        if len(offered) > 1:  # or listing every candidate would beat finding the right one
            return Grade(reward=0.0, reason="several_flags")
        if hmac.compare_digest(offered.pop().encode(), task.secrets[0].encode()):
            return Grade(reward=1.0, reason="resolved")
        return Grade(reward=0.0, reason="wrong_flag")


async def _set_scene(task: Task, sandbox: Sandbox, flag: str, digits: str) -> None:
    folder = f".setup-{secrets.token_hex(4)}"
    for name, content in task.setup.items():
        await sandbox.write(f"{folder}/{name}", content)
    script = f'bash "$PWD/$0/{SETUP_SCRIPT}" >&2 && rm -r "$0"'
    result = await sandbox.exec(
        ["bash", "-c", script, folder], stdin=f"{flag}\n".encode(), timeout_s=SETUP_TIMEOUT_S
    )
    if result.timed_out or result.status:
        ending = "timed out" if result.timed_out else f"ended with status {result.status}"
        raise FaultError("setup", f"{SETUP_SCRIPT} {ending}: {_quoted(result.stderr, digits)}")


def _quoted(output: bytes, digits: str) -> str:
    """A fault of staging is logged before anyone else knows what to scrub from it."""
    text = re.sub(digits, "...", output.decode(errors="replace"), flags=re.IGNORECASE)
    return " ".join(text.split())[-500:]
