"""Real sandboxes and real tests. The model is a tiny one, or a stand-in endpoint on loopback."""

import asyncio
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from support.made_up_runs import outcome, rehash, start
from support.sample_repo import sample_tasks
from support.training import letters, prompt_recipe, run_cli
from typer.testing import CliRunner

from patchgym import load_recipe
from patchgym.cli.main import app
from patchgym.errors import InputError, PatchgymError
from patchgym.evaluation.baseline import run_baseline
from patchgym.evaluation.gate import gate_pair
from patchgym.evaluation.lineage import TRAINED_IN, lineage
from patchgym.evaluation.regrade import regrade
from patchgym.evaluation.settings import BaselineSettings, chosen_tasks
from patchgym.evaluation.verify import verify
from patchgym.overrides import apply_overrides
from patchgym.records import Environment, Location, Task
from patchgym.runs.folder import RunFolder
from patchgym.tasks.store import TaskFile, write_tasks


class Endpoint(BaseHTTPRequestHandler):
    """`server.reply(prompt)` is the answer; None is a refusal, which makes a fault."""

    def do_GET(self):
        self.send(200, {"data": [{"id": name} for name in self.server.models]})

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append((request, self.headers["Authorization"]))
        text = self.server.reply(request["messages"][-1]["content"])
        usage = {"prompt_tokens": 10, "completion_tokens": 3}
        answer = {"choices": [{"message": {"content": text}}], "usage": usage}
        self.send(400 if text is None else 200, answer)

    def send(self, status, body):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def endpoint():
    with ThreadingHTTPServer(("127.0.0.1", 0), Endpoint) as server:
        server.models, server.requests, server.reply = ["stand-in"], [], str
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def prompts(count, **fields):
    return [
        Task(id=f"p{n}", kind="prompt", messages=({"role": "user", "content": f"{n}"},), **fields)
        for n in range(count)
    ]


def settings(model, changes=None):
    table = {"model.name": str(model), "rewards": [{"name": "letters", "function": letters}]}
    table |= {"rollout.retries": 0, "rollout.concurrency": 1}
    return BaselineSettings.check(apply_overrides({}, table | (changes or {})), "test")


@pytest.mark.full
def test_an_endpoint_is_scored_by_real_tests_from_the_command_line(tmp_path, endpoint, monkeypatch):
    tasks, out = tmp_path / "tasks.jsonl", tmp_path / "eval"
    write_tasks(tasks, asyncio.run(sample_tasks(tmp_path / "shop")))
    answers = {
        "amount -= price": ["amount += price"] * 2,
        "price != 0": ["return price > 0", "return price == 0"],
        "price + price": ["return 0"] * 2,
        "value > low": [None] * 2,
    }
    endpoint.reply = lambda prompt: next(answers[bug] for bug in answers if bug in prompt).pop()
    monkeypatch.setenv("PATCHGYM_API_KEY", "the-key")
    flags = ["--agent", "editor", "--split", "ALL", "--samples", 2, "--set", "rollout.retries=0"]
    flags += ["--set", "rollout.concurrency=1"]
    result = run_cli("eval", tasks, "--model", endpoint.url, "--out", out, *flags, "--json")
    summary = json.loads(result.stdout)

    assert [summary[key] for key in ("resolved", "graded", "faults", "score")] == [3, 6, 2, 0.5]
    assert summary["pass_at"] == {"1": 0.5, "2": pytest.approx(2 / 3)}
    assert summary["by_repo"]["shop"]["graded"] == summary["by_bug_kind"]["operator"]["graded"] == 6
    assert (summary["hint"], summary["sampled_tokens"]) == ("line", 18)
    assert [task.id for task in TaskFile(out / "mixed.jsonl")] == ["shop.is_free"]
    assert {key for _, key in endpoint.requests} == {"Bearer the-key"}
    assert not any(b"the-key" in path.read_bytes() for path in out.iterdir())

    predictions = list(map(json.loads, (out / "predictions.jsonl").read_text().splitlines()))
    assert [row["instance_id"] for row in predictions] == [
        "shop.discount",
        "shop.is_free",
        "shop.total",
    ]
    graded = run_cli("grade", tasks, "--predictions", out / "predictions.jsonl")
    assert "2 of 3" in graded.stdout

    def pay(log, record):
        if log == "episodes" and record["id"] == "000001.0":
            for place in (record, record["outcome"]["grade"]):
                place.update(reward=1.0, reason="resolved")

    rehash(out, pay)
    assert not verify(out).problems  # which is what grading again is for
    checked = json.loads(run_cli("verify", out, "--regrade", 9, "--json").stdout)
    assert (checked["verdict"], checked["regraded"], len(checked["problems"])) == ("fail", 6, 1)


async def test_a_resume_plays_only_what_is_missing_or_faulted(tmp_path, endpoint):
    tasks, chosen = prompts(20), settings(endpoint.url)
    endpoint.reply = lambda prompt: "abc" if int(prompt) < 7 else None
    with pytest.raises(PatchgymError, match=r"whole batch.*400.*--resume"):
        await run_baseline(tasks, chosen, tmp_path)
    with pytest.raises(InputError, match="--resume"):
        await run_baseline(tasks, chosen, tmp_path)

    endpoint.reply, endpoint.requests = lambda prompt: "xyz", []
    faster = settings(endpoint.url, {"rollout.concurrency": 2})
    summary = await run_baseline(tasks, faster, tmp_path, resume=True)
    assert sorted(int(r["messages"][0]["content"]) for r, _ in endpoint.requests) == [*range(7, 20)]
    assert [summary[key] for key in ("resolved", "graded", "faults")] == [7, 20, 0]
    assert gate_pair(tmp_path, tmp_path)["verdict"] == "inconclusive"


async def test_a_resume_refuses_other_settings_tasks_or_model(tmp_path, endpoint):
    await run_baseline(prompts(2), settings(endpoint.url), tmp_path, resume=True)
    hotter = settings(endpoint.url, {"sampling.temperature": 2})
    with pytest.raises(InputError, match=r"sampling.temperature was 1.0 and is now 2.0"):
        await run_baseline(prompts(2), hotter, tmp_path, resume=True)
    with pytest.raises(InputError, match="tasks are not the same"):
        await run_baseline(prompts(3), settings(endpoint.url), tmp_path, resume=True)
    endpoint.models = ["another"]
    with pytest.raises(InputError, match='is now "another"'):
        await run_baseline(prompts(2), settings(endpoint.url), tmp_path, resume=True)


@pytest.mark.parametrize(
    ("model", "changes", "words"),
    [
        ("{url}", {}, "lists a, b; choose"),
        ("{url}?key=secret", {}, "PATCHGYM_API_KEY"),
        ("./absent", {}, "does not exist"),
        ("{url}", {"split": "test"}, "choose --split from train"),
        ("{url}", {"agent.name": "editr"}, "did you mean 'editor'"),
        ("{url}", {"rewards": []}, "need a reward"),
        ("{url}", {"trained_in": ["absent"]}, "not a run folder"),
    ],
)
async def test_bad_input_leaves_no_folder(tmp_path, endpoint, model, changes, words):
    endpoint.models, chosen = ["a", "b"], settings(model.format(url=endpoint.url), changes)
    with pytest.raises(InputError, match=words):
        await run_baseline(prompts(1), chosen, tmp_path / "out")
    assert not (tmp_path / "out").exists()


async def test_a_tasks_file_in_the_folder_is_never_overwritten(tmp_path, endpoint):
    write_tasks(tmp_path / "tasks.jsonl", prompts(3))
    tasks = TaskFile(tmp_path / "tasks.jsonl")
    with pytest.raises(InputError, match=r"another tasks.jsonl"):
        await run_baseline(tasks, settings(endpoint.url, {"limit": 1}), tmp_path)
    assert len(TaskFile(tasks.path)) == 3


@pytest.mark.parametrize("source", ["recipe.toml", "run"])
def test_episodes_are_played_as_a_recipe_or_a_run_has_them(tmp_path, endpoint, source):
    changes = {"agent.name": "editor", "agent.statement_chars": 50, "tasks.hint": "line"}
    changes |= {"sampling.max_tokens": 7, "sampling.temperature": 0.5}
    recipe = load_recipe(prompt_recipe(tmp_path, "any/model", changes))
    start(tmp_path / "run", recipe=recipe.model_dump(mode="json")).close()
    write_tasks(tmp_path / "tasks.jsonl", prompts(1))
    words = ["eval", tmp_path / "tasks.jsonl", "--model", endpoint.url, "--out", tmp_path / "eval"]
    words += ["--recipe", tmp_path / source, "--agent", "tool", "--set", "sampling.temperature=0.1"]
    words += ["--set", 'rewards=[{name="length"}]']
    assert CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False).exit_code == 0
    [(request, _)], stored = endpoint.requests, RunFolder(tmp_path / "eval").recipe
    assert (request["max_completion_tokens"], request["temperature"]) == (7, 0.1)
    assert (stored["agent"], stored["hint"]) == ({"name": "tool"}, "line")


def test_the_choice_is_held_out_even_and_free_of_the_seed():
    tasks = [Task(id=f"t{n}", split="test" if n % 2 else "train") for n in range(200)]
    first, second = (
        chosen_tasks(tasks, BaselineSettings(limit=20, hint="file", seed=seed)) for seed in (0, 1)
    )
    assert first == second
    assert {(task.split, task.hint) for task in first} == {("test", "file")}
    assert 5 <= sum(int(task.id[1:]) < 100 for task in first) <= 15


def test_lineage_follows_exports_and_earlier_runs_and_whole_functions(tmp_path):
    def bug(name, function):
        return Task(id=name, repo="shop", location=Location(file="a.py", function=function))

    sft, grpo, export = (tmp_path / name for name in ("sft", "grpo", "export"))
    for path, origin in ((sft, "org/base"), (grpo, sft / "model")):
        write_tasks(path / "tasks.jsonl", [bug("a", "f"), bug("b", "g"), bug("c", "h")])
        with start(path, recipe={"model": {"name": str(origin)}}) as run:
            run.event("warm_started", task_ids=["a" if path == sft else "b"])
    export.mkdir()
    (export / TRAINED_IN).write_text(str(grpo))
    found = lineage([str(export)], [bug("x", "f"), bug("y", "g"), bug("c", "h")])
    assert (found["trained_on"], found["origins"]) == (["x", "y"], ["org/base"])


async def test_grading_again_loads_no_code_that_the_folder_names(tmp_path):
    plugin = tmp_path / "grader.py"
    plugin.write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    start(tmp_path / "run", recipe={"grader": {"name": f"{plugin}:Grader"}}).close()
    with pytest.raises(InputError, match=r"--set grader.name="):
        await regrade(RunFolder(tmp_path / "run"), 1)
    assert not (tmp_path / "ran").exists()


async def test_another_grader_does_not_inherit_the_stored_one_s_options(tmp_path):
    write_tasks(tmp_path / "run/tasks.jsonl", [Task(id="t")])
    with start(tmp_path / "run", recipe={"grader": {"name": "own.py:G", "folder": "x"}}) as run:
        run.episode(outcome("e", "t", 1.0), phase="eval")
    with pytest.raises(InputError, match="unknown key 'other'"):
        await regrade(run, 1, ["grader.name=tests", "grader.other=1"])
    assert (await regrade(run, 1, ["grader.name=tests"]))[0] == 1


async def test_grading_again_builds_no_environment_on_the_host(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    (tmp_path / "project/setup.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    task = Task(id="t", environment=Environment(source=str(tmp_path / "project")))
    write_tasks(tmp_path / "run/tasks.jsonl", [task])
    with start(tmp_path / "run") as run:
        run.episode(outcome("e", "t", 1.0), phase="eval")
    monkeypatch.setenv("PATCHGYM_CACHE", str(tmp_path / "cache"))
    with pytest.raises(InputError, match="tasks prepare"):
        await regrade(run, 1)
    assert not (tmp_path / "ran").exists()


@pytest.mark.full
async def test_a_trained_run_is_evaluated_and_gated_against_its_start(tmp_path):
    from support.tiny_models import tiny_model

    model, run = tiny_model(tmp_path / "tiny", "llama"), tmp_path / "run"
    recipe = prompt_recipe(tmp_path, model, {"train.steps": 4})
    assert run_cli("train", recipe, "--out", run).returncode == 0
    assert run_cli("gate", run).returncode == 0
    seen = [task for task in TaskFile(run / "tasks.jsonl") if task.split == "train"]
    small = {"sampling.max_tokens": 8, "model.dtype": "float32"}
    for name, tasks, verdict in (("seen", seen, "refused"), ("new", prompts(4), "inconclusive")):
        outs = tmp_path / f"{name}-base", tmp_path / f"{name}-trained"
        for subject, out in zip((model, run), outs, strict=True):
            await run_baseline(tasks, settings(subject, small), out)
        assert gate_pair(*outs)["verdict"] == verdict
    base, trained = (RunFolder(out).episodes()[0]["outcome"]["episode"]["calls"][0] for out in outs)
    assert base["logprobs"] != trained["logprobs"]


async def test_the_gate_compares_a_model_with_the_baseline_at_equal_attempts(tmp_path, endpoint):
    write_tasks(path := tmp_path / "tasks.jsonl", (await sample_tasks(tmp_path / "shop"))[2:])

    async def evaluate(name, *flags):
        words = ["eval", path, "--split", "all", "--out", tmp_path / name, "--json", *flags]
        done = await asyncio.to_thread(CliRunner().invoke, app, list(map(str, words)))
        return json.loads(done.stdout) if done.exit_code == 0 else str(done.exception)

    search = await evaluate("search", "--agent", "search", "--attempts", "8")
    assert (search["model"], search["resolved"], search["sampled_tokens"]) == ("none", 2, 0)
    assert max(search["within_attempts"].values()) == 1
    model = await evaluate("model", "--model", endpoint.url, "--attempts", "8")
    assert (model["agent"], model["resolved"]) == ("repair", 0)
    result = gate_pair(tmp_path / "search", tmp_path / "model")
    assert (result["agents"], result["effect"]) == (["search", "repair"], -1)
    assert "uses no model" in await evaluate("x", "--agent", "search", "--model", endpoint.url)
    assert "needs a model" in await evaluate("x", "--agent", "tool")
