"""Rows of a dataset as tasks, so that every method shares one file format, order and digest."""

import hashlib
import json
import logging
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from itertools import chain
from pathlib import Path
from typing import Any, Literal, get_args

from pydantic import Field, field_validator
from pydantic.json_schema import SkipJsonSchema

from patchgym.data import data_files, read_file
from patchgym.data.columns import Column, Takes, shaped
from patchgym.data.files import NoSuchSplit
from patchgym.errors import InputError
from patchgym.records import Split, Task, derive_seed
from patchgym.settings import Settings

log = logging.getLogger(__name__)

GSM8K = "openai/gsm8k/main"
HELD_OUT_SPLITS = ("validation", "test")
_ORIGINS = ("task_id", "task_cluster", "instance_id")  # as `export-data` and SWE datasets have them

_Rows = Iterator[tuple[Split, str, Mapping[str, Any]]]


class DataSettings(Settings):
    path: str | None = None
    """A JSON, JSON Lines, CSV or parquet file, a folder of them, or a hub name."""
    split: str | None = None
    """Which split of a folder or hub dataset to read."""
    eval_path: str | None = None
    """Held-out rows, in the same form. Of a dataset with splits, `validation` or else `test`."""
    eval_fraction: float = Field(0.0, ge=0, lt=1)
    """The share of prompts to hold out of `path`."""
    columns: dict[Column, str] = {}
    """Names columns, as in `{prompt = "question"}`, or `"meta.question"` for a nested one."""
    preset: Literal["gsm8k"] | None = None
    """Reads GSM8K's `question` and `answer`, from the hub unless `path` is set."""
    max_length: int = Field(2048, ge=2)
    """Tokens in a row. SFT cuts a longer one; a longer pair or prompt is dropped and counted."""
    rows: SkipJsonSchema[Any] = Field(None, exclude=True)
    """From Python only: dicts, for which `path` is then a mere label."""
    eval_rows: SkipJsonSchema[Any] = Field(None, exclude=True)
    """From Python only: dicts, in place of `eval_path`."""

    @field_validator("columns", mode="before")
    @classmethod
    def _ours_first(cls, columns: Any) -> Any:
        for name in columns if isinstance(columns, dict) else ():
            if name not in get_args(Column):
                raise ValueError(
                    f"{name!r} is not one of {', '.join(get_args(Column))}. Those are the keys, "
                    "and the names in your data are the values"
                )
        return columns

    @property
    def source(self) -> str | None:
        return self.path or (GSM8K if self.preset else None)


@dataclass
class Findings:
    """What reading has found out beside the tasks."""

    digest: str | None = None
    """Their `source_digest`."""
    origins: set[str] = field(default_factory=set)
    """The tasks that training rows name."""
    teachers: set[str] = field(default_factory=set)
    """The models that wrote them."""
    used: dict[tuple[str, str], None] = field(default_factory=dict)
    """What a column was read as, and its name in the data."""
    unused: Counter[str] = field(default_factory=Counter)
    """In how many rows."""


def read_tasks(
    settings: DataSettings, takes: Takes, findings: Findings | None = None
) -> Iterator[tuple[str, Task]]:
    """Each task, with the place of its row."""
    seen: dict[int, int] = {}
    findings, trained, leaked = findings or Findings(), set(), 0
    files = _files(settings)
    findings.digest = _digest(settings, files)
    for split, place, fields in _all_rows(settings, files):
        try:
            cells = _plain(fields)
            row = shaped(_gsm8k(cells) if settings.preset else cells, takes, settings.columns)
        except (ValueError, InputError, RecursionError) as error:
            raise InputError(f"{place}: {error}") from None
        findings.used |= dict.fromkeys(row.used.items())
        if row.unused:
            findings.unused.update(row.unused)
        columns, arguments = row.columns, row.template_arguments
        if "task_cluster" in cells and takes != "rollouts" and "text" not in columns:
            columns["tools"] = arguments.pop("tools", [])  # an episode, from `export-data`
        asked = [turn["content"] for turn in row.messages if turn["role"] == "user"]
        # By content, so that a prompt has one id and one side of the split in any file.
        key = derive_seed(asked or columns.get("text") or columns.get("chosen"))
        seen[key] = count = seen.get(key, 0) + 1
        if key < settings.eval_fraction * 2**63:
            split = "validation"
        # New answers make a new pair.
        question = hash((key, str(columns["chosen"]))) if takes == "pairs" else key
        if split == "train":
            trained.add(question)
            for name in _ORIGINS:
                if isinstance(cells.get(name), str):
                    findings.origins.add(cells[name])
            if "task_cluster" in cells and isinstance(cells.get("source_model"), str):
                findings.teachers.add(cells["source_model"])
        else:
            leaked += question in trained
        task = Task(
            id=f"{key:016x}" + (f"-{count}" if count > 1 else ""),
            kind="prompt",
            split=split,
            statement=asked[-1] if asked else "",
            messages=tuple(row.messages),
            columns=columns,
            template_arguments=arguments,
        )
        yield place, task
    if leaked:
        log.warning("%d held-out rows have a prompt that is also trained on", leaked)


def held_out_split(source: str, trained: str | None = None) -> str | None:
    """The split to score on, if the dataset has one. `test_sft` goes with `train_sft`."""
    variant = (trained or "").partition("_")[2]
    for split in (*(f"{kind}_{variant}" for kind in HELD_OUT_SPLITS if variant), *HELD_OUT_SPLITS):
        with suppress(NoSuchSplit):
            data_files(source, split=split)
            return split
    return None


def source_digest(settings: DataSettings) -> str | None:
    """Of the bytes that the rows are read from."""
    return _digest(settings, _files(settings))


def _digest(settings: DataSettings, files: dict[Split, list[Path]]) -> str | None:
    if settings.rows is not None or settings.eval_rows is not None:
        return None
    digest = hashlib.sha256()
    for split, paths in files.items():
        for path in paths:
            with path.open("rb") as file:
                digest.update(split.encode() + hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


def _files(settings: DataSettings) -> dict[Split, list[Path]]:
    files: dict[Split, list[Path]] = {"train": [], "validation": []}
    if settings.source and settings.rows is None:
        files["train"] = data_files(settings.source, split=settings.split)
    if settings.eval_path and settings.eval_rows is None:
        split = held_out_split(settings.eval_path, settings.split)
        files["validation"] = data_files(settings.eval_path, split=split)
    return files


def _all_rows(settings: DataSettings, files: dict[Split, list[Path]]) -> _Rows:
    given = (settings.rows, "data"), (settings.eval_rows, "eval_data")
    for (split, paths), (rows, name) in zip(files.items(), given, strict=True):
        if rows is not None:
            yield from _given(rows, split, name)
        for row in chain.from_iterable(map(read_file, paths)):
            if row.fields is None:
                raise InputError(f"{row.place}: {row.problem}")
            yield split, row.place, row.fields


def _given(rows: Iterable[Any], split: Split, name: str) -> _Rows:
    for number, fields in enumerate(rows):
        if not isinstance(fields, Mapping):
            kind = type(fields).__name__
            raise InputError(f"{name}[{number}] is a {kind}; pass a list of dicts or a Dataset")
        yield split, f"{name}[{number}]", fields


def _plain(fields: Mapping[str, Any]) -> dict[str, Any]:
    """JSON's own types throughout. NaN is a missing value."""
    return _DECODER.decode(_ENCODER.encode(dict(fields)))


def _as_json(value: Any) -> Any:
    if type(value).__name__ in ("NAType", "NaTType"):  # of pandas, which is not imported
        return None
    if isinstance(value, datetime):  # Arrow's JSON reader takes "2024-05-01" for one
        return str(value).removesuffix(" 00:00:00")
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return value.tolist() if hasattr(value, "tolist") else str(value)


_ENCODER = json.JSONEncoder(default=_as_json)
_DECODER = json.JSONDecoder(parse_constant=lambda _: None)


def _gsm8k(row: dict[str, Any]) -> dict[str, Any]:
    row = {name.strip().lower(): cell for name, cell in row.items()}
    worked, marker, number = str(row.get("answer")).rpartition("####")
    if not (marker and row.get("question")):
        raise ValueError("a GSM8K row has a question, and an answer that ends in #### and a number")
    return row | {
        "prompt": f"{row['question']}\nThink step by step, and end with #### and the number.",
        "completion": f"{re.sub('<<.*?>>', '', worked)}#### {number.strip()}",
        "answer": number.strip(),
    }
