"""Credentials in a URL serve a fetch, and reach no file, message or log."""

import base64
import json
import logging
import subprocess
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest
from support.swe_rows import CLEAN, smith_row, write_folder, write_rows

from patchgym.environments.sources import fetch_source
from patchgym.errors import InputError, PatchgymError
from patchgym.languages.python.requirements import checked
from patchgym.records import Environment, Task
from patchgym.tasks.importing.pipeline import ImportSettings, import_dataset
from patchgym.tasks.store import TaskFile, write_tasks

SECRET = "s3cret"


class Private(SimpleHTTPRequestHandler):
    def do_GET(self):
        if self.headers["Authorization"] == f"Basic {base64.b64encode(b'me:s3cret').decode()}":
            return super().do_GET()
        self.send_response(401)
        self.send_header("WWW-Authenticate", 'Basic realm="git"')
        return self.end_headers()


@pytest.fixture
def host(tmp_path, monkeypatch):
    """Serves the repository `shop/.git` on loopback, to `me` with the password."""
    variables = {"PATCHGYM_CACHE": str(tmp_path / "cache"), "no_proxy": "*", "GIT_ASKPASS": ""}
    variables |= {"GIT_CONFIG_GLOBAL": "/dev/null", "GIT_CONFIG_SYSTEM": "/dev/null"}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    repo = write_folder(tmp_path / "shop", {"shop.py": CLEAN.decode()})
    commit = "-c user.name=test -c user.email=test@example.invalid commit -m One"
    for command in ("init", "add .", commit, "update-server-info"):
        subprocess.run(["git", *command.split()], cwd=repo, check=True, capture_output=True)
    with HTTPServer(("127.0.0.1", 0), partial(Private, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


async def test_a_private_source_is_fetched_and_stored_without_them(host, tmp_path, caplog):
    caplog.set_level(logging.DEBUG)
    rows = write_rows(tmp_path / "rows.jsonl", [smith_row()])
    settings = ImportSettings(source=f"http://me:{SECRET}@{host}/shop/.git")
    manifest = await import_dataset(str(rows), tmp_path / "out", settings)
    assert TaskFile(tmp_path / "out")[0].environment.source.startswith(f"http://{host}/shop/.git@")
    written = [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
    assert SECRET not in f"{written} {manifest} {caplog.text}"


@pytest.mark.parametrize(
    "source",
    [
        "http://you:{secret}@{host}/shop/.git",
        "http://{secret}@{host}/shop/.git",
        "git+http://me:{secret}@{host}/absent.git",
        "http://me:{secret}@{host}/shop/.git@nothing",
        "http://me:a@{secret}@{host}/shop/.git",
        "http://me:{secret}/a@{host}/shop/.git",
        "http://me:a {secret}@{host}/shop/.git",
        "http://me:{secret}@{host}",
        "pypi:http://me:{secret}@{host}/shop",
    ],
)
def test_no_error_of_a_source_shows_them(host, source):
    with pytest.raises(PatchgymError) as refusal:
        fetch_source(source.format(secret=SECRET, host=host))
    assert SECRET not in str(refusal.value)


URL = f"https://me:{SECRET}@127.0.0.1/shop"


@pytest.mark.parametrize("line", [f"shop @ git+{URL}", f"git+{URL}"])
def test_a_requirement_with_them_is_refused_before_any_work(line):
    with pytest.raises(InputError, match="credential helper") as refusal:
        checked([line])
    assert SECRET not in str(refusal.value)


@pytest.mark.parametrize("fields", [{"source": URL}, {"requirements": [f"shop @ git+{URL}"]}])
def test_a_task_with_them_is_neither_written_nor_read(tmp_path, fields):
    with pytest.raises(InputError, match="credential helper") as writing:
        write_tasks(tmp_path / "tasks", [Task(id="a", environment=Environment(**fields))])
    assert not list(tmp_path.iterdir())
    (tmp_path / "tasks").write_text(json.dumps({"id": "a", "environment": fields}))
    with pytest.raises(InputError, match=r"line 1: .*credential helper") as reading:
        TaskFile(tmp_path / "tasks")
    assert SECRET not in f"{writing.value} {reading.value}"
