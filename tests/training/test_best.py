import asyncio
import json

import pytest
from safetensors.torch import load_file
from support.training import prompt_recipe, puppet, repair_recipe

from patchgym import InputError, load_recipe, train_recipe
from patchgym.evaluation.gate import explain_run, gate_run
from patchgym.evaluation.verify import verify
from patchgym.rollout.runner import Runner
from patchgym.training.export import export_run

BEST = {"eval.every": 1, "eval.keep_best": True, "eval.patience": 3}


def test_an_overfitting_run_stops_early_and_keeps_its_best_model(tmp_path, model):
    for name, text in (("seen", "aaaa bbbb aaaa"), ("unseen", "aaaa xyzw qrst")):
        (tmp_path / f"{name}.jsonl").write_text(json.dumps({"text": text}))
    data = {"path": str(tmp_path / "seen.jsonl"), "eval_path": str(tmp_path / "unseen.jsonl")}
    changes = {"algorithm": "sft", "data": data, "rewards": [], "train.steps": 60}
    changes |= {"train.keep_checkpoints": 1, "train.checkpoint_every": 1}
    path = prompt_recipe(tmp_path, model, changes | {"optimizer.schedule": "constant"})
    result = train_recipe(load_recipe(path, BEST), tmp_path / "run")

    losses = [score["loss"] for score in result.scores.values()]
    assert 0 < result.best_step == losses.index(min(losses)) == result.steps - 3
    told = explain_run(result.run_path, gate_run(result.run_path))["held_out"]
    assert f"of step {result.best_step}; improved" in told
    assert not verify(result.run_path).problems
    assert train_recipe(load_recipe(path, BEST), result.run_path, resume=True) == result

    short = train_recipe(load_recipe(path, {"train.steps": result.best_step}), tmp_path / "short")
    merged = []
    for run in (result, short):
        exported = export_run(run.run_path, tmp_path / f"{run.run_path.name}.merged", merge=True)
        assert exported["steps"] == result.best_step
        files = [*run.model_path.glob("*.safetensors"), *exported["out"].glob("*.safetensors")]
        merged.append({key: each for file in files for key, each in load_file(file).items()})
    assert all(weight.equal(merged[1][key]) for key, weight in merged[0].items())


def test_the_test_split_never_chooses_a_step(tmp_path, model):
    recipe = load_recipe(repair_recipe(tmp_path, model, {}, BEST | {"eval.split": "test"}))
    with pytest.raises(InputError, match="choose by the validation split"):
        train_recipe(recipe, tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_an_early_stop_does_not_wait_for_groups_that_started_ahead(tmp_path, model, monkeypatch):
    run, waited = Runner.run, []

    async def slow_after_the_first_step(runner, jobs, actor, **options):
        if jobs[0].id.startswith("000001."):
            await asyncio.sleep(20)
            waited.append(jobs[0].id)
        return await run(runner, jobs, actor, **options)

    monkeypatch.setattr(Runner, "run", slow_after_the_first_step)
    changes = {"deterministic": False, "train.max_staleness": 1, "train.batch_size": 1}
    changes |= {"eval.every": 1, "eval.patience": 1, "data.eval_fraction": 0.3}
    recipe = load_recipe(prompt_recipe(tmp_path, model, puppet({}) | changes))
    assert (train_recipe(recipe, tmp_path / "run").steps, waited) == (1, [])
