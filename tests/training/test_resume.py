import json
import os
import random
import shutil
import signal
import time

import pytest
from support.forked import PROCESSES
from support.tiny_models import tiny_model
from support.training import (
    assert_real_update,
    prompt_recipe,
    run_cli,
    sandbox_recipe,
    train_metrics,
    train_quietly,
)

from patchgym import InputError, PatchgymError, Task, load_recipe, train_recipe
from patchgym.evaluation.gate import gate_run
from patchgym.evaluation.verify import verify
from patchgym.runs.folder import RunFolder, file_digests
from patchgym.tasks.store import TaskFile, write_tasks
from patchgym.tasks.workbench import Workbench
from patchgym.training.export import export_run
from patchgym.training.run import Run
from patchgym.viewer.feed import Feed

LONG = {"train.steps": 10, "train.checkpoint_every": 2, "data.eval_fraction": 0.3, "eval.every": 3}
OVERLAP = {"deterministic": False, "train.max_staleness": 2}

# The prompts that are listed in a file beside it hang, or fail.
TROUBLED_REWARD = """
import asyncio
from pathlib import Path

async def reward(completions, prompts):
    here = Path(__file__).parent
    if prompts[0] in (here / "slow").read_text():
        await asyncio.sleep(120)
    if prompts[0] in (here / "broken").read_text():
        raise OSError("no judge")
    return range(len(completions))
"""


def interrupt(recipe, out, number, steps, delay=0.0):
    """Start or resume a run, and signal it some time after it has logged this many steps."""
    process = PROCESSES.Process(target=train_quietly, args=(recipe, out))
    process.start()
    log = out / "events.jsonl"
    while process.is_alive() and not (
        log.exists() and log.read_text().count('"kind":"step"') >= steps
    ):
        time.sleep(0.002)
    time.sleep(delay)
    if process.is_alive():
        os.kill(process.pid, number)
    process.join()
    return process.exitcode


def resume(recipe, out, **changes):
    return train_recipe(load_recipe(recipe, changes), out, resume=True)


def troubled_recipe(folder, model, changes):
    """Also returns the prompts in the order in which an untroubled, synchronous run takes them."""
    for name, text in {"reward.py": TROUBLED_REWARD, "slow": "", "broken": ""}.items():
        (folder / name).write_text(text)
    reward = {"rewards": [{"name": f"{folder}/reward.py:reward"}], "rollout.retries": 0}
    recipe = prompt_recipe(folder, model, reward | changes)
    resume(recipe, folder / "whole", **{"train.max_staleness": 0, "train.steps": 8})
    return recipe, trained_prompts(folder / "whole")


def trained_prompts(out):
    tasks, steps = TaskFile(out / "tasks.jsonl"), RunFolder(out).events("step")
    return [tasks.get(group["task_id"]).statement for step in steps for group in step["groups"]]


@pytest.mark.full
@pytest.mark.parametrize(
    ("family", "changes", "kills"),
    [
        ("llama", {"grpo.kl": 0.1, "train.refills": 1}, 3),
        ("qwen3", {"model.lora.enabled": False}, 1),
        pytest.param("qwen3_moe", {}, 1, marks=pytest.mark.full),
        pytest.param("qwen3_5", {}, 1, marks=pytest.mark.full),
        ("llama", {"algorithm": "ppo"}, 1),
    ],
)
def test_killed_at_random_moments_it_ends_on_the_same_digest(tmp_path, family, changes, kills):
    recipe = prompt_recipe(tmp_path, tiny_model(tmp_path / "model", family), LONG | changes)
    whole, out, rng = resume(recipe, tmp_path / "whole"), tmp_path / "run", random.Random(0)
    for kill in range(kills):
        steps = 2 * kill + 3 * (kills == 1)
        assert interrupt(recipe, out, signal.SIGKILL, steps, rng.random() / 20) == -signal.SIGKILL
    resumed = resume(recipe, out)
    assert (resumed.policy_digest, resumed.scores) == (whole.policy_digest, whole.scores)
    assert_real_update(out)
    assert not verify(out).problems
    assert len(list((out / "checkpoints").iterdir())) == 2


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_keeps_every_finished_step(tmp_path, model, number):
    recipe, out = (
        prompt_recipe(tmp_path, model, LONG | {"train.checkpoint_every": 100}),
        tmp_path / "run",
    )
    assert interrupt(recipe, out, number, 3) == 130
    done = len(RunFolder(out).events("step"))
    assert resume(recipe, out).policy_digest == resume(recipe, tmp_path / "whole").policy_digest
    assert 3 <= done == RunFolder(out).events("resumed")[0]["step"] < 10


@pytest.mark.full
@pytest.mark.parametrize(("number", "kept"), [(signal.SIGKILL, 2), (signal.SIGTERM, 3)])
def test_a_slow_group_in_flight_is_neither_skipped_nor_trained_twice(tmp_path, model, number, kept):
    changes = OVERLAP | {"train.steps": 6, "train.checkpoint_every": 2}
    (recipe, order), out = troubled_recipe(tmp_path, model, changes), tmp_path / "run"
    (tmp_path / "slow").write_text(order[6])  # of step 4; groups behind it finish meanwhile
    assert interrupt(recipe, out, number, 3, delay=0.3) in (-signal.SIGKILL, 130)
    (tmp_path / "slow").write_text("")
    resume(recipe, out)
    assert RunFolder(out).events("resumed")[0]["step"] == kept
    assert trained_prompts(out) == order[:12]
    names = [row["id"] for row in RunFolder(out).episodes(outcomes=False)]
    assert len(names) == len(set(names)) == 12 * 4
    assert_real_update(out)
    assert not verify(out).problems


@pytest.mark.parametrize("loop", [{}, OVERLAP], ids=["synchronous", "asynchronous"])
def test_broken_tasks_cannot_hold_a_run_for_good(tmp_path, model, loop):
    changes = loop | {"train.batch_size": 1}
    (recipe, order), out = troubled_recipe(tmp_path, model, changes), tmp_path / "run"
    (tmp_path / "broken").write_text("\n".join([order[0], *order[2:6]]))
    with pytest.raises(PatchgymError, match=r"3 batches in a row.*no judge"):
        resume(recipe, out)
    assert trained_prompts(out) == [order[1]]
    assert resume(recipe, out).faults == {"grader": 5 * 4}
    assert trained_prompts(out) == [order[1], order[6], order[7]]
    assert [event["step"] for event in RunFolder(out).events("passed_over")] == [1, 2, 2, 2, 2]
    assert_real_update(out)
    assert not verify(out).problems


def test_resume_refuses_another_environment_unless_told(tmp_path, model, monkeypatch):
    async def rebuilt(self, task):
        return "rebuilt"

    write_tasks(tmp_path / "tasks.jsonl", [Task(id="a", repo="shop")])
    changes = {"train.steps": 2, "train.batch_size": 1, "train.checkpoint_every": 1}
    recipe = sandbox_recipe(tmp_path, model, tmp_path / "tasks.jsonl", changes)
    out = resume(recipe, tmp_path / "run").run_path
    shutil.rmtree(max((out / "checkpoints").iterdir()))
    monkeypatch.setattr(Workbench, "environment_digest", rebuilt)
    with pytest.raises(InputError, match=r"environment of shop changed.*is now rebuilt"):
        resume(recipe, out)
    assert resume(recipe, out, **{"tasks.allow_changed_environments": True}).steps == 2
    assert RunFolder(out).events("resumed")[0]["environments"] == {"shop": "rebuilt"}


def test_resume_names_what_changed(tmp_path):
    model, out = tiny_model(tmp_path / "model"), tmp_path / "run"
    recipe = prompt_recipe(tmp_path, model)
    digest = resume(recipe, out).policy_digest
    with pytest.raises(InputError, match="--resume"):
        train_recipe(load_recipe(recipe), out)
    with pytest.raises(InputError, match=r"optimizer\.learning_rate was 0\.01 and is now 0\.5"):
        resume(recipe, out, **{"optimizer.learning_rate": 0.5})
    (tmp_path / "other.jsonl").write_text('{"prompt": "another"}')
    with pytest.raises(InputError, match="task set changed"):
        resume(recipe, out, **{"data.path": str(tmp_path / "other.jsonl")})
    harmless = {"model.dtype": "auto", "logging.every": 5, "train.max_logprob_gap": 1}
    assert resume(recipe, out, **harmless, **{"rollout.retries": 5}).policy_digest == digest
    tiny_model(model, seed=1)
    with pytest.raises(InputError, match="model changed"):
        resume(recipe, out)


def test_a_lengthened_run_is_the_run_that_was_long_from_the_start(tmp_path, model, monkeypatch):
    recipe, out = prompt_recipe(tmp_path, model, {"train.steps": 2}), tmp_path / "run"
    longer = {"train.steps": 4}
    whole = resume(recipe, tmp_path / "whole", **longer)
    resume(recipe, out)
    published = verify(out).head
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Run, "checkpoint_if_due", lambda run: 1 / 0)
        resume(recipe, out, **longer)
    assert not (out / "model").exists() and not verify(out).problems

    assert resume(recipe, out, **longer).policy_digest == whole.policy_digest
    assert all(check.passed for check in gate_run(out))
    assert published in RunFolder(out).walk("events").hashes
    [change] = RunFolder(out).events("recipe_changed")
    assert (change["step"], change["changes"]) == (2, {"train.steps": [2, 4]})
    assert Feed(out).overview()["recipe"]["train"]["steps"] == 4
    assert export_run(out, tmp_path / "export")["steps"] == 4
    weights = "adapter_model.safetensors"
    assert file_digests(whole.model_path)[weights] == file_digests(tmp_path / "export")[weights]
    with pytest.raises(InputError, match="has taken 4 steps, and the recipe ends after 2"):
        resume(recipe, out)
    shutil.rmtree(out / "checkpoints")
    with pytest.raises(InputError, match="no checkpoint of a step"):
        resume(recipe, out, **{"train.steps": 6})
    assert (out / "model").is_dir()


def test_a_decaying_schedule_is_laid_over_the_new_length(tmp_path, model, caplog):
    recipe = prompt_recipe(tmp_path, model, {"train.steps": 2, "optimizer.schedule": "linear"})
    out = resume(recipe, tmp_path / "run").run_path
    resume(recipe, out, **{"train.steps": 5})
    rates = [step["learning_rate"] for step in train_metrics(out)]
    assert rates == pytest.approx([0.01, 0.005, 0.006, 0.004, 0.002])
    assert "the learning rate jumps" in caplog.text


def test_the_advised_remedies_are_accepted_and_recorded(tmp_path, model, caplog):
    recipe, out = prompt_recipe(tmp_path, model, {"train.steps": 1}), tmp_path / "run"
    remedies = {
        "budgets.calls": 1,
        "budgets.context": 500,
        "model.dtype": "bfloat16",
        "optimizer.learning_rate": 1e-3,
        "optimizer.warmup_steps": 1,
        "sampler.cache_tokens": 4096,
        "sandbox.limits.command_s": 500,
        "train.max_logprob_gap": 0.25,
    }
    resume(recipe, out)
    resume(recipe, out, **remedies)
    assert "train.max_logprob_gap: no effect, because" in caplog.text
    remedies["train.steps"] = 2
    resume(recipe, out, **remedies)
    [change] = RunFolder(out).events("recipe_changed")
    assert {key: new for key, (_, new) in change["changes"].items()} == remedies
    assert [step["learning_rate"] for step in train_metrics(out)] == [1e-2, 1e-3]
    assert "earlier scores may not compare" in caplog.text
    assert not verify(out).problems


def test_a_damaged_checkpoint_gives_way_to_the_one_before(tmp_path, model):
    recipe, out = prompt_recipe(tmp_path, model, LONG), tmp_path / "run"
    digest = resume(recipe, out).policy_digest

    def cut(checkpoint):
        largest = max((checkpoint / "learner").iterdir(), key=lambda path: path.stat().st_size)
        largest.write_bytes(largest.read_bytes()[:100])

    cut(max((out / "checkpoints").iterdir()))
    assert resume(recipe, out).policy_digest == digest
    assert RunFolder(out).events("resumed")[-1]["step"] == 8
    assert not verify(out).problems
    assert [path.name for path in out.glob("checkpoints/damaged/*")] == ["000004-step-10"]
    for checkpoint in out.glob("checkpoints/0*"):
        cut(checkpoint)
    with pytest.raises(InputError, match="cut off, and no other is whole"):
        resume(recipe, out)


def test_the_command_prints_one_json_object(tmp_path, model):
    recipe = prompt_recipe(tmp_path, model)
    result = run_cli("train", recipe, "--out", tmp_path / "run", "--set", "train.steps=2", "--json")
    printed = json.loads(result.stdout)
    assert (result.returncode, printed["steps"]) == (0, 2)
    assert (
        printed["policy_digest"] == RunFolder(tmp_path / "run").events("step")[-1]["policy_digest"]
    )
    for shown in ("reward", "mixed", "faults", "gap", "tokens/s", "left", "algorithm", "device"):
        assert shown in result.stderr
