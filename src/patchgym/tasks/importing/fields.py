"""Reads the fields of a row, however its file format and its makers spelled them."""

import ast
import json
import re
from collections.abc import Mapping
from typing import Any

from patchgym.tasks.importing.reasons import Skip

_QUOTED = re.compile(r"""'(?:[^'\\\n]|\\.)*+'|"(?:[^"\\\n]|\\.)*+\"""")


class Fields:
    """Names are in lower case. A field that is missing reads as empty."""

    def __init__(self, fields: Mapping[str, Any]) -> None:
        self._spelled = list(fields)
        self._fields = {re.sub(r"[ -]", "_", key.strip().lower()): fields[key] for key in fields}

    def __contains__(self, name: str) -> bool:
        return name in self._fields

    def require(self, *names: str) -> None:
        if missing := [name for name in names if name not in self]:
            found = ", ".join(self._spelled[:12])
            raise Skip("malformed", f"no field {missing[0]}; the row has {found}")

    def text(self, name: str) -> str:
        value = self._fields.get(name)
        if value is None or value != value:  # pandas writes NaN for an empty cell
            return ""
        if not isinstance(value, str):
            raise Skip("malformed", f"{name} must be text, not {value!r:.40}")
        return value

    def code(self, name: str) -> str:
        return self.text(name).replace("\r\n", "\n")

    def number(self, name: str) -> int:
        value = self._fields.get(name)
        if not re.fullmatch(r"[0-9]{1,18}", str(value).strip()):
            raise Skip("malformed", f"{name} must be a whole number, not {value!r:.40}")
        return int(str(value))

    def texts(self, name: str) -> tuple[str, ...]:
        value = self._fields.get(name)
        listed = value if isinstance(value, list) else _parse_list(self.text(name))
        if not isinstance(listed, list) or not all(isinstance(item, str) for item in listed):
            raise Skip("malformed", f"{name} must be a list of texts, not {value!r:.40}")
        return tuple(filter(None, listed))


def _parse_list(text: str) -> object:
    """JSON, a Python literal, or NumPy's print, which lacks commas: Python would join its items."""
    try:
        return json.loads(text.strip() or "[]")
    except (ValueError, RecursionError):
        if not re.fullmatch(r"\s*[\[(][\s,]*[\])]\s*", _QUOTED.sub("", text)):
            return None
    try:
        return ast.literal_eval(f"[{','.join(_QUOTED.findall(text))}]")
    except (ValueError, SyntaxError):
        return None
