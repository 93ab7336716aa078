"""Reads one file row by row, in bounded memory. Content tells the format, except for CSV."""

import csv
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterable, Iterator
from itertools import chain, count, islice
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from pydantic_core import PydanticSerializationError, to_json

from patchgym.errors import describe
from patchgym.files import encoding_of

MAX_ROW_CHARS = 64 * 2**20
_TOO_LONG = f"the row is longer than {MAX_ROW_CHARS >> 20} million characters"
_WRAPPERS = ("data", "rows", "instances")
_BETWEEN_ROWS = re.compile(r"[\s,\[\]\ufeff]*")
_FIRST_KEY = re.compile(r'\{\s*("[^"\\]*")')


class DataRow(NamedTuple):
    """Either `fields` or the `problem` that kept them from being read."""

    place: str
    fields: dict[str, Any] | None
    problem: str | None = None


def read_file(path: Path) -> Iterator[DataRow]:
    with path.open("rb") as file:
        magic = file.read(4)
    try:
        if magic in (b"PAR1", b"ARRO", b"\xff\xff\xff\xff"):
            yield from _columnar(path, magic)
        elif magic == b"PK\x03\x04":
            yield DataRow(
                str(path), None, "it is an archive or a workbook; unpack it or save as CSV"
            )
        else:
            with _open_text(path, zipped=magic.startswith(b"\x1f\x8b")) as text:
                yield from _textual(text, path)
    except (OSError, EOFError, ValueError, zlib.error, csv.Error) as error:
        yield DataRow(
            str(path), None, f"the file is damaged or cut short ({error}); fetch it again"
        )


def _columnar(path: Path, magic: bytes) -> Iterator[DataRow]:
    import pyarrow.ipc
    import pyarrow.parquet

    numbers = count(1)
    try:
        with path.open("rb") as file:
            if magic == b"PAR1":
                table = pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
                batches = table.iter_batches(batch_size=32, use_threads=False)
            elif magic == b"ARRO":
                table = pyarrow.ipc.open_file(file)
                batches = map(table.get_batch, range(table.num_record_batches))
            else:
                batches = pyarrow.ipc.open_stream(file)
            for batch in batches:
                batch.validate(full=True)  # or a wrong offset reads outside its buffer
                coded = [field for field in batch.schema if "arrow.json" in str(field.type)]
                for fields in batch.to_pylist(maps_as_pydicts="lossy"):
                    fields |= {each.name: _unpacked(fields[each.name], each.type) for each in coded}
                    yield DataRow(f"{path}, row {next(numbers)}", fields)
    except (pyarrow.ArrowException, OverflowError, MemoryError) as error:
        raise ValueError(describe(error)) from error


def _unpacked(value: Any, kind: Any) -> Any:
    """`datasets` stores objects whose keys vary as JSON text, at any depth."""
    if isinstance(value, str) and "arrow.json" in str(kind):
        return json.loads(value)
    if isinstance(value, list):
        return [_unpacked(item, kind.value_type) for item in value]
    if isinstance(value, dict) and hasattr(kind, "fields"):
        return {field.name: _unpacked(value[field.name], field.type) for field in kind.fields}
    return value


def _open_text(path: Path, *, zipped: bool) -> TextIO:
    raw = gzip.GzipFile(path) if zipped else io.BufferedReader(io.FileIO(path))
    return io.TextIOWrapper(raw, encoding_of(raw.peek(4)), errors="surrogateescape", newline="")


def _textual(text: TextIO, path: Path) -> Iterator[DataRow]:
    suffixes = {suffix.lower() for suffix in path.suffixes[-2:]}
    start = text.read(4096).lstrip()
    text.seek(0)
    if suffixes & {".csv", ".tsv"}:
        yield from _table(text, path)
    elif re.match(r"\[|\{\s*[\r\n]", start):
        yield from _unwrapped(_json_values(text, path), lone=not start.startswith("["))
    else:
        yield from _unwrapped(_json_lines(text, path), lone=not suffixes & {".jsonl", ".ndjson"})


def _json_lines(text: TextIO, path: Path) -> Iterator[DataRow]:
    for number, line in enumerate(iter(lambda: text.readline(MAX_ROW_CHARS), ""), 1):
        place = f"{path}, line {number}"
        if len(line) == MAX_ROW_CHARS:
            while line and not line.endswith(("\n", "\r")):
                line = text.readline(MAX_ROW_CHARS)
            yield DataRow(place, None, _TOO_LONG)
        elif line := line.strip().lstrip("\ufeff").removesuffix(","):
            try:
                yield _checked(place, json.loads(line))
            except (ValueError, RecursionError) as error:
                yield DataRow(place, None, _not_json(error))


def _json_values(text: TextIO, path: Path) -> Iterator[DataRow]:
    """The objects of an array, or objects that follow each other, however they are laid out."""
    decoder, buffer, start, number = json.JSONDecoder(), "", 0, 1
    while True:
        start = _BETWEEN_ROWS.match(buffer, start).end()  # type: ignore[union-attr]
        place = f"{path}, row {number}"
        try:
            value, start = decoder.raw_decode(buffer, start)
        except (ValueError, RecursionError) as error:
            held = len(buffer) - start
            if held < MAX_ROW_CHARS and (more := text.read(max(held, 2**20))):
                buffer, start = buffer[start:] + more, 0
                continue
            if not held:
                return
            # Rows start alike, which is the one sure landmark behind a syntax error.
            key = _FIRST_KEY.match(buffer, start)
            landmark = key and re.compile(r"\{\s*" + re.escape(key[1])).search(buffer, key.end())
            if not landmark:
                cause = _TOO_LONG + " or malformed" if held >= MAX_ROW_CHARS else _not_json(error)
                yield DataRow(f"{place} to the end", None, cause)
                return
            yield DataRow(place, None, _not_json(error))
            start = landmark.start()
        else:
            yield _checked(place, value)
        number += 1


def _unwrapped(rows: Iterator[DataRow], *, lone: bool) -> Iterator[DataRow]:
    """A file's lone object may hold the rows: as `data`, by column as pandas has it, or by id."""
    first = list(islice(rows, 2))
    if lone and len(first) == 1 and (whole := first[0].fields):
        listed = [whole[key] for key in _WRAPPERS if isinstance(whole.get(key), list)]
        file = first[0].place.rpartition(", ")[0]
        if listed and all(isinstance(row, dict) for row in listed[0]):
            first = [DataRow(f"{file}, row {n}", row) for n, row in enumerate(listed[0], 1)]
        elif all(isinstance(cells, dict) and _is_indexed(cells) for cells in whole.values()):
            index = next(iter(whole.values()))
            by_index = ({name: whole[name].get(at) for name in whole} for at in index)
            first = [DataRow(f"{file}, row {n}", row) for n, row in enumerate(by_index, 1)]
        elif all(isinstance(row, dict) for row in whole.values()):
            first = [
                DataRow(f"{file}, {key!r}", {"instance_id": key} | whole[key]) for key in whole
            ]
    yield from chain(first, rows)


def _is_indexed(cells: dict[str, Any]) -> bool:
    return bool(cells) and all(map(str.isdigit, cells))


def _table(text: TextIO, path: Path) -> Iterator[DataRow]:
    csv.field_size_limit(MAX_ROW_CHARS)
    start = io.StringIO(text.read(2**16), newline="").readlines()
    text.seek(0)
    # The header is the first line with as many cells as any: titles above it have fewer.
    tops = {mark: [cells for _, cells in islice(_records(start, mark), 11)] for mark in ",;\t|"}
    widths = {mark: _width(top) for mark, top in tops.items()}
    if max(widths.values()) == 1:  # one column, or names such as "Rating (1-5)"
        widths = {mark: _names(top[0]) if top else 1 for mark, top in tops.items()}
    delimiter = max(widths, key=widths.__getitem__)
    header: list[str] = []
    ended = False

    def lines() -> Iterator[str]:
        nonlocal ended
        yield from text
        ended = True

    for number, cells in _records(lines(), delimiter):
        place = f"{path}, line {number}"
        if ended:  # the reader looks past the last line only from inside quotes
            yield DataRow(f"{place} to the end", None, "a quote is never closed")
        elif not header:
            header = [cell.strip() for cell in cells] if _names(cells) >= widths[delimiter] else []
        elif any(cell.strip() for cell in cells[len(header) :]):
            yield DataRow(
                place, None, f"{len(cells)} cells under {len(header)} names; quote the text"
            )
        else:
            named = {name: cell for name, cell in zip(header, cells, strict=False) if name}
            yield _checked(place, named)


def _records(lines: Iterable[str], delimiter: str) -> Iterator[tuple[int, list[str]]]:
    reader, number = csv.reader(lines, delimiter=delimiter), 1
    for cells in reader:
        if _filled(cells):
            yield number, cells
        number = reader.line_num + 1


def _width(records: list[list[str]]) -> int:
    """Of the first record that looks like a header: several short names."""
    for at, cells in enumerate(records):
        named = _names(cells) > 1 and all(re.fullmatch(r"[\w .:/-]{0,60}", cell) for cell in cells)
        # Further down, it may as well be a sentence with this mark, in a file of one column.
        parted = [len(below) > 1 for below in records[at + 1 :]]
        if named and (at == 0 or 2 * sum(parted) > len(parted)):
            return _names(cells)
    return 1


def _names(cells: list[str]) -> int:
    """As a header, in which pandas leaves the first cell empty for its index."""
    return len(cells) if _filled(cells[1:]) == len(cells) - 1 else _filled(cells)


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _checked(place: str, value: Any) -> DataRow:
    if not isinstance(value, dict):
        return DataRow(place, None, f"a row is an object with named fields, not {value!r:.40}")
    try:
        to_json(value)
    except PydanticSerializationError as error:
        if "Unicode" not in str(error):
            return DataRow(place, None, "the row is nested too deeply")
        return DataRow(place, None, "the text is not valid Unicode; save the file as UTF-8")
    return DataRow(place, value)


def _not_json(error: Exception) -> str:
    return f"not valid JSON: {getattr(error, 'msg', error)}".removesuffix(" at")
