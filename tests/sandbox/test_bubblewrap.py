import asyncio
import os
import random
import shutil
import subprocess
import sys
import threading
import time

import psutil
import pytest
from support.leasing import leased, said
from support.services import open_place

from patchgym.errors import FaultError, PatchgymError
from patchgym.records import SandboxSpec
from patchgym.sandbox import bubblewrap, channel
from patchgym.sandbox.pool import Sandboxes

PLACE = open_place("bubblewrap")


@pytest.fixture
def install_bwrap(tmp_path, monkeypatch):
    def install(script):
        if script:
            (tmp_path / "bwrap").write_text(f"#!/bin/bash\nreal={shutil.which('bwrap')}\n{script}")
            (tmp_path / "bwrap").chmod(0o755)
        monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}" if script else str(tmp_path))
        bubblewrap._bwrap.cache_clear()

    yield install
    bubblewrap._bwrap.cache_clear()


@pytest.mark.parametrize(
    ("script", "cause"),
    [("", "not on PATH"), ("echo 'bwrap: no uid map' >&2; exit 1", "no uid map")],
)
async def test_the_error_says_how_to_get_a_sandbox(install_bwrap, script, cause):
    install_bwrap(script)
    with pytest.raises(
        PatchgymError, match=f"{cause}.*apt install bubblewrap.*unsafe-host"
    ) as raised:
        async with leased(PLACE):
            pass
    assert not isinstance(raised.value, FaultError)


async def test_a_release_without_the_newer_options(install_bwrap, caplog):
    install_bwrap("""
        newer='--size|overlay|--disable-userns|--argv0|bind-fd'
        [[ $1 == --help ]] && { $real --help | grep -vE -- "$newer"; exit; }
        [[ $* =~ $newer ]] || exec $real "$@"
    """)
    async with leased(PLACE) as sandbox:
        assert await said(sandbox, "echo hello") == (0, "hello\n")
    assert "older than 0.7" in caplog.text


async def test_mounts_in_private_folders_can_be_read_and_not_changed(tmp_path):
    mounts = {f"/opt/{mode:o}": tmp_path / f"{mode:o}" for mode in (0o755, 0o700)}
    for folder in mounts.values():
        folder.mkdir(mode=int(folder.name, 8))
        (folder / "file").write_text("kept")
    async with leased(PLACE, SandboxSpec(mounts=mounts)) as sandbox:
        assert await said(sandbox, "cat /opt/*/file") == (0, "keptkept")
        await sandbox.run("echo changed | tee /opt/*/file")
        for command in ("cat /etc/shadow", "touch /usr/file", "ls /proc/1/fd", "test $UID = 0"):
            assert (await sandbox.run(command)).status != 0
    assert [(folder / "file").read_text() for folder in mounts.values()] == ["kept", "kept"]


async def test_the_process_limit_is_not_shared():
    pool, all_full = Sandboxes(PLACE.settings(limits={"processes": 24})), asyncio.Barrier(3)

    async def fill():
        async with pool.lease(SandboxSpec()) as sandbox:
            result = await said(sandbox, "for n in {1..16}; do sleep 600 & done")
            await all_full.wait()
            return result

    assert await asyncio.gather(fill(), fill(), fill()) == [(0, "")] * 3


async def test_a_full_disk_leaves_the_sandbox_working():
    async with leased(PLACE, limits={"disk_mb": 4}) as sandbox:
        await sandbox.run("for f in a /tmp/b ~/c; do head -c 3M /dev/zero > $f; done; exit")
        with pytest.raises(OSError, match="No space left"):
            await sandbox.write("more", b"x" * 10_000)
        assert await said(sandbox, "cat a /tmp/b ~/c | wc -c | cut -c 1") == (0, "4\n")


async def test_memory_is_limited_over_all_processes():
    hog = "python3 -c \"import time; data = b'x' * (70 << 20); time.sleep(600)\""
    async with leased(PLACE, limits={"memory_mb": 128}) as sandbox:
        assert (await sandbox.run(f"{hog} & {hog} & wait -n")).status == 137


async def test_a_stalled_supervisor_is_a_fault(monkeypatch):
    async with leased(PLACE) as sandbox:
        await sandbox.run("sleep 600 &")
        monkeypatch.setattr(channel, "PATIENCE_S", 0.4)
        supervisor_of(sandbox).suspend()
        with pytest.raises(FaultError, match="stopped answering"):
            await sandbox.exec(["true"], timeout_s=600)


async def test_silence_that_ends_with_the_agents_processes_is_no_fault(monkeypatch):
    """Here the supervisor waits for a `dd` that hangs, as root could arrange in a container."""
    hanging = channel.SUPERVISOR.replace("    dd if=", "    sleep 600; dd if=")
    monkeypatch.setattr(channel, "SUPERVISOR", hanging)
    async with leased(PLACE) as sandbox:
        monkeypatch.setattr(channel, "PATIENCE_S", 2)
        assert "no longer answers" in (await sandbox.run("echo hello")).output
        assert (await sandbox.exec(["true"])).status != 0


async def test_a_command_cannot_lower_the_supervisors_limits():
    async with leased(PLACE) as sandbox:
        assert (await sandbox.run("prlimit --pid 1 --nofile=0 --cpu=0")).status != 0
        assert await said(sandbox, "prlimit --pid $$ --nofile=99; ulimit -n") == (0, "99\n")


async def test_reads_that_expire_at_once_never_hang_the_supervisor(monkeypatch):
    """Bash 5.2 then blocks signals at random. With SIGCHLD among them, zombies stay."""
    hasty = channel.SUPERVISOR.replace("0.%03d", "0.000%03d").replace("-t 0.001", "-t 0.000001")
    assert hasty.count("0.000") == 2
    monkeypatch.setattr(channel, "SUPERVISOR", hasty)
    monkeypatch.setattr(channel, "PATIENCE_S", 10)
    async with Sandboxes() as pool:
        for _ in range(20):
            async with pool.lease(SandboxSpec()) as sandbox:
                await sandbox.run("sleep 600 & sleep 600 &")
                await sandbox.stop_processes()
                assert (await sandbox.run("exit 3")).status == 3
                assert (await sandbox.exec(["bash", "-c", "kill -9 0"])).status == 137
                assert await said(sandbox, "echo here") == (0, "here\n")


def supervisor_of(sandbox):
    [supervisor] = psutil.Process(sandbox._channel._pipes.process.pid).children()
    return supervisor


AS_NOBODY = """
import asyncio, ctypes, os
from patchgym.records import SandboxSpec
from patchgym.sandbox.pool import Sandboxes, SandboxSettings
pool = Sandboxes(SandboxSettings(limits={"processes": 24}))
os.chdir("/"); os.setgroups([]); os.setgid(65534); os.setuid(65534)
ctypes.CDLL(None).prctl(4, 1)  # dumpable again, as a process that began as this user is
async def fill(all_full):
    async with pool.lease(SandboxSpec()) as sandbox:
        await sandbox.run("kill -9 -1; ls /proc/1/fd || touch closed")
        within = await sandbox.run("ls closed; id -u; for n in {1..16}; do sleep 600 & done")
        await all_full.wait()
        beyond = await sandbox.run("for n in {1..16}; do sleep 600 & done", timeout_s=2)
        print(within.output.split(), "Resource temporarily unavailable" in beyond.output)
async def main():
    all_full = asyncio.Barrier(2)
    await asyncio.gather(fill(all_full), fill(all_full))
asyncio.run(main())
"""


@pytest.mark.skipif(os.getuid() != 0, reason="every other test runs unprivileged already")
def test_an_unprivileged_user():
    result = subprocess.run([sys.executable, "-c", AS_NOBODY], capture_output=True, text=True)
    assert result.stdout == "['closed', '1000'] True\n" * 2, result.stderr


async def test_a_blocked_event_loop_does_not_make_a_timeout():
    async with leased(PLACE) as sandbox:
        work = asyncio.create_task(sandbox.exec(["true"], timeout_s=0.05))
        await asyncio.sleep(0)
        time.sleep(3)
        assert not (await work).timed_out


async def test_no_status_is_lost_when_the_supervisor_is_starved():
    pool, chance = Sandboxes(), random.Random(0)

    def starve(supervisor):
        while not finished.is_set():
            supervisor.suspend()
            time.sleep(0.005)
            supervisor.resume()
            time.sleep(chance.random() / 2000)

    async with pool.lease(SandboxSpec()) as sandbox, sandbox.relay(None):
        supervisor = supervisor_of(sandbox)
        finished = threading.Event()
        starving = asyncio.create_task(asyncio.to_thread(starve, supervisor))
        try:
            for status in range(1, 40):
                assert (await sandbox.run(f"(exit {status})")).status == status
                assert (await sandbox.exec(["sh", "-c", f"exit {status}"])).status == status
        finally:
            finished.set()
            await starving
