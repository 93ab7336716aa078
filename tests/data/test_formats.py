import codecs
import csv
import gzip
import io
import json
import random
import tracemalloc

import pyarrow
import pyarrow.ipc
import pyarrow.parquet
import pytest

from patchgym.data import formats, read_rows

ROWS = [
    {"instance_id": "a", "text": 'one, "two"\r\n}, {"instance_id": é\u2028'},
    {"instance_id": "b", "text": "[;]"},
    {"instance_id": "c", "text": "x" * 200_000},
]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(delimiter):
    text = io.StringIO()
    writer = csv.DictWriter(text, ROWS[0], delimiter=delimiter)
    writer.writeheader()
    writer.writerows(ROWS)
    return text.getvalue()


def read(tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return list(read_rows(tmp_path / name))


SPELLINGS = {
    "lines.jsonl": LINES,
    "lines.json": LINES,
    "windows.JSONL": codecs.BOM_UTF8 + LINES.replace("\n", "\r\n\r\n").encode(),
    "wide.jsonl": LINES.encode("utf-16"),
    "lines.jsonl.gz": gzip.compress(LINES.encode()),
    "array.json": json.dumps(ROWS),
    "array.jsonl": json.dumps(ROWS, indent=2),
    "objects.json": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "by-id.json": json.dumps({row["instance_id"]: {"text": row["text"]} for row in ROWS}, indent=2),
    "commas.csv": table(","),
    "excel.csv": codecs.BOM_UTF8 + f"My rows;\r\n;\r\n{table(';')};\r\n".encode(),
    "mac.csv": table(",").replace('"\r\nb', '"\rb').replace("text\r\n", "text\r"),
    "tabs.tsv": table("\t"),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_every_spelling_gives_the_same_rows(tmp_path, name):
    assert [row.fields for row in read(tmp_path, name, SPELLINGS[name])] == ROWS


def test_parquet_and_arrow_are_known_by_their_content(tmp_path):
    data = pyarrow.Table.from_pylist(ROWS)
    pyarrow.parquet.write_table(data, tmp_path / "first", row_group_size=2)
    with pyarrow.ipc.new_stream(tmp_path / "second", data.schema) as stream:
        stream.write(data)
    for name in ("first", "second"):
        assert [row.fields for row in read_rows(tmp_path / name)] == ROWS


def test_a_lone_object_is_one_row(tmp_path):
    row = {"messages": [{"role": "user"}]}
    assert [found.fields for found in read(tmp_path, "a.json", json.dumps(row, indent=1))] == [row]


@pytest.mark.parametrize(
    "bad", [b'{"id": 2, "text": "cut', b'{"id": "caf\xe9"}', b'{"id": "\\ud800"}']
)
@pytest.mark.parametrize(
    ("layout", "place"),
    [(b'{"id": 1}\n%b\n{"id": 3}', "line 2"), (b'[{"id": 1}, %b, {"id": 3}]', "row 2")],
)
def test_a_bad_row_is_named_and_loses_no_other(tmp_path, bad, layout, place):
    first, second, third = read(tmp_path, "rows.json", layout % bad)
    assert (first.fields, second.fields, third.fields) == ({"id": 1}, None, {"id": 3})
    assert second.place.endswith(f"rows.json, {place}")
    assert second.problem


@pytest.mark.parametrize("mark", ",;\t|")
def test_column_names_may_have_punctuation(tmp_path, mark):
    text = "Question;Rating (1-5)\r\nIs it a cat?;5\r\n".replace(";", mark)
    [row] = read(tmp_path, "rows.csv", text)
    assert row.fields == {"Question": "Is it a cat?", "Rating (1-5)": "5"}


@pytest.mark.parametrize("at", range(3))
def test_a_sentence_with_a_delimiter_is_not_the_header_of_one_column(tmp_path, at):
    prompts = ["Name a fruit.", "Name a cat."]
    prompts.insert(at, "Be brief; be kind.")
    rows = read(tmp_path, "rows.csv", "\r\n".join(["Prompt", *prompts]))
    assert [row.fields for row in rows] == [{"Prompt": prompt} for prompt in prompts]


def test_a_csv_row_with_extra_cells_is_not_guessed_at(tmp_path):
    rows = read(tmp_path, "rows.csv", 'id,text\n1,"a\nb"\n2,c,d\n3,e\n')
    assert [row.problem is None for row in rows] == [True, False, True]
    assert rows[1].place.endswith("line 4")


@pytest.mark.parametrize("ending", ["", "\n"])
def test_an_open_quote_does_not_swallow_the_rest_unnoticed(tmp_path, ending):
    first, rest = read(tmp_path, "rows.csv", f'id,text\n1,a\n2,"b\n3,c{ending}')
    assert first.fields == {"id": "1", "text": "a"}
    assert rest.place.endswith("line 3 to the end") and "quote" in rest.problem
    [closed] = read(tmp_path, "rows.csv", f'id,text\n2,"b\n3,c"{ending}')
    assert closed.fields == {"id": "2", "text": "b\n3,c"}


def test_an_oversized_line_is_passed_over(tmp_path, monkeypatch):
    monkeypatch.setattr(formats, "MAX_ROW_CHARS", 1000)
    rows = read(tmp_path, "rows.jsonl", LINES + LINES)
    assert [row.fields for row in rows] == [*ROWS[:2], None] * 2


def test_an_array_is_streamed(tmp_path):
    (tmp_path / "big.json").write_text(json.dumps([ROWS[2]] * 200))
    tracemalloc.start()
    count = sum(row.fields == ROWS[2] for row in read_rows(tmp_path / "big.json"))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert count == 200
    assert peak < (tmp_path / "big.json").stat().st_size / 4


def test_damage_never_raises(tmp_path):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS[:2]), tmp_path / "rows.parquet")
    samples = {"rows.parquet": (tmp_path / "rows.parquet").read_bytes()}
    for name, content in SPELLINGS.items():
        samples[name] = (content.encode() if isinstance(content, str) else content)[:600]
    chance = random.Random(0)
    for name, whole in [*samples.items()] * 40:
        start = chance.randrange(len(whole))
        damaged = whole[:start] + chance.randbytes(2) + whole[start + chance.randrange(4) :]
        for row in read(tmp_path, name, damaged):
            assert (row.fields is None) != (row.problem is None)


@pytest.mark.parametrize("mark", ",;\t")
def test_one_column_behind_the_index_of_pandas_keeps_its_header(tmp_path, mark):
    rows = read(tmp_path, "rows.csv", "|prompt\n0|Name a cat\n1|Why?\n".replace("|", mark))
    assert [row.fields for row in rows] == [{"prompt": "Name a cat"}, {"prompt": "Why?"}]
