"""Git repositories that a test writes, commit by commit."""

import os
import subprocess

from support.sample_repo import write_files


class Repository:
    def __init__(self, path, files, day=None):
        self.path, self.day = path, day
        path.mkdir(parents=True)
        self.git("init", "-b", "main")
        self.first = self.commit("Start", files)

    def git(self, *arguments):
        env = {**os.environ, "GIT_CONFIG_GLOBAL": "/dev/null"}
        if self.day:
            env["GIT_COMMITTER_DATE"] = f"{self.day}T12:00:00Z"
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        command = ["git", "-C", self.path, *identity, *arguments]
        return subprocess.run(command, env=env, check=True, capture_output=True).stdout.decode()

    def commit(self, message, files):
        """A pair of texts replaces the first by the second."""
        for name, text in files.items():
            if isinstance(text, tuple):
                before = (self.path / name).read_text()
                assert text[0] in before
                text = before.replace(*text)
            write_files(self.path, {name: text})
        self.git("add", "-A")
        self.git("commit", "--allow-empty", "-m", message)
        return self.head

    def merge(self, branch, message, into="main"):
        self.git("checkout", into)
        self.git("merge", "--no-ff", "-m", message, branch)
        return self.head

    @property
    def head(self):
        return self.git("rev-parse", "HEAD").strip()
