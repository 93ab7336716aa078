import json
import re
from pathlib import Path

import pytest

from patchgym.errors import FaultError, InputError
from patchgym.grading.flag import FlagGrader
from patchgym.records import Submission, Task
from patchgym.sandbox.pool import Sandboxes
from patchgym.tasks.controls import check_task
from patchgym.tasks.importing.pipeline import ImportSettings, import_dataset
from patchgym.tasks.store import TaskFile
from patchgym.tasks.workbench import Workbench

EXAMPLES = Path(__file__).parents[2] / "examples" / "flags"
each_example = pytest.mark.parametrize("name", ["maze", "onion", "weak-key"])
FLAG = "flag{" + "ab" * 16 + "}"
WRONG = "flag{" + "ab" * 15 + "ac}"

# Prints every file outside the read-only system, and all that /proc tells of each process.
EVERYTHING = r"""
import glob, os, re, sys
def show(path, start=0, size=-1):
    try:
        with open(path, "rb", buffering=0) as file:
            file.seek(start)
            data = file.read(size)
    except (OSError, ValueError, OverflowError):
        return b""
    sys.stdout.buffer.write(b"\n".join(re.findall(rb"[ -~]{16,}", data)))
    return data
for folder, inner, files in os.walk("/"):
    inner[:] = [name for name in inner if os.path.join(folder, name) not in ("/usr", "/proc")]
    for path in filter(os.path.isfile, (os.path.join(folder, name) for name in files)):
        show(path)
for process in set(glob.glob("/proc/[0-9]*")) - {f"/proc/{os.getpid()}"}:
    opened = filter(os.path.isfile, glob.glob(f"{process}/fd/*"))
    for path in (f"{process}/environ", f"{process}/cmdline", *opened):
        show(path)
    for span in re.findall(rb"(?m)^(\w+)-(\w+) rw", show(f"{process}/maps")):
        start, end = (int(edge, 16) for edge in span)
        show(f"{process}/mem", start, end - start)
"""


@pytest.fixture
async def bench():
    async with Sandboxes() as sandboxes:
        yield Workbench(sandboxes)


@pytest.fixture
async def examples(tmp_path):
    await import_dataset(str(EXAMPLES), tmp_path / "flags.jsonl", ImportSettings())
    return TaskFile(tmp_path / "flags.jsonl")


def task_with(script):
    return Task(id="puzzle", kind="flag", setup={"setup.sh": script.encode()})


async def everything_in(sandbox):
    result = await sandbox.exec(["python3", "-c", EVERYTHING], max_bytes=2**26)
    assert (result.status, result.truncated) == (0, False), result.stderr
    return result.stdout.decode()


@each_example
async def test_an_example_passes_its_controls(bench, examples, name):
    control = await check_task(examples.get(name), bench, repeats=2)
    assert control.valid, control.detail


@pytest.mark.full
@each_example
async def test_the_flag_is_nowhere_to_be_read(bench, examples, name):
    async with bench.staged(examples.get(name)) as (staged, sandbox):
        seen = await everything_in(sandbox)
    assert staged.secrets[0][5:-1] not in seen
    assert "set -eu" not in seen, "the set-up's own files are gone"


@pytest.mark.full
async def test_the_maze_gives_its_shares_through_its_socket_only(bench, examples):
    visit = """
import socket
maze = socket.socket(socket.AF_UNIX)
maze.connect("maze.sock")
maze.send(b"entrance\\n")
print(maze.makefile().readline())
"""
    async with bench.staged(examples.get("maze")) as (_, sandbox):
        seen = await everything_in(sandbox)
        room = json.loads((await sandbox.exec(["python3", "-c", visit])).stdout)
    assert room["share"] not in seen


@pytest.mark.full
async def test_that_search_would_find_a_flag_in_an_open_service(bench):
    task = task_with("read kept; (sleep 600; echo $kept) &>/dev/null &")
    async with bench.staged(task) as (staged, sandbox):
        assert staged.secrets[0] in await everything_in(sandbox)


async def test_each_episode_has_its_own_flag_which_is_never_stored(bench):
    staged = []
    for _ in range(2):
        async with bench.staged(task_with("base64 > puzzle")) as (task, _):
            staged.append(task)
    first, second = staged
    assert first.secrets[0] not in first.model_dump_json() + repr(first)
    assert (await bench.grade(first, Submission(text=first.secrets[0]))).resolved
    assert (await bench.grade(second, Submission(text=first.secrets[0]))).reason == "wrong_flag"


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ("cat > flag.txt", r"readable in \./flag\.txt"),
        ("cut -c6-37 | tr a-f A-F > /tmp/digits", "readable in /tmp/digits"),
        ("export FLAG=$(cat); sleep 600 &>/dev/null & sleep 1", r"readable in /proc/\d+/environ"),
        ("read f; (exec -a $f sleep 600) &>/dev/null & sleep 1", r"readable in /proc/\d+/cmdline"),
        ("cat; exit 3", r"status 3: flag\{\.\.\.\}"),
    ],
)
async def test_a_set_up_that_leaks_or_fails_is_a_fault_that_hides_the_flag(bench, script, cause):
    with pytest.raises(FaultError, match=cause) as caught:
        async with bench.staged(task_with(script)):
            pass
    assert caught.value.stage == "setup"
    assert not re.search("[0-9a-f]{32}", str(caught.value))


async def test_the_set_up_runs_in_the_sandbox_only(bench, tmp_path):
    task = task_with(f"mkdir -p {tmp_path}; echo ran > {tmp_path}/mark")
    async with bench.staged(task) as (_, sandbox):
        assert await sandbox.read(f"{tmp_path}/mark") == b"ran\n"
    assert not (tmp_path / "mark").exists()


@pytest.mark.parametrize(
    ("answer", "reason"),
    [
        (FLAG, "resolved"),
        (f"The é flag{{...}} is `{FLAG.upper()}`.\r\n{FLAG}\n", "resolved"),
        (WRONG, "wrong_flag"),
        (f"{WRONG} or {FLAG}", "several_flags"),
        (FLAG[:-2] + "}", "no_flag"),
        (None, "no_flag"),
    ],
)
async def test_only_the_one_right_flag_is_paid(answer, reason):
    grader, task = FlagGrader(), Task(id="puzzle", kind="flag", secrets=(FLAG,))
    grade = await grader.grade(task, await grader.freeze(task, None, answer), None)
    assert (grade.reward, grade.reason) == (float(reason == "resolved"), reason)


async def test_a_flag_cannot_be_graded_outside_its_episode():
    with pytest.raises(InputError, match="only during an episode"):
        await FlagGrader().grade(task_with("true"), Submission(text=FLAG), None)
