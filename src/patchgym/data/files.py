"""Finds the files of a dataset, on this machine or on the Hugging Face hub."""

import logging
import re
from collections.abc import Callable, Iterable
from itertools import chain
from pathlib import Path, PurePosixPath

from patchgym.errors import InputError, describe, without_credentials

log = logging.getLogger(__name__)

_DATA_FILE = re.compile(r"\.(parquet|arrow|feather|(jsonl?|ndjson|csv|tsv)(\.gz)?)$", re.IGNORECASE)
_IGNORED = re.compile(
    r"/\.|/__[^/]*/|/(config|state|dataset_(infos?|dict))\.json$|/cache-[0-9a-f_]+(of_\d+)?\.arrow$"
)
_HUB_NAME = re.compile(r"(?P<name>\w[\w.-]*/\w[\w.-]*)(/(?P<folder>[^@]+))?(@(?P<revision>.+))?")
_KEYWORDS = {
    "train": ("train", "training"),
    "test": ("test", "testing", "eval", "evaluation"),
    "validation": ("validation", "valid", "dev", "val"),
}
_KEYWORD = re.compile(
    rf"(?<![a-z])({'|'.join(chain(*_KEYWORDS.values()))})"
    r"(_(?!part|shard|chunk|split|batch)[a-z]{2,})?(?![a-z])",
    re.IGNORECASE,
)
_SHARD = re.compile(r"data/(\w+)-\d{5}-of-\d{5}[^/]*")


def data_files(source: str | Path, *, split: str | None = None) -> list[Path]:
    """Without `split`, a dataset with splits gives the first of train, test and validation."""
    path = Path(source).expanduser()
    if path.is_file():
        return [path]
    if path.is_dir():
        names = [file.relative_to(path).as_posix() for file in path.rglob("*") if file.is_file()]
        files = _choose(names, split, str(source))
        if "README.md" in names and len({PurePosixPath(name).name for name in files}) < len(files):
            _refuse_subsets(files, str(source))  # a copy of a hub dataset
        return [path / name for name in files]
    hub = _HUB_NAME.fullmatch(str(source))
    if hub is None or _DATA_FILE.search(path.name) or Path(path.parts[0]).is_dir():
        raise InputError(
            f"there is no file or folder at {without_credentials(str(source))}; "
            "name a dataset's file, its folder, or its hub name as owner/name"
        )
    return _download(hub["name"], hub["folder"] or "", hub["revision"], split)


class NoSuchSplit(InputError):
    pass


def _choose(names: Iterable[str], split: str | None, source: str) -> list[str]:
    names = sorted(names)
    files = [name for name in names if _DATA_FILE.search(name) and not _IGNORED.search(f"/{name}")]
    if not files:
        raise InputError(f"{source} holds no JSON, JSON Lines, parquet, Arrow or CSV file")
    splits = _splits(files, by_folder="dataset_dict.json" in names)
    if split:
        chosen = [name for part in split.split("+") for name in _named(part, splits, files, source)]
    elif splits:
        usual = (kind for kind in _KEYWORDS if any(name.startswith(kind) for name in splits))
        chosen = _named(next(usual, ""), splits, files, source)
        if others := [name for name in files if name not in chosen]:
            log.warning("%s: reading %s, and not %s", source, _some(chosen), _some(others))
    else:
        chosen = files
    stems = {_DATA_FILE.sub("", name): name for name in reversed(chosen)}
    if copies := [name for name in chosen if name not in stems.values()]:
        log.warning("%s: not reading %s, a copy in another format", source, _some(copies))
    return [name for name in chosen if name not in copies]


def _splits(files: list[str], by_folder: bool) -> dict[str, list[str]]:
    """By the rules of `datasets`: names of shards, or else of folders, or else of files."""
    rules: list[Callable[[str], str | None]] = [
        lambda name: name.partition("/")[0] if by_folder else None,
        lambda name: found[1] if (found := _SHARD.fullmatch(name)) else None,
        lambda name: _keyword_in(name.rpartition("/")[0]),
        lambda name: _keyword_in(_DATA_FILE.sub("", name.rpartition("/")[2])),
    ]
    splits: dict[str, list[str]] = {}
    for rule in rules:
        for name in files:
            if split := rule(name):
                splits.setdefault(canonical_split(split), []).append(name)
        if splits:
            break
    return splits


def _keyword_in(name: str) -> str | None:
    """`datasets` would join `train_sft` and `train_prefs`, which here are two splits."""
    found = _KEYWORD.search(name)
    return found[0] if found else None


def canonical_split(split: str) -> str:
    word, mark, variant = split.lower().partition("_")
    return next((kind for kind in _KEYWORDS if word in _KEYWORDS[kind]), word) + mark + variant


def _named(split: str, splits: dict[str, list[str]], files: list[str], source: str) -> list[str]:
    """A split by its name, by the start of it, or else the files that have this word."""
    word = re.compile(rf"(?<![a-z]){re.escape(split)}(?![a-z])", re.IGNORECASE)
    wanted = canonical_split(split)
    close = [wanted] if wanted in splits else [name for name in splits if name.startswith(wanted)]
    if len(close) > 1:
        raise InputError(
            f"{source} has the splits {', '.join(splits)}; choose with data.split or --split, "
            f"as in {close[0]}, or join them, as in {'+'.join(close[:2])}"
        )
    among = splits[close[0]] if close else files
    # `dev` is a name of `validation`, unless the dataset has both.
    chosen = list(filter(word.search, among)) if split != wanted or not close else among
    if not (chosen or close):
        raise NoSuchSplit(f"{source} has no split {split!r}; its files are {_some(files)}")
    return chosen or among


def _refuse_subsets(files: list[str], source: str) -> None:
    subsets = sorted({str(PurePosixPath(file).parent) for file in files})
    if len(subsets) > 1:
        raise InputError(
            f"{source} keeps data in the folders {_some(subsets)}; "
            f"choose one, as in {source}/{subsets[-1]}"
        )


def _some(names: list[str]) -> str:
    return ", ".join(names[:8]) + (f" and {len(names) - 8} more" if names[8:] else "")


def _download(name: str, folder: str, revision: str | None, split: str | None) -> list[Path]:
    """The hub's own client caches and resumes; `datasets` would import torch."""
    from huggingface_hub import HfApi

    try:
        hub = HfApi()
        dataset = hub.dataset_info(name, revision=revision, timeout=30)
        listed = (PurePosixPath(file.rfilename) for file in dataset.siblings or ())
        files = _choose((str(file) for file in listed if file.is_relative_to(folder)), split, name)
        if not folder:
            _refuse_subsets(files, name)
        return [
            Path(hub.hf_hub_download(name, file, repo_type="dataset", revision=dataset.sha))
            for file in files
        ]
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"{name} is no file or folder, and the hub did not give it: "
            f"{describe(error).splitlines()[0]}. Check the name, set HF_TOKEN for a private "
            "dataset, or download it and name its folder"
        ) from error
