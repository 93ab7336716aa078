import subprocess
import sys
import tempfile

from patchgym.files import scratch_folder

KILLED = """
import os
from patchgym.files import scratch_folder

with scratch_folder() as folder:
    (folder / "abandoned").touch()
    os.kill(os.getpid(), 9)
"""


def test_what_a_killed_process_left_is_removed_and_what_is_in_use_is_not(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", None)
    with scratch_folder() as in_use:
        subprocess.run([sys.executable, "-c", KILLED])
        [abandoned] = tmp_path.rglob("abandoned")
        with scratch_folder():
            assert in_use.exists() and not abandoned.exists()
    assert not list(tmp_path.iterdir())
