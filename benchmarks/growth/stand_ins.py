"""A sampler, a sandbox and a grader that answer at once, so that only the coordinator is left."""

import argparse
import asyncio
import inspect
from collections import Counter
from itertools import count

from patchgym.chat.history import History
from patchgym.chat.messages import assistant, user
from patchgym.chat.template import Chat
from patchgym.records import Grade, Lease, Sample, SampleRequest, ShellResult, Submission, Task

_CODE = inspect.getsource(argparse)
_OUTPUT_CHARS, _PROSE_CHARS, _REPLIES = 1300, 500, 16
_excerpts = count()


def excerpt(chars: int) -> str:
    """Real Python, and never the same twice, so that no cache knows it."""
    number = next(_excerpts)
    start = number * 7919 % (len(_CODE) - chars)
    return f"# {number}\n{_CODE[start : start + chars]}"


class Sampler:
    """Has each episode run commands, and submit with its last call."""

    def __init__(self, chat: Chat, calls: int) -> None:
        prompt = History(chat).prompt([user("?")])

        def sample(tool: str, **arguments: str) -> Sample:
            ids = chat.completion(prompt, assistant(excerpt(_PROSE_CHARS), (tool, arguments)))
            return Sample(ids, tuple(-1 / (3 + token) for token in ids), "stop", 0)

        self._commands = [sample("shell", command=f"grep -rn x{n} .") for n in range(_REPLIES)]
        self._submit = sample("submit")
        self._calls = calls
        self._made: Counter[str] = Counter()
        self._waiting = 0
        self.most_at_once = 0

    async def sample(self, request: SampleRequest) -> Sample:
        self._made[request.episode] += 1
        self._waiting += 1
        self.most_at_once = max(self.most_at_once, self._waiting)
        await asyncio.sleep(0)
        self._waiting -= 1
        if self._made[request.episode] == self._calls:
            return self._submit
        return self._commands[request.seed % _REPLIES]


class Sandbox:
    async def run(self, command: str) -> ShellResult:
        await asyncio.sleep(0)
        return ShellResult(0, excerpt(_OUTPUT_CHARS))

    async def stop_processes(self) -> None:
        """No command has left one."""


class Provider:
    async def start(self, spec: object, lease: Lease) -> Sandbox:
        return Sandbox()

    async def release(self, lease: Lease) -> None:
        """A stand-in holds nothing."""


class Grader:
    """The real one works through the sandbox, and so cannot run without."""

    async def stage(self, task: Task, sandbox: Sandbox) -> Task:
        return task

    async def freeze(self, task: Task, sandbox: Sandbox, answer: str | None) -> Submission:
        return Submission(patch=excerpt(_OUTPUT_CHARS).encode())

    async def grade(self, task: Task, submission: Submission, fresh: object) -> Grade:
        tests = {f"tests/test_parser.py::test_option[{n}]": "passed" for n in range(100)}
        return Grade(reward=sum(submission.patch) % 2, reason="scored", tests=tests)
