"""SmolLM2 learns the repair agent from gold patches, and then fixes a checkout."""

import asyncio
import json
import shutil

import pytest
from support.chats import SMOL
from support.sample_repo import FILES, MODULE, PRICES, sample_tasks, write_files
from support.services import llama_server
from support.training import run_cli

from patchgym import load_recipe, train_recipe
from patchgym.tasks.store import write_tasks

pytestmark = pytest.mark.full

RECIPE = f"""
algorithm = "sft"
model = {{name = "{SMOL}", dtype = "float32"}}
tasks = {{path = "tasks.jsonl", hint = "none"}}
agent = {{name = "repair", ranked = 0, recoveries = 0}}
sampling = {{max_tokens = 32, temperature = 0}}
train = {{steps = 7, batch_size = 2}}
optimizer.learning_rate = 1e-3
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    write_tasks(folder / "tasks.jsonl", asyncio.run(sample_tasks(folder / "shop"))[:2])
    (folder / "recipe.toml").write_text(RECIPE)
    train_recipe(load_recipe(folder / "recipe.toml"), folder / "run")
    return folder / "run"


def assert_fixes_a_bug_that_it_was_taught(folder, *flags):
    write_files(folder, FILES | {MODULE: PRICES.replace("amount += ", "amount -= ")})
    done = run_cli("fix", folder, "--attempts", 1, "--apply", "--json", *flags)
    assert json.loads(done.stdout)["fixed"], done.stderr
    assert "the agent is repair" in done.stderr and (folder / MODULE).read_text() == PRICES


def test_a_run_brings_its_agent(run, tmp_path):
    assert_fixes_a_bug_that_it_was_taught(tmp_path, "--model", run)


@pytest.mark.skipif(not shutil.which("llama-server"), reason="needs llama-server on PATH")
def test_its_export_works_through_llama_cpp(run, tmp_path):
    exported = run_cli("export", run, "--out", tmp_path / "model", "--gguf")
    assert exported.returncode == 0, exported.stderr
    url = llama_server(tmp_path / "model" / "model.gguf")
    flags = "--model", f"{url}/v1", "--set", "sampling.temperature=0"
    assert_fixes_a_bug_that_it_was_taught(tmp_path / "shop", *flags)
