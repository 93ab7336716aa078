"""SymPy's tests are plain functions, which its datasets know by their bare names."""

import importlib
import inspect
import re
import unittest
import warnings
from typing import Any, List

from .failures import describe_error
from .referee import Referee


def load_sympy_tests(referee: Referee, paths: List[str]) -> unittest.TestSuite:
    _print_as_its_runner_does()
    suite = unittest.TestSuite()
    for path in paths:
        if not re.search(r"(^|/)test_\w+\.py$", path):
            continue
        try:
            module = importlib.import_module(path[: -len(".py")].replace("/", "."))
        except Exception as error:
            referee.send("broken", id=path, failure=describe_error(error))
            continue
        for name, function in list(vars(module).items()):
            if name.startswith("test_") and inspect.isfunction(function):
                suite.addTest(FunctionTest(module.__name__, name, function))
    return suite


def _print_as_its_runner_does() -> None:
    sympy = importlib.import_module("sympy")
    sympy.pprint_use_unicode(False)
    sympy.init_printing(pretty_print=False)


class FunctionTest(unittest.TestCase):
    def __init__(self, module: str, name: str, function: Any) -> None:
        super().__init__()
        self._module, self._name, self._function = module, name, function

    def id(self) -> str:
        return self._module + "." + self._name

    def shortDescription(self) -> str:
        return self._name

    def runTest(self) -> None:
        exceptions = importlib.import_module("sympy.utilities.exceptions")
        with warnings.catch_warnings():
            warnings.simplefilter("error", exceptions.SymPyDeprecationWarning)
            try:
                self._function()
            except Exception as error:
                if type(error).__name__ == "Skipped":
                    self.skipTest(str(error))
                if type(error).__name__ != "XPass":
                    raise
