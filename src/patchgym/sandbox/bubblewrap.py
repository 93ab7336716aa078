"""Sandboxes on this machine, in Linux namespaces. They start in milliseconds and need no image."""

import asyncio
import contextlib
import ctypes
import dataclasses
import errno
import functools
import json
import logging
import os
import posixpath
import shutil
import struct
import subprocess
import sys
from collections.abc import Callable, Mapping
from itertools import islice
from pathlib import Path

from patchgym.errors import FaultError, PatchgymError
from patchgym.protocols import Sandbox
from patchgym.records import Lease, SandboxSpec
from patchgym.sandbox import overlay
from patchgym.sandbox.local import PATH, LocalProvider
from patchgym.sandbox.pipes import ProcessPipes
from patchgym.sandbox.session import Session
from patchgym.settings import cache_dir

log = logging.getLogger(__name__)

REMEDY = (
    "Install bubblewrap 0.5 or newer (apt install bubblewrap, dnf install bubblewrap) and allow it "
    "user namespaces, as docs/sandboxes.md shows; or use Docker, with --set sandbox.name=docker. "
    "To run untrusted code with no isolation at all, set sandbox.name=unsafe-host"
)
HOME = "/home/agent"
SUPERVISOR_BASH = "/run/supervisor"
SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32")
SYSTEM_ETC = ("alternatives", "ld.so.cache", "os-release", "protocols", "services", "mime.types")
LARGE_TREE = 1000  # files and folders
_MFD_CLOEXEC = 1
_PRLIMIT = {"x86_64": (302, 340, 0x40000000 | 302), "aarch64": (261, 369)}  # in each ABI


class Bubblewrap(LocalProvider):
    name = "bubblewrap"
    _has_worked = False

    async def start(self, spec: SandboxSpec, lease: Lease) -> Sandbox:
        self._refuse_image(spec)
        # Root ignores the process limit, and that limit is per user: each sandbox gets its own.
        user = (1 << 30) + hash(lease.id) % (1 << 30) if _is_real_root() else None
        copies = {at: path for at, path in spec.mounts.items() if user and _is_private(path)}
        tree, launcher, binds = spec.tree, [], []
        if tree is not None and await asyncio.to_thread(lambda: _takes_an_overlay(tree)):
            launcher = _launcher(tree, spec.limits.disk_mb, user)
            binds = ["--bind", str(_mount_point() / "merged"), spec.workdir]
            spec = dataclasses.replace(spec, tree=None)
        with contextlib.ExitStack() as opened:
            fds: list[int] = []

            def descriptor(data: bytes) -> str:
                fds.append(_memory_file())
                opened.callback(os.close, fds[-1])
                os.pwrite(fds[-1], data, 0)
                return str(fds[-1])

            info = descriptor(b"")
            argv = [
                *launcher,
                *("choom", "-n", "1000", "--", _bwrap()[0]),  # the first to go if memory runs out
                *("--info-fd", info, "--seccomp", descriptor(_keep_limits_of_pid_1())),
                *_namespaces(user),
                *_files(spec, copies, user or 1000, descriptor, binds),
                *_drop_root(user),
                SUPERVISOR_BASH,
            ]
            pipes = await self._spawn(argv, lease, {"HOME": HOME, "USER": "agent"}, fds)
            session = await self._open(pipes, spec, lease, copies)
            supervisor = json.loads(os.pread(int(info), 4096, 0))["child-pid"]
        session.outside = self._outside(supervisor, f"/proc/{supervisor}/root")
        if tree and launcher:
            upper = f"/proc/{pipes.process.pid}/root{_mount_point()}/upper"
            session.outside = dataclasses.replace(session.outside, layers=(tree, upper))
        return session

    async def _open(
        self, pipes: ProcessPipes, spec: SandboxSpec, lease: Lease, copies: Mapping[str, Path]
    ) -> Session:
        ulimits = f"-u {spec.limits.processes} -d {spec.limits.memory_mb << 10}"
        try:
            session = await Session.open(
                pipes, spec, lease, self.leases, ulimits=ulimits, copies=copies
            )
        except FaultError as error:
            if not self._has_worked and pipes.process.returncode in (1, 127):
                cause = await pipes.last_words()
                raise PatchgymError(f"no sandbox can start here ({cause}). {REMEDY}") from error
            raise
        self._has_worked = True
        return session


def _namespaces(user: int | None) -> list[str]:
    options = ["--unshare-pid", "--as-pid-1", "--unshare-net", "--unshare-ipc"]
    options += ["--unshare-cgroup-try", "--unshare-uts", "--hostname", "sandbox"]
    options += ["--die-with-parent", "--cap-drop", "ALL"]
    if user:  # for setpriv, which gives them up with root
        return [*options, "--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID"]
    if "--disable-userns" in _bwrap()[1]:
        options.append("--disable-userns")
    return [*options, "--unshare-user", "--uid", "1000", "--gid", "1000"]


def _files(
    spec: SandboxSpec,
    copies: Mapping[str, Path],
    user: int,
    descriptor: Callable[[bytes], str],
    binds: list[str],
) -> list[str]:
    """One tmpfs holds all that can be written, so one size limits it."""
    size = ["--size", str(spec.limits.disk_mb << 20)] if "--size" in _bwrap()[1] else []
    options = [*size, "--perms", "1777", "--tmpfs", "/", "--chdir", "/", "--proc", "/proc"]
    options += ["--dev", "/dev", *size, "--perms", "1777", "--tmpfs", "/dev/shm"]
    options += ["--remount-ro", "/dev"]
    writable = {"/tmp", "/var/tmp", HOME, *map(posixpath.dirname, [spec.workdir, *copies])} - {"/"}
    mounts = {at: path for at, path in spec.mounts.items() if at not in copies}
    parents = {str(up) for at in [*writable, *mounts, "/etc/."] for up in Path(at).parents} - {"/"}
    for folder in sorted(writable | parents | {"/etc", "/run"}):
        options += ["--perms", "1777", "--dir", folder]
    for path in SYSTEM:
        if os.path.islink(path):
            options += ["--symlink", os.readlink(path), path]
        else:
            options += ["--ro-bind-try", path, path]
    for name in SYSTEM_ETC:
        options += ["--ro-bind-try", f"/etc/{name}", f"/etc/{name}"]
    made = {
        "/etc/passwd": f"root:x:0:0::/root:/bin/bash\nagent:x:{user}:{user}::{HOME}:/bin/bash\n",
        "/etc/group": f"root:x:0:\nagent:x:{user}:\n",
        "/etc/hosts": "127.0.0.1 localhost sandbox\n::1 localhost\n",
    }
    for path, text in made.items():
        options += ["--perms", "0644", "--file", descriptor(text.encode()), path]
    # A process whose program cannot be read cannot be traced, or reached through /proc.
    options += ["--perms", "0111", "--ro-bind-data", descriptor(_bash()), SUPERVISOR_BASH]
    options += binds
    for at, source in mounts.items():
        options += ["--ro-bind", str(source.absolute()), at]
    return options


@functools.cache
def _takes_an_overlay(tree: Path) -> bool:
    """Only a tree of the cache is sure not to change below it."""
    if not tree.is_relative_to(cache_dir()) or not [
        *islice(tree.rglob("*"), LARGE_TREE, LARGE_TREE + 1)
    ]:
        return False
    _mount_point().mkdir(exist_ok=True)
    command = [*_launcher(tree, 1, 1 << 30 if _is_real_root() else None), "true"]
    tried = subprocess.run(command, capture_output=True, text=True, check=False)
    if tried.returncode:
        log.info("large trees are copied, as no overlay can be mounted: %s", tried.stderr.strip())
    return not tried.returncode


def _launcher(tree: Path, megabytes: int, user: int | None) -> list[str]:
    words = overlay.__file__, tree, _mount_point(), megabytes, user or ""
    return [sys.executable, "-I", "-S", *map(str, words)]


def _mount_point() -> Path:
    return cache_dir().resolve() / "overlay"


def _drop_root(user: int | None) -> list[str]:
    """Only after the mounts are made, as their sources may lie in folders closed to this user."""
    if user is None:
        return []
    return ["setpriv", f"--reuid={user}", f"--regid={user}", "--clear-groups", "--inh-caps=-all"]


def _keep_limits_of_pid_1() -> bytes:
    """A seccomp filter. With `prlimit`, a command could have the kernel end the supervisor."""
    load, jump_if, give = 0x20, 0x15, 0x06  # classic BPF
    number, first_argument, allow, refuse = 0, 16, 0x7FFF0000, 0x50000 | errno.EPERM
    calls = _PRLIMIT.get(os.uname().machine, ())
    program = [
        (load, 0, 0, first_argument),
        (jump_if, 0, len(calls) + 1, 1),
        (load, 0, 0, number),
        *((jump_if, len(calls) - at, 0, call) for at, call in enumerate(calls)),
        (give, 0, 0, allow),
        (give, 0, 0, refuse),
    ]
    return b"".join(struct.pack("HBBI", *instruction) for instruction in program)


def _memory_file() -> int:
    """Through libc, because conda's Pythons are built without `os.memfd_create`."""
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(b"patchgym", _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


def _is_private(path: Path) -> bool:
    return path.is_dir() and path.stat().st_mode & 0o005 != 0o005


@functools.cache
def _is_real_root() -> bool:
    """The root of a user namespace is an ordinary user to the kernel."""
    return os.getuid() == 0 and Path("/proc/self/uid_map").read_text().split()[2] == str(2**32 - 1)


@functools.cache
def _bash() -> bytes:
    return Path(shutil.which("bash", path=PATH) or "/bin/bash").read_bytes()


@functools.cache
def _bwrap() -> tuple[str, str]:
    """The program, and its help text, which tells what this release can do."""
    program = shutil.which("bwrap")
    if program is None:
        raise PatchgymError(f"no sandbox can start here (bwrap is not on PATH). {REMEDY}")
    usage = subprocess.run([program, "--help"], capture_output=True, text=True, check=False).stdout
    if "--size" not in usage:
        log.warning("this bubblewrap is older than 0.7, so the disk limit holds for each file only")
    return program, usage
