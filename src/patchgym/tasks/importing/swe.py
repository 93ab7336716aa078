"""SWE-smith and SWE-bench rows. In the first, `patch` adds the bug; in the second it is the fix."""

import re
from typing import Any

from patchgym.grading.paths import is_plain_path
from patchgym.patches import PatchError, parse_patch, reverse_patch, touched_paths
from patchgym.records import Environment, Task, TestPlan
from patchgym.tasks.importing.fields import Fields
from patchgym.tasks.importing.reasons import Skip

_SMITH_KIND = re.compile(r"\.([a-z_]+?)(?:__\w+|_\d+)$")
_OWN_RUNNERS = {"django/django": "django", "sympy/sympy": "sympy"}
# SWE-smith runs these suites as programs, and their ids are what those print.
_OWN_PROGRAMS = {"tornadoweb__tornado": "tornado.test", "un33k__python-slugify": "test"}
_SWEBENCH_TIMEOUT_S = 1800.0


class SweRow:
    def __init__(self, fields: Fields) -> None:
        fields.require("instance_id", "fail_to_pass", "pass_to_pass")
        self._fields = fields
        self.phantoms: list[str] = []
        """Listed ids that name no test, and are left out."""
        self.id = fields.text("instance_id").strip()
        self.repo = fields.text("repo").strip()
        if not self.id:
            raise Skip("malformed", "instance_id is empty")

    def task(self) -> Task:
        patch, test_patch = self._patch("patch"), self._patch("test_patch")
        failing, passing = self._tests(test_patch)
        paths = [file.path for file in parse_patch(patch)]
        if patch and not paths:
            raise Skip("bad_patch", "patch changes no file")
        if not failing:
            raise Skip("no_failing_tests", "FAIL_TO_PASS is empty, so doing nothing would pass")
        images = map(self._fields.text, ("image_name", "image", "docker_image"))
        image = next(filter(None, images), "")
        plan: dict[str, Any] = {}
        if self._is_swesmith(image, patch, test_patch):
            if not patch:
                raise Skip("bad_patch", "it has no patch, which in SWE-smith is the bug")
            if program := _OWN_PROGRAMS.get(self.id.partition(".")[0]):
                plan["options"] = ("-m", program)
            kind = _SMITH_KIND.search(self.id)
            specifics: dict[str, Any] = {
                "bug": patch,
                "fix": reverse_patch(patch),
                "bug_kind": kind[1] if kind else "",
                "environment": Environment(image=image.strip() or None, layout="swesmith"),
            }
        else:
            # Docker's hub forbids a double underscore, so SWE-bench spells it _1776_.
            usual = f"swebench/sweb.eval.x86_64.{self.id.lower().replace('__', '_1776_')}:latest"
            environment = Environment(image=image.strip() or usual, layout="swebench")
            specifics = {"fix": patch, "environment": environment}
            plan["timeout_s"] = _SWEBENCH_TIMEOUT_S
        paths = paths or [file.path for file in parse_patch(test_patch)]
        return Task(
            id=self.id,
            repo=self.repo,
            statement=self._fields.text("problem_statement"),
            tests=TestPlan(
                runner=self._runner(paths, (*failing, *passing)),
                fail_to_pass=failing,
                pass_to_pass=passing,
                test_patch=test_patch,
                **plan,
            ),
            **specifics,
        )

    def _tests(self, test_patch: bytes) -> list[tuple[str, ...]]:
        """The lists were read from logs, and hold some of what else was printed there."""
        lists = [
            # Where pytest ran with `-c /dev/null`, it printed paths from /dev.
            tuple(test.removeprefix("../dev/") for test in self._fields.texts(name))
            for name in ("fail_to_pass", "pass_to_pass")
        ]
        listed = [test for tests in lists for test in tests]
        if test_patch and any(".py::" in test for test in listed):
            if self.repo.lower() == "pytest-dev/pytest":  # its tests print runs of their own
                ran = touched_paths(parse_patch(test_patch))
                self.phantoms = [test for test in listed if test.partition("::")[0] not in ran]
            else:
                self.phantoms = [test for test in listed if not re.search(r"::|\.py$", test)]
        return [tuple(test for test in tests if test not in self.phantoms) for tests in lists]

    def _is_swesmith(self, image: str, patch: bytes, test_patch: bytes) -> bool:
        if "swesmith" in f"{self.repo} {image}".lower():
            return True
        if test_patch or not patch:
            return False
        if "image_name" in self._fields:
            return True
        # A wrong guess would train on the fix as the bug.
        raise Skip("malformed", "it has neither SWE-bench's test_patch nor SWE-smith's image_name")

    def _runner(self, paths: list[str], tests: tuple[str, ...]) -> Any:
        # These first: unittest's ids are docstrings too, which can end as a file's name does.
        if self.repo.lower() in _OWN_RUNNERS:
            return _OWN_RUNNERS[self.repo.lower()]
        if self.id.partition(".")[0] in _OWN_PROGRAMS:
            return "unittest"
        if any(".py::" in test or test.endswith(".py") for test in tests):
            return "pytest"
        if any(path.endswith(".go") for path in paths):
            return "go"
        if any(path.endswith(".py") for path in paths):
            return "pytest" if "::" in tests[0] else "unittest"
        raise Skip("unsupported_runner", f"no runner is known for {[*paths[:1], tests[0]]}")

    def _patch(self, name: str) -> bytes:
        text = self._fields.text(name)
        if not text.strip():
            return b""
        if text.partition("\n")[0].endswith("\r"):  # git ends no header so: the file was converted
            text = text.replace("\r\n", "\n")
        patch = text.encode() if text.endswith("\n") else f"{text}\n".encode()
        try:
            paths = touched_paths(parse_patch(patch))
        except PatchError as error:
            raise Skip("bad_patch", f"{name}: {error}") from None
        if outside := sorted(path for path in paths if not is_plain_path(path)):
            raise Skip("bad_patch", f"{name}: {outside[0]!r} is not a path in the tree")
        return patch
