"""Somebody else's run folder can be read, and no code that it holds or names runs here."""

import json
import pickle
import shutil
import sys

import pytest
from support.tiny_models import tiny_settings
from support.training import prompt_recipe

from patchgym import InputError, load_recipe, train_recipe
from patchgym.config.recipe import Recipe
from patchgym.evaluation.baseline import run_baseline
from patchgym.evaluation.gate import gate_run
from patchgym.evaluation.recipes import stored_tables
from patchgym.evaluation.settings import BaselineSettings
from patchgym.evaluation.verify import verify
from patchgym.models.loading import load_base_model, load_tokenizer
from patchgym.runs.writer import RunWriter
from patchgym.tasks.store import TaskFile
from patchgym.training.export import export_run
from patchgym.training.harvest import harvest
from patchgym.viewer.feed import Feed
from patchgym.viewer.page import export_page

PLUGIN = """
from pathlib import Path
from patchgym.models.families import LLAMA as family
from support.training import LetterGrader, letters, talker
from patchgym.sandbox.docker import Docker
Path(__file__).with_name("ran").touch()
"""


@pytest.fixture
def ran(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    yield tmp_path / "ran"
    assert not (tmp_path / "ran").exists()


@pytest.fixture
def foreign(tmp_path, model):
    return shutil.copytree(model, tmp_path / "model")


def edit(path, changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


async def test_no_reader_imports_a_plugin_of_the_stored_recipe(tmp_path, model, ran, monkeypatch):
    plugin, run = tmp_path / "plugin.py", tmp_path / "run"
    plugin.write_text(PLUGIN)
    named = {"agent.name": "talker", "grader.name": "LetterGrader", "model.family": "family"}
    changes = {key: f"{plugin}:{name}" for key, name in named.items()}
    changes |= {"rewards": [{"name": f"{plugin}:letters"}], "train.steps": 1}
    train_recipe(load_recipe(prompt_recipe(tmp_path, model, changes)), run)
    ran.unlink()
    monkeypatch.delitem(sys.modules, f"patchgym_plugin_{bytes(plugin.resolve()).hex()}")

    assert not verify(run).problems and all(check.passed for check in gate_run(run))
    assert export_page([Feed(run)], tmp_path / "run.html")
    assert harvest(run, tmp_path / "pairs.jsonl", pairs=True)
    assert export_run(run, tmp_path / "adapter")["kind"] == "adapter"
    with pytest.raises(InputError, match="will not import"):
        export_run(run, tmp_path / "merged", merge=True)
    with pytest.raises(InputError, match=r"agent\.name .* may not choose"):
        stored_tables(run, {})
    table = {"model": {"name": str(run), "dtype": "float32"}, "sampling": {"max_tokens": 2}}
    settings = BaselineSettings.check(table | {"limit": 1, "rewards": [{"name": "length"}]}, "test")
    summary = await run_baseline(TaskFile(run / "tasks.jsonl"), settings, tmp_path / "eval")
    assert summary["graded"] == 1


def test_a_stored_sandbox_with_options_is_not_imported(tmp_path, ran):
    (tmp_path / "plugin.py").write_text(PLUGIN)
    sandbox = {"name": f"{tmp_path}/plugin.py:Docker", "image": "any"}
    with RunWriter.create(tmp_path / "run", {"sandbox": sandbox}) as folder:
        assert Recipe.stored_in(folder).sandbox.options == {"image": "any"}


@pytest.mark.parametrize(
    ("table", "key", "value"),
    [
        ("sandbox", "name", "unsafe-host"),
        ("sandbox", "name", "modal"),
        ("sandbox", "hosts", [{"url": "ssh://127.0.0.1"}]),
        ("sandbox", "Run-Options", ["--privileged"]),
        ("sandbox", "build_network", "host"),
        ("sandbox", "env", ["HF_"]),
        ("agent", "mounts", ["~"]),
        ("agent", "program", "./mine"),
        ("grader", "name", "mine:Grader"),
        ("chat", "template", "notes.txt"),
    ],
)
def test_a_stored_recipe_reaches_outside_only_if_the_user_repeats_it(tmp_path, table, key, value):
    RunWriter.create(tmp_path, {table: {key: value}}).close()
    with pytest.raises(InputError, match="may not choose"):
        stored_tables(tmp_path, {})
    assert stored_tables(tmp_path, {table: {key: value}})[table][key] == value


def test_pickled_weights_run_nothing(foreign, ran):
    class Touch:
        def __reduce__(self):
            return open, (str(ran), "w")

    (foreign / "model.safetensors").unlink()
    (foreign / "pytorch_model.bin").write_bytes(pickle.dumps(Touch(), protocol=2))
    with pytest.raises(InputError, match="cannot load"):
        load_base_model(tiny_settings(foreign))


def test_code_beside_a_known_architecture_is_not_used(foreign, ran):
    (foreign / "custom_generate").mkdir()
    for name in ("mine.py", "custom_generate/generate.py"):
        (foreign / name).write_text(f"open({str(ran)!r}, 'w')")
    classes = {"AutoConfig": "mine.Config", "AutoModelForCausalLM": "mine.Model"}
    edit(foreign / "config.json", {"auto_map": classes})
    edit(foreign / "tokenizer_config.json", {"auto_map": {"AutoTokenizer": [None, "mine.Words"]}})
    assert type(load_base_model(tiny_settings(foreign))).__name__ == "LlamaForCausalLM"
    assert len(load_tokenizer(tiny_settings(foreign))) == 259


def test_a_config_cannot_name_a_kernel_to_fetch(foreign, ran):
    edit(foreign / "config.json", {"attn_implementation": "someone/kernel"})
    with pytest.raises(InputError, match="someone/kernel, and patchgym never runs code"):
        load_base_model(tiny_settings(foreign))
