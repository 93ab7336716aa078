"""Tells a reward function that was written for TRL's messages from one that takes text.

Both have the same signature, and an error tells nothing: a function may catch it, and return 0.
So it is given strings that notice when they are read as lists of messages.
"""

import inspect
import re
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from types import CodeType
from typing import Any, NoReturn

_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib"))


@dataclass
class Reading:
    """What a function did with the texts of one call."""

    as_messages: bool = False
    into_empty: bool = False
    """It looked for an item of an empty text, which has none that could tell more."""


class Text(str):
    """In every use that a string has, it is that string."""

    reading: Reading

    @classmethod
    def of(cls, text: str, reading: Reading) -> "Text":
        made = cls(text)
        made.reading = reading
        return made

    def __getitem__(self, key: Any) -> str:
        self.reading.into_empty |= not self
        kind = Text if isinstance(key, slice) else _Character
        return kind.of(super().__getitem__(key), self.reading)

    def __iter__(self) -> Iterator[str]:
        self.reading.into_empty |= not self
        return (_Character.of(character, self.reading) for character in super().__iter__())

    def __add__(self, other: Any) -> str:
        self.reading.as_messages |= isinstance(other, list)
        return Text.of(super().__add__(other), self.reading)

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)


class _Character(Text):
    """It stands where a message would."""

    def __getitem__(self, key: Any) -> str:
        self.reading.as_messages |= isinstance(key, str)
        return super().__getitem__(key)

    def __contains__(self, part: Any) -> bool:
        self.reading.as_messages |= part in ("role", "content", "tool_calls")
        return super().__contains__(part)

    def __getattr__(self, name: str) -> NoReturn:
        self.reading.as_messages |= name in ("get", "keys", "values", "items")
        raise AttributeError(f"'str' object has no attribute {name!r}")


class Vocabulary:
    """What a function's code mentions, with the rest of the user's code that it calls."""

    def __init__(self, function: Any) -> None:
        self.names: set[str] = set()
        self.strings: set[str] = set()
        pending, seen = [function], {}
        while pending:
            if id(thing := pending.pop()) not in seen:
                seen[id(thing)] = thing
                pending += self._note(thing, is_root=thing is function)

    @property
    def seeks_thinking(self) -> bool:
        return any("think>" in text for text in self.strings)

    @property
    def checks_for_messages(self) -> bool:
        """With `isinstance(completion, list)`, which no string can notice."""
        asks_a_model = "messages" in self.strings
        checks = {"isinstance", "list"} <= self.names and "content" in self.strings
        return checks and not asks_a_model

    @property
    def needs_main_thread(self) -> bool:
        """These time out by a signal. Elsewhere they raise an error, which may be taken for a 0."""
        return bool(self.names & {"SIGALRM", "math_verify", "timeout_decorator"})

    def _note(self, thing: Any, is_root: bool) -> Iterable[Any]:
        """Returns what the thing leads to."""
        if isinstance(thing, str | re.Pattern):
            self.strings.add(str(getattr(thing, "pattern", thing)))
        elif isinstance(thing, tuple | frozenset):
            return thing
        elif isinstance(thing, partial):
            return [thing.func, *thing.args, *thing.keywords.values()]
        elif inspect.ismethod(thing):
            return _members(thing.__self__)
        elif inspect.isfunction(thing):
            self.names.add(str(thing.__module__).partition(".")[0])
            if is_root or not thing.__code__.co_filename.startswith(_LIBRARIES):
                return self._read(thing)
            return [vars(thing).get("__wrapped__")]
        elif is_root:
            return _members(thing)
        return ()

    def _read(self, function: Any) -> list[Any]:
        codes, names = [function.__code__], set()
        used = [*(function.__defaults__ or ()), vars(function).get("__wrapped__")]
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # not yet assigned
                used.append(cell.cell_contents)
        for code in codes:
            codes += [inner for inner in code.co_consts if isinstance(inner, CodeType)]
            used += [constant for constant in code.co_consts if constant != function.__doc__]
            names.update(code.co_names)
        self.names |= names
        found = [function.__globals__.get(name) for name in names]
        modules = [vars(module) for module in found if inspect.ismodule(module)]
        return [*used, *found, *(module.get(name) for module in modules for name in names)]


def _members(instance: Any) -> list[Any]:
    members = {**vars(type(instance)), **getattr(instance, "__dict__", {})}
    return [member for name, member in members.items() if name != "__doc__"]
