import ast
import inspect
import textwrap
from typing import get_args

import pytest

from patchgym.languages.mutation import ClassicKind
from patchgym.languages.python.bugs.finder import find_mutations


def bugs(body, kind):
    source = "def f():\n" + textwrap.indent(body, "    ") + "\n"
    mutations = [each for each in find_mutations("a.py", source.encode()) if each.kind == kind]
    return {textwrap.dedent(each.apply().decode()[9:]).strip() for each in mutations}


@pytest.mark.parametrize(
    ("kind", "body", "expected"),
    [
        ("operator", "a  +b or c", {"a  -b or c", "a  +b and c"}),
        ("operator", "'%s' % a", set()),
        ("comparison", "a < b is not c", {"a <= b is not c", "a > b is not c", "a < b is c"}),
        ("constant", "g('é', 0, True)", {"g('é', 1, True)", "g('é', 0, False)"}),
        ("inverted_condition", "a if g(b) else c", {"a if not g(b) else c"}),
        ("inverted_condition", "return not (a or b)", {"return (a or b)"}),
        ("removed_condition", "(a, b) and c", {"(a, b)", "c"}),
        ("removed_condition", "if a:\n    return\nb", {"b"}),
        ("removed_assignment", "a = 1  # one\nb", {"b"}),
        ("removed_assignment", "a = 1", set()),
        ("removed_loop", "a\nfor b in c:\n    d", {"a"}),
        ("swapped_operands", "(a * b) -  c", {"c -  (a * b)"}),
    ],
)  # fmt: skip
def test_each_kind(kind, body, expected):
    assert bugs(body, kind) == expected


def test_only_the_bodies_of_functions_change():
    assert not find_mutations("a.py", b"A = 1 + 2\n@g(1)\ndef f(a: L[1] = 2):\n    b: L[3]\n")


@pytest.mark.parametrize(
    "data",
    [
        b"def f(a):\r\n    return 'x', a + a\r\n",
        b"def f(a):\r\n\treturn 'x', a + a",
        b"def f(a):\r\n    '''one\n    two'''\n    return a + a\r\n",
        b"# coding: latin-1\ndef f(a):\n    return '\xe9', a + a\n",
        "\ufeffdef f(a):\n    return '\U0001f600\u2028', a + a\n\x0c\n".encode(),
    ],
)
def test_no_other_byte_changes(data):
    (mutation,) = (each for each in find_mutations("a.py", data) if each.kind == "operator")
    assert mutation.apply() == data.replace(b"+", b"-")


def test_a_file_that_does_not_parse_has_no_bugs():
    assert find_mutations("a.py", b"def f(:\n") == find_mutations("a.py", b"\xff") == []


def test_locations_agree_with_pythons_own_parser_on_real_code():
    source = inspect.getsource(textwrap).encode()
    clean, mutations = source.splitlines(), find_mutations("a.py", source)
    assert {mutation.kind for mutation in mutations} >= set(get_args(ClassicKind))
    for mutation in mutations:
        place, buggy = mutation.location, mutation.apply()
        node = ast.parse(buggy)
        for name in place.function.split("."):
            node = next(child for child in node.body if getattr(child, "name", "") == name)
        assert place.function_lines == (node.lineno, node.end_lineno)
        first, last = place.lines
        assert node.lineno <= first <= last <= node.end_lineno
        if mutation.replacement:
            lines = buggy.splitlines()
            assert lines[: first - 1] == clean[: first - 1]
            assert lines[last:] == clean[len(clean) - len(lines) + last :]
