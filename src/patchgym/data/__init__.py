"""Streams the rows of a dataset, wherever it is kept and however it was saved."""

from collections.abc import Iterator
from pathlib import Path

from patchgym.data.files import data_files
from patchgym.data.formats import DataRow, read_file

__all__ = ["DataRow", "data_files", "read_file", "read_rows"]


def read_rows(source: str | Path, *, split: str | None = None) -> Iterator[DataRow]:
    """`source` is a file, a folder of files or a hub name. A bad row never ends the stream."""
    for path in data_files(source, split=split):
        yield from read_file(path)
