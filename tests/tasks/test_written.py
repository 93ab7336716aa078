import json

import pytest
from support.endpoints import serving
from support.sample_repo import write_sample_repo
from support.training import run_cli

from patchgym.languages.registry import language_named
from patchgym.tasks.store import TaskFile
from patchgym.tasks.written import Draft

CLASS = '''\
class Cart:
    def total(self):
        """The sum."""
        amount = 0  # in cents
        for price in self.prices:
            amount += price
        return amount
'''
SHOWN = "def total(self):\n    amount = 0\n    for price in self.prices:\n        amount += price\n"
SHOWN += "    return amount"


def draft(text=CLASS, path="a.py", language="python"):
    language = language_named(language)
    return Draft(language.mutations(path, text.encode())[0], language)


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_only_a_replys_changes_to_code_are_taken(newline):
    text = CLASS.replace("\n", newline)
    assert f"```\n{SHOWN}\n```" in draft(text).prompt(0)
    code = SHOWN.replace("+= price", "= price  # the bug\n        # is above")
    bug = draft(text).bug_in(f"Sure!\n```python\nimport os\n{code}\n```\nIt overwrites.")
    assert bug.apply() == text.replace("+=", "=").encode()
    assert (bug.location.lines, bug.location.function_lines) == ((6, 6), (2, 7))


@pytest.mark.parametrize(
    "reply",
    [
        "I cannot do that.",
        SHOWN + "  # no change",
        SHOWN.replace("(self)", "(self, tax)"),
        SHOWN.replace("+= price", "+= ("),
        SHOWN + "\ndef helper():\n    pass",
        SHOWN + "\nprint(1)",
        SHOWN + "\n    pass" * 21,
    ],
)
def test_any_other_reply_gives_no_bug(reply):
    assert draft().bug_in(reply) is None


def test_a_reply_in_go():
    text = "package a\n\nfunc Net(a, b int) int {\n\t// Less.\n\treturn a - b\n}\n"
    bug = draft(text, "a.go", "go").bug_in("func Net(a, b int) int {\n\treturn b - a // oops\n}")
    assert bug.apply() == text.replace("a - b", "b - a").encode()


def test_a_models_bugs_are_validated_like_any_other(tmp_path):
    def reply(prompt):
        code = prompt.split("```")[1]
        harmless, undefined = ("+= price", "+= price + 0"), ("price == 0", "cost == 0")
        return code.replace("// 100", "// 10").replace(*harmless).replace(*undefined)

    out = tmp_path / "tasks.jsonl"
    with serving(reply) as endpoint:
        make = ["tasks", "make", write_sample_repo(tmp_path / "shop"), "--out", out, "--json"]
        done = run_cli(*make, "--model", endpoint.url, "--set", "per_function=1")
    assert json.loads(done.stdout)["kinds"] == {"model": 1}
    [task] = TaskFile(out)
    assert task.location.function == "discount" and len(task.tests.fail_to_pass) == 2
    assert "4 not caught, 4 unusable replies, 4 with an undefined name" in done.stderr
