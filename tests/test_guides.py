"""The guides' own commands, on a small project and a tiny model."""

import re
import shlex
from pathlib import Path

import pytest
import typer
from support.sample_repo import write_sample_repo
from support.training import run_cli

from patchgym.cli.main import app

ROOT = Path(__file__).parents[1]
SMALL = ["train.steps=1", "train.batch_size=2", "train.group_size=2", "sampling.max_tokens=4"]


def blocks(guide, language):
    text = (ROOT / f"docs/guide-{guide}.md").read_text().replace("\\\n", "")
    return "".join(re.findall(rf"(?ms)^```{language}\n(.*?)^```", text))


def commands(guide):
    lines = map(shlex.split, blocks(guide, "bash").splitlines())
    return [words[words.index("patchgym") + 1 :] for words in lines]


def run(words, folder, *settings):
    done = run_cli(*words, *(word for each in settings for word in ("--set", each)), cwd=folder)
    assert done.returncode in ((0, 1) if words[0] == "gate" else (0,)), done.stderr
    return done


@pytest.mark.parametrize("guide", ["repository", "swe-smith", "extending"])
def test_every_command_and_flag_exists(guide):
    for words in commands(guide):
        command = typer.main.get_command(app)
        while hasattr(command, "commands"):
            command = command.commands[words.pop(0)]
        known = {flag for parameter in command.params for flag in parameter.opts}
        assert {word for word in words if word.startswith("--")} <= known


@pytest.mark.full
def test_from_a_repository_to_a_model_and_then_with_parts_of_ones_own(tmp_path, model):
    shop = str(write_sample_repo(tmp_path / "shop"))
    for words in commands("repository"):
        words = [shop if word == "path/to/repo" else word for word in words]
        small = [*SMALL, "warm_start.steps=1"] if words[0] == "train" else []
        done = run(words, tmp_path, *small)
        assert "refused" not in done.stdout
    assert "No test fails" in done.stderr and (tmp_path / "comparison.html").exists()

    (tmp_path / "mine.py").write_text(blocks("extending", "python"))
    for words in commands("extending"):
        run(words, tmp_path, *SMALL, f"model.name={model}", "warm_start.steps=0", "eval.limit=0")


def test_swe_smith_is_imported_and_its_recipe_accepted(tmp_path, shared_data):
    (tmp_path / "recipes").symlink_to(ROOT / "recipes")
    shard = str(shared_data / "swesmith-shard.parquet")
    [words] = (each for each in commands("swe-smith") if each[:2] == ["tasks", "import"])
    done = run([shard if word.startswith("SWE-") else word for word in words], tmp_path)
    assert "500 tasks" in done.stdout + done.stderr
    [words] = (each for each in commands("swe-smith") if "--dry-run" in each)
    run(words, tmp_path, "tasks.path=some.jsonl")
