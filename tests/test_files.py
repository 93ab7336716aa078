import pytest

from patchgym.files import replace_file, replacing


def test_a_failed_write_leaves_the_old_file_and_no_draft(tmp_path):
    replace_file(tmp_path / "file", b"old")
    with pytest.raises(KeyboardInterrupt), replacing(tmp_path / "file") as draft:
        draft.write_bytes(b"half")
        raise KeyboardInterrupt
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


def test_a_folder_holds_nothing_of_a_draft_that_a_crash_left(tmp_path):
    (tmp_path / ".folder.partial" / "stale").mkdir(parents=True)
    with replacing(tmp_path / "folder") as draft:
        (draft / "new").mkdir(parents=True)
    assert {path.name for path in tmp_path.rglob("*")} == {"folder", "new"}
