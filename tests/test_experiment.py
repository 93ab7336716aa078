import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).parents[1] / "experiments/repair/run.py"


def test_every_bad_input_is_named_before_any_work(tmp_path):
    (tmp_path / "templates/.git").mkdir(parents=True)
    (tmp_path / "templates/pyproject.toml").write_text('[project]\nname = "Jinja2"\n')
    flags = ["--model", "some/model", "--history", "templates", "--history", "plain"]
    done = subprocess.run(
        [sys.executable, SCRIPT, "data", *flags], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 2
    for told in (
        "no data/mbpp.jsonl",
        "no data/humanevalpack-python.jsonl",
        "no data/swesmith-shard.parquet",
        "some/model is no folder",
        "templates is trained on",
        "plain is no git clone",
    ):
        assert told in done.stderr
    assert not (tmp_path / "runs").exists()
