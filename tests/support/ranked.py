"""Runs a function of this module on rank 0 of several real processes, on loopback."""

import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import psutil
import torch

from patchgym import Call, Episode
from patchgym.algorithms.grpo import grpo_terms
from patchgym.config.recipe import Recipe
from patchgym.distributed import ranks
from patchgym.errors import PatchgymError
from patchgym.learner.learner import Learner
from patchgym.learner.settings import LearnerSettings, OptimizerSettings
from patchgym.learner.terms import Row
from patchgym.models.settings import LoraSettings
from patchgym.models.shards import local, whole
from support.plain import Wavy, random_rows, wavy_terms
from support.tiny_models import tiny_settings

ROWS = random_rows(0)
# With the default eps, Adam would blow rounding noise on a near-zero gradient up to a full step.
OPTIMIZER = OptimizerSettings(learning_rate=0.01, eps=1e-3)


def launch(folder, count, function, *args):
    """What the function returned or raised, and every rank's exit status."""
    folder.mkdir(exist_ok=True)
    torch.save((function.__name__, args), folder / "job")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    shared = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "WORLD_SIZE": str(count),
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    processes = [
        subprocess.Popen(
            [sys.executable, "-m", "support.ranked", folder],
            env=os.environ | shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)},
        )
        for rank in range(count)
    ]
    try:
        statuses = [process.wait(timeout=600) for process in processes]
    finally:
        for process in processes:
            process.kill()
    result = folder / "result"
    return torch.load(result, weights_only=False) if result.exists() else None, statuses


def model_of(folder, lora, **changes):
    return tiny_settings(folder, lora=LoraSettings(enabled=lora, rank=3), **changes)


def storage(worker):
    """Where each parameter and each of the optimiser's tensors lives."""
    stepped = [weight for group in worker.optimizer.adam.param_groups for weight in group["params"]]
    weights = dict(worker.policy.named_parameters())
    return {
        "places": {name: (id(w), local(w).data_ptr()) for name, w in weights.items()},
        "optimised": set(map(id, stepped)) == {id(w) for w in weights.values() if w.requires_grad},
        "leaves": all(weight.grad_fn is None for weight in weights.values()),
        "share": sum(local(w).numel() for w in weights.values())
        / sum(w.numel() for w in weights.values()),
    }


def exercise(learner, folder, resume_from=None):
    """Everything that a trainer does, and all that can be compared afterwards."""
    report = {"first_digest": learner.digest()}
    learner.begin(OPTIMIZER, 10)
    learner.freeze_reference()
    # Three unrelated rows, then one: some ranks get fewer micro-batches than others, or none.
    apart = [Wavy((Row((n, *range(70)), (3, 70)),), n) for n in range(3)]
    steps = [wavy_terms(ROWS), apart, apart[:1]]
    report["metrics"] = [learner.backward(terms) | learner.apply() for terms in steps]
    report["reference"] = learner.score(ROWS, reference=True)
    report["scores"] = learner.score(ROWS)
    next(learner.weights().buckets(1))  # a transfer that is given up
    buckets = learner.weights().buckets(20_000)
    report["weights"] = {name: t.cpu().clone() for bucket in buckets for name, t in bucket.items()}
    report["digest"] = learner.digest()
    learner.save(folder / "checkpoint")
    learner.export(folder / "model")
    report["next"] = learner.backward(steps[0]) | learner.apply()
    report["next_digest"] = learner.digest()

    report["storage_before"] = learner._crew.call(storage)
    learner.load(resume_from or folder / "checkpoint")
    report["storage_after"] = learner._crew.call(storage)
    report["resumed_digest"] = learner.digest()
    learner.backward(steps[0]), learner.apply()
    report["resumed_next_digest"] = learner.digest()
    report["resumed_scores"] = learner.score(ROWS)
    return report


def policy_gradients(model, algorithms):
    """Of each algorithm's second update, with an entropy bonus, on episodes of two calls."""
    episodes = []
    for n in range(3):
        calls = [
            Call(prompt_ids=(n, *range(start, 60)), sampled_ids=(7, n, 9), logprobs=(-5.5,) * 3)
            for start in (0, 1)
        ]
        episodes.append((Episode(id=str(n), task_id="t", calls=calls), n - 0.7))
    found = []
    with ranks.open_learner(model, LearnerSettings(micro_batch_tokens=100), seed=0) as learner:
        for name in algorithms:
            tables = {"algorithm": name, name: {"entropy_bonus": 0.1}}
            old = partial(learner.score, temperature=1.001)
            learner.backward(
                grpo_terms(episodes, Recipe.check(tables, "").build_algorithm(), old=old)
            )
            found.append(learner._crew.call(whole_gradients)[0])
            learner.discard()
    return found


def whole_gradients(worker):
    return {name: whole(weight.grad).clone() for name, weight in worker.trained.items()}


def exercise_all(cases, replicate):
    settings = LearnerSettings(micro_batch_tokens=100, mesh={"replicate": replicate})
    with ranks.open_learner(cases[0][0], settings, seed=0) as first:
        return [
            exercise(Learner(model, settings, seed=0, head="both", crew=first._crew), *folders)
            for model, *folders in cases
        ]


def save_during_a_publication(model, folder):
    """What a run does when it is stopped just as the sampler's thread reads the weights."""

    def read(weights):
        while True:
            for _ in weights.buckets(1):
                time.sleep(0.001)

    with ThreadPoolExecutor(1) as thread:
        with ranks.open_learner(model, LearnerSettings(), seed=0) as learner:
            digest, reading = learner.digest(), thread.submit(read, learner.weights())
            learner.save(folder)
            same = all(learner.digest() == digest for _ in range(10))
        return same, str(reading.exception())


@dataclass(frozen=True)
class Fatal:
    rows: tuple
    rank: int
    kill: bool

    def loss(self, outputs):
        if torch.distributed.get_rank() == self.rank:
            if self.kill:
                os.kill(os.getpid(), signal.SIGKILL)
            raise ValueError("the loss is broken")
        return outputs[0].logprobs.sum(), {}


def lose_a_rank(model, rank, kill):
    with ranks.open_learner(model, LearnerSettings(), seed=0) as learner:
        sockets = psutil.Process().net_connections()
        assert {s.laddr.ip for s in sockets if s.status == "LISTEN"} == {"127.0.0.1"}
        learner.backward([Fatal((Row((n, 1, 2), (2,)),), rank, kill) for n in range(8)])


if __name__ == "__main__":
    try:
        if ranks.is_follower():
            ranks.follow()
        else:
            name, args = torch.load(Path(sys.argv[1], "job"), weights_only=False)
            torch.save(globals()[name](*args), Path(sys.argv[1], "result"))
    except PatchgymError as error:
        if not ranks.is_follower():
            torch.save(error, Path(sys.argv[1], "result"))
        sys.exit(error.exit_status)
