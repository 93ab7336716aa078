"""Fetches a clean tree from a folder, a git URL or PyPI, and keeps it by content."""

import hashlib
import logging
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from packaging.utils import canonicalize_name

from patchgym.environments.cache import cached, key_of
from patchgym.environments.git import check_out, clone_of, git, repository_in, resolve
from patchgym.environments.releases import unpack_release
from patchgym.environments.submodules import add_submodules, name_missing
from patchgym.errors import InputError, without_credentials
from patchgym.progress import JOURNAL_START

log = logging.getLogger(__name__)

MAX_TREE_BYTES = 2**30
FORMS = "a folder or a git URL (with @branch, @tag or @commit if you like), or pypi:name==version"
EMPTY = "empty:"  # the source of tasks that carry all their files

_TASKS_START = b'{"patchgym": "tasks"'
_PYPI = re.compile(r"pypi:\s*([a-z0-9][\w.-]*)\s*==\s*([a-z0-9][\w.!+-]*)\s*", re.IGNORECASE)
_GIT = re.compile(
    r"(?:git\+)?(?P<url>(?:(?:https?|ssh|git|file)://[^/]*/|\w[\w.-]*@\w[\w.-]*:)[^@]+)"
    r"(?:@(?P<ref>\w[\w./+-]*))?"
)
_AT_REF = re.compile(r"(?P<folder>.+)@(?P<ref>\w[\w./+~^-]*)", re.DOTALL)
# A password with a bare slash or blank in it, which no pattern could tell from the URL's path.
_LOOSE_PASSWORD = re.compile(r"://[^/@\[:]*:(?!\d*/)[^/@]*[/\s].*@")
# History, bytecode, backups and built copies all hold the code as it was before the bug.
_NEVER = {".git", ".hg", ".svn", "__pycache__", ".tox", ".nox", ".eggs", "htmlcov"}
_BUILT = re.compile(
    r"build/(lib|bdist)[^/]*/|docs?/_build/|dist/[^/]+\.(whl|egg|tar\.gz|zip)$"
    r"|.*\.py([co]|~|\.bak|\.orig|\.swp)$"
)
# A folder that has these is a virtual environment, a cache, or one of our runs.
_MARKERS = (["pyvenv.cfg"], ["conda-meta"], ["CACHEDIR.TAG"], ["run.json", "episodes.jsonl"])


@dataclass(frozen=True)
class Tree:
    path: Path
    digest: str


class Revision(NamedTuple):
    place: str
    """The folder, or the URL without credentials. `place@commit` is a source."""
    repository: Path
    commit: str


def fetch_source(source: str) -> tuple[str, Tree]:
    """A spelling that means the same from any folder on any later day, and its tree.

    Credentials in a URL serve this one fetch.
    """
    pinned = _pinned(source)
    return without_credentials(pinned), clean_tree(pinned)


def _pinned(source: str) -> str:
    if source == EMPTY:
        return source
    if _LOOSE_PASSWORD.search(source):
        raise InputError("the source's URL has a slash or blank in its password; percent-encode it")
    if match := _PYPI.fullmatch(source):
        return f"pypi:{canonicalize_name(match[1])}=={match[2]}"
    if match := _GIT.fullmatch(source):
        url, ref = match["url"], match["ref"] or "HEAD"
        if re.fullmatch(r"[0-9a-f]{40}", ref):
            return f"{url}@{ref}"
        listing = git("ls-remote", "--", url, ref, f"{ref}^{{}}", failure=f"cannot reach {url}")
        commits = dict(line.split()[::-1] for line in listing.decode().splitlines())
        names = (f"refs/tags/{ref}^{{}}", f"refs/tags/{ref}", f"refs/heads/{ref}", ref)
        return f"{url}@{next((commits[name] for name in names if name in commits), ref)}"
    if match := _folder_at_ref(source):
        folder = _folder(match["folder"])
        return f"{folder}@{_commit_in(repository_in(folder), match['ref'], str(folder))}"
    return str(_folder(source))


def _folder_at_ref(source: str) -> re.Match[str] | None:
    """A folder may itself have an @ in its name."""
    return None if os.path.isdir(os.path.expanduser(source)) else _AT_REF.fullmatch(source)


def fetch_history(source: str) -> Revision:
    """The commit that the source names, by default its head, in a repository on this machine."""
    pinned = _pinned(source)
    if pinned == EMPTY or _PYPI.fullmatch(pinned):
        raise InputError(f"{pinned} has no git history; name the project's repository")
    if not (_GIT.fullmatch(pinned) or _folder_at_ref(pinned)):
        pinned += "@HEAD"
    place, _, ref = pinned.rpartition("@")
    repository = clone_of(place, ref) if _GIT.fullmatch(pinned) else repository_in(Path(place))
    place = without_credentials(place)
    return Revision(place, repository, _commit_in(repository, ref, place))


def _commit_in(repository: Path, ref: str, place: str) -> str:
    if commit := resolve(repository, ref):
        return commit
    raise InputError(f"cannot check out {ref} of {place}; name a branch, tag or commit that it has")


def source_name(source: str) -> str:
    if match := _PYPI.fullmatch(source):
        return canonicalize_name(match[1])
    place = match[1] if (match := _GIT.fullmatch(source) or _folder_at_ref(source)) else source
    name = re.split(r"[/:]", place.rstrip("/:"))[-1].removesuffix(".git")
    return "-".join(name.split())  # it starts each task's id, which is typed in commands


def clean_tree(source: str, digest: str | None = None) -> Tree:
    """The source's files. With a `digest`, exactly those files, from the cache if it has them."""
    if digest and re.fullmatch(r"[0-9a-f]{64}", digest) and cached("trees", digest).is_dir():
        return Tree(cached("trees", digest), digest)
    pinned = _pinned(source)
    if _PYPI.fullmatch(source):
        tree = _fetched(pinned, submodules=False)
    elif _GIT.fullmatch(source) or _folder_at_ref(source):
        tree = _fetched(pinned, submodules=not digest)  # tasks may have been made without them
        if digest and tree.digest != digest:
            tree = _fetched(pinned, submodules=True)
    elif source == EMPTY:
        tree = _keep(Path(), [])
    else:
        tree = _keep(Path(pinned), list(_unignored(Path(pinned))))
    if digest and tree.digest != digest:
        raise InputError(
            f"{without_credentials(source)} has changed since these tasks were made from it. "
            "Put it back as it was, or make the tasks again"
        )
    return tree


def _folder(source: str) -> Path:
    shown = without_credentials(source)
    if source.lower().startswith("pypi:"):
        raise InputError(f"{shown}: name one release, as in pypi:toolz==1.2.0")
    if not source or not os.path.isdir(os.path.expanduser(source)):
        raise InputError(f"there is no folder {shown!r}. A source is {FORMS}")
    return Path(source).expanduser().resolve()


def _fetched(source: str, *, submodules: bool) -> Tree:
    def fetch(draft: Path) -> None:
        with tempfile.TemporaryDirectory(dir=draft) as scratch:
            root, whole = Path(scratch), True
            if source.startswith("pypi:"):
                log.info("fetching %s", source)
                root = unpack_release(source.removeprefix("pypi:"), root)
            else:
                whole = _clone(source, root, submodules=submodules)
            tree = _keep(root, [path.relative_to(root) for path in root.rglob("*")])
        if not whole:
            raise _Incomplete(tree)
        (draft / "digest").write_text(tree.digest)

    key = key_of(without_credentials(source), *["submodules"] * submodules)
    try:
        digest = (cached("sources", key, fetch) / "digest").read_text()
    except _Incomplete as incomplete:
        return incomplete.args[0]
    if not cached("trees", digest).is_dir():  # part of the cache was deleted
        shutil.rmtree(cached("sources", key))
        return _fetched(source, submodules=submodules)
    return Tree(cached("trees", digest), digest)


class _Incomplete(Exception):
    """Carries a tree that lacks a submodule past the cache, so that it is looked for again."""


def _clone(source: str, scratch: Path, *, submodules: bool) -> bool:
    """Whether it has all that was asked for."""
    place, repository, commit = fetch_history(source)
    check_out(repository, commit, scratch, f"cannot check out {commit} of {place}")
    url = source.rpartition("@")[0] if _GIT.fullmatch(source) else None
    return not submodules or add_submodules(scratch, repository, url)


def _unignored(folder: Path) -> Iterator[Path]:
    """The files that git would not ignore, also where the folder is no repository."""
    failure = f"git cannot list the files of {folder}"
    name_missing(folder)
    with tempfile.TemporaryDirectory() as scratch:
        history = folder / ".git"
        if not history.exists():
            history = Path(scratch)
            git("init", "--bare", "--template=", history, failure=failure)
        place = ("-C", str(folder), f"--git-dir={history}", f"--work-tree={folder}")
        listing = git(*place, "ls-files", "-z", "-co", "--exclude-standard", failure=failure)
    for name in filter(None, os.fsdecode(listing).split("\0")):
        if (folder / name).is_dir() and not (folder / name).is_symlink():  # a submodule
            yield from (name / inner for inner in _unignored(folder / name))
        else:
            yield Path(name)


def _keep(root: Path, names: list[Path]) -> Tree:
    """Copy these files into the cache, under the digest of their names, modes and bytes."""
    marked = {
        folder
        for folder in {parent for name in names for parent in name.parents[:-1]}
        if any(all((root / folder / name).exists() for name in marker) for marker in _MARKERS)
    }
    kept = sorted(
        name
        for name in set(names)
        if _NEVER.isdisjoint(name.parts)
        and marked.isdisjoint(name.parents)
        and not _BUILT.match(name.as_posix())
        and _is_own_file(root, name)
        and not _starts_with(root / name, _TASKS_START, JOURNAL_START)  # they hold every fix
    )
    if sum((root / name).lstat().st_size for name in kept) > MAX_TREE_BYTES:
        raise InputError(f"{root} holds more than 1 GiB; list its data in a .gitignore file")
    digest = hashlib.sha256()
    for name in kept:
        path = root / name
        kind = "link" if path.is_symlink() else "x" if path.stat().st_mode & 0o100 else "file"
        content = os.fsencode(path.readlink()) if kind == "link" else path.read_bytes()
        digest.update(os.fsencode(f"{name}\0{kind}\0") + hashlib.sha256(content).digest())

    def copy(draft: Path) -> None:
        for name in kept:
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(root / name, draft / name, follow_symlinks=False)

    return Tree(cached("trees", digest.hexdigest(), copy), digest.hexdigest())


def _is_own_file(root: Path, name: Path) -> bool:
    """A regular file, or a relative link that stays inside the tree."""
    path = root / name
    if not path.is_symlink():
        return path.is_file()
    inside = Path(os.path.realpath(path)).is_relative_to(root.resolve())
    return inside and not path.readlink().is_absolute()


def is_tasks_file(path: Path) -> bool:
    return _starts_with(path, _TASKS_START)


def _starts_with(path: Path, *starts: bytes) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(max(map(len, starts))).startswith(starts)
