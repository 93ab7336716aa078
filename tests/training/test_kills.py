import json
import random
import signal
from itertools import cycle, islice

import pytest
from support.forked import PROCESSES
from support.moments import PARTS, train_until
from support.training import assert_real_update, prompt_recipe

from patchgym import load_recipe, train_recipe
from patchgym.evaluation.verify import verify
from patchgym.runs.folder import RunFolder, file_digests

KILLS = 50
# With one checkpoint kept, a kill while it is replaced has nothing else to fall back on.
CHANGES = {"train.checkpoint_every": 1, "train.keep_checkpoints": 1, "grpo.kl": 0.1}
CHANGES |= {"data.eval_fraction": 0.3, "eval.every": 2}


def status_of(*arguments):
    process = PROCESSES.Process(target=train_until, args=arguments)
    process.start()
    process.join()
    return process.exitcode


def story(out):
    """What the records say that a resume has not taken back."""
    run = RunFolder(out)
    return (
        [(step["policy_digest"], step["groups"]) for step in run.events("step")],
        [(row["phase"], row["id"], row["outcome"]["episode"]) for row in run.episodes()],
        [(row["phase"], row["step"], row["values"]["reward"]) for row in run.metric_rows()],
        run.events("finished")[-1]["policy_digest"],
        file_digests(run.model_path),
    )


@pytest.mark.full
def test_a_kill_at_any_moment_resumes_to_the_uninterrupted_run(tmp_path, model):
    recipe, whole = prompt_recipe(tmp_path, model, CHANGES), tmp_path / "whole"
    assert status_of(recipe, whole) == 0
    assert_real_update(whole)
    counts, rng = json.loads(whole.with_suffix(".json").read_text()), random.Random(0)
    parts = cycle(["checkpoint", "publication", "checkpoint", *PARTS])
    for number, part in enumerate(islice(parts, KILLS)):
        moment, out = (part, rng.randint(1, counts[part])), tmp_path / f"run-{number}"
        assert status_of(recipe, out, moment) == -signal.SIGKILL, moment
        assert not RunFolder.exists(out) or not verify(out).problems, moment
        train_recipe(load_recipe(recipe), out, resume=True)
        assert story(out) == story(whole), moment
        assert not verify(out).problems, moment
        assert len(list((out / "checkpoints").iterdir())) == 1, moment
