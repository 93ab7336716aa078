"""A large tree lies under an overlay, which must be to an agent and to the grader as a copy is."""

import random

import pytest
from support.leasing import leased, said
from support.sample_repo import write_files
from support.services import open_place

from patchgym.environments.sources import clean_tree
from patchgym.grading.readers import _Programs, reader_of
from patchgym.records import SandboxSpec
from patchgym.sandbox.bubblewrap import LARGE_TREE
from patchgym.sandbox.pool import Sandboxes

PLACE = open_place("bubblewrap")
CHANGES = [
    "echo more >> {file}", "rm {file}", "rm -r {folder}", "mv {file} {other}", "chmod +x {file}",
    "mv {folder} moved$RANDOM", "rm -r {folder}; mkdir {folder}; echo new > {file}",
    "rm {file}; mkdir {file}; echo new > {file}/inner", "rm -r {folder}; ln -s /etc {folder}",
    "ln -f {file} {other}; echo both >> {other}", "mv d0 x; mv d1 d0; mv x d1",
]  # fmt: skip


@pytest.fixture(scope="module")
def spec(tmp_path_factory):
    files = {f"d{n % 3}/e{n % 30}/{n}": str(n) for n in range(LARGE_TREE)}
    return SandboxSpec(
        tree=clean_tree(str(write_files(tmp_path_factory.mktemp("tree"), files))).path
    )


@pytest.fixture
async def sandbox(spec):
    async with leased(PLACE, spec, limits={"disk_mb": 8}) as sandbox:
        if not sandbox.outside.layers:
            pytest.skip("this kernel or file system takes no overlay")
        yield sandbox


async def test_the_upper_layer_tells_every_change_and_no_other_sandbox_sees_one(spec, sandbox):
    rng, before = random.Random(0), await reader_of(sandbox, "setup").digests()
    for change in rng.sample(CHANGES * 2, 2 * len(CHANGES)):
        file, other = rng.sample(sorted(before), 2)
        await sandbox.run(change.format(file=file, other=other, folder=file.rpartition("/")[0]))
        found = await reader_of(sandbox, "setup").digests()
        assert found == await _Programs(sandbox, "setup").digests(), change
    assert found != before
    async with Sandboxes() as others, others.lease(spec) as second:
        assert await _Programs(second, "setup").digests() == before


async def test_the_files_are_the_agents_own_within_the_disk_limit(sandbox):
    assert await said(sandbox, "chmod +x d0/e0/0 && find . ! -user agent") == (0, "")
    status, output = await said(sandbox, "for n in 1 2 3; do head -c 4M /dev/zero > $n; done")
    assert status and "No space left" in output
