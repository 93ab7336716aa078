import codecs
import sys
from pathlib import Path

import pytest

from patchgym import InputError, load_recipe
from patchgym.training.dry_run import plan

RECIPE = '# A recipe\nseed = 3\n\n[tasks]\npath = "tâches.jsonl"\n\n[train]\nsteps = 5\n'


def load(folder, data, *overrides):
    path = folder / "recipe.toml"
    path.write_bytes(data if isinstance(data, bytes) else data.encode())
    return load_recipe(path, overrides)


@pytest.mark.parametrize(
    "saved",
    [
        codecs.BOM_UTF8 + RECIPE.encode(),
        RECIPE.encode("utf-16"),
        RECIPE.replace("\n", "\r\n"),
        RECIPE.replace("\n", "\r"),
        RECIPE.replace("[train]\nsteps", "[Train]\nSTEPS"),
    ],
)
def test_a_recipe_as_people_save_it(tmp_path, saved):
    assert load(tmp_path, saved) == load(tmp_path, RECIPE)
    assert load(tmp_path, saved, "train.steps=9").train.steps == 9


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.stepz=1", "train: unknown key 'stepz'; did you mean 'steps'"),
        ("modle.name=x", "did you mean 'model'"),
        ("train.steps=many", r"train\.steps: .*integer.*'many'"),
        ("train.steps=-1", r"train\.steps: .*greater than or equal to 0"),
        ("optimizer.learning_rate=nan", "finite"),
        ("agent.name=tools", "did you mean 'tool'"),
        ("agent.name=search", "calls no model"),
        ("sandbox.tl_s=5", "tl_s"),
        ("sampling.top_p=0.9", "ratio would be biased"),
        ("model.lora.dropout=0.1", "would bias"),
        ("train.group_size=1", "2 or more"),
        ("algorithm=dpo", r"set data\.path"),
        ("train.steps", "key=value"),
        ("seed.x=1", "not a table"),
    ],
)
def test_mistakes_name_the_place_and_the_remedy(tmp_path, override, message):
    with pytest.raises(InputError, match=message):
        load(tmp_path, RECIPE, override)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("seed = 1\nname = x\n", "line 2"),
        (b"\n# \xe9\n", "line 2: not UTF-8"),
        (" " * 2**21, "1 MiB"),
    ],
    ids=["syntax", "encoding", "size"],
)
def test_a_file_that_is_no_recipe(tmp_path, data, message):
    with pytest.raises(InputError, match=rf"recipe\.toml.*{message}"):
        load(tmp_path, data)


def test_one_key_of_a_plugin_table_keeps_the_default_plugin(tmp_path):
    recipe = load(tmp_path, RECIPE, "sampler.cache_tokens=4096")
    assert (recipe.sampler.name, recipe.sampler.options) == ("embedded", {"cache_tokens": 4096})


def test_paths_start_at_the_recipe(tmp_path):
    (tmp_path / "tâches.jsonl").touch()
    assert Path(load(tmp_path, RECIPE).tasks.path) == tmp_path / "tâches.jsonl"


def test_every_kind_of_path_starts_there_and_no_name_does(tmp_path):
    for name in ("runs/sft", "tools", "command", "env/bin"):
        (tmp_path / name).mkdir(parents=True)
    (tmp_path / "chat.jinja").touch()
    (tmp_path / "env/bin/python").symlink_to(sys.executable)
    tables = (
        '[Model]\nname = "runs/sft"\n[chat]\ntemplate = "chat.jinja"\n'
        '[agent]\nname = "command"\ncommand = ["tools"]\nmounts = ["tools", "elsewhere"]\n'
        '[sampler]\nname = "vllm"\npython = "env/bin/python"\n'
    )
    recipe = load(tmp_path, RECIPE + tables)
    assert recipe.model.name == f"{tmp_path}/runs/sft"
    assert recipe.chat.template == tmp_path / "chat.jinja"
    assert recipe.sampler.options["python"] == f"{tmp_path}/env/bin/python"
    assert recipe.agent.name == "command"
    assert recipe.agent.options == {
        "command": ["tools"],
        "mounts": [f"{tmp_path}/tools", "elsewhere"],
    }


def test_a_sandboxs_variables_are_no_paths_of_this_machine(tmp_path):
    (tmp_path / "src").mkdir()
    agent = '[agent]\nname = "command"\ncommand = ["x"]\nenv = { PYTHONPATH = "src" }\n'
    assert load(tmp_path, RECIPE + agent).agent.options["env"] == {"PYTHONPATH": "src"}


def test_a_path_in_both_folders_is_told(tmp_path, monkeypatch, caplog):
    (tmp_path / "here").mkdir()
    (tmp_path / "tâches.jsonl").touch()
    monkeypatch.chdir(tmp_path / "here")
    load(tmp_path, RECIPE)
    assert not caplog.text
    Path("tâches.jsonl").touch()
    assert load(tmp_path, RECIPE).tasks.path == f"{tmp_path}/tâches.jsonl"
    assert "in the current folder too" in caplog.text


def test_a_flag_replaces_a_key_in_any_spelling(tmp_path):
    assert load(tmp_path, RECIPE + "batch_size = 3", "train.Batch-Size=2").train.batch_size == 2


def test_a_dry_run_names_the_tasks_that_are_yet_to_come(tmp_path):
    assert plan(load(tmp_path, RECIPE), None)[0]["notes"] == ["tâches.jsonl does not exist yet"]


@pytest.mark.parametrize(
    "overrides",
    [
        ["model.name=./gone"],
        ["chat.template=./gone"],
        ["agent.name=command", "agent.command=run", 'agent.mounts=["./gone"]'],
        ["agent.name=codex", "agent.program=./gone"],
        ["agent.name=mini-swe-agent", "agent.program=./gone"],
        ['rewards=[{name = "model", path = "./gone"}]'],
        ["sampler.name=vllm", "sampler.folder=./gone"],
        ["sampler.name=vllm", "sampler.python=./gone"],
    ],
    ids=lambda overrides: overrides[-1].partition("=")[0],
)
def test_a_dry_run_refuses_any_other_path_that_is_missing(tmp_path, overrides):
    recipe = load(tmp_path, RECIPE, *overrides)
    with pytest.raises(InputError, match="gone"):
        plan(recipe, None)


def test_a_dry_run_estimates_memory_only_where_the_config_is_at_hand(tmp_path, model):
    assert plan(load(tmp_path, RECIPE, f"model.name={model}"), None)[0]["memory_bytes"] > 0
    assert plan(load(tmp_path, RECIPE, "model.name=no/such-model"), None)[0]["memory_bytes"] is None


@pytest.mark.parametrize(
    "path", sorted(Path(__file__).parents[2].glob("recipes/*.toml")), ids=lambda path: path.stem
)
def test_the_shipped_recipes_pass_a_dry_run(path):
    recipe = load_recipe(path)
    assert plan(recipe, None)[1].endswith("The recipe is valid.")
    assert (recipe.budgets.context, recipe.budgets.calls) == (32768, 48)
