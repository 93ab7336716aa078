"""Run folders with made-up contents, written by the real writer."""

import hashlib
import json

from patchgym.records import Call, Episode, Fault, Grade, Outcome, Submission
from patchgym.rewards.advantages import group_advantages
from patchgym.runs.folder import LOGS, RunFolder, first_hash
from patchgym.runs.writer import RunWriter

PATCH = (
    "diff --git a/shop.py b/shop.py\n--- a/shop.py\n+++ b/shop.py\n@@ -1,2 +1,2 @@\n"
    " def total(a, b):\n-    return a - b\n+    {}\n"
)


def outcome(name, task, reward, *, sample=0, said="return a + b", tests=2):
    """A reward of None is a fault."""
    turn = ({"role": "user", "content": f"Repair {task}."}, {"role": "assistant", "content": said})
    call = Call(prompt_ids=(1, 2, 3), sampled_ids=(4, 5), logprobs=(-1, -1), turn=turn)
    episode = Episode(id=name, task_id=task, sample=sample, calls=(call,))
    if reward is None:
        return Outcome(episode=episode, fault=Fault(stage="setup", cause="no sandbox"))
    statuses = {f"tests/test_shop.py::test_total[{n}]": "passed" for n in range(tests)}
    statuses["tests/test_shop.py::test_total[0]"] = "passed" if reward == 1 else "failed"
    grade = Grade(
        reward=reward, reason="resolved" if reward == 1 else "tests_failed", tests=statuses
    )
    submission = Submission(patch=PATCH.format(said).encode())
    return Outcome(episode=episode, submission=submission, grade=grade, released=True)


def start(path, algorithm="grpo", recipe=None):
    run = RunWriter.create(path, {"algorithm": algorithm, **(recipe or {})})
    run.event("started", algorithm=algorithm, model="tiny", hint="line", policy_digest="digest-0")
    return run


def add_step(run, step, groups, *, digests=None, **episode):
    """`groups` holds each group's rewards. By default the policy changes."""
    evidence = []
    for place, rewards in enumerate(groups):
        task, advantages = f"shop.task_{step}_{place}", group_advantages(rewards)
        names = [f"{step}-{place}.{sample}" for sample in range(len(rewards))]
        for sample, name in enumerate(names):
            played = outcome(name, task, rewards[sample], sample=sample, **episode)
            fields = {"repo": f"repo{place % 2}", "advantage": advantages[sample]}
            run.episode(played, phase="train", step=step, **fields)
        evidence.append(
            {"task_id": task, "episodes": names, "rewards": rewards, "advantages": advantages}
        )
    before, after = digests or (f"digest-{step - 1}", f"digest-{step}")
    fields = {"policy_digest_before": before, "policy_digest": after, "advantage_scale": "std"}
    run.event("step", step=step, groups=evidence, **fields)
    graded = [reward for rewards in groups for reward in rewards if reward is not None]
    values = {
        "reward": sum(graded) / len(graded),
        "groups": len(groups),
        "mixed_groups": sum(any(group["advantages"]) for group in evidence),
        "faults": sum(rewards.count(None) for rewards in groups),
        "entropy": 1 / step,
        "logprob_gap": 2e-6,
        "seconds_rollout": 3.0,
        "seconds_update": 2.0,
    }
    run.metrics(step, "train", values)
    run.event("evaluated", step=step, stage=f"step {step}", score=values["reward"])


def training_run(path, steps=3, groups=((1, 0, 0, None), (0, 0, 0, 0)), **episode):
    with start(path) as run:
        for step in range(1, steps + 1):
            add_step(run, step, groups, **episode)
            run.commit()
        run.event("finished", steps=steps, policy_digest=f"digest-{steps}")
    return path


def evaluation(path, rewards, *, recipe=None, per_cluster=1, finished=True, **started):
    """`rewards` holds each task's samples."""
    facts = {"model": "tiny", "agent": "editor", "hint": "line"}
    facts |= {"runs": [], "origins": [], "trained_on": []}
    environment, attempts = started.pop("environment", "built-once"), started.pop("attempts", None)
    with RunWriter.create(path, recipe or {"samples": len(rewards[0])}, "eval") as run:
        run.event("started", **{"tasks_digest": None, **facts, **started})
        run.event("environment", name="shop", digest=environment)
        for place, samples in enumerate(rewards):
            cluster = place // per_cluster
            fields = {
                "repo": f"repo{cluster % 2}",
                "cluster": f"f{cluster}",
                "bug_kind": "operator",
            }
            for sample, reward in enumerate(samples):
                played = outcome(f"{place}.{sample}", f"task{place}", reward, sample=sample)
                played = played.model_copy(update={"attempts": attempts})
                run.episode(played, phase="eval", **fields)
        if finished:
            run.event("finished")
    return path


def rehash(path, change, logs=LOGS):
    """Rewrite logs as the docs describe them, after `change(log, record)`. With all three logs,
    the commits and the head follow, so that only the contents can give the change away."""
    root, marks = RunFolder(path).root, {}
    for log in sorted(logs, key="events".__eq__):
        marks[log], lines = [first_hash(root, log)], []
        for line in (path / f"{log}.jsonl").read_bytes().splitlines():
            record = json.loads(line)
            del record["hash"]
            change(log, record)
            for name, mark in record.get("logs", {}).items():
                mark["hash"] = marks[name][mark["records"]]
            body = json.dumps(record, separators=(",", ":"))[:-1]
            marks[log].append(hashlib.sha256((marks[log][-1] + body).encode()).hexdigest())
            lines.append(f'{body},"hash":"{marks[log][-1]}"}}\n')
        (path / f"{log}.jsonl").write_text("".join(lines))
    if logs == LOGS:
        head = {log: {"records": len(marks[log]) - 1, "hash": marks[log][-1]} for log in LOGS}
        (path / "head.json").write_text(json.dumps(head))
