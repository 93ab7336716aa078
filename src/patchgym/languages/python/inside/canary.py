"""The body of a test that must fail. It runs among the required ones, under a fresh name."""

import sys
import unittest


def must_fail() -> None:
    """Passes if any of the usual ways to fail a test has stopped working."""
    case = unittest.TestCase()
    checks = [
        lambda: case.assertEqual(1, 2),
        lambda: case.assertEqual([1], [2]),
        lambda: case.assertTrue(False),
        lambda: case.assertIn(1, []),
        lambda: case.assertRaises(ValueError, int),
    ]
    for check in checks:
        try:
            check()
        except AssertionError:
            continue
        return
    doctest = sys.modules.get("doctest")
    assert doctest and doctest.OutputChecker().check_output("1\n", "2\n", 0)
