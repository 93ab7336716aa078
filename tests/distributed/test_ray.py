import json

import pytest
from support.launching import train_on_ray
from support.training import assert_real_update, prompt_recipe, sandbox_recipe, train_metrics

from patchgym import Task
from patchgym.runs.folder import RunFolder
from patchgym.tasks.store import write_tasks

# Its third episode on a worker kills that worker, once. It notes where each episode ran.
AGENT = """
import os, pathlib, ray, signal
from support.training import talker

async def agent(task, sandbox, model):
    context, here = ray.get_runtime_context(), pathlib.Path(__file__).parent
    if context.get_actor_id():
        assert "PATCHGYM_PASSED" in os.environ and "KEPT_BACK" not in os.environ
        with (here / "places").open("a") as places:
            print(context.get_node_id(), context.get_actor_id(), file=places)
        if (here / "places").read_text().count("\\n") >= 3:
            try:
                (here / "doomed").unlink()
                os.kill(os.getpid(), 9)
            except FileNotFoundError:
                pass
    else:  # the preflight, in the process that writes a checkpoint when it is told to stop
        assert signal.getsignal(signal.SIGTERM).__module__.startswith("patchgym")
    return await talker(task, sandbox, model)
"""


# It dies once rank 0 is waiting for it.
DOOMED_RANK = """
import os, socket, time

while os.environ.get("RANK") == "1":
    with socket.socket() as probe:
        if not probe.connect_ex((os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))):
            os.write(2, b"no driver\\n")
            os._exit(7)
    time.sleep(0.2)
"""


@pytest.mark.full
def test_a_run_on_two_nodes_replaces_a_lost_episode_worker(tmp_path, model):
    (tmp_path / "agent.py").write_text(AGENT)
    (tmp_path / "doomed").touch()
    write_tasks(tmp_path / "tasks.jsonl", [Task(id=name) for name in "abcd"])
    changes = {
        "deterministic": False,
        "model.lora.enabled": False,
        "cluster": {"nodes": 2, "episode_workers": 2},
        "train.steps": 2,
    }
    recipe = sandbox_recipe(tmp_path, model, tmp_path / "tasks.jsonl", changes)
    result = train_on_ray(recipe, "--set", "agent.name=agent.py:agent")
    assert result.returncode == 0, result.stderr[-4000:]
    assert json.loads(result.stdout)["steps"] == 2  # Ray's news of the lost worker is not there
    assert_real_update(tmp_path / "run")
    steps = train_metrics(tmp_path / "run")
    assert [step["faults"] for step in steps] == [0, 0] and steps[0]["retries"] >= 4
    places = [line.split() for line in (tmp_path / "places").read_text().splitlines()]
    assert [len(set(column)) for column in zip(*places, strict=True)] == [2, 3]
    saved = RunFolder(tmp_path / "run").events("checkpoint")[-1]["files"]
    assert sum(name.endswith(".distcp") for name in saved) == 2  # one for each rank


@pytest.mark.full
def test_a_rank_that_dies_before_the_rendezvous_ends_the_run(tmp_path, model):
    (tmp_path / "sitecustomize.py").write_text(DOOMED_RANK)
    result = train_on_ray(
        prompt_recipe(tmp_path, model, {"deterministic": False}), "--set", "cluster.nodes=2"
    )
    assert result.returncode == 3, result.stderr[-4000:]
    assert "rank 1 exited with status 7, after: no driver" in json.loads(result.stdout)["error"]
    assert not (tmp_path / "run").exists()
