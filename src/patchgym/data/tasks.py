"""Rows of a dataset as tasks, so that every method shares one file format, order and digest."""

import json
import logging
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, Literal, get_args

from pydantic import Field, field_validator
from pydantic.json_schema import SkipJsonSchema

from patchgym.data import data_files, read_rows
from patchgym.data.columns import USUAL_PROMPTS, Column, Takes, shaped
from patchgym.errors import InputError
from patchgym.records import Split, Task, derive_seed
from patchgym.settings import Settings, suggest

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
    """Renames columns, as in `{prompt = "question"}` for data whose prompts are in `question`."""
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


def read_tasks(
    settings: DataSettings, takes: Takes, origins: set[str] | None = None
) -> Iterator[tuple[str, Task]]:
    """Each task, with the place of its row. `origins` gathers the tasks that training rows name."""
    seen: Counter[int] = Counter()
    trained, leaked = set(), 0
    for split, place, fields in _all_rows(settings):
        try:
            row = _renamed(fields, settings.columns)
            messages, columns = shaped(_gsm8k(row) if settings.preset else row, takes)
        except (ValueError, InputError) as error:
            raise InputError(f"{place}: {error}") from None
        asked = [turn["content"] for turn in messages if turn["role"] == "user"]
        # By content, so that a prompt has one id and one side of the split in any file.
        key = derive_seed(asked or columns.get("text") or columns.get("chosen"))
        seen[key] += 1
        if key < settings.eval_fraction * 2**63:
            split = "validation"
        question = derive_seed(key, columns.get("chosen"))  # new answers make a new pair
        if split == "train":
            trained.add(question)
            if origins is not None:
                origins.update(row[name] for name in _ORIGINS if isinstance(row.get(name), str))
        else:
            leaked += question in trained
        task = Task(
            id=f"{key:016x}" + (f"-{seen[key]}" if seen[key] > 1 else ""),
            kind="prompt",
            split=split,
            statement=asked[-1] if asked else "",
            messages=tuple(messages),
            columns=columns,
        )
        yield place, task
    if leaked:
        log.warning("%d held-out rows have a prompt that is also trained on", leaked)


def held_out_split(source: str) -> str | None:
    """The split to score on, if the dataset has one."""
    for split in HELD_OUT_SPLITS:
        with suppress(InputError):  # where the source itself is at fault, reading it says so
            data_files(source, split=split)
            return split
    return None


def _all_rows(settings: DataSettings) -> _Rows:
    if settings.rows is not None:
        yield from _given(settings.rows, "train", "data")
    elif settings.source:
        yield from _stored(settings.source, "train", settings.split)
    if settings.eval_rows is not None:
        yield from _given(settings.eval_rows, "validation", "eval_data")
    elif settings.eval_path:
        yield from _stored(settings.eval_path, "validation", held_out_split(settings.eval_path))


def _stored(source: str, split: Split, stored_split: str | None) -> _Rows:
    for row in read_rows(source, split=stored_split):
        if row.fields is None:
            raise InputError(f"{row.place}: {row.problem}")
        yield split, row.place, row.fields


def _given(rows: Iterable[Any], split: Split, name: str) -> _Rows:
    for number, fields in enumerate(rows):
        if not isinstance(fields, Mapping):
            kind = type(fields).__name__
            raise InputError(f"{name}[{number}] is a {kind}; pass a list of dicts or a Dataset")
        yield split, f"{name}[{number}]", fields


def _renamed(fields: Mapping[str, Any], renames: Mapping[Column, str]) -> dict[str, Any]:
    """Known columns in any letter case, and JSON's own types throughout. NaN is a missing value."""
    text = json.dumps(dict(fields), default=_as_json)
    plain = json.loads(text, parse_constant=lambda _: None)
    row = {_spelling(name): value for name, value in plain.items()}
    if len(row) < len(plain):
        raise ValueError(f"two of the columns {', '.join(plain)} differ only in spelling; drop one")
    folded = {name.strip().lower(): value for name, value in plain.items()}
    for ours, theirs in renames.items():
        if theirs.strip().lower() not in folded:
            raise ValueError(f"data.columns: there is no {theirs!r}; {suggest(theirs, plain)}")
        row[ours] = plain.get(theirs, folded[theirs.strip().lower()])
    return row


def _spelling(name: str) -> str:
    low = name.strip().lower()
    return low if low in get_args(Column) or low in USUAL_PROMPTS else name.strip()


def _as_json(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _gsm8k(row: dict[str, Any]) -> dict[str, Any]:
    worked, marker, number = str(row.get("answer")).rpartition("####")
    if not (marker and row.get("question")):
        raise ValueError("a GSM8K row has a question, and an answer that ends in #### and a number")
    return row | {
        "prompt": f"{row['question']}\nThink step by step, and end with #### and the number.",
        "completion": f"{re.sub('<<.*?>>', '', worked)}#### {number.strip()}",
        "answer": number.strip(),
    }
