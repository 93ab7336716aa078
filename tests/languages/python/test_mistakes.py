import ast
import inspect
import shlex
import textwrap

import pytest
from pyflakes.checker import Checker
from pyflakes.messages import UndefinedLocal, UndefinedName

from patchgym.languages.python.bugs.finder import find_mutations


def mutations(body, kind):
    source = "def f(a, b):\n" + textwrap.indent(body, "    ") + "\n"
    return [each for each in find_mutations("a.py", source.encode()) if each.kind == kind]


def bugs(body, kind):
    files = filter(None, (each.apply() for each in mutations(body, kind)))
    return {textwrap.dedent(file.decode().partition("\n")[2]).strip() for file in files}


@pytest.mark.parametrize(
    ("kind", "body", "expected"),
    [
        ("wrong_variable", "c = a\nd = 1", {"c = b\nd = 1"}),
        ("wrong_argument", "g(key=a)", {"g(key=b)"}),
        ("wrong_attribute", "a.x = a.y + b.z", {"a.y = a.y + b.z", "a.x = a.x + b.z"}),
        ("wrong_call", "min(a).append(b)", {"max(a).append(b)", "min(a).extend(b)"}),
        ("wrong_index", "a[0], a[-1]", {"a[-1], a[-1]", "a[0], a[0]"}),
        ("wrong_index", "a[len(a) - 1]", {"a[len(a)]"}),
        ("wrong_bound", "a[:b]", {"a[:b + 1]", "a[:b - 1]"}),
        ("wrong_bound", "range(b + 1)", {"range(b)"}),
        ("wrong_condition", "a is None", {"not a"}),
        ("wrong_condition", "if a:\n    pass", {"if a is not None:\n    pass"}),
        ("wrong_string", "g('(', ')')", {"g(')', ')')", "g('(', '(')"}),
        ("wrong_string", r"g(r'^\d+\+')", {r"g(r'\d+\+')", r"g(r'^\d*\+')"}),
        ("wrong_exception", "raise ValueError(a)", {"raise TypeError(a)"}),
        ("swapped_arguments", "g(a, b.c, 1)", {"g(b.c, a, 1)"}),
        ("missing_argument", "a.get(b, 0)", {"a.get(b)"}),
        ("missing_argument", "g(a, k=b)", {"g(a)"}),
        ("missing_term", "(a or b) + 1", {"(a or b)"}),
        ("missing_term", "a in (1, 2)", {"a in (1,)"}),
        ("extra_term", "return len(a)", {"return len(a) + 1", "return len(a) - 1"}),
        ("missing_guard", "if not a:\n    return\nb", {"b"}),
        ("missing_guard", "if a:\n    b.x()\n    b.y()", {"b.x()\nb.y()"}),
        ("missing_guard", "try:\n    a()\nexcept E:\n    pass", {"a()"}),
        ("extra_guard", "a.add(b)", {"if b:\n    a.add(b)"}),
        ("missing_call", "return list(a), b.strip()", {"return a, b.strip()", "return list(a), b"}),
        ("missing_call", "a.close()\nb", {"b"}),
        ("extra_call", "return a - b", {"return abs(a - b)"}),
        ("swapped_branches", "a if c else b", {"b if c else a"}),
        ("misplaced_statement", "for c in a:\n    b\nreturn", {"for c in a:\n    b\n    return"}),
        ("misplaced_statement", "a += 1\ng(a)", {"g(a)\na += 1"}),
    ],
)  # fmt: skip
def test_each_kind(kind, body, expected):
    assert bugs(body, kind) == expected


def test_a_bug_that_leaves_an_undefined_name_is_known():
    first, second = mutations("c = a\nb = c\nreturn b", "removed_assignment")
    assert first.leaves_undefined_name() and not second.leaves_undefined_name()
    walrus, _ = mutations("g(a, k=(c := 1))\ng(a, k=2)\nreturn c", "missing_argument")
    assert walrus.leaves_undefined_name()


def undefined_in(text):
    messages = Checker(ast.parse(text)).messages
    return any(isinstance(each, UndefinedName | UndefinedLocal) for each in messages)


def test_undefined_names_agree_with_a_linter_that_reads_the_whole_file():
    functions = (shlex.split, shlex.shlex.pop_source, shlex.shlex.get_token, textwrap.dedent)
    text = "import re, os\nshlex = _whitespace_only_re = _leading_whitespace_re = 0\n"
    text += "".join(textwrap.dedent(inspect.getsource(each)) for each in functions)
    verdicts = []
    for bug in find_mutations("a.py", text.encode()):
        if bug.apply():
            verdicts.append(undefined_in(bug.buggy_text()))
            assert bug.leaves_undefined_name() == verdicts[-1], bug
    assert 0 < sum(verdicts) < len(verdicts) / 5
