"""Finds the files of a dataset, on this machine or on the Hugging Face hub."""

import logging
import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from patchgym.errors import InputError, describe, without_credentials

log = logging.getLogger(__name__)

_DATA_FILE = re.compile(r"\.(parquet|arrow|(jsonl?|ndjson|csv|tsv)(\.gz)?)$", re.IGNORECASE)
_METADATA = {"dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json"}
_HUB_NAME = re.compile(r"(?P<name>\w[\w.-]*/\w[\w.-]*)(/(?P<folder>[^@]+))?(@(?P<revision>.+))?")
_USUAL_SPLITS = ("train", "test", "validation", "dev")


def data_files(source: str | Path, *, split: str | None = None) -> list[Path]:
    """Without `split`, a dataset with splits gives the first of train, test, validation, dev."""
    path = Path(source).expanduser()
    if path.is_file():
        return [path]
    if path.is_dir():
        names = (file.relative_to(path).as_posix() for file in path.rglob("*") if file.is_file())
        return [path / name for name in _choose(names, split, str(source))]
    hub = _HUB_NAME.fullmatch(str(source))
    if hub is None or _DATA_FILE.search(path.name) or Path(path.parts[0]).is_dir():
        raise InputError(
            f"there is no file or folder at {without_credentials(str(source))}; "
            "name a dataset's file, its folder, or its hub name as owner/name"
        )
    return _download(hub["name"], hub["folder"] or "", hub["revision"], split)


def _choose(names: Iterable[str], split: str | None, source: str) -> list[str]:
    files = sorted(
        name
        for name in names
        if _DATA_FILE.search(name)
        and PurePosixPath(name).name not in _METADATA
        and "/." not in f"/{name}"
    )
    if not files:
        raise InputError(f"{source} holds no JSON, JSON Lines, parquet, Arrow or CSV file")
    present = [usual for usual in _USUAL_SPLITS if _of_split(files, usual)]
    if split is None and len(present) < 2:
        return files
    chosen = _of_split(files, split or present[0])
    if not chosen:
        raise InputError(f"{source} has no split {split!r}; its files are {', '.join(files[:10])}")
    if split is None:
        log.warning("%s has the splits %s; reading %s", source, ", ".join(present), present[0])
    return chosen


def _of_split(files: list[str], split: str) -> list[str]:
    word = re.compile(rf"(?<![a-z]){re.escape(split)}(?![a-z])", re.IGNORECASE)
    return [name for name in files if word.search(name)]


def _download(name: str, folder: str, revision: str | None, split: str | None) -> list[Path]:
    """The hub's own client caches and resumes; `datasets` would import torch."""
    from huggingface_hub import HfApi

    try:
        hub = HfApi()
        dataset = hub.dataset_info(name, revision=revision, timeout=30)
        listed = (PurePosixPath(file.rfilename) for file in dataset.siblings or ())
        files = _choose((str(file) for file in listed if file.is_relative_to(folder)), split, name)
        subsets = sorted({str(PurePosixPath(file).parent) for file in files})
        if len(subsets) > 1 and not folder:
            raise InputError(
                f"{name} keeps data in the folders {', '.join(subsets[:10])}; "
                f"choose one, as in {name}/{subsets[-1]}"
            )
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
