import errno
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support.made_up_runs import add_step, outcome, start, training_run

from patchgym.errors import InputError, PatchgymError
from patchgym.evaluation.verify import verify
from patchgym.records import Outcome
from patchgym.runs import writer
from patchgym.runs.folder import LOGS, RunFolder
from patchgym.runs.keys import differences
from patchgym.runs.writer import RunWriter


def steps(path):
    run = RunFolder(path)
    logs = run.events("step"), run.metric_rows(), run.episodes()
    return [sorted({row["step"] for row in rows}) for rows in logs]


def test_an_outcome_comes_back_whole_and_its_headline_agrees(tmp_path):
    played = outcome("e", "t", 1.0, said='x ,"outcome": \u2028 "kind":"rewound" é')
    with start(tmp_path) as run:
        run.episode(played, phase="train")
        [whole], [brief] = RunFolder(tmp_path).episodes(), run.episodes(outcomes=False)
    assert Outcome.model_validate(whole["outcome"]) == played
    assert brief == {key: whole[key] for key in whole.keys() - {"outcome", "hash"}}
    assert (brief["reward"], brief["prompt_tokens"], brief["sampled_tokens"]) == (1, 3, 2)


def test_numbers_that_json_lacks_become_null(tmp_path):
    with start(tmp_path) as run:
        run.metrics(1, "train", {"loss": float("nan"), "gap": float("inf"), "reward": 0.5})
    assert run.metric_rows()[0]["values"] == {"loss": None, "gap": None, "reward": 0.5}


def test_a_rewind_voids_later_records_and_deletes_none(tmp_path):
    with start(tmp_path) as run:
        add_step(run, 1, [[1, 0]])
        first = run.commit()
        add_step(run, 2, [[1, 0]])
        second = run.commit()
    for _ in range(2):
        before = (tmp_path / "episodes.jsonl").read_bytes()
        with RunWriter(tmp_path) as run:
            run.rewind(first)
            assert steps(tmp_path) == [[1]] * 3
            add_step(run, 2, [[0, 1]])
        assert (tmp_path / "episodes.jsonl").read_bytes().startswith(before)
    assert [row["reward"] for row in run.episodes()] == [1, 0, 0, 1]
    assert not verify(tmp_path).problems

    with RunWriter(tmp_path) as run:
        with pytest.raises(InputError, match="went back behind"):
            run.rewind(second)
        run.rewind(None)
    assert run.events() == run.episodes() == run.metric_rows() == []


@pytest.mark.parametrize("log", LOGS)
def test_a_kill_at_any_byte_leaves_a_run_that_verifies_and_resumes(tmp_path, log):
    whole, killed = tmp_path / "whole", tmp_path / "killed"
    with start(whole) as run:
        add_step(run, 1, [[1, 0]])
        commit = run.commit()
        shutil.copytree(whole, killed)
        add_step(run, 2, [[1, 0]])
    saved = {path: path.read_bytes() for path in killed.iterdir()}
    written, first = run.log_path(log).read_bytes(), len(saved[killed / f"{log}.jsonl"])
    ends = [end for end in range(first, len(written)) if written[end] == ord("\n")]
    if log == "events":  # they are written after the episodes that they name, and the commit last
        saved[killed / "episodes.jsonl"] = run.log_path("episodes").read_bytes()
        saved[killed / "metrics.jsonl"] = run.log_path("metrics").read_bytes()
    for cut in {*range(first, len(written), 97), first + 1, *ends, *(end + 1 for end in ends)}:
        for path, data in (saved | {killed / f"{log}.jsonl": written[:cut]}).items():
            path.write_bytes(data)
        assert not verify(killed).problems
        with RunWriter(killed) as resumed:
            resumed.rewind(commit)
            add_step(resumed, 2, [[0, 1]])
        assert not verify(killed).problems
        assert [row["reward"] for row in resumed.episodes()] == [1, 0, 0, 1]


def test_a_real_kill_frees_the_lock_and_readers_work_meanwhile(tmp_path):
    script = (
        "import itertools, sys\nfrom support.made_up_runs import add_step, start\n"
        "run = start(sys.argv[1])\n"
        "for step in itertools.count(1):\n"
        "    add_step(run, step, [[1, 0]]); run.commit(); print(flush=True)\n"
        "    __import__('time').sleep(0.002)"
    )
    command, tests = [sys.executable, "-c", script, tmp_path], Path(__file__).parents[1]
    with subprocess.Popen(command, cwd=tests, stdout=subprocess.PIPE) as child:
        try:
            child.stdout.readline()
            with pytest.raises(InputError, match="another process"):
                RunWriter(tmp_path)
            for _ in range(5):
                assert not verify(tmp_path).problems
        finally:
            child.kill()
    with RunWriter(tmp_path) as run:
        run.rewind(run.head())
    assert steps(tmp_path)[0] == steps(tmp_path)[1] == steps(tmp_path)[2] != []


def test_a_full_disk_loses_one_record_and_no_more(tmp_path, monkeypatch):
    write, room = os.pwrite, 30

    def fill_up(descriptor, data, offset):
        nonlocal room
        if not room:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        taken, room = room, 0
        return write(descriptor, data[:taken], offset)

    with pytest.raises(PatchgymError, match=r"No space left.*--resume"), start(tmp_path) as run:
        add_step(run, 1, [[1, 0]])
        monkeypatch.setattr(os, "pwrite", fill_up)
        add_step(run, 2, [[1, 0]])
    monkeypatch.undo()
    assert (tmp_path / "episodes.jsonl").read_bytes().endswith(b"\n")
    with RunWriter(tmp_path) as run:
        add_step(run, 2, [[1, 0]])
    assert steps(tmp_path) == [[1, 2]] * 3
    assert not verify(tmp_path).problems


def test_damage_before_the_last_commit_is_never_mended_away(tmp_path):
    log = training_run(tmp_path) / "episodes.jsonl"
    log.write_bytes(damaged := log.read_bytes().replace(b"return", b"RETURN", 1))
    with pytest.raises(InputError, match="patchgym verify"):
        RunWriter(tmp_path)
    assert log.read_bytes() == damaged


def test_an_unfinished_creation_can_be_done_again(tmp_path, monkeypatch):
    (tmp_path / "sources").mkdir()
    (tmp_path / "tasks.jsonl").write_text("kept")
    replace = writer.replace_file
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(writer, "replace_file", lambda *file: (replace(*file), sys.exit()))
        start(tmp_path)
    assert not RunFolder.exists(tmp_path)
    start(tmp_path).close()
    assert (tmp_path / "tasks.jsonl").read_text() == "kept"
    with pytest.raises(InputError, match="already holds a run"):
        start(tmp_path)


@pytest.mark.parametrize("name", ["thesis.tex", "events.jsonl"])
def test_a_folder_with_other_files_is_left_alone(tmp_path, name):
    (tmp_path / name).write_text("mine")
    for attempt in (start, RunWriter):
        with pytest.raises(InputError, match=str(tmp_path)):
            attempt(tmp_path)
    assert os.listdir(tmp_path) == [name]


@pytest.mark.parametrize(
    ("header", "message"),
    [(json.dumps({"format": 2}), "format 2.*upgrade"), ("[", "damaged"), ("[]", "damaged")],
)
def test_a_header_that_cannot_be_read_is_refused(tmp_path, header, message):
    (tmp_path / "run.json").write_text(header)
    with pytest.raises(InputError, match=message):
        RunFolder(tmp_path)


def test_differences_name_keys_and_ignore_whole_names_only():
    before = {"seed": 1, "seeds": 1, "model": {"name": "a"}, "agent": {"name": "tool"}}
    now = {"seed": 2, "seeds": 2, "model": {"name": "b"}, "agent": {"name": "tool", "x": 1}}
    assert differences(before, now, ignore=("seed", "model")) == [
        "agent.x was null and is now 1",
        "seeds was 1 and is now 2",
    ]
