import subprocess

import pytest
from support.swe_rows import HARBOR, write_folder

from patchgym.tasks.importing.pipeline import ImportSettings, import_dataset
from patchgym.tasks.store import TaskFile


@pytest.fixture
def imported(tmp_path):
    async def run(dataset):
        await import_dataset(str(dataset), tmp_path / "out", ImportSettings())
        return TaskFile(tmp_path / "out")

    return run


async def test_a_harbor_folder_becomes_a_script_task(imported, tmp_path):
    folder = write_folder(tmp_path / "greet", HARBOR | {"README.md": "Not part of the task."})
    (task,) = await imported(folder)
    assert (task.id, task.statement) == ("greet", "Write the greeting.")
    assert (task.environment.workdir, list(task.environment.context)) == (
        "/srv/app",
        ["Dockerfile"],
    )
    assert (task.tests.runner, task.tests.timeout_s) == ("script", 90)
    assert task.tests.files == {"test.sh": HARBOR["tests/test.sh"].encode()}
    assert task.solution == {"solve.sh": HARBOR["solution/solve.sh"].encode()}
    assert list(await imported(folder / "task.toml")) == [task]


async def test_a_checkout_from_windows_gives_the_same_task(imported, tmp_path):
    (plain,) = await imported(write_folder(tmp_path / "a" / "greet", HARBOR))
    files = {name: "\ufeff" + text.replace("\n", "\r\n") for name, text in HARBOR.items()}
    (task,) = await imported(write_folder(tmp_path / "b" / "greet", files))
    assert task.environment.workdir == plain.environment.workdir
    assert task.model_copy(update={"environment": plain.environment}) == plain


async def test_the_settings_that_bear_on_grading_are_kept(imported, tmp_path):
    config = """
    artifacts = ["/out/a", {source = "/out/b"}]
    environment = {docker_image = "lab/greet:1", workdir = "/out", cpus = 2}
    verifier = {environment_mode = "separate", env = {WORD = "it's $(id)"}}
    """
    files = HARBOR | {"task.toml": config, "tests/test.sh": 'echo "$WORD"'}
    (task,) = await imported(write_folder(tmp_path / "greet", files))
    assert (task.environment.image, task.environment.context) == ("lab/greet:1", {})
    assert (task.environment.workdir, task.tests.artifacts) == ("/out", ("/out/a", "/out/b"))
    assert subprocess.check_output(["bash"], input=task.tests.files["test.sh"]) == b"it's $(id)\n"


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"environment/docker-compose.yaml": "services: {}"}, "needs_live_container"),
        ({"task.toml": '[[verifier.collect]]\ncommand = "dump"'}, "needs_live_container"),
        ({"task.toml": 'artifacts = [{source = "/a", service = "db"}]'}, "needs_live_container"),
        ({"environment/Dockerfile": "FROM a\nWORKDIR /a\nFROM b\n"}, "needs_live_container"),
        (
            {"solution/solve.sh": "python3 app.py &\n", "tests/check.py": "get('localhost')"},
            "needs_live_container",
        ),
        ({"task.toml": '[[steps]]\nname = "one"', "instruction.md": None}, "unsupported_harbor"),
        ({"task.toml": "[verifier.environment]\ngpus = 1"}, "unsupported_harbor"),
        ({"task.toml": '[verifier.env]\nKEY = "${KEY}"'}, "unsupported_harbor"),
        ({"task.toml": "[environment]\ngpus = 1"}, "unsupported_harbor"),
        ({"task.toml": "[verifier"}, "malformed"),
        ({"task.toml": '[verifier]\ntimeout_sec = "soon"'}, "malformed"),
        ({"tests/test.sh": None}, "malformed"),
        ({"environment/Dockerfile": None}, "malformed"),
        ({"instruction.md": "\n"}, "empty_statement"),
    ],
)
async def test_a_folder_that_cannot_be_graded_is_counted(imported, tmp_path, change, reason):
    write_folder(tmp_path / "set" / "bad", HARBOR | change)
    write_folder(tmp_path / "set" / "deep" / "good", HARBOR)
    tasks = await imported(tmp_path / "set")
    assert ([task.id for task in tasks], tasks.manifest["skipped"]) == (["deep/good"], {reason: 1})


async def test_a_link_cannot_bring_in_a_file_from_outside(imported, tmp_path):
    (tmp_path / "private").write_text("mine")
    write_folder(tmp_path / "set" / "good", HARBOR)
    bad = write_folder(tmp_path / "set" / "bad", HARBOR)
    (bad / "environment" / "data").symlink_to(tmp_path / "private")
    assert (await imported(tmp_path / "set")).manifest["skipped"] == {"malformed": 1}
