"""A run folder: the recipe, and three hash-chained logs that commits tie together."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Literal

from patchgym.errors import InputError
from patchgym.runs import chain
from patchgym.runs.chain import Mark

FORMAT = 1
LOGS = ("events", "metrics", "episodes")

Kind = Literal["train", "eval"]
Commit = dict[str, Mark]
LogRecord = dict[str, Any]

# What the runs of release 0.1 do not say of their algorithms.
_IMPLIED: dict[str, dict[str, Any]] = {
    "grpo": {"gate": ["success", "mixed_groups", "advantages"]},
    "ppo": {"gate": ["success", "mixed_steps"], "head": "both"},
    "reward": {"head": "scalar"},
}


class RunFolder:
    """Reads a run, also while it is being written. `RunWriter` adds to it."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.tasks_path = self.path / "tasks.jsonl"
        self.model_path = self.path / "model"
        self.checkpoints_path = self.path / "checkpoints"
        stored, header = _read_header(self.path)
        self.root = hashlib.sha256(stored).hexdigest()
        self.kind: Kind = header["kind"]
        self.recipe: dict[str, Any] = header["recipe"]

    @staticmethod
    def exists(path: str | Path) -> bool:
        return (Path(path) / "run.json").is_file()

    def events(self, kind: str | None = None) -> list[LogRecord]:
        """Events of one kind, or all but the folder's own `commit` and `rewound`."""
        rows = self._live("events")
        if kind is None:
            return [row for row in rows if row.get("kind") not in ("commit", "rewound")]
        return [row for row in rows if row.get("kind") == kind]

    def latest_recipe(self) -> dict[str, Any]:
        """`recipe`, as resumes have changed it."""
        for event in self.events("recipe_changed")[-1:]:
            if not isinstance(event.get("recipe"), dict):
                raise self._damaged("events", event["n"])
            return dict(event["recipe"])
        return self.recipe

    def algorithm(self) -> LogRecord:
        """Its `head` and `gate` conditions, so that no reader has to load it."""
        started = next(iter(self.events("started")), {})
        implied = _IMPLIED.get(str(self.recipe.get("algorithm")), {})
        return {"head": "tokens", "gate": [], **implied, **started}

    def metric_rows(self) -> list[LogRecord]:
        return list(self._live("metrics"))

    def episodes(self, *, outcomes: bool = True) -> list[LogRecord]:
        """Without `outcomes`, only each episode's headline is parsed, which is far quicker."""
        return list(self._live("episodes", outcomes))

    def history(self, log: str, outcomes: bool = True) -> Iterator[LogRecord]:
        """Every record of a log, the void ones too."""
        for number, line in enumerate(chain.lines(self.log_path(log)), 1):
            yield self.parse(log, number, line if outcomes else headline(line))

    def void(self, log: str) -> set[int]:
        """The numbers of the records that a resume has taken back."""
        numbers: set[int] = set()
        for number, line in enumerate(chain.lines(self.log_path("events")), 1):
            if b'"kind":"rewound"' in line:
                event = self.parse("events", number, line)
                try:
                    first, last = event["void"][log]
                    # A record takes more than a byte, which bounds a damaged range.
                    numbers.update(range(first, min(last, self.log_path(log).stat().st_size) + 1))
                except (KeyError, TypeError, ValueError):
                    raise self._damaged("events", number) from None
        return numbers

    def parse(self, log: str, number: int, line: bytes) -> LogRecord:
        try:
            row = json.loads(line)
        except (ValueError, RecursionError):
            row = None
        if not isinstance(row, dict) or not isinstance(row.get("n"), int):
            raise self._damaged(log, number)
        return row

    def log_path(self, log: str) -> Path:
        return self.path / f"{log}.jsonl"

    def walk(self, log: str) -> chain.Walk:
        return chain.walk(self.log_path(log), first_hash(self.root, log))

    def head(self) -> Commit:
        """The last commit. It lies outside the logs, so that a log's lost tail is noticed."""
        path = self.path / "head.json"
        try:
            return as_commit(json.loads(path.read_bytes()))
        except (FileNotFoundError, ValueError):
            raise InputError(f"{path} is missing or damaged; restore it from a copy") from None

    def vouches_for(self, checkpoint: Path, state: LogRecord) -> bool:
        """Whether this is the state that the checkpoint's event holds, if that holds one."""
        name = checkpoint.relative_to(self.path).as_posix()
        events = [row for row in self.history("events") if row.get("folder") == name]
        return not events or events[-1].get("state", state) == state

    def _live(self, log: str, outcomes: bool = True) -> Iterator[LogRecord]:
        void = self.void(log)
        return (row for row in self.history(log, outcomes) if row["n"] not in void)

    def _damaged(self, log: str, number: int) -> InputError:
        return InputError(
            f"{self.log_path(log)}, line {number}: the record is damaged; "
            "`patchgym verify` tells more"
        )


def headline(line: bytes) -> bytes:
    """An episode's line without its outcome, which is written last for this purpose."""
    end = line.find(b',"outcome":')
    return line if end < 0 else line[:end] + b"}"


def first_hash(root: str, log: str) -> str:
    return hashlib.sha256(f"{root}/{log}".encode()).hexdigest()


def as_commit(value: Any) -> Commit:
    """Raises ValueError for anything but a mark in each log."""
    try:
        commit = {log: Mark(records=value[log]["records"], hash=value[log]["hash"]) for log in LOGS}
    except (KeyError, TypeError) as error:
        raise ValueError("not a commit") from error
    if not all(isinstance(mark["records"], int) for mark in commit.values()):
        raise ValueError("not a commit")
    return commit


def file_digests(base: Path, paths: Iterable[Path] | None = None) -> dict[str, str]:
    """The SHA-256 of each file under `base`, or of these, by its path relative to `base`."""
    files = [path for path in sorted(base.rglob("*") if paths is None else paths) if path.is_file()]

    def digest(path: Path) -> tuple[str, str]:
        with path.open("rb") as file:
            found = hashlib.file_digest(file, "sha256").hexdigest()
        return path.relative_to(base).as_posix(), found

    with ThreadPoolExecutor() as threads:  # each rank writes a file of gigabytes
        return dict(threads.map(digest, files))


def _read_header(folder: Path) -> tuple[bytes, dict[str, Any]]:
    path = folder / "run.json"
    if not path.is_file():
        raise InputError(
            f"{folder} is not a run folder: it has no run.json. "
            "Name the --out folder of `train`, `demo` or `eval`"
        )
    stored = path.read_bytes()
    try:
        header = json.loads(stored)
        if header["format"] > FORMAT:
            raise InputError(
                f"{folder} has format {header['format']}, and this patchgym reads up to "
                f"{FORMAT}; upgrade patchgym"
            )
        if header["kind"] in ("train", "eval") and isinstance(header["recipe"], dict):
            return stored, header
    except (ValueError, KeyError, TypeError):
        pass
    raise InputError(f"{path} is damaged; restore it from a copy")
