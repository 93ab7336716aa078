"""Git repositories on this machine: a user's folder, or the cache's one bare clone of a URL."""

import fcntl
import logging
import os
from pathlib import Path

from patchgym.environments.cache import cached, key_of
from patchgym.environments.tools import run_tool
from patchgym.errors import InputError, without_credentials

log = logging.getLogger(__name__)

_BRANCHES_AND_TAGS = ("+refs/heads/*:refs/heads/*", "+refs/tags/*:refs/tags/*")


def git(*arguments: str | Path, failure: str | None) -> bytes:
    command = ["git", "-c", "core.fsmonitor=false", *arguments]
    return run_tool(command, failure=failure, env={"GIT_TERMINAL_PROMPT": "0"}).stdout


def repository_in(folder: Path) -> Path:
    """Git would also take any folder inside a repository, and mean the whole of it."""
    if (folder / ".git").exists():
        return folder / ".git"
    if (folder / "HEAD").is_file() and (folder / "objects").is_dir():
        return folder
    raise InputError(f"{folder} has no git history; name the top folder of a git repository")


def resolve(repository: Path, ref: str) -> str | None:
    """The commit that a branch, tag or hash stands for."""
    asked = ("rev-parse", "-q", "--verify", f"{ref}^{{commit}}")
    return git(f"--git-dir={repository}", *asked, failure=None).decode().strip() or None


def clone_of(url: str, ref: str) -> Path:
    """Fetches only if the clone lacks `ref`. The URL is not written down: it may hold a token."""
    failure = f"cannot fetch {url}"
    clone = cached(
        "repositories",
        key_of(without_credentials(url)),
        lambda draft: git("init", "--bare", "--template=", draft, failure=failure),
    )
    with (clone / "fetching").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        fetch = (f"--git-dir={clone}", "fetch", "--no-write-fetch-head", "--update-shallow", "--")
        if not resolve(clone, ref):
            log.info("fetching %s", without_credentials(url))
            git(*fetch, url, *_BRANCHES_AND_TAGS, failure=failure)
            if not resolve(clone, ref):  # a commit on no branch, as that of a pull request
                git(*fetch, url, f"{ref}:refs/asked/{ref}", failure=None)
    return clone


def check_out(repository: Path, commit: str, folder: Path, failure: str) -> None:
    """Through a clone, so that no filter or hook in the repository's own configuration runs."""
    origin = os.fspath(repository)
    git("clone", "-q", "--shared", "--no-checkout", "--template=", origin, folder, failure=failure)
    git("-C", folder, "-c", "core.autocrlf=false", "checkout", "-q", commit, "--", failure=failure)
