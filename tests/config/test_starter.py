import json

import pytest
from typer.testing import CliRunner

from patchgym import InputError, load_recipe
from patchgym.cli.main import app
from patchgym.config.starter import starter_recipe
from patchgym.training.dry_run import plan


@pytest.mark.parametrize(
    ("gpus", "model", "launcher"),
    [
        ([], "bundled", "patchgym"),
        ([7.8], "Qwen3-0.6B", "patchgym"),
        ([79.2, 23.6], "Qwen3-0.6B", "--nproc-per-node 2 -m patchgym"),
        ([39.4], "Qwen3-1.7B", "patchgym"),
        ([79.2], "Qwen3-4B", "patchgym"),
        ([79.2] * 8, "Qwen3.5-9B", "--nproc-per-node 8 -m patchgym"),
    ],
)
def test_each_machine_gets_a_recipe_that_passes_a_dry_run(tmp_path, gpus, model, launcher):
    text, path = starter_recipe(gpus, "mine.toml"), tmp_path / "mine.toml"
    path.write_text(text)
    recipe = load_recipe(path)
    assert recipe.model.name.endswith(model)
    assert f"{launcher} train mine.toml" in text.partition("\n\n")[0]
    assert recipe.learner.mesh.shape(max(len(gpus), 1)) == (1, max(len(gpus), 1))
    assert plan(recipe, None)[0]["notes"] == ["tasks.jsonl does not exist yet"]


def test_init_writes_one_file_and_replaces_none(tmp_path):
    path = tmp_path / "recipe.toml"
    result = CliRunner().invoke(app, ["init", str(tmp_path), "--json"])
    assert json.loads(result.stdout)["out"] == str(path)
    assert load_recipe(path).tasks.path == "tasks.jsonl"
    path.write_text("mine")
    with pytest.raises(InputError, match="exists"):
        CliRunner().invoke(app, ["init", str(path)], catch_exceptions=False)
    assert path.read_text() == "mine"
