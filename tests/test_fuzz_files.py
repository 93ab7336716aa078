"""Tasks files, datasets and task folders: any content gives tasks or a clear error."""

import json
from contextlib import suppress
from datetime import datetime
from pathlib import Path

import pyarrow
import pyarrow.ipc
import pyarrow.parquet
import pytest
from support.fuzzing import chances, damaged_bytes, damaged_value, nested
from support.swe_rows import CLEAN, HARBOR, bench_row, smith_row, write_folder, write_rows

from patchgym.data import read_rows
from patchgym.errors import InputError
from patchgym.grading.predictions import read_predictions
from patchgym.records import Task
from patchgym.tasks.importing.pipeline import ImportSettings, import_dataset
from patchgym.tasks.store import TaskFile, write_tasks

FORMAT_1 = (Path(__file__).parent / "tasks/samples/format-1.jsonl").read_bytes()
TASK_TOML = """\
artifacts = ["a", {source = "b"}]
[verifier]
timeout_sec = 90
env = {A = "b"}
[environment]
workdir = "/app"
"""


def test_a_tasks_file_is_refused_or_survives_being_written_again(tmp_path):
    header, *tasks = FORMAT_1.splitlines()
    every_field = [Task.model_validate_json(task).model_dump(mode="json") for task in tasks]
    lines, opened = [json.loads(header), *every_field], 0
    for chance in chances(300):
        if chance.random() < 0.5:
            (tmp_path / "given").write_bytes(damaged_bytes(FORMAT_1, chance))
        else:
            at = chance.randrange(len(lines))
            rows = [*lines[:at], damaged_value(lines[at], chance), *lines[at + 1 :]]
            (tmp_path / "given").write_text("\n".join(map(json.dumps, rows)))
        try:
            given = TaskFile(tmp_path / "given")
        except InputError:
            continue
        write_tasks(tmp_path / "again", given, given.manifest)
        again = TaskFile(tmp_path / "again")
        assert (list(again), again.entries) == (list(given), given.entries)
        assert again.digest == given.digest
        opened += 1
    assert opened > 30


def columnar(write):
    row = {"id": "a", "tests": ["b", "c"], "at": datetime(2020, 1, 1), "more": {"n": 1}}
    table, sink = pyarrow.Table.from_pylist([row] * 3), pyarrow.BufferOutputStream()
    with write(sink, table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue().to_pybytes()


@pytest.mark.parametrize("write", [pyarrow.parquet.ParquetWriter, pyarrow.ipc.new_stream])
def test_a_columnar_file_with_wrong_bytes_gives_rows_or_problems(tmp_path, write):
    whole = columnar(write)
    for chance in chances(300):
        data = bytearray(whole)
        for _ in range(chance.choice([1, 3])):
            data[chance.randrange(4, len(data))] = chance.choice([0, 1, 0x7F, 0xFF])
        (tmp_path / "rows").write_bytes(data)
        for row in read_rows(tmp_path / "rows"):
            assert (row.fields is None) != (row.problem is None)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.jsonl", '{"instance_id": "a", "model_patch": "b"}\n' * 3),
        ("a.json", json.dumps([{"instance_id": 1, "model_patch": None}] * 3, indent=1)),
        ("a.json", json.dumps({"a": {"model_patch": "b"}, "c": {"model_patch": "d"}})),
        ("a.csv", 'instance_id,model_patch\na,"b\nc"\nd,e\n'),
    ],
)
def test_damaged_predictions_are_read_or_named(tmp_path, name, text):
    for chance in chances(100):
        (tmp_path / name).write_bytes(damaged_bytes(text.encode(), chance))
        with suppress(InputError):
            for prediction in read_predictions(tmp_path / name):
                assert prediction.problem or isinstance(prediction.patch, bytes)
                assert f"{prediction.place} {prediction.problem} {prediction.task_id}".encode()


async def imported(dataset, out, **settings):
    manifest = await import_dataset(str(dataset), out, ImportSettings(**settings))
    tasks = list(TaskFile(out))
    assert manifest["rows"] == len(tasks) + sum(manifest["skipped"].values())
    return tasks, manifest


@pytest.mark.parametrize("with_source", [False, True])
async def test_every_damaged_row_is_a_task_or_is_counted(tmp_path, monkeypatch, with_source):
    monkeypatch.setenv("PATCHGYM_CACHE", str(tmp_path / "cache"))
    source = write_folder(tmp_path / "shop", {"shop.py": CLEAN.decode()})
    rows = []
    for number, chance in enumerate(chances(300)):
        row = chance.choice([smith_row, bench_row])(instance_id=str(number))
        if chance.random() < 0.3:
            rows.append(json.dumps(damaged_value(row, chance)))
        else:
            key = chance.choice(["patch", *(key for key in row if isinstance(row[key], str))])
            rows.append(row | {key: damaged_bytes(row[key].encode(), chance).decode("latin-1")})
    dataset = write_rows(tmp_path / "rows.jsonl", rows)
    tasks, _ = await imported(
        dataset, tmp_path / "out", source=str(source) if with_source else None
    )
    assert 30 < len(tasks) < len(rows)


async def test_every_damaged_task_folder_is_a_task_or_is_counted(tmp_path):
    for number, chance in enumerate(chances(60)):
        folder = write_folder(tmp_path / "all" / str(number), HARBOR | {"task.toml": TASK_TOML})
        path = folder / chance.choice(["task.toml", "task.toml", *HARBOR])
        path.write_bytes(damaged_bytes(path.read_bytes(), chance))
    tasks, manifest = await imported(tmp_path / "all", tmp_path / "out")
    assert tasks and manifest["skipped"]["malformed"]


@pytest.mark.parametrize("text", ["a = " + "[" * 2000, "a = " + "9" * 5000], ids=["deep", "long"])
async def test_a_task_toml_beyond_pythons_limits_loses_no_other_task(tmp_path, text):
    write_folder(tmp_path / "all/bad", HARBOR | {"task.toml": text})
    write_folder(tmp_path / "all/good", HARBOR)
    _, manifest = await imported(tmp_path / "all", tmp_path / "out")
    assert (manifest["tasks"], manifest["skipped"]) == (1, {"malformed": 1})


def test_an_arrow_offset_outside_its_buffer_is_damage(tmp_path):
    whole, offsets = columnar(pyarrow.ipc.new_stream), b"\0\0\0\0\1\0\0\0\2\0\0\0\3\0\0\0"
    (tmp_path / "rows").write_bytes(
        whole.replace(offsets, offsets.replace(b"\1\0\0\0", b"\0\0\0\x70"))
    )
    [row] = read_rows(tmp_path / "rows")
    assert "damaged" in row.problem


def test_a_row_that_nests_too_deep_says_so(tmp_path):
    [row] = read_rows(write_rows(tmp_path / "rows.jsonl", [{"a": nested(300)}]))
    assert "nested too deeply" in row.problem
