"""Edits as text, and the baseline's edits. Nothing here runs a test."""

import random

import pytest
from support.sample_repo import PRICES

from patchgym.agents.repair.candidates import single_edits
from patchgym.agents.repair.localisation import Suspect, by_words
from patchgym.agents.repair.replies import read_reply, write_reply
from patchgym.agents.repair.source import Edit, Source
from patchgym.languages.registry import language_named

PYTHON = language_named("python")
CODE = """\
def count(items, step):
    n = 0
    for item in items:
        if item:
            n += step

        n += step
    return n
"""


def whole(text, path="m.py"):
    source = Source(path, text if isinstance(text, bytes) else text.encode())
    return source, [Suspect.at(source, "count", (1, len(source.lines)))]


def edited(reply, text=CODE):
    source, suspects = whole(text)
    candidate = read_reply(reply, suspects)
    return candidate and source.edited(candidate).decode()


@pytest.mark.parametrize(
    "reply",
    [
        "-    n = 0\n+    n = 1",
        "- n = 0\n+ n = 1",
        "-n = 0\r\n+n = 1\r\n",
        "So:\n```diff\n--- a/m.py\n+++ b/m.py\n@@ -2 +2 @@\n-    n = 0\n+    n = 1\n```\n- a note",
        " def count(misquoted):\n-    n = 0\n+    n = 1",
    ],
)
def test_a_reply_is_read_as_models_write_it(reply):
    assert edited(reply) == CODE.replace("n = 0", "n = 1")


@pytest.mark.parametrize(
    "reply", ["", "It is fine.", "-n = 7\n+n = 1", "+n = 1", "-n = 0\n+n = 1\n@@\n-n = 0\n+n = 2"]
)
def test_a_reply_that_cannot_be_placed_changes_nothing(reply):
    assert edited(reply) is None


@pytest.mark.parametrize("seed", range(150))
def test_any_small_change_can_be_written_and_read_back(seed):
    rng = random.Random(seed)
    lines = CODE.splitlines()
    for _ in range(rng.randint(1, 2)):
        at = rng.randrange(1, len(lines))
        new = [" " * rng.choice([4, 8]) + rng.choice(["n += step", "-n", "pass"])]
        lines[at : at + rng.randint(0, 2)] = new * rng.randint(0, 2)
    fixed, (source, suspects) = "\n".join([*lines, ""]), whole(CODE)

    def filled(text):
        return [line for line in text.splitlines() if line]

    reply = write_reply(source, fixed.encode(), suspects)
    assert filled(edited(reply) if reply else CODE) == filled(fixed)


@pytest.mark.parametrize(
    "data",
    [b"a = '\xe9'\r\nb = 1\r\nc = 2", b"\xef\xbb\xbfa = 1\nb = 1\n", b"a = '\x0c\x85'\nb = 1"],
)
def test_an_edit_changes_no_other_byte(data):
    edit = Edit("m.py", 1, 2, ("b = 5",))
    assert Source("m.py", data).edited([edit]) == data.replace(b"b = 1", b"b = 5")


def test_comments_and_docstrings_are_not_code():
    python, _ = whole('def f():\n    """One\n    # two\n    """\n    # x\n    return a // b  # y\n')
    assert [len(tokens) for tokens in python.tokens] == [5, 0, 0, 0, 0, 4]
    go, _ = whole("/* a\nb */\nx := `#` // y\n", "m.go")
    assert [len(tokens) for tokens in go.tokens] == [0, 0, 3]


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("n = 0", "n = 1"),
        ("return n", "return step"),
        ("return n", "return n + 1"),
        ("if item:", "if not item:"),
        ("in items:", "in sorted(items):"),
        ("in items:", "in items[1:]:"),
        ("    return n\n", ""),
        ("    return n", "        return n"),
        ("    n = 0\n", "    n = 0\n    step += 1\n"),
        ("\n        n += step\n", "\n"),
    ],
)
def test_the_baseline_holds_the_fix_of_common_slips(right, wrong):
    source, suspects = whole(CODE.replace(right, wrong))
    edits = [edit for _, edit in single_edits(suspects, PYTHON, "")]
    assert len(set(edits)) == len(edits)
    assert any(
        source.edited([edit]).replace(b"\n\n", b"\n") == CODE.replace("\n\n", "\n").encode()
        for edit in edits
    )


def test_without_a_failing_test_the_statements_words_find_the_function():
    sources = {"prices.py": Source("prices.py", PRICES.encode()), "m.py": whole(CODE)[0]}
    suspects = by_words(sources, PYTHON, "Discounts of 10 percent come out too high.")
    assert suspects[0].name == "discount"
