"""Real services for the tests, each started on loopback and stopped afterwards.

A test module imports the fixture that it needs, and nothing else:

    from support.services import place  # noqa: F401

    async def test_it(place):           # runs once on each provider
        async with Sandboxes(place.settings()) as sandboxes: ...

`open_place(name)` gives one of them. All but the two local providers are marked `full`, and need
root and Debian's docker.io, docker-registry, openssh-server and debootstrap.
"""

import atexit
import contextlib
import fcntl
import functools
import json
import os
import shutil
import socket
import ssl
import subprocess
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

import httpx
import psutil
import pytest

from patchgym.sandbox.pool import Sandboxes, SandboxSettings
from patchgym.settings import cache_dir

BASE_IMAGE = "patchgym-test-base:1"  # Debian with python3 (also as python), pip, pytest and git
PACKAGES = "python3,python-is-python3,python3-pip,python3-venv,python3-pytest,git,patch,procps"
LOCAL = ("bubblewrap", "unsafe-host")
REMOTE = ("docker", "docker-ssh", "modal")

# Services last as long as the test process. They are told if it is killed, too.
_running = contextlib.ExitStack()
atexit.register(_running.close)


@dataclass
class Place:
    """One provider, ready for use. A spec without an image gets BASE_IMAGE."""

    name: str
    table: dict
    daemon: "Dockerd | None" = None
    stand_in: object = field(default=None, repr=False)

    def settings(self, **changes):
        return SandboxSettings(**(self.table | changes))

    def kill(self, lease):
        """End a sandbox from outside, as a failing machine would. Blocks. It may be gone."""
        if self.daemon:
            self.daemon.docker("kill", f"patchgym-{lease.id}", check=False)
        elif self.stand_in:
            self.stand_in.kill(lease.id)
        else:
            for process in Sandboxes(self.settings()).provider.processes().get(lease, []):
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()


def open_place(name):
    """Starts what the provider needs. The variables that reach it are set in `os.environ`."""
    if name in LOCAL:
        return Place(name, {"name": name})
    if name == "modal":
        return Place(name, {"name": "modal", "image": BASE_IMAGE}, stand_in=modal_stand_in())
    url = sshd() if name == "docker-ssh" else dockerd().url
    table = {"name": "docker", "hosts": [url], "image": BASE_IMAGE, "build_network": "host"}
    return Place(name, table, dockerd())


def places(*names):
    """Parameters for a fixture or a test, marked by what they need."""
    return [pytest.param(name, marks=[] if name in LOCAL else [pytest.mark.full]) for name in names]


@pytest.fixture(params=places(*LOCAL, *REMOTE))
def place(request):
    return open_place(request.param)


@functools.cache
def base_tree():
    """The files of BASE_IMAGE, made once for each machine."""
    tree = cache_dir() / "test-services" / "base-1"
    tree.parent.mkdir(parents=True, exist_ok=True)
    with open(tree.with_suffix(".lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not tree.exists():
            draft = Path(tempfile.mkdtemp(dir=tree.parent))
            draft.chmod(0o755)
            options = ["--variant=minbase", f"--include={PACKAGES},ca-certificates"]
            # Its own mount namespace, so that a failure leaves nothing mounted.
            _run("unshare", "--mount", _program("debootstrap"), *options, "bookworm", draft)
            for unneeded in (
                "var/cache/apt",
                "var/lib/apt/lists",
                "usr/share/doc",
                "usr/share/locale",
            ):
                shutil.rmtree(draft / unneeded)
            draft.rename(tree)
    return tree


@dataclass
class Dockerd:
    url: str

    def docker(self, *arguments, **options):
        """Run the client against this daemon. Returns what it printed."""
        return _run("docker", "--host", self.url, *arguments, **options)


@functools.cache
def dockerd(number=0):
    """A daemon of our own that holds BASE_IMAGE. Each number is another one."""
    folder, tree = _folder(), base_tree()
    (folder / "daemon.json").write_text("{}")
    daemon = Dockerd(f"unix://{folder}/docker.sock")
    # A containerd of its own too, or it would share the system's where there is one.
    (folder / "containerd.toml").write_text(
        'version = 2\ndisabled_plugins = ["io.containerd.grpc.v1.cri"]\n'
    )
    containerd = folder / "containerd.sock"
    _start(
        folder, containerd.exists, "containerd", f"--config={folder}/containerd.toml",
        f"--address={containerd}", f"--root={folder}/c-root", f"--state={folder}/c-state",
    )  # fmt: skip
    _start(
        folder, lambda: (folder / "docker.sock").exists() and daemon.docker("ps", check=False),
        "dockerd", f"--config-file={folder}/daemon.json", f"--host={daemon.url}",
        f"--containerd={containerd}", f"--data-root={folder}/data", f"--exec-root={folder}/x",
        f"--pidfile={folder}/pid", "--bridge=none", "--iptables=false", "--ip-forward=false",
        "--ip-masq=false", "--shutdown-timeout=1",
    )  # fmt: skip
    with subprocess.Popen(["tar", "-cf", "-", "-C", tree, "."], stdout=subprocess.PIPE) as tar:
        daemon.docker("import", "--change=ENV LANG=C.UTF-8", "-", BASE_IMAGE, stdin=tar.stdout)
    return daemon


@functools.cache
def building_image():
    """BASE_IMAGE, trusting the certificates that this machine does, so that it reaches PyPI."""
    folder, name = _folder(), "patchgym-test-building:1"
    shutil.copy(ssl.get_default_verify_paths().cafile, folder / "trusted.pem")
    (folder / "Dockerfile").write_text(
        f"FROM {BASE_IMAGE}\nCOPY trusted.pem /etc/\n"
        "ENV PIP_CERT=/etc/trusted.pem UV_PYTHON_DOWNLOADS=never\n"
    )
    dockerd().docker("build", "--network=none", f"--tag={name}", folder)
    return name


@functools.cache
def sshd():
    """The `ssh://` address of `dockerd()`. Puts an `ssh` that has the key first on PATH."""
    folder, port, docker_url = _folder(), free_port(), dockerd().url
    for key in ("host", "user"):
        _run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key)
    for empty in (folder / "home", folder / "bin", Path("/run/sshd")):
        empty.mkdir(exist_ok=True)
    (folder / "sshd_config").write_text(
        f"ListenAddress 127.0.0.1:{port}\nHostKey {folder}/host\nPidFile none\nStrictModes no\n"
        f"AuthorizedKeysFile {folder}/user.pub\nAuthenticationMethods publickey\nUsePAM yes\n"
        f"SetEnv DOCKER_HOST={docker_url} HOME={folder}/home\n"
    )
    (folder / "known").write_text(f"[127.0.0.1]:{port} {(folder / 'host.pub').read_text()}")
    (folder / "ssh_config").write_text(
        f"IdentityFile {folder}/user\nIdentitiesOnly yes\nUserKnownHostsFile {folder}/known\n"
        "BatchMode yes\nKexAlgorithms curve25519-sha256\n"
    )
    client = folder / "bin" / "ssh"
    client.write_text(f'#!/bin/sh\nexec {_program("ssh")} -F {folder}/ssh_config "$@"\n')
    client.chmod(0o755)
    _start(folder, lambda: _listens(port), "sshd", "-D", "-e", "-f", folder / "sshd_config")
    os.environ["PATH"] = f"{client.parent}:{os.environ['PATH']}"
    return f"ssh://root@127.0.0.1:{port}"


@functools.cache
def registry():
    """The address of an empty image registry."""
    folder, port = _folder(), free_port()
    storage = {"filesystem": {"rootdirectory": str(folder)}}
    config = {"version": "0.1", "storage": storage, "http": {"addr": f"127.0.0.1:{port}"}}
    (folder / "config.yml").write_text(json.dumps(config))
    _start(folder, lambda: _listens(port), "docker-registry", "serve", folder / "config.yml")
    return f"127.0.0.1:{port}"


@functools.cache
def modal_stand_in():
    """Points Modal's client, in this process and its children, at a stand-in on loopback."""
    pytest.importorskip("modal_proto", reason="needs the modal extra")
    from support.modal_stand_in import StandIn

    folder = _folder()
    stand_in = _running.enter_context(StandIn(dockerd()))
    os.environ.update(
        MODAL_SERVER_URL=stand_in.url,
        MODAL_STREAMS_URL=stand_in.url,
        MODAL_TOKEN_ID="ak-stand-in",
        MODAL_TOKEN_SECRET="as-stand-in",
        MODAL_CONFIG_PATH=str(folder / "modal.toml"),
    )
    return stand_in


def llama_server(gguf):
    """Its URL. Keys and values are kept in float32, as transformers keeps them."""
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    options = f"--host 127.0.0.1 --port {port} --offline -t 1 -c 4096 -fa off -ctk f32 -ctv f32"

    def is_ready():
        return _listens(port) and httpx.get(f"{url}/health").is_success

    _start(_folder(), is_ready, "llama-server", "-m", gguf, *options.split())
    return url


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def _folder():
    folder = Path(tempfile.mkdtemp(prefix="patchgym-test-"))
    _running.callback(shutil.rmtree, folder, ignore_errors=True)
    return folder


def _program(name):
    found = shutil.which(name) or shutil.which(name, path="/usr/sbin:/sbin")
    if not found or os.getuid() != 0:
        pytest.skip(f"needs root, and {name}; docs/sandboxes.md lists the packages")
    return found


def _run(*argv, check=True, **options):
    result = subprocess.run(argv, capture_output=True, **options)
    assert not (check and result.returncode), (result.stdout + result.stderr)[-3000:].decode()
    return result.stdout.decode()


def _start(folder, is_ready, name, *arguments):
    log = folder / f"{name}.log"
    with log.open("wb") as output:
        # In a session of its own, it outlasts a Ctrl-C for long enough to clean up.
        process = subprocess.Popen(
            ["setpriv", "--pdeathsig=TERM", _program(name), *arguments],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    _running.callback(process.wait, 120)
    _running.callback(process.terminate)
    deadline = time.monotonic() + 180
    while not is_ready():
        assert process.poll() is None and time.monotonic() < deadline, log.read_text()[-3000:]
        time.sleep(0.1)
