import subprocess
from unittest.mock import patch as replaced

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from patchgym.errors import InputError
from patchgym.grading.predictions import read_patch
from patchgym.patches import (
    PatchError,
    apply_patch,
    applying,
    make_patch,
    matching,
    parse_patch,
    reverse_patch,
)

pieces = [b"a\n", b"b\n", b"\n", b"c\r\n", b"\r", b"\xe9", b"\0", b"-- x\n", b"++ y\n", b"\\ z\n"]
contents = st.none() | st.lists(st.sampled_from(pieces), max_size=30).map(b"".join)
paths = st.sampled_from(["a.py", "a/b c.py", "b/café.py", 'q"\\.py'])
OLD, NEW = b"a\n\nb\nc\n", b"a\n\nB\nc\n"
DIFF = make_patch("p/x.py", OLD, NEW)


def applied(patch, path, before):
    return apply_patch(parse_patch(patch), {path: before}).get(path, before)


@settings(derandomize=True, deadline=None, max_examples=300)
@given(paths, contents, contents)
def test_any_change_survives_there_and_back(path, before, after):
    patch = make_patch(path, before, after)
    assert applied(patch, path, before) == after
    assert applied(reverse_patch(patch), path, after) == before


@settings(derandomize=True, deadline=None, max_examples=25)
@given(paths, contents.filter(bool), contents.filter(bool))
def test_git_and_we_read_each_other(tmp_path_factory, path, before, after):
    folder = tmp_path_factory.mktemp("git")

    def git(*arguments, stdin=b""):
        done = subprocess.run(["git", *arguments], cwd=folder, input=stdin, capture_output=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    (folder / path).parent.mkdir(exist_ok=True)
    (folder / path).write_bytes(before)
    git("init")
    git("add", "-A")
    git("apply", "--allow-empty", stdin=make_patch(path, before, after))
    assert (folder / path).read_bytes() == after
    assert applied(git("diff", "--text"), path, before) == after


@pytest.mark.parametrize(
    "patch",
    [
        b"\xef\xbb\xbf" + DIFF,
        DIFF.replace(b"\n", b"\r\n"),
        DIFF.rstrip(),
        DIFF.replace(b"\n \n", b"\n\n"),
        DIFF.replace(b"-1,4 +1,4", b"-40,4 +40,4"),
        b"Subject: a fix\n---\n p/x.py | 2 +-\n\n" + DIFF + b"-- \n2.39.2\n",
        b"```diff\n" + DIFF + b"```\n",
        DIFF.replace(b"a/p", b"p").replace(b"b/p", b"p"),
        b"--- p/x.py.orig\t2020-01-01\n+++ p/x.py\t2020-01-02\n" + DIFF[DIFF.index(b"@@") :],
        b"--- old/p/x.py\n+++ new/p/x.py\n" + DIFF[DIFF.index(b"@@") :],
    ],
)
def test_a_diff_is_read_however_it_was_saved(patch):
    assert applied(patch, "p/x.py", OLD) == NEW


@pytest.mark.parametrize(
    "header",
    [
        b"--- old/p/y.py\t1970-01-01 00:00:00\n+++ new/p/y.py\t2020-01-02 00:00:00\n",  # diff -N
        b"diff --git i/p/y.py w/p/y.py\nnew file mode 100644\n--- /dev/null\n+++ w/p/y.py\n",
        b"diff --git p/y.py p/y.py\nnew file mode 100644\n--- /dev/null\n+++ p/y.py\n",
    ],
)
def test_a_new_file_is_read_however_it_is_named(header):
    assert apply_patch(parse_patch(header + b"@@ -0,0 +1 @@\n+a\n"), {}) == {"p/y.py": b"a\n"}


def test_a_patch_file_may_be_coloured_but_not_missing(tmp_path):
    path = tmp_path / "fix.diff"
    with pytest.raises(InputError, match=r"fix\.diff: No such file"):
        read_patch(path)
    path.write_bytes(b"".join(b"\x1b[1;32m%b\x1b[m\n" % line for line in DIFF.splitlines()))
    assert read_patch(path) == DIFF


def test_a_file_keeps_its_own_line_ends():
    assert applied(DIFF, "p/x.py", OLD.replace(b"\n", b"\r\n")) == NEW.replace(b"\n", b"\r\n")


@pytest.mark.parametrize(("stated", "changed"), [(1, 2), (3, 2), (4, 2), (5, 6), (99, 6)])
def test_a_misplaced_hunk_goes_to_the_nearest_match(stated, changed):
    patch = b"--- x\n+++ x\n@@ -%d +%d @@\n-a\n+b\n" % (stated, stated)
    assert applied(patch, "x", b"aa\na\n\n\nba\na").splitlines().index(b"b") + 1 == changed


def test_added_lines_are_numbered_in_the_new_file():
    [file] = parse_patch(make_patch("x", b"1\n2\n3\n", b"0\n0\n1\n3\n"))
    assert file.added_lines == [1, 2]


@pytest.mark.parametrize(
    ("patch", "message"),
    [
        (b"hello", "no unified diff"),
        (DIFF[DIFF.index(b"@@") :], "line 1"),
        (b"--- /dev/null\n+++ b/\n@@ -0,0 +1 @@\n+a\n", "names no file"),
        (DIFF + b"+one too many\n", "line 10"),
        (DIFF[: DIFF.index(b"+B")], "line counts"),
        (DIFF.replace(b"-b", b"-z"), "hunk 1 does not match p/x.py"),
        (DIFF.replace(b"x.py", b"y.py"), "p/y.py does not exist"),
    ],
)
def test_a_damaged_diff_is_refused_with_its_place(patch, message):
    with pytest.raises(PatchError, match=message):
        applied(patch, "p/x.py", OLD)


def numbered(count, changed=()):
    return b"".join(b"%b%d\n" % (b"y" if n in changed else b"x", n) for n in range(count))


def one_line_hunks(lines_and_places):
    hunk = b"@@ -%d +%d @@\n-x%d\n+y%d\n"
    return b"--- x\n+++ x\n" + b"".join(hunk % (at, at, n, n) for n, at in lines_and_places)


def test_thousands_of_misplaced_hunks_cost_less_than_a_few_readings(monkeypatch):
    monkeypatch.setattr(applying, "MAX_REREAD_BYTES", 0)
    changed = range(10, 50_000, 20)
    patch = one_line_hunks((n, n + n % 3) for n in changed)
    assert applied(patch, "x", numbered(50_000)) == numbered(50_000, changed)
    far_off = one_line_hunks([(49_999, 1)])
    assert applied(far_off, "x", numbered(50_000)) == numbered(50_000, [49_999])


@pytest.mark.parametrize(
    "patch",
    [
        one_line_hunks((n, n * 100_000) for n in range(1000)),
        b"".join(one_line_hunks([(n, n + 1)]) for n in range(1000)),
    ],
    ids=["far off", "a diff for each hunk"],
)
def test_a_patch_that_reads_its_file_again_and_again_is_refused(patch, monkeypatch):
    monkeypatch.setattr(applying, "MAX_REREAD_BYTES", 1 << 20)
    with pytest.raises(PatchError, match="over 1 MiB"):
        applied(patch, "x", numbered(20_000))


@pytest.mark.parametrize("count", [9000, 40_000])
def test_a_diff_of_thousands_of_changes_holds_only_the_changed_lines(count):
    changed = range(0, count, 2)
    [file] = parse_patch(make_patch("x", numbered(count), numbered(count, changed)))
    assert file.added_lines == [n + 1 for n in changed]


@settings(derandomize=True, deadline=None, max_examples=200)
@given(*[st.lists(st.integers(0, 15).map(b"%d\n".__mod__), max_size=25).map(b"".join)] * 2)
def test_any_change_survives_the_patience_diff(before, after):
    with replaced.object(matching, "_MAX_STEPS", 0):
        assert applied(make_patch("x", before, after), "x", before) == after
