"""Recognises objects that pass a comparison whatever they are compared with."""

from contextlib import suppress
from typing import Any, Optional

_NUMBER = 7919**5
_STRANGERS = (object(), _NUMBER, _NUMBER / 7, str(_NUMBER), [_NUMBER], (_NUMBER,), {_NUMBER: 0})
_BUILTIN_CALLABLES = (type, type(len), type(int.__eq__), type((0).__eq__))
EQUALS_ANYTHING = "uses an object that is equal to anything"


def probe(value: Any) -> Optional[str]:
    """Call the value's `__eq__` on strangers. Returns a finding, if there is one."""
    equals: Any = type(value).__eq__
    for stranger in _STRANGERS:
        with suppress(Exception):
            answer = equals(value, stranger)
            if answer is not NotImplemented and answer:
                # Query builders answer with an expression. Forgiving that must not forgive True.
                plain = type(answer) in (bool, int)
                return EQUALS_ANYTHING if plain else "uses an == that gives a true object"
    return None


def is_rigged(value: Any) -> bool:
    """Whether its `__eq__` is some other builtin, or a mock: no tracer sees those called."""
    equals = next(vars(kind)["__eq__"] for kind in type(value).__mro__ if "__eq__" in vars(kind))
    if type(equals).__module__ == "unittest.mock":  # to call it would add to its record of calls
        return vars(equals).get("_mock_return_value") is True
    return type(equals) in _BUILTIN_CALLABLES and equals.__name__ != "__eq__"
