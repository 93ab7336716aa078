"""The five methods, as a user of the Python interface meets them."""

import asyncio
import json
import math
import os
import random
import signal
import tempfile
from statistics import fmean

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from support.toolbox import ALGORITHMS, ROWS, small_config, train_small
from support.training import (
    assert_real_update,
    letters,
    prompt_recipe,
    sandbox_recipe,
    train_metrics,
)
from transformers import AutoModelForCausalLM, AutoTokenizer
from typer.testing import CliRunner

import patchgym
from patchgym import InputError
from patchgym.algorithms.reward import ModelReward
from patchgym.chat.messages import user
from patchgym.cli.train import app
from patchgym.evaluation.lineage import lineage
from patchgym.learner.learner import Learner
from patchgym.records import Location, Task
from patchgym.runs.folder import RunFolder
from patchgym.tasks.store import TaskFile, write_tasks
from patchgym.training.export import export_run
from patchgym.training.harvest import harvest


@pytest.fixture(scope="module")
def tuned(model, tmp_path_factory):
    config = small_config(model, tmp_path_factory.mktemp("sft"), num_train_epochs=5)
    return train_small("sft", config, eval_data=ROWS)


def plain_loss(folder, loader):
    """Of ROWS' completions, by transformers and peft alone."""
    lm, tokenizer, losses = (
        loader.from_pretrained(folder),
        AutoTokenizer.from_pretrained(folder),
        [],
    )
    for row in ROWS:
        asked = f"<|im_start|>user\n{row['prompt']}<|im_end|>\n<|im_start|>assistant\n"
        prompt, answer = tokenizer.encode(asked), tokenizer.encode(row["completion"] + "<|im_end|>")
        logits = lm(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1]
        losses += (-logits.log_softmax(-1)[range(len(answer)), answer]).tolist()
    return sum(losses) / len(losses)


def test_sft_leaves_an_adapter_that_peft_loads(model, tuned):
    before, after = tuned.scores["start"]["loss"], tuned.scores["step 10"]["loss"]
    assert before == pytest.approx(plain_loss(model, AutoModelForCausalLM), abs=1e-4)
    assert after == pytest.approx(plain_loss(tuned.model_path, AutoPeftModelForCausalLM), abs=1e-4)
    assert after < before - 0.5
    scored = patchgym.evaluate("sft", ROWS, small_config(model, "unused"), model=tuned.run_path)
    assert scored == {"loss": pytest.approx(after)}


def test_the_defaults_need_only_a_model(model, tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    config = patchgym.TrainingConfig(model_name=model)
    assert patchgym.setup_training_environment(config).is_dir()
    result = patchgym.train("SFT", ROWS, config)
    assert result.model_path.resolve() == tmp_path / "output" / "model"
    assert caplog.text.index("algorithm  sft") < caplog.text.index("step 1/1")
    with pytest.raises(InputError, match="resume=True, or another output_dir"):
        patchgym.train("sft", ROWS, config)


@pytest.mark.parametrize("lora", [True, False], ids=["lora", "full"])
def test_sft_dpo_and_grpo_chain(model, tuned, tmp_path, lora):
    config = small_config(tuned.run_path, tmp_path / "dpo", use_lora=lora, num_train_epochs=2)
    dpo = train_small("dpo", config, eval_data=ROWS)
    first = train_metrics(dpo.run_path)[0]
    assert first["loss"] == pytest.approx(math.log(2), abs=1e-5)
    assert dpo.scores["step 4"]["loss"] < 0.6
    assert first["tokens"] < first["tokens_unpacked"] - 2 * len("user\nSay 1.assistant\n")

    config.model_name, config.output_dir = dpo.model_path, tmp_path / "grpo"
    grpo = train_small("grpo", config, settings={"grpo.kl": 0.1, "train.steps": 2})
    assert_real_update(grpo.run_path)
    assert train_metrics(grpo.run_path)[0]["kl"] == pytest.approx(0, abs=1e-6)
    starts = [
        RunFolder(each.run_path).events("started")[0]["policy_digest"] for each in (dpo, grpo)
    ]
    assert starts[1] == dpo.policy_digest and (starts[0] == tuned.policy_digest) == lora
    scores = patchgym.evaluate("dpo", ROWS, config)
    assert scores == {"likelier": dpo.scores["step 4"]["likelier"]}


def test_a_reward_model_teaches_ppo(model, tmp_path, caplog):
    draw = random.Random(0)

    def text(alphabet):
        return "".join(draw.choices(alphabet, k=2))

    lower, other = "abcdefghijklmnopqrstuvwxyz", "\ufffd"  # what most single bytes decode to
    pairs = [{"prompt": "Go.", "chosen": text(lower), "rejected": text(other)} for _ in range(24)]
    config = small_config(model, tmp_path / "judge", lora_r=4, per_device_train_batch_size=4)
    judge = train_small("reward", config, pairs[:16], eval_data=pairs[16:])
    assert [score["accuracy"] for score in judge.scores.values()] == [0.5, 1]
    scored = patchgym.evaluate("reward", pairs[16:], config, model=judge.model_path)
    assert scored == pytest.approx(judge.scores["step 4"], abs=1e-5)
    reward, asked = ModelReward(ModelReward.Settings(path=str(judge.run_path))), [[user("Go.")]] * 8
    good, bad = ([pair[side] for pair in pairs[16:]] for side in ("chosen", "rejected"))
    margin = fmean(reward(good, asked)) - fmean(reward(bad, asked))
    assert margin == pytest.approx(scored["margin"], rel=0.05)  # it may run in bfloat16

    changes = {"max_new_tokens": 2, "num_train_epochs": 10, "use_lora": False, "temperature": 1}
    config = small_config(model, tmp_path / "ppo", **changes)
    options = {"rewards": judge.model_path, "settings": {"train.group_size": 16}}
    ppo = train_small("ppo", config, [{"prompt": "Go."}] * 2, **options)
    rewards = [values["reward"] for values in train_metrics(ppo.run_path)]
    assert fmean(rewards[-3:]) > fmean(rewards[:3]) + 0.1
    assert (ppo.model_path / "value_head.safetensors").is_file()
    assert "continues the adapter" not in caplog.text


def test_ppo_trains_on_sandboxed_episodes_of_one_call_only(model, tmp_path):
    tasks = tmp_path / "tasks.jsonl"
    write_tasks(tasks, [patchgym.Task(id="a", statement="Talk.")])
    small = {"algorithm": "ppo", "train.steps": 1, "train.batch_size": 1, "train.group_size": 2}
    recipe = sandbox_recipe(tmp_path, model, tasks, small)
    with pytest.raises(InputError, match="episodes of one call, and a took 2"):
        patchgym.train_recipe(patchgym.load_recipe(recipe), tmp_path / "two")
    once = patchgym.load_recipe(recipe, {"agent.name": "patchgym.rollout.runner:answer_once"})
    assert_real_update(patchgym.train_recipe(once, tmp_path / "one").run_path)


def test_a_language_model_is_no_reward_model(model, tuned, tmp_path):
    with pytest.raises(InputError, match="is no reward model"):
        train_small("grpo", small_config(model, tmp_path), rewards=tuned.run_path)


async def test_train_and_evaluate_in_a_running_event_loop(model, tmp_path):
    async def slowly(completions):
        await asyncio.sleep(0.001)
        return letters(completions)

    config = small_config(model, tmp_path)
    result = train_small("grpo", config, rewards=[slowly, ("length", 0.1), ("reasoning", 0.1)])
    assert_real_update(result.run_path)
    scores = patchgym.evaluate("grpo", ROWS, config, model=result.model_path, rewards=slowly)
    assert (scores["graded"], scores["faults"]) == (4, 0)


def test_a_reward_sees_only_real_completions(model, tmp_path):
    seen = []

    def chat_style(completions, completion_ids, **columns):
        seen.extend(completion_ids)
        return letters([completion[0]["content"] for completion in completions])

    result = train_small("grpo", small_config(model, tmp_path), rewards=chat_style)
    assert_real_update(result.run_path)
    assert all(seen) and not result.faults


@pytest.mark.parametrize("algorithm", ALGORITHMS[:4])
def test_a_stopped_run_resumes_to_the_same_weights(model, tmp_path, monkeypatch, algorithm):
    whole, halves = (small_config(model, tmp_path / name, num_train_epochs=2) for name in "ab")
    expected = train_small(algorithm, whole).policy_digest
    apply, updates = Learner.apply, []

    def failing(learner):
        updates.append(1)
        if len(updates) == 3:
            raise OSError("the third update fails")
        return apply(learner)

    monkeypatch.setattr(Learner, "apply", failing)
    with pytest.raises(OSError, match="third"):
        train_small(algorithm, halves)
    assert train_small(algorithm, halves, resume=True).policy_digest == expected
    assert len(updates) == 5  # nothing was done twice


def test_a_finished_run_goes_on_for_more_epochs(model, tmp_path):
    def run(name, epochs):
        config = small_config(model, tmp_path / name)
        config.num_train_epochs = epochs
        return train_small("sft", config, resume=True)

    short, longer, whole = run("run", 1), run("run", 2), run("whole", 2)
    assert (longer.steps, longer.policy_digest) == (2 * short.steps, whole.policy_digest)


def test_reading_rows_shows_progress_and_stops_on_the_first_signal(
    model, tmp_path, monkeypatch, caplog
):
    def rows():
        yield from ROWS
        os.kill(os.getpid(), signal.SIGINT)
        yield ROWS[0]
        pytest.fail("it read on")

    monkeypatch.setattr("patchgym.training.rows._REPORT_EVERY_S", 0)
    with pytest.raises(KeyboardInterrupt):
        patchgym.train("sft", rows(), small_config(model, tmp_path))
    assert f"{len(ROWS)} rows so far" in caplog.text
    assert not list(tmp_path.iterdir())


def test_no_copy_of_the_data_stays_in_tmpdir_while_it_trains(model, tmp_path, monkeypatch):
    def reward(completions):
        copies.extend(tmp_path.glob("patchgym-*"))
        return letters(completions)

    copies = []
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    assert train_small("grpo", small_config(model, tmp_path / "run"), rewards=reward).steps
    assert not copies


def test_every_file_of_weights_follows_the_umask(model, tmp_path):
    before = os.umask(0o027)
    try:
        run = train_small("reward", small_config(model, tmp_path / "run")).run_path
        export_run(run, tmp_path / "adapter")
        export_run(run, tmp_path / "merged", merge=True)
    finally:
        os.umask(before)
    weights = [*tmp_path.rglob("*.safetensors"), *tmp_path.rglob("*.distcp")]
    assert len(weights) > 6 and {path.stat().st_mode & 0o777 for path in weights} == {0o640}


def test_tasks_met_through_exported_episodes_count_as_trained_on(model, tmp_path):
    def bug(name, function):
        return Task(id=name, location=Location(file="a.py", function=function, lines=(1, 1)))

    write_tasks(tmp_path / "tasks.jsonl", [bug("met", "f")])
    changes = {"train.steps": 1, "train.batch_size": 1, "train.group_size": 8}
    recipe = sandbox_recipe(tmp_path, model, tmp_path / "tasks.jsonl", changes)
    patchgym.train_recipe(patchgym.load_recipe(recipe), tmp_path / "rl")
    harvest(tmp_path / "rl", tmp_path / "rows.jsonl", pairs=True)
    config = small_config(model, tmp_path / "sft", max_length=512)
    patchgym.train("sft", tmp_path / "rows.jsonl", config, columns={"completion": "chosen"})
    tasks = [bug("met", "f"), bug("sibling", "f"), bug("unseen", "g")]
    assert lineage([config.output_dir], tasks)["trained_on"] == ["met", "sibling"]


def test_exported_episodes_train_from_the_command_line(model, tmp_path):
    def cli(*arguments):
        result = CliRunner().invoke(app, [*map(str, arguments), "--json"], catch_exceptions=False)
        return json.loads(result.stdout)

    def second(completions):
        return [number == 1 for number in range(len(completions))]

    held_out = [{"prompt": "Held out."}]
    config = small_config(model, tmp_path / "rl")
    run = train_small("grpo", config, eval_data=held_out, rewards=second).run_path
    for algorithm, flags in (("sft", []), ("dpo", ["--pairs"]), ("reward", ["--pairs"])):
        rows = tmp_path / f"{algorithm}.jsonl"
        assert cli("export-data", run, "--out", rows, *flags)["rows"] == len(ROWS)
        assert "Held out" not in rows.read_text()
        changes = {"algorithm": algorithm, "data.path": str(rows), "rewards": []}
        out = tmp_path / algorithm
        assert cli("train", prompt_recipe(tmp_path, model, changes), "--out", out)["steps"] == 3
        assert all(step["updated"] for step in RunFolder(out).events("step"))
        prompts = TaskFile(run / "tasks.jsonl")
        met = {task.id for task in prompts if task.split == "train"}
        assert set(lineage([str(out)], prompts)["trained_on"]) == met
    kept = rows.read_bytes()
    with pytest.raises(InputError, match="exists; remove it"):
        cli("export-data", run, "--out", rows)
    assert rows.read_bytes() == kept
    with pytest.raises(InputError, match="no successful episode"):
        cli("export-data", tmp_path / "sft", "--out", tmp_path / "none.jsonl")


@pytest.mark.parametrize(
    ("algorithm", "data", "options", "message"),
    [
        ("sfft", ROWS, {}, "algorithm 'sfft'.*'sft'"),
        ("grpo", ROWS, {}, "needs a reward; pass rewards="),
        ("grpo", ROWS, {"rewards": "acuracy"}, "did you mean 'accuracy'"),
        ("grpo", ROWS, {"rewards": "accuracy"}, r"data\[0\]: .*missing .*'answer'"),
        ("sft", ROWS, {"rewards": letters}, "sft uses none"),
        ("sft", ROWS, {"columns": {"question": "prompt"}}, "names in your data are the values"),
        ("sft", [], {}, "has no rows"),
        ("sft", None, {}, "must be a list of dicts"),
        ("sft", ["text"], {}, r"data\[0\] is a str"),
        ("sft", "missing.csv", {}, "no file or folder at missing.csv"),
    ],
)
def test_a_mistake_is_named_and_leaves_no_run(model, tmp_path, algorithm, data, options, message):
    with pytest.raises(InputError, match=message):
        patchgym.train(algorithm, data, small_config(model, tmp_path), **options)
    assert not list(tmp_path.iterdir())


def test_the_helpers(tmp_path, capsys):
    config = patchgym.TrainingConfig(output_dir=tmp_path / "new", seed=5)
    draws = []
    for _ in range(2):
        patchgym.setup_training_environment(config)
        draws.append((random.random(), torch.rand(1).item()))
    assert draws[0] == draws[1] and (tmp_path / "new").is_dir()
    times = [patchgym.format_training_time(seconds) for seconds in (3725, 65.9, 0)]
    assert times == ["1h 2m 5s", "1m 5s", "0s"]
    patchgym.print_training_summary("grpo", "gsm8k", config)
    shown = dict(line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines())
    assert shown.keys() == {"algorithm", "model", "data", "epochs", "output", "device"}
    assert (shown["data"], shown["epochs"]) == ("openai/gsm8k/main", "3")
