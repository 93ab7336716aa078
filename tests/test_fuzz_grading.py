"""Patches, and whatever a sandbox answers: all is graded, and nothing garbled is paid."""

import io
import json
import tarfile
from hashlib import sha512

import pytest
from support.fuzzing import chances, damaged_bytes, damaged_value

from patchgym.environments import trees
from patchgym.grading import script
from patchgym.grading.paths import SourcePaths
from patchgym.grading.verdict import judge
from patchgym.languages.go import runner as go
from patchgym.languages.python import runner as python
from patchgym.languages.runs import TestJob
from patchgym.patches import (
    PatchError,
    apply_patch,
    make_patch,
    parse_patch,
    reverse_patch,
)
from patchgym.records import Grade, ProcessResult, Task, TestPlan

LINES = b"".join(b"line %d\n" % number for number in range(20))
TREE = {"p/__init__.py": b"", "p/a.py": LINES, "p/b c.py": b"x\r\ny", "p/é.py": b"1\n"}
PATCHES = [
    make_patch("p/a.py", LINES, LINES.replace(b"line 1\n", b"").replace(b"17", b"x")),
    make_patch("p/b c.py", TREE["p/b c.py"], b"x\r\nz") + make_patch("p/new.py", None, b"a\n"),
    make_patch("p/é.py", b"1\n", None) + b"--- p/a.py.orig\n+++ p/a.py\n@@ -1 +1 @@\n-line 0\n+0\n",
    b"diff --git a/p/a.py b/p/d.py\nrename from p/a.py\nrename to p/d.py\n",
]


def test_a_damaged_patch_is_refused_or_stays_in_the_tree():
    paths, applied = SourcePaths(Task(id="t"), TREE), 0
    for chance in chances(1500):
        patch = damaged_bytes(chance.choice(PATCHES), chance)
        try:
            files = parse_patch(patch)
            changes = paths.select(apply_patch(files, TREE))
        except PatchError:
            continue
        applied += 1
        assert all(file.path for file in files), patch
        assert len(parse_patch(reverse_patch(patch))) == sum(file.is_text for file in files), patch
        for path, data in changes.items():
            assert {"", ".", ".."}.isdisjoint(path.split("/")), patch
            again = make_patch(path, TREE.get(path), data)
            assert apply_patch(parse_patch(again), TREE) == {path: data}, patch
    assert applied > 300


class Answering:
    """A sandbox whose every program prints `answer(its standard input)`."""

    workdir = "/testbed"

    def __init__(self, answer):
        self._answer = answer

    async def exec(self, argv, *, stdin, **limits):
        return ProcessResult(0, self._answer(stdin), b"")


def tool(delivery, name):
    with tarfile.open(fileobj=io.BytesIO(delivery)) as archive:
        return archive.extractfile(f"tools/{name}").read()


async def graded(runner, plan, answer):
    seen = await runner.run(Answering(answer), TestJob(Task(id="t", tests=plan), {}))
    grade = judge(plan, seen, "binary")
    assert Grade.model_validate_json(grade.model_dump_json()) == grade
    return grade


PYTEST = TestPlan(fail_to_pass=("t.py::a",), pass_to_pass=("t.py::b",))


def python_run(status):
    return [
        {"kind": "found", "names": {"t.py::a": ["a"], "t.py::b": []}},
        {"kind": "broken", "id": "u.py", "failure": "no"},
        {"kind": "covered", "id": "t.py::b", "lines": {"p/a.py": [1]}},
        {"kind": "test", "id": "t.py::b", "status": "passed", "failure": ""},
        {"kind": "test", "id": "t.py::a", "status": status, "failure": "no"},
        {"kind": "canary", "failed": 1},
        {"kind": "end", "how": "finished", "cpu_ms": 5},
    ]


def signed(messages, delivery):
    """Code under test that finds the runner's `send` gets whatever it says signed."""
    key, lines = json.loads(tool(delivery, "job.json"))["key"].encode(), []
    for number, message in enumerate([{"kind": "start"}, *messages]):
        body = message if isinstance(message, bytes) else json.dumps(message).encode()
        signature = sha512(b"%b %d %b" % (key, number, body)).hexdigest()[:32]
        lines.append(b"\n%b %b\n" % (signature.encode(), body))
    return lines


async def test_damaged_output_of_a_python_run_is_paid_only_if_every_message_is_whole():
    whole = []
    for chance in chances(100):

        def answer(delivery, chance=chance):
            first, *rest = signed(python_run("passed"), delivery)
            output = damaged_bytes(b"".join(rest), chance)
            whole.append({line.strip() for line in rest} <= set(output.split(b"\n")))
            return first + output

        assert (await graded(python, PYTEST, answer)).reward <= whole[-1]


async def test_no_signed_nonsense_makes_a_failing_run_a_fault_or_a_pass():
    for chance in chances(300):
        messages = python_run("failed")
        at = chance.randrange(len(messages))
        messages.insert(chance.randrange(len(messages)), damaged_value(messages[at], chance))
        grade = await graded(python, PYTEST, lambda given, m=messages: b"".join(signed(m, given)))
        assert grade.reward == 0


def go_run(delivery, action):
    canary = tool(delivery, "canary.go").split(b"func ")[1].partition(b"(")[0].decode()
    return [
        {"Action": "build-output", "ImportPath": "q", "Output": "no"},
        {"Action": "output", "Package": "p", "Test": "TestA", "Output": "no"},
        {"Action": action, "Package": "p", "Test": "TestA"},
        {"Action": "fail", "Package": "p", "Test": canary},
    ]


async def test_no_damage_makes_a_failing_go_run_a_fault_or_a_pass():
    plan = TestPlan(runner="go", fail_to_pass=("TestA",))
    for chance in chances(300):

        def answer(delivery, chance=chance):
            events = [damaged_value(event, chance) for event in go_run(delivery, "fail")]
            output = "\n".join(map(json.dumps, events)).encode()
            return b"started\n" + chance.choice([output, damaged_bytes(output, chance)])

        assert (await graded(go, plan, answer)).reward == 0


SCRIPT = TestPlan(runner="script", files={"test.sh": b""})


async def test_a_damaged_reward_file_is_a_number_or_no_reward():
    reasons = set()
    for chance in chances(200):
        text = damaged_bytes(chance.choice([b"0.5\n", b'{"reward": 1, "b": 0}']), chance)
        reasons.add((await graded(script, SCRIPT, lambda _, t=text: b"started\n" + t)).reason)
    assert reasons == {"resolved", "partial", "tests_failed", "no_reward"}


def test_a_damaged_archive_of_the_agents_files_gives_some_files():
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w", format=tarfile.PAX_FORMAT) as tar:
        for name, data in TREE.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            tar.addfile(member, io.BytesIO(data))
    headers = [at for at in range(0, 6000, 512) if archive.getvalue()[at + 257 :][:5] == b"ustar"]
    for chance in chances(300):
        data, at = bytearray(archive.getvalue()), chance.choice(headers)
        size = chance.choice([-1024, -512, -1, 0, 7, 1 << 60]).to_bytes(11, signed=True)
        data[at + 124 : at + 136] = (b"\xff" if size[0] else b"\x80") + size
        data[at + 156] = chance.choice(b"0125LKSxg")
        data[at + 148 : at + 156] = b" " * 8
        data[at + 148 : at + 155] = b"%06o\0" % sum(data[at : at + 512])
        files = trees.unpack(bytes(data))
        assert sum(map(len, files.values())) <= len(data)


@pytest.mark.parametrize(
    "nonsense",
    [
        b"{",
        {"kind": "test", "id": "t.py::b", "status": "splendid", "failure": ""},
        {"kind": "found", "names": {"t.py::a": 1}},
        {"kind": "end", "how": "finished", "cpu_ms": {}},
    ],
)
async def test_a_garbled_message_costs_a_passing_run_its_reward(nonsense):
    *run, end = python_run("passed")
    for messages, reason in (([*run, end], "resolved"), ([*run, nonsense, end], "crashed")):
        grade = await graded(python, PYTEST, lambda given, m=messages: b"".join(signed(m, given)))
        assert grade.reason == reason


async def test_half_a_surrogate_pair_in_a_name_can_be_stored():
    messages = [{"kind": "broken", "id": "\ud800", "failure": "no"}, *python_run("failed")]
    grade = await graded(python, PYTEST, lambda given: b"".join(signed(messages, given)))
    assert "?: no" in grade.detail


def test_an_archive_that_points_back_at_its_own_header_ends():
    first, circular = tarfile.TarInfo("a"), tarfile.TarInfo("b")
    circular.size = -512
    archive = first.tobuf() + circular.tobuf(tarfile.GNU_FORMAT) + bytes(1024)
    assert trees.unpack(archive) == {"a": b""}


def test_a_long_hunk_is_found_among_lines_that_all_look_alike():
    before = b"a\n" * 200_000 + b"b\n"
    patch = b"--- x\n+++ x\n@@ -1,100001 +1,100001 @@\n" + b" a\n" * 100_000 + b"-b\n+c\n"
    after = apply_patch(parse_patch(patch), {"x": before})
    assert after == {"x": before.replace(b"b", b"c")}
    assert apply_patch(parse_patch(reverse_patch(patch)), after) == {"x": before}
