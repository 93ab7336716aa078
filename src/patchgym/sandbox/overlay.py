"""Lays a writable layer over a large tree, in place of a copy for each sandbox.

bubblewrap's own overlay has no size limit, hides what was written, and leaves the files to their
owner. So this file, run as a program, mounts one in a new namespace and then becomes bubblewrap:

    overlay.py TREE POINT MEGABYTES USER COMMAND...

POINT/merged is then the tree, and POINT/upper holds what has changed. Standard library only.
"""

import ctypes
import os
import signal
import struct
import sys

_NEW_MOUNTS, _NEW_USERS = 0x20000, 0x10000000  # from sched.h
_PRIVATE_THROUGHOUT, _NO_SUID_OR_DEVICES = 0x44000, 6  # from mount.h, as are the others
_OPEN_TREE, _MOVE_MOUNT, _MOUNT_SETATTR = 428, 429, 442  # the same on every architecture
_HERE, _CLONE, _EMPTY_PATH, _FROM_DESCRIPTOR, _IDMAP = -100, 1, 0x1000, 4, 0x100000
# With redirects, a folder could change without a trace in the upper layer.
_LAYERS = b"lowerdir=lower,upperdir=upper,workdir=work,redirect_dir=nofollow,metacopy=off,index=off"


def main(tree: str, point: str, megabytes: str, user: str, *command: str) -> None:
    """With a `user`, root's files are to belong to that one. Others keep their own."""
    owner = os.getuid(), os.getgid()
    _call("unshare", _NEW_MOUNTS | (0 if user else _NEW_USERS))
    if not user:
        _map_ids("self", owner, owner)
    _call("mount", None, b"/", None, _PRIVATE_THROUGHOUT, None)
    _call("mount", b"tmpfs", os.fsencode(point), b"tmpfs", 0, f"size={megabytes}m".encode())
    os.chdir(point)
    for name in ("lower", "upper", "work", "merged"):
        os.mkdir(name, 0o755)
    lower = _call("syscall", _OPEN_TREE, _HERE, os.fsencode(tree), _CLONE | os.O_CLOEXEC)
    if user:
        wanted = struct.pack("4Q", _IDMAP, 0, 0, _namespace_that_maps(owner, int(user)))
        _call("syscall", _MOUNT_SETATTR, lower, b"", _EMPTY_PATH, wanted, len(wanted))
        os.chown("upper", int(user), int(user))
    _call("syscall", _MOVE_MOUNT, lower, b"", _HERE, b"lower", _FROM_DESCRIPTOR)
    options = _LAYERS + (b"" if user else b",userxattr")
    _call("mount", b"overlay", b"merged", b"overlay", _NO_SUID_OR_DEVICES, options)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # which Python ignores, as its heirs would
        signal.signal(number, signal.SIG_DFL)
    os.execvp(command[0], command)


def _namespace_that_maps(owner: tuple[int, int], user: int) -> int:
    """A namespace needs a process, but only until it has been opened."""
    if not (child := os.fork()):
        if not _libc.unshare(_NEW_USERS):
            os.kill(os.getpid(), signal.SIGSTOP)
        os._exit(1)
    try:
        os.waitpid(child, os.WUNTRACED)
        _map_ids(child, owner, (user, user))
        return os.open(f"/proc/{child}/ns/user", os.O_RDONLY)
    finally:
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)


def _map_ids(process: object, inside: tuple[int, int], outside: tuple[int, int]) -> None:
    maps = [f"{mine} {theirs} 1" for mine, theirs in zip(inside, outside, strict=True)]
    for name, text in zip(("setgroups", "uid_map", "gid_map"), ("deny", *maps), strict=True):
        with open(f"/proc/{process}/{name}", "w") as file:
            file.write(text)


def _call(function: str, *arguments: object) -> int:
    wide = (ctypes.c_long(each) if isinstance(each, int) else each for each in arguments)
    if (result := getattr(_libc, function)(*wide)) < 0:
        sys.exit(f"{function}: {os.strerror(ctypes.get_errno())}")
    return result


if __name__ == "__main__":
    _libc = ctypes.CDLL(None, use_errno=True)
    main(*sys.argv[1:])
