"""Fills in the submodules of a checkout, and names those that it cannot."""

import logging
import os
import posixpath
import re
from functools import cache
from pathlib import Path

from patchgym.environments.git import check_out, clone_of, git, resolve
from patchgym.errors import PatchgymError, without_credentials

log = logging.getLogger(__name__)

# The source chooses this URL, so it may name no folder of this machine and no helper program.
_REMOTE = re.compile(r"(https?|ssh|git)://\w.*|\w[\w.-]*@\w[\w.-]*:.*")
_unreachable: set[str] = set()  # so that each commit of a history does not wait for it again


def add_submodules(checkout: Path, repository: Path, url: str | None) -> bool:
    """Whether all are there now.

    Only a source that was given by its `url` reaches the network. A folder has its own copies.
    """
    whole = True
    for path, (name, stated) in _declared(checkout).items():
        entry = git("-C", checkout, "ls-files", "--stage", "--", f":(literal){path}", failure=None)
        if not entry.startswith(b"160000 "):
            continue  # it has been removed, or made an ordinary folder
        commit, origin = entry.split()[1].decode(), _origin(stated, url)
        if inner := _find(repository, name, path, origin, commit):
            check_out(inner, commit, checkout / path, f"cannot check out the submodule {path}")
            whole &= add_submodules(checkout / path, inner, origin)
        else:
            _warn(path, stated)
            whole = False
    return whole


def name_missing(folder: Path) -> None:
    for path, (_, stated) in _declared(folder).items():
        if (folder / path).is_dir() and not any((folder / path).iterdir()):
            _warn(path, stated)


def _declared(folder: Path) -> dict[str, tuple[str, str]]:
    """Path -> name and URL."""
    if not (folder / ".gitmodules").is_file():
        return {}
    listing = git("config", "--file", folder / ".gitmodules", "--null", "--list", failure=None)
    values = dict(item.partition("\n")[::2] for item in os.fsdecode(listing).split("\0"))
    return {
        path: (found[1], values.get(f"submodule.{found[1]}.url", ""))
        for key, path in values.items()
        if (found := re.fullmatch(r"submodule\.(.+)\.path", key))
        and all(part not in ("", "..") for part in f"{found[1]}/{path}".split("/"))
    }


def _origin(stated: str, parent: str | None) -> str | None:
    if parent and stated.startswith(("./", "../")):
        host, path = re.findall(r"(\w+://[^/]*|[^:]*:)(.*)", parent)[0]
        return host + posixpath.normpath(posixpath.join(path, stated))
    return stated if parent and _REMOTE.fullmatch(stated) else None


def _find(repository: Path, name: str, path: str, origin: str | None, commit: str) -> Path | None:
    """A repository that has the commit."""
    places = [repository / "modules" / name, repository.parent / path / ".git"]
    if origin:
        try:
            places = [] if origin in _unreachable else [clone_of(origin, commit)]
        except PatchgymError as error:
            _unreachable.add(origin)
            log.warning("%s", error)
    return next((place for place in places if place.exists() and resolve(place, commit)), None)


@cache
def _warn(path: str, url: str) -> None:
    log.warning(
        "the submodule %s (%s) is missing, so tests that need it are left out. "
        "Run `git submodule update --init --recursive` in a clone, and give that folder",
        *(path, without_credentials(url)),
    )
