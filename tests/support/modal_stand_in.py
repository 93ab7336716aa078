"""A stand-in for Modal's service, which speaks its gRPC protocol and runs sandboxes in our Docker.

It holds the client to the limits that Modal states, and ends sandboxes at their lifetime and
their idle timeout. Only bytes that move count as activity, so a waiting process is idle.
"""

import asyncio
import base64
import contextlib
import hashlib
import io
import json
import re
import secrets
import socket
import tarfile
import threading
import time
from dataclasses import dataclass, field
from subprocess import PIPE

from grpclib import GRPCError, Status
from grpclib.const import Cardinality, Handler
from grpclib.server import Server
from modal_proto import api_pb2 as api
from modal_proto import task_command_router_pb2 as router

Result = api.GenericResult
CLAIMS = base64.urlsafe_b64encode(json.dumps({"exp": 2**32}).encode()).decode()
TOKEN = f"stand.{CLAIMS}.in"


@dataclass
class Box:
    request: api.SandboxCreateV2Request
    active_at: float = field(default_factory=time.monotonic)
    status: int = 0  # why it ends, once it does
    gone: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def tags(self):
        return {tag.tag_name: tag.tag_value for tag in self.request.tags}


class StandIn:
    def __init__(self, daemon):
        self.boxes = {}
        self._daemon = daemon
        self._files, self._mounts, self._processes, self._images = {}, {}, {}, {}
        self._tasks = set()
        self._socket = socket.create_server(("127.0.0.1", 0))
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.url = f"http://127.0.0.1:{self._socket.getsockname()[1]}"
        self._loop = asyncio.new_event_loop()

    def __enter__(self):
        async def serve():
            self._server = Server([self])
            await self._server.start(sock=self._socket)

        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        asyncio.run_coroutine_threadsafe(serve(), self._loop).result()
        return self

    def __exit__(self, *error):
        self._loop.call_soon_threadsafe(self._loop.stop)  # its containers end with the daemon

    def kill(self, lease_id):
        for name, box in list(self.boxes.items()):
            if lease_id in box.tags.values():
                ending = self._end(name, Result.GENERIC_STATUS_INTERNAL_FAILURE)
                asyncio.run_coroutine_threadsafe(ending, self._loop).result()

    def __mapping__(self):
        services = (
            *api.DESCRIPTOR.services_by_name.values(),
            *router.DESCRIPTOR.services_by_name.values(),
        )
        return {
            f"/{service.full_name}/{method.name}": self._handler(method)
            for service in services
            for method in service.methods
            if hasattr(self, method.name)
        }

    def _handler(self, method):
        """A method returns the fields of its reply, or yields those of each."""
        answer, reply = getattr(self, method.name), method.output_type._concrete_class

        async def handle(stream):
            request = await stream.recv_message()
            if method.server_streaming:
                async for fields in answer(request):
                    await stream.send_message(reply(**fields))
            else:
                await stream.send_message(reply(**(await answer(request) or {})))

        kind = Cardinality.UNARY_STREAM if method.server_streaming else Cardinality.UNARY_UNARY
        return Handler(handle, kind, method.input_type._concrete_class, reply)

    async def ClientHello(self, request):
        pass

    async def AuthTokenGet(self, request):
        return {"token": TOKEN}

    async def AppGetOrCreate(self, request):
        return {"app_id": f"ap-{request.app_name}"}

    async def EnvironmentGetOrCreate(self, request):
        metadata = {"name": "main", "settings": {"image_builder_version": "2025.06"}}
        return {"environment_id": "en-main", "metadata": metadata}

    async def MountBatchedCheckExistence(self, request):
        return {"missing_sha256_hex_hashes": set(request.sha256_hex_hashes) - set(self._files)}

    async def MountPutFile(self, request):
        if request.HasField("data"):
            self._files[request.sha256_hex] = request.data
        return {"exists": request.sha256_hex in self._files}

    async def MountGetOrCreate(self, request):
        files = sorted((file.filename, file.sha256_hex, file.mode) for file in request.files)
        name = f"mo-{hashlib.sha256(repr(files).encode()).hexdigest()[:22]}"
        self._mounts[name] = files
        return {"mount_id": name}

    async def ImageGetOrCreate(self, request):
        image = request.image
        name = f"im-{hashlib.sha256(image.SerializeToString()).hexdigest()[:22]}"
        if name not in self._images:
            self._images[name] = asyncio.create_task(self._build(name, image))
        return {"image_id": name, "result": await asyncio.shield(self._images[name])}

    async def ImageFromId(self, request):
        if request.image_id not in self._images:
            raise GRPCError(Status.NOT_FOUND, "no such image")
        return {"image_id": request.image_id}

    async def _build(self, name, image):
        dockerfile = "\n".join(image.dockerfile_commands)
        for base in image.base_images:
            dockerfile = dockerfile.replace(f"FROM {base.docker_tag}", f"FROM {base.image_id}")
        for base in re.findall(r"(?m)^FROM (\S+)", dockerfile):  # never asks a registry
            if (await self._docker("image", "inspect", base))[0]:
                return {"status": Result.GENERIC_STATUS_FAILURE, "exception": f"no image {base}"}
        mounted = self._mounts.get(image.context_mount_id, [])
        files = [(path.lstrip("/"), self._files[digest], mode) for path, digest, mode in mounted]
        context = io.BytesIO()
        with tarfile.open(fileobj=context, mode="w") as tar:
            for path, data, mode in [*files, ("Dockerfile", dockerfile.encode(), 0o644)]:
                entry = tarfile.TarInfo(path)
                entry.size, entry.mode = len(data), mode or 0o644
                tar.addfile(entry, io.BytesIO(data))
        options = ("--network=host", "--force-rm", f"--tag={name}")
        failed, log = await self._docker("build", *options, "-", stdin=context.getvalue())
        status = Result.GENERIC_STATUS_FAILURE if failed else Result.GENERIC_STATUS_SUCCESS
        return {"status": status, "exception": log[-2000:] if failed else ""}

    async def SandboxCreateV2(self, request):
        asked, name, box = request.definition, f"sb-{secrets.token_hex(13)}", Box(request)
        if asked.timeout_secs > 86_400 or any(len(text) > 63 for text in box.tags.values()):
            raise GRPCError(Status.INVALID_ARGUMENT, "the timeout or a tag is too long")
        blocked = asked.network_access.network_access_type == api.NetworkAccess.BLOCKED
        memory = f"{asked.resources.memory_mb_max or 2048}m"
        failed, log = await self._docker(
            *("run", "--detach", "--rm", f"--name={name}", "--pull=never", "--pids-limit=200"),
            *("--cap-add=SYS_ADMIN", "--security-opt=apparmor=unconfined"),  # as root in a guest
            *(f"--memory={memory}", f"--memory-swap={memory}"),
            *(f"--network={'none' if blocked else 'host'}", asked.image_id, *asked.entrypoint_args),
        )
        if failed:
            raise GRPCError(Status.FAILED_PRECONDITION, log)
        self.boxes[name] = box
        self._tasks.add(asyncio.create_task(self._enforce(name, box)))
        access = {"jwt": TOKEN, "url": self.url}
        return {"sandbox_id": name, "task_id": name, "command_router_access": access}

    async def _enforce(self, name, box):
        asked, box.active_at = box.request.definition, time.monotonic()
        deadline = box.active_at + (asked.timeout_secs or 300)
        while not box.status:
            await asyncio.sleep(0.25)
            if time.monotonic() > deadline:
                await self._end(name, Result.GENERIC_STATUS_TIMEOUT)
            elif 0 < asked.idle_timeout_secs < time.monotonic() - box.active_at:
                await self._end(name, Result.GENERIC_STATUS_IDLE_TIMEOUT)

    async def _end(self, name, status):
        box = self.boxes[name]
        if not box.status:
            box.status = status
            await self._docker("rm", "--force", name)
            box.gone.set()
        await box.gone.wait()

    async def SandboxTerminateV2(self, request):
        if self.boxes[request.sandbox_id].status == Result.GENERIC_STATUS_INTERNAL_FAILURE:
            await self.boxes[request.sandbox_id].gone.wait()
            raise GRPCError(Status.NOT_FOUND, "the sandbox was reclaimed")
        ending = self._end(request.sandbox_id, Result.GENERIC_STATUS_TERMINATED)
        self._tasks.add(asyncio.create_task(ending))

    async def SandboxWaitV2(self, request):
        box = self.boxes[request.sandbox_id]
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(box.gone.wait(), request.timeout)
        return {"result": {"status": box.status}} if box.gone.is_set() else {}

    async def SandboxListPage(self, request):
        wanted = {tag.tag_name: tag.tag_value for tag in request.tags}.items()
        entries = [
            {"sandbox": {"id": name}}
            for name, box in self.boxes.items()
            if box.request.app_id == request.app_id
            and wanted <= box.tags.items()
            and not box.gone.is_set()
        ]
        return {"sandboxes": entries}

    async def SandboxTagsGetV2(self, request):
        return {"tags": self.boxes[request.sandbox_id].request.tags}

    async def TaskExecStart(self, request):
        self._touch(request.task_id)
        if sum(map(len, request.command_args)) > 65_536:
            raise GRPCError(Status.INVALID_ARGUMENT, "the arguments are too long")
        process = await self._spawn(
            "exec", "-i", "--user=0", request.task_id, *request.command_args
        )
        self._processes[request.exec_id] = process

    async def TaskExecStdinWrite(self, request):
        self._touch(request.task_id)
        self._processes[request.exec_id].stdin.write(request.data)

    async def TaskExecStdioRead(self, request):
        process = self._processes[request.exec_id]
        is_output = request.file_descriptor == router.TASK_EXEC_STDIO_FILE_DESCRIPTOR_STDOUT
        while data := await (process.stdout if is_output else process.stderr).read(1 << 16):
            self._touch(request.task_id)
            yield {"data": data}
        process.stdin.close()

    def _touch(self, name):
        if self.boxes[name].status:
            raise GRPCError(Status.NOT_FOUND, "the sandbox has ended")
        self.boxes[name].active_at = time.monotonic()

    async def _spawn(self, *arguments):
        argv = ("docker", "--host", self._daemon.url, *arguments)
        return await asyncio.create_subprocess_exec(*argv, stdin=PIPE, stdout=PIPE, stderr=PIPE)

    async def _docker(self, *arguments, stdin=b""):
        process = await self._spawn(*arguments)
        out, errors = await process.communicate(stdin)
        return process.returncode, (out + errors).decode(errors="replace")
