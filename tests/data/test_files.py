import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from datasets.data_files import DataFilesDict, get_data_patterns

from patchgym.data import data_files, read_rows
from patchgym.data.tasks import held_out_split
from patchgym.errors import InputError

COMMIT = "c0" * 20
DATASETS = {
    "lab/bugs": ["README.md", "data/dev-0.jsonl", "data/test-0.jsonl", "data/test-1.jsonl"],
    "lab/sums": ["easy/train.jsonl", "hard/train.jsonl"],
}


def content(name):
    return json.dumps({"from": name}).encode()


def names_read(source, **options):
    return [row.fields["from"] for row in read_rows(source, **options)]


def test_a_folder_gives_one_split_and_no_metadata(tmp_path):
    for name in (
        "train/a.json",
        "train/state.json",
        "test-0.json",
        "latest.json",
        ".git/train.json",
    ):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content(name))
    assert names_read(tmp_path) == ["train/a.json"]
    assert names_read(tmp_path, split="TEST") == ["test-0.json"]
    with pytest.raises(InputError, match="no split 'dev'"):
        names_read(tmp_path, split="dev")


def folder_of(root, names):
    for name in names.split():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content(name))
    return root


@pytest.mark.parametrize(
    "names",
    [
        "train.jsonl valid.jsonl eval.jsonl notes.jsonl config.json",
        "my_training_1.jsonl my_training_2.jsonl my-val.jsonl testing.jsonl pretrain.jsonl",
        "train/test.jsonl train/b.jsonl dev/a.jsonl",
        "data/train-00000-of-00001.jsonl data/train_gen-00000-of-00001.jsonl",
        "train_part1.jsonl train_part2.jsonl",
        "a.jsonl more/b.jsonl __MACOSX/a.jsonl",
    ],
)
def test_the_splits_are_those_of_datasets(tmp_path, names):
    folder = folder_of(tmp_path, names)
    theirs = DataFilesDict.from_patterns(get_data_patterns(str(folder)), str(folder))
    assert sorted(map(str, data_files(folder))) == sorted(theirs["train"])
    for split in theirs if len(theirs) > 1 else ():
        assert sorted(map(str, data_files(folder, split=str(split)))) == sorted(theirs[split])


@pytest.mark.parametrize("form", ["{}.jsonl", "data/{}-00000-of-00001.jsonl", "{}/data-0.jsonl"])
def test_splits_that_start_alike_are_joined_only_on_request(tmp_path, form):
    prefs, sft, test = map(form.format, ("train_prefs", "train_sft", "test_sft"))
    folder = folder_of(tmp_path, f"{prefs} {sft} {test} {form.format('test_prefs')}")
    for split in (None, "train"):
        with pytest.raises(InputError, match=r"choose with data.split"):
            names_read(folder, split=split)
    assert names_read(folder, split="train_sft") == [sft]
    assert names_read(folder, split="train_prefs+train_sft") == [prefs, sft]
    assert names_read(folder, split=held_out_split(folder, "train_sft")) == [test]


def test_copies_and_caches_are_not_read_twice(tmp_path):
    folder = folder_of(tmp_path, "rows.json rows.jsonl cache-0a1b.arrow")
    assert names_read(folder) == ["rows.json"]
    with pytest.raises(InputError, match="choose one"):
        names_read(folder_of(tmp_path / "clone", "README.md easy/train.json hard/train.json"))


def test_a_missing_file_or_an_empty_folder_is_said_to_be_so(tmp_path):
    with pytest.raises(InputError, match="there is no file or folder"):
        names_read(tmp_path / "rows.jsonl")
    with pytest.raises(InputError, match="holds no JSON"):
        names_read(tmp_path)


class Hub(BaseHTTPRequestHandler):
    """Stands in for the two routes of the hub that the real client needs."""

    def do_GET(self):
        path = self.path.partition("?")[0]
        name = path.removeprefix("/api").removeprefix("/datasets/")
        name, _, file = name.partition(f"/resolve/{COMMIT}/")
        files = [{"rfilename": file} for file in DATASETS.get(name, ())]
        listing = json.dumps({"id": name, "sha": COMMIT, "siblings": files}).encode()
        body = content(file) if file else listing
        self.send_response(200 if files else 404)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("X-Repo-Commit", COMMIT)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET


READ_FROM_HUB = """
import sys
from patchgym.errors import InputError
from patchgym.data import read_rows
for name in sys.argv[1:]:
    try:
        print(*(row.fields["from"] for row in read_rows(name)))
    except InputError as error:
        print(error)
assert "torch" not in sys.modules
"""


def test_a_hub_name_is_fetched_by_the_real_client(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever).start()
        endpoint = f"http://127.0.0.1:{hub.server_port}"
        names = ["lab/bugs", "lab/sums", "lab/sums/hard", "lab/none"]
        result = subprocess.run(
            [sys.executable, "-c", READ_FROM_HUB, *names],
            env={"PATH": os.environ["PATH"], "HF_ENDPOINT": endpoint, "HF_HOME": str(tmp_path)},
            capture_output=True,
            text=True,
        )
        hub.shutdown()
    assert result.returncode == 0, result.stderr
    bugs, ambiguous, hard, missing = result.stdout.splitlines()
    assert bugs == "data/test-0.jsonl data/test-1.jsonl"
    assert "choose one, as in lab/sums/hard" in ambiguous
    assert hard == "hard/train.jsonl"
    assert "the hub did not give it" in missing
