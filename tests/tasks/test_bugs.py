import ast
import inspect
import textwrap
from collections import Counter
from itertools import islice
from typing import get_args

import pytest

from patchgym.languages.mutation import BugKind, ClassicKind
from patchgym.languages.python.bugs.finder import find_mutations
from patchgym.tasks.bugs import FIXES, sites_of, weight
from patchgym.tasks.settings import BugSettings

TEXT = inspect.getsource(textwrap).encode()


def test_kinds_are_drawn_by_their_weights_however_many_places_each_has():
    body = "(a, b):\n    return a < b or g(1, 2, 3, 4, 5, 6)\n"
    text = "".join(f"def f{number}{body}" for number in range(300))
    kinds = ("constant", "removed_condition")
    offered = [each for each in find_mutations("a.py", text.encode()) if each.kind in kinds]
    drawn = Counter(next(site.untried).kind for site in sites_of(offered, BugSettings()))
    expected = weight("constant") / sum(map(weight, kinds))
    assert drawn["constant"] / 300 == pytest.approx(expected, abs=0.06)
    assert set(FIXES) <= set(get_args(BugKind))


def test_named_kinds_take_turns_and_no_other_is_planted():
    settings = BugSettings(kinds=["comparison", "wrong_variable"])
    for site in sites_of(find_mutations("a.py", TEXT), settings):
        kinds = [bug.kind for bug in site.untried]
        assert set(kinds[:2]) == set(kinds) <= set(settings.kinds)


def test_only_the_classic_kinds_keep_undefined_names():
    assert BugSettings(kinds=get_args(ClassicKind)).keeps_undefined_names
    assert not BugSettings().keeps_undefined_names
    assert not BugSettings(kinds=["removed_assignment", "wrong_call"]).keeps_undefined_names


def test_a_bug_in_several_places_is_both_its_parts_and_knows_its_lines():
    sites = sites_of(find_mutations("a.py", TEXT), BugSettings(kinds=["several_places"]))
    bugs = [bug for site in sites for bug in islice(site.untried, 4) if bug.apply()]
    assert len(bugs) > 20
    for bug in bugs:
        first, second = bug.parts
        text = second.buggy_text()
        assert bug.buggy_text() == text[: first.start] + first.replacement + text[first.end :]
        clean, lines, (top, bottom) = (
            TEXT.splitlines(),
            bug.apply().splitlines(),
            bug.location.lines,
        )
        assert top < bottom and lines[: top - 1] == clean[: top - 1]
        assert lines[bottom:] == clean[len(clean) - len(lines) + bottom :]
        functions = (n for n in ast.walk(ast.parse(bug.apply())) if isinstance(n, ast.FunctionDef))
        assert bug.location.function_lines in [(each.lineno, each.end_lineno) for each in functions]
