"""What every provider promises."""

import asyncio
import json
import os
import random
import socket
import subprocess
import sys

import pytest
from support.leasing import held, leased, said, until
from support.services import LOCAL, REMOTE, open_place, places

from patchgym.errors import FaultError
from patchgym.records import SandboxSpec
from patchgym.sandbox.pool import Sandboxes


@pytest.fixture(params=places(*LOCAL, *REMOTE))
def place(request):
    return open_place(request.param)


@pytest.fixture(params=places("bubblewrap", *REMOTE))
def isolated(request):
    """Where destructive commands may run."""
    return open_place(request.param)


async def is_running(sandbox, pid):
    return (await sandbox.run(f"grep -q '^State:.[^Z]' /proc/{int(pid)}/status")).status == 0


async def test_the_shell_lives_on(place):
    async with leased(place) as sandbox:
        assert await said(sandbox, "mkdir sub && cd sub; word='né 日本'") == (0, "")
        assert await said(sandbox, "pwd; echo $word >&2; false") == (
            1,
            f"{sandbox.workdir}/sub\nné 日本\n",
        )
        assert await said(sandbox, "cat <<'E'\n$a\\n '\nE") == (0, "$a\\n '\n")
        assert await said(sandbox, f"echo {'x' * 100_000} | wc -c") == (0, "100001\n")
        assert await said(sandbox, "sleep 600 & echo done") == (0, "done\n")
        assert await said(sandbox, "cat; read line") == (1, "")
        assert await said(sandbox, r"printf '\xf0'") == (0, "\ufffd")
        for command in (
            'echo "',
            "fi",
            "continue",
            "exec >/dev/null",
            "exec </dev/zero",
            "a\0\ud800",
        ):
            await sandbox.run(command)
            assert await said(sandbox, "echo $word") == (0, "né 日本\n")


async def test_output_is_cut_and_a_timeout_ends_the_group(place):
    async with leased(place, limits={"output_bytes": 100}) as sandbox:
        _, output = await said(sandbox, "seq 100000")
        assert output.startswith("1\n2\n") and output.endswith("99999\n100000\n")
        assert f"[... {588_895 - 100} bytes left out ...]" in output

        _, pid = await said(sandbox, "sleep 600 & echo $!")
        result = await sandbox.run("yes", timeout_s=0.5)
        assert result.timed_out and len(result.output) < 200
        assert not await is_running(sandbox, pid)
        assert await said(sandbox, "echo clean") == (0, "clean\n")

        assert (await sandbox.exec(["sleep", "600"], timeout_s=0.2)).timed_out


async def test_programs_keep_their_bytes_and_ignore_the_shell(place):
    data = bytes(range(256)) + b"\\c\\0101%s\n\n" + random.Random(0).randbytes(300_000)
    async with leased(place, SandboxSpec(env={"SET": "a b", "PATH": "/first"})) as sandbox:
        await sandbox.run("cd /; export SET=changed; (while :; do echo noise; sleep 0.01; done) &")
        await sandbox.exec(["bash", "-c", "(while :; do echo noise; sleep 0.01; done) &"])
        script = 'cat; echo "$PWD $SET $EXTRA ${PATH%%:*} $0" >&2; exit 7'
        result = await sandbox.exec(
            ["bash", "-c", script, "$(x) '"], stdin=data, env={"EXTRA": "é"}
        )
        assert (result.status, result.stdout) == (7, data)
        assert result.stderr.decode() == f"{sandbox.workdir} a b é /first $(x) '\n"

        cut = await sandbox.exec(["seq", "100000"], max_bytes=4)
        assert (cut.status, cut.stdout, cut.truncated) == (0, b"1\n2\n", True)
        assert (await sandbox.exec(["no-such-program"])).status == 127
        results = await asyncio.gather(*(sandbox.exec(["echo", str(n)]) for n in range(5)))
        assert [int(result.stdout) for result in results] == list(range(5))


async def test_files(place):
    data = random.Random(0).randbytes(200_000)
    async with leased(place) as sandbox:
        for path, content in (("-a b/$(c)\né", data), ("empty", b"")):
            await sandbox.write(path, content)
            assert await sandbox.read(path) == content
        await sandbox.run("mkfifo fifo; echo 12345 > six")
        assert await sandbox.read(f"{sandbox.workdir}/six", max_bytes=6) == b"12345\n"
        with pytest.raises(OSError, match="larger than 5 bytes"):
            await sandbox.read("six", max_bytes=5)
        with pytest.raises(FileNotFoundError):
            await sandbox.read("missing")
        for path in (".", "fifo", "/dev/zero", "six/below", "nul\0"):
            with pytest.raises(OSError):
                await sandbox.read(path)
            with pytest.raises(OSError):
                await sandbox.write(path, b"x")


async def test_each_sandbox_gets_its_own_copy_of_a_private_tree(place, tmp_path):
    tree, tools = tmp_path / "tree", tmp_path / "tools"
    tree.mkdir(mode=0o700)
    tools.mkdir()
    (tree / "a.py").write_text("one")
    (tree / "a.py").chmod(0o600)
    os.utime(tree / "a.py", (1e9, 1e9))
    (tools / "tool").write_text("two")
    for _ in range(2):
        async with leased(place, SandboxSpec(tree=tree, mounts={str(tools): tools})) as sandbox:
            command = f"stat -c %Y a.py; cat a.py {tools}/tool; echo changed > a.py"
            assert await said(sandbox, command) == (0, "1000000000\nonetwo")
    assert (tree / "a.py").read_text() == "one"
    assert tree.stat().st_mode & 0o777 == 0o700


async def test_only_listed_variables_enter(place, monkeypatch):
    for name in ("LISTED", "PREFIX_A", "UNLISTED", "MODAL_OTHER_TOKEN"):
        monkeypatch.setenv(name, "canary")
    async with leased(place, env=("LISTED", "PREFIX_", "MODAL_")) as sandbox:
        lines = (await sandbox.exec(["env"])).stdout.decode().splitlines()
    assert {line for line in lines if "canary" in line} == {"LISTED=canary", "PREFIX_A=canary"}


async def test_a_cancelled_command_and_stray_processes_are_ended(place):
    async with leased(place) as sandbox:
        stray = await sandbox.exec(["bash", "-c", "nohup sleep 600 & echo $!; touch kept"])
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(sandbox.run("sleep 600"), 0.2)
        assert await is_running(sandbox, stray.stdout)
        await sandbox.stop_processes()
        assert not await is_running(sandbox, stray.stdout)
        assert await sandbox.read("kept") == b""


CLIENTS = """
import concurrent.futures, hashlib, random, socket, sys
def talk(seed):
    data = random.Random(seed).randbytes(seed * 150_000)
    with socket.create_connection(("127.0.0.1", int(sys.argv[1]))) as server:
        server.sendall(data)
        server.shutdown(socket.SHUT_WR)
        return server.makefile("rb").read() == data[::-1]
print(list(concurrent.futures.ThreadPoolExecutor(4).map(talk, range(4))))
"""


async def test_the_relay_carries_connections_at_once_and_to_their_end(place):
    all_here = asyncio.Barrier(4)

    async def reverse(reader, writer):
        await all_here.wait()
        writer.write((await reader.read())[::-1])

    async with leased(place) as sandbox:
        async with sandbox.relay(reverse) as port:
            result = await sandbox.exec(["python3", "-c", CLIENTS, str(port)])
        assert result.stdout == b"[True, True, True, True]\n", result.stderr
        await sandbox.stop_processes()
        assert (await sandbox.run(f"true </dev/tcp/127.0.0.1/{port}")).status == 1


async def test_a_killed_relay_comes_back_on_its_port(place):
    async def greet(reader, writer):
        writer.write(b"hello\n")

    async with leased(place) as sandbox, sandbox.relay(greet) as port:
        ask = f"until cat </dev/tcp/127.0.0.1/{port}; do sleep 0.1; done 2>/dev/null"
        assert await said(sandbox, ask) == (0, "hello\n")
        await sandbox.run("kill -9 $(pgrep -P $PPID -x perl); sleep 0.1")
        assert await said(sandbox, ask, timeout_s=30) == (0, "hello\n")


async def test_a_stopped_process_goes_on_and_a_sleeping_one_is_said_to_wait(place):
    async with leased(place) as sandbox:
        pulses = []
        sandbox.on_pulse.append(pulses.append)
        result = await sandbox.exec(["bash", "-c", "kill -STOP $$; sleep 2.5"], timeout_s=60)
        assert (result.status, pulses[0], True in pulses) == (0, False, True)


async def test_nothing_of_this_machine_is_in_reach(isolated, tmp_path):
    (tmp_path / "secret").write_text("canary")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        connect = f"true </dev/tcp/127.0.0.1/{listener.getsockname()[1]}"
        assert subprocess.run(["bash", "-c", connect]).returncode == 0
        async with leased(isolated) as sandbox:
            for command in (connect, f"ls {tmp_path}/secret", f"ls {__file__}"):
                assert (await sandbox.run(command)).status != 0
            assert await said(sandbox, "tail -n +3 /proc/net/route") == (0, "")


MISCHIEF = [
    "exit 0",
    "kill -9 $$",
    "kill -9 0",
    "kill -9 -1",
    "pkill -9 bash; pkill -9 -f .",
    "for signal in {1..31}; do kill -$signal 1; done",
    "set -e; false",
    "exec true",
    "eval() { :; }; echo() { :; }; unset PATH; exit",
    'rm -rf "$PWD"',
    "echo 'done 0' >/proc/1/fd/1; printf 'leave' >/proc/1/fd/0",
]


async def test_mischief_is_never_a_fault(isolated):
    async with leased(isolated) as sandbox:
        for command in MISCHIEF:
            for attempt in (sandbox.run(command), sandbox.exec(["bash", "-c", command])):
                assert not (await attempt).timed_out, command
                assert await said(sandbox, "echo here; (exit 3)") == (3, "here\n"), command
        assert (await sandbox.run("kill -STOP -1 $$", timeout_s=0.3)).timed_out
        await sandbox.run("setsid bash -c 'while :; do kill -9 -1; sleep 0.01; done' &")
        await sandbox.run("echo maybe")
        await sandbox.stop_processes()
        assert (await sandbox.exec(["echo", "here"])).stdout == b"here\n"


async def test_a_program_never_runs_outside_the_working_folder(isolated):
    async with leased(isolated) as sandbox:
        await sandbox.run('here=$PWD; cd /; rm -r "$here"; touch "$here"')
        result = await sandbox.exec(["pwd"])
        assert (result.status, result.stdout) == (126, b"")


async def test_deleting_every_program_is_never_a_fault(isolated):
    async with leased(isolated) as sandbox:
        await sandbox.run("rm -f /bin/sh /bin/dd /bin/bash /bin/head /lib64 /dev/null /dev/fd")
        await sandbox.run("echo lost; exit", timeout_s=5)
        await sandbox.stop_processes()
        assert (await sandbox.exec(["bash", "-c", "exit 3"], timeout_s=5)).status != 0


async def test_limits_hold_and_are_never_a_fault(isolated):
    limits = {"memory_mb": 128, "disk_mb": 8, "processes": 32}
    async with leased(isolated, limits=limits) as sandbox:
        hog = ["python3", "-c", "import sys; data = b'x' * (int(sys.argv[1]) << 20)"]
        assert (await sandbox.exec([*hog, "32"])).status == 0
        assert (await sandbox.exec([*hog, "256"])).status != 0

        assert (await sandbox.run("head -c 16M /dev/zero > big")).status != 0
        assert await said(sandbox, "stat -c %s big | cut -c 1") == (0, "8\n")

        await sandbox.run("for n in {1..300}; do sleep 600 & done; touch all", timeout_s=1)
        await sandbox.run("bomb() { bomb | bomb & }; bomb; sleep 0.3", timeout_s=1)
        await sandbox.stop_processes()
        assert await said(sandbox, "ls") == (0, "big\n")


@pytest.mark.parametrize("busy", [False, True])
async def test_a_sandbox_killed_from_outside_is_a_fault(place, busy):
    async with leased(place) as sandbox:
        [lease] = await held(place)
        if busy:
            work = asyncio.create_task(sandbox.exec(["sleep", "600"]))
            await asyncio.sleep(0.2)
        await asyncio.to_thread(place.kill, lease)
        with pytest.raises(FaultError, match="transport fault: the sandbox was lost"):
            await (work if busy else sandbox.run("true"))
        for call in (sandbox.read("a"), sandbox.write("a", b""), sandbox.stop_processes()):
            with pytest.raises(FaultError):
                await call


async def test_a_slow_model_outlasts_only_a_short_idle_timeout(place):
    async def think(**settings):
        async with (
            Sandboxes(place.settings(**settings)) as pool,
            pool.lease(SandboxSpec()) as sandbox,
        ):
            await asyncio.sleep(4)
            return await said(sandbox, "echo here")

    default, short = await asyncio.gather(think(), think(idle_timeout_s=1), return_exceptions=True)
    assert default == (0, "here\n")
    assert isinstance(short, FaultError)


async def test_the_lease_ends_a_busy_sandbox(place):
    with pytest.raises(FaultError):
        async with leased(place, ttl_s=1) as sandbox:
            await sandbox.run("sleep 600")
    assert await held(place) == []


async def test_cancelling_a_start_leaves_nothing(place):
    async def hold(pool):
        async with pool.lease(SandboxSpec()):
            await asyncio.Event().wait()

    async with Sandboxes(place.settings()) as pool:
        for delay in (0, 0.003, 0.02, 0.2):
            task = asyncio.create_task(hold(pool))
            await asyncio.sleep(delay)
            task.cancel()
            await asyncio.wait([task])
            assert task.cancelled()
    await asyncio.sleep(0.5)
    assert await held(place) == []


async def test_release_can_be_repeated_and_done_by_another(place):
    async with leased(place) as sandbox:
        [lease] = await held(place)
        other = Sandboxes(place.settings()).provider
        await other.release(lease)
        assert await held(place) == []
        await other.release(lease)
        with pytest.raises(FaultError):
            await sandbox.run("true")


OWNER = """
import asyncio, json, sys
from patchgym.records import SandboxSpec
from patchgym.sandbox.pool import Sandboxes, SandboxSettings
async def main():
    pool = Sandboxes(SandboxSettings(**json.loads(sys.argv[1])))
    async with pool.lease(SandboxSpec()) as sandbox:
        print((await sandbox.run("sleep 600 & echo started")).output, end="", flush=True)
        await sandbox.run("sleep 600")
asyncio.run(main())
"""


async def test_nothing_outlives_a_killed_owner(place):
    argv = [sys.executable, "-c", OWNER, json.dumps(place.table | {"ttl_s": 30})]
    with subprocess.Popen(argv, stdout=subprocess.PIPE) as owner:
        try:
            assert await asyncio.to_thread(owner.stdout.readline) == b"started\n"
            assert len(await held(place, owner.pid)) == 1
        finally:
            owner.kill()

    async def all_gone():
        return not await held(place, owner.pid)

    await until(all_gone)
