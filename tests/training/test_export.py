"""What an export holds beside its weights, and its way to the hub."""

import json
import shutil

import pytest
from huggingface_hub import ModelCard
from support.hub_stand_in import serving_hub
from support.tiny_models import tiny_model
from support.training import sandbox_recipe
from typer.testing import CliRunner

from patchgym import InputError, Task, load_recipe, train_recipe
from patchgym.cli.main import app
from patchgym.evaluation.recipes import has_tables, stored_tables
from patchgym.tasks.store import write_tasks
from patchgym.training.export import export_run


def read(path):
    return json.loads(path.read_text())


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """From a base whose config is as transformers 4 wrote it."""
    folder = tmp_path_factory.mktemp("export")
    base = tiny_model(folder / "base")
    config = read(base / "config.json")
    del config["rope_parameters"], config["dtype"]
    config |= {"rope_theta": 777.0, "torch_dtype": "bfloat16"}
    (base / "config.json").write_text(json.dumps(config))
    tasks = [
        Task(id=split, repo="sh`op", split=split, statement="Confidential.")
        for split in ("train", "test")
    ]
    write_tasks(folder / "tasks.jsonl", tasks)
    changes = {"agent.name": "tool", "budgets.calls": 1, "chat.thinking": False}
    changes |= {"train.steps": 1, "train.batch_size": 1, "train.group_size": 2}
    changes |= {"sandbox.env": ["SECRET_"]}
    train_recipe(
        load_recipe(sandbox_recipe(folder, base, folder / "tasks.jsonl", changes)), folder / "run"
    )
    return folder / "run"


@pytest.fixture
def hub(monkeypatch):
    with serving_hub() as hub:
        monkeypatch.setenv("HF_TOKEN", "made-up")
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", hub.url)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_XET", True)
        yield hub


def test_a_merged_export_keeps_the_format_of_its_base(run, tmp_path):
    export_run(run, tmp_path, merge=True)
    config, base = read(tmp_path / "config.json"), read(run.parent / "base/config.json")
    assert config == base | {"dtype": "float32", "torch_dtype": "float32"}


def test_the_card_tells_what_is_needed_and_nothing_private(run, tmp_path):
    export_run(run, tmp_path)
    card = ModelCard.load(tmp_path / "README.md")
    assert (card.data.library_name, card.data.base_model) == ("peft", None)
    told = ("adapter for `base`", "1 in train, 1 in test", "`sh op` (2)", "agent `tool`")
    scores = ("| before training | resolved 0/1", "| after step 1 | resolved 0/1")
    prompt = ("submit", "<|im_end|>\n<|im_start|>user\n{task}<|im_end|>\n<|im_start|>assistant\n")
    assert [part for part in (*told, *scores, *prompt, '"calls": 1') if part not in card.text] == []
    assert [part for part in (str(run.parent), "Confidential", "SECRET") if part in card.text] == []


def test_an_export_brings_its_agent_without_the_run(run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "run")
    export_run(copy, out := tmp_path / "out")
    shutil.rmtree(copy)
    assert has_tables(out) and not has_tables(tmp_path)
    tables = stored_tables(out, {})
    assert (tables["agent"]["name"], tables["budgets"]["calls"]) == ("tool", 1)
    assert tables["chat"] == {"thinking": False, "dialect": "auto"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"format": 1, "recipe": {"agent": {"name": "mine.py:agent"}}}', "may not choose"),
        ('{"format": 2}', "upgrade patchgym"),
        ('{"format": 1, "recipe": 7}', "damaged"),
        ('{"format"', "damaged"),
    ],
)
def test_an_export_is_trusted_no_more_than_a_run(tmp_path, text, message):
    (tmp_path / "patchgym.json").write_text(text)
    with pytest.raises(InputError, match=message):
        stored_tables(tmp_path, {})


def test_a_push_is_private_and_replaces_the_model_there(run, tmp_path, hub):
    hub.files = {"adapter_config.json": b"stale", "LICENSE": b"mine"}
    assert export_run(run, tmp_path, merge=True, push="model")["pushed"] == "lab/model"
    files = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    del files["trained_in.txt"]
    assert hub.private and hub.files == files | {"LICENSE": b"mine"}


def test_a_public_repository_gets_nothing_unasked(run, tmp_path, hub):
    hub.private = False
    with pytest.raises(InputError, match="is public; add --public"):
        export_run(run, tmp_path, merge=True, push="lab/model")
    assert not hub.files
    export_run(run, tmp_path, merge=True, push="lab/model", public=True)
    assert "README.md" in hub.files


def test_a_failed_push_keeps_the_export(run, tmp_path, hub):
    with pytest.raises(InputError, match="add --merge"):
        export_run(run, tmp_path, push="lab/model")
    with pytest.raises(InputError, match="cannot open a/b/c"):
        export_run(run, tmp_path, merge=True, push="a/b/c")
    hub.full = True
    with pytest.raises(InputError, match="hf upload lab/model"):
        export_run(run, tmp_path, merge=True, push="lab/model")
    assert (tmp_path / "config.json").is_file()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--quantize", "Q8_0"], "add --gguf"),
        (["--public"], "add --push"),
        (["--gguf", "--llama-cpp", "nowhere"], "has no convert_hf_to_gguf.py"),
    ],
)
def test_a_flag_that_cannot_be_honoured_is_refused(tmp_path, flags, message):
    result = CliRunner().invoke(app, ["export", "run", "--out", str(tmp_path), *flags])
    assert isinstance(result.exception, InputError) and message in str(result.exception)
