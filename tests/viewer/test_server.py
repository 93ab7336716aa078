import shutil

import httpx
import pytest
from support.browser import serving
from support.made_up_runs import add_step, start, training_run

from patchgym.errors import InputError
from patchgym.viewer.feed import Feed, names_of
from patchgym.viewer.page import Server, export_page


def test_only_what_is_new_is_sent_and_a_half_written_line_waits(tmp_path):
    with start(tmp_path) as run, serving(tmp_path) as server:
        add_step(run, 1, [[1, 0]])
        first = httpx.get(f"{server.url}runs/0").json()
        later = f"{server.url}runs/0?known=2&stamp={first['stamp']}"
        assert httpx.get(later).json() is None
        add_step(run, 2, [[0, 0, None]])
        with run.log_path("episodes").open("a") as log:
            log.write('{"n":6,"ti')
        assert [row[0] for row in httpx.get(later).json()["episodes"]] == [3, 4, 5]
        assert httpx.get(f"{server.url}runs/0/5").json()["faults"][0]["cause"] == "no sandbox"


def test_it_serves_loopback_names_only_and_no_files(tmp_path):
    with serving(training_run(tmp_path)) as server:
        assert server.socket.getsockname()[0] == "127.0.0.1"
        for host, status in (("localhost:9", 200), ("localhost.example", 403), ("example", 403)):
            assert httpx.get(f"{server.url}runs/0", headers={"Host": host}).status_code == status
        for path in ("run.json", "runs/1", "runs/0/0", "runs/0/999", "runs/0?known=x"):
            assert httpx.get(server.url + path).status_code == 404
        with pytest.raises(InputError, match="choose another"):
            Server([], server.server_port)


@pytest.mark.parametrize("log", ["episodes", "metrics", "events"])
def test_a_damaged_record_is_named_and_the_rest_is_shown(tmp_path, log):
    path = training_run(tmp_path) / f"{log}.jsonl"
    whole, lines = Feed(tmp_path).overview(), path.read_text().splitlines(keepends=True)
    path.write_text("".join([lines[0], "junk\n", *lines[2:]]))
    shown = (feed := Feed(tmp_path)).overview()
    assert [text.partition(" is")[0] for text in shown["damaged"]] == [f"{log}.jsonl, line 2"]
    assert shown[log] == whole[log][:1] + whole[log][2:]
    assert feed.find("TEST_TOTAL[0]")[-1] == 24 and export_page([feed], tmp_path / "run.html")


def test_runs_of_one_name_are_told_apart(tmp_path):
    feeds = [Feed(training_run(tmp_path / name / "run", steps=1)) for name in "ab"]
    assert names_of(feeds) == ["a/run", "b/run"] and names_of(feeds[:1] * 2) == ["run", "run"]


def test_an_export_never_overwrites_a_log(tmp_path):
    with pytest.raises(InputError, match=r"ends in .html"):
        export_page([Feed(training_run(tmp_path))], tmp_path / "events.jsonl")


def test_neither_a_copy_nor_a_new_run_in_the_same_folder_passes_for_the_run(tmp_path):
    run = training_run(tmp_path / "run", groups=[[0, 0]])
    with serving(run) as server, serving(shutil.copytree(run, tmp_path / "copy")) as other:
        asked = f"runs/0?of={server.identity}"
        assert httpx.get(server.url + asked).status_code == 200
        assert httpx.get(other.url + asked).status_code == 410
        shutil.rmtree(run)
        assert httpx.get(server.url + asked).status_code == 409
        training_run(run, steps=1, groups=[[1, 1]])
        assert httpx.get(server.url + asked).status_code == 410
        assert len(httpx.get(f"{server.url}runs/0").json()["episodes"]) == 2


def test_a_stray_line_does_not_shift_what_a_resume_took_back(tmp_path):
    with start(tmp_path) as run:
        add_step(run, 1, [[1, 0]])
        commit = run.commit()
        add_step(run, 2, [[1, 0]])
        run.rewind(commit)
    path = run.log_path("episodes")
    path.write_text("junk\n" + path.read_text())
    assert Feed(tmp_path).overview()["void"] == [4, 5]
