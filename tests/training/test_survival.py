"""Each failure gives a clear error from the real command, and the run loses nothing by it."""

import json
import os
import re
import shutil
import socket
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from support import troubles
from support.forked import run_forked
from support.training import prompt_recipe, run_cli

from patchgym import InputError, PatchgymError, load_recipe, train_recipe
from patchgym.evaluation.verify import verify
from patchgym.runs.folder import RunFolder, file_digests
from patchgym.runs.writer import RunWriter

slow = partial(pytest.param, marks=pytest.mark.full)


@pytest.fixture(scope="module")
def recipe(tmp_path_factory, model):
    changes = {"train.checkpoint_every": 1, "train.keep_checkpoints": 2}
    return prompt_recipe(tmp_path_factory.mktemp("survival"), model, changes)


@pytest.fixture(scope="module")
def whole(recipe):
    return resume(recipe, recipe.parent / "whole")


def resume(recipe, out, changes=None):
    return train_recipe(load_recipe(recipe, changes), out, resume=True)


def checkpoints_of(out):
    return sorted(path.name for path in out.glob("checkpoints/0*"))


def assert_told(result, status, pattern):
    told = json.loads(result.stdout)
    assert result.returncode == told["exit_status"] == status
    assert re.search(pattern, told["error"], re.DOTALL), told["error"]
    assert told["error"] in result.stderr and "Traceback" not in result.stderr


@pytest.mark.full
@pytest.mark.parametrize(
    ("trouble", "words", "kept"),
    [
        slow(partial(troubles.files_end_at, 6000), r"episodes\.jsonl: File too.*make room", 0),
        slow(partial(troubles.files_end_at, 60_000), r"checkpoints.*File too.*make room", 0),
        (troubles.no_room_for_the_second_step, r"events\.jsonl: No space.*make room", 1),
        slow(troubles.no_room_for_the_model, r"run/model: No space.*make room", 3),
        (troubles.no_memory_in_the_second_update, r"^out of memory.*micro_batch_tokens", 1),
        (troubles.sampler_dies_after_the_first_step, r"sampler fault.*nobody listens.*--resume", 1),
    ],
    ids=["log", "checkpoint", "event", "model", "memory", "sampler"],
)
def test_a_failure_is_told_and_changes_no_result(tmp_path, recipe, whole, trouble, words, kept):
    out = tmp_path / "run"
    assert_told(run_forked("train", recipe, "--out", out, "--json", first=trouble), 3, words)
    assert not verify(out).problems
    assert resume(recipe, out).policy_digest == whole.policy_digest
    assert sum(event["step"] for event in RunFolder(out).events("resumed")) == kept
    assert not verify(out).problems


@pytest.mark.parametrize(
    "changes", [{}, {"algorithm": "sft", "rewards": [], "data.columns.completion": "prompt"}]
)
def test_an_overflow_stops_the_run_and_keeps_its_checkpoints(tmp_path, recipe, changes):
    changes = changes | {"optimizer.learning_rate": 1e30, "train.keep_checkpoints": 1}
    with pytest.raises(PatchgymError, match=r"not finite(.|\n)*lower optimizer\.learning_rate"):
        resume(recipe, tmp_path, changes)
    assert checkpoints_of(tmp_path) == ["000000-step-1"]
    assert not verify(tmp_path).problems
    shutil.rmtree(tmp_path / "checkpoints/000000-step-1")  # as the message advises
    assert resume(recipe, tmp_path, changes | {"optimizer.learning_rate": 1e-3}).steps == 3
    assert not verify(tmp_path).problems


@pytest.mark.full
def test_a_failed_run_prunes_no_checkpoint(tmp_path, recipe):
    flags = ["--set", "train.checkpoint_every=2", "--set", "train.keep_checkpoints=1"]
    flags += ["--set", "train.steps=5"]
    run_forked("train", recipe, "--out", tmp_path, *flags, first=troubles.third_step_overflows)
    assert checkpoints_of(tmp_path) == ["000000-step-2", "000001-step-3"]


def test_old_checkpoints_are_pruned_by_the_setting(whole):
    assert checkpoints_of(whole.run_path) == ["000001-step-2", "000002-step-3"]


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[:-20],
        lambda text: text.replace('"cursor": 6', '"cursor": 7'),
        lambda text: text.replace('"hash": "', '"hash": "0', 1),
    ],
    ids=["cut", "cursor", "commit"],
)
def test_a_damaged_state_is_found_and_passed_by(tmp_path, recipe, whole, damage):
    out = shutil.copytree(whole.run_path, tmp_path / "run")
    state = out / "checkpoints/000002-step-3/state.json"
    state.write_text(damage(state.read_text()))
    assert "000002-step-3/state.json" in str(verify(out).problems[0])
    assert resume(recipe, out).policy_digest == whole.policy_digest
    assert RunFolder(out).events("resumed")[0]["step"] == 2
    assert checkpoints_of(out) == checkpoints_of(whole.run_path)
    assert not verify(out).problems


def test_a_second_run_leaves_the_folder_to_the_first(recipe, whole):
    out = whole.run_path
    with RunWriter(out):
        before = file_digests(out)
        second = run_forked("train", recipe, "--out", out, "--resume", "--json")
        assert_told(second, 2, f"another process is writing {out}; stop it")
        with pytest.raises(InputError, match="already holds a run"):
            train_recipe(load_recipe(recipe), out)
        assert file_digests(out) == before


class EmptyHub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.send_response(401)
        self.send_header("X-Error-Code", "RepoNotFound")
        self.end_headers()

    do_GET = do_HEAD

    def log_message(self, *arguments):
        pass


def train_from_hub(recipe, folder, port):
    hub = {"HF_ENDPOINT": f"http://127.0.0.1:{port}", "HF_HOME": str(folder / "cache")}
    flags = ["--out", folder / "run", "--set", "model.name=nobody/nothing", "--json"]
    result = run_cli("train", recipe, *flags, env=os.environ | hub | {"HF_HUB_OFFLINE": "0"})
    assert not (folder / "run").exists()
    return result


@pytest.mark.full
def test_an_unknown_model_is_told_and_leaves_no_folder(tmp_path, recipe):
    with ThreadingHTTPServer(("127.0.0.1", 0), EmptyHub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        result = train_from_hub(recipe, tmp_path, hub.server_port)
        hub.shutdown()
    assert_told(result, 2, r"cannot load nobody/nothing: .* not a valid model.*Check model\.name")


@pytest.mark.full
def test_no_network_is_told_and_leaves_no_folder(tmp_path, recipe):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))  # ours, and not listening
        result = train_from_hub(recipe, tmp_path, deaf.getsockname()[1])
    assert_told(result, 2, r"couldn't connect.*and the network")
